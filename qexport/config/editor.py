"""Help for writing a config: its JSON Schema, and a commented one to start from."""

import json
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from qexport.config.presets import PRESETS, calibration_tokens
from qexport.config.schema import Config
from qexport.qairt import IN_QUALCOMMS_APPS
from qexport.qnn.socs import SOCS


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    sections = schema["$defs"]
    sections["Chip"]["properties"]["htp_arch"] |= {"type": ["integer", "string"]}
    target = sections["Target"]["properties"]
    target["qairt"]["anyOf"].append({"type": "number"})
    target["runtime"]["anyOf"].append(target["runtime"]["anyOf"][0]["items"])
    target["soc"]["examples"] = [soc.id for soc in SOCS]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


@dataclass(frozen=True)
class Starter:
    model: str
    adapter: str | None
    socs: list[str]
    preset: str
    output: str
    context: int = 1024
    text_alone: bool = False  # the model has a vision encoder that qexport does not support
    embeds: bool = False
    samples: bool = False  # the model's generation config enables sampling

    def render(self) -> str:
        def quoted(text: str) -> str:
            return json.dumps(text, ensure_ascii=False)  # a JSON string is a YAML string

        chosen = PRESETS[self.preset]
        rounding = "gptq" if chosen.bits == 4 else "nearest"
        has_genie = all(soc.has_genie for soc in SOCS if soc.id in self.socs)
        file = Path(__file__).with_name("starter_embedder.yaml" if self.embeds else "starter.yaml")
        return Template(file.read_text()).substitute(
            model=quoted(self.model),
            adapter=f"adapter: {quoted(self.adapter)}" if self.adapter else "# adapter: null",
            vision="vision: false" if self.text_alone else "# vision: auto",
            sampler="sampler: model" if self.samples else "# sampler: greedy",
            output=quoted(self.output),
            soc=f"[{', '.join(self.socs)}]" if len(self.socs) > 1 else self.socs[0],
            preset=self.preset,
            context=self.context,
            prefill=min(128, self.context // 2),
            bits=chosen.bits,
            block_size=chosen.block_size or "null",
            embedding="table" if has_genie else "graph",
            embedding_bits=16 if has_genie else chosen.embedding_bits,
            qairt=IN_QUALCOMMS_APPS,
            rounding=rounding,
            calibration_tokens=calibration_tokens(rounding),
            max_kl=chosen.max_kl,
        )
