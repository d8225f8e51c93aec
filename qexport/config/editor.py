"""Help for writing a config: its JSON Schema, and a commented one to start from."""

import json
from pathlib import Path
from string import Template
from typing import Any

from qexport.config.presets import CALIBRATION_TOKENS, PRESETS
from qexport.config.schema import Config
from qexport.qnn.socs import SOCS


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    sections = schema["$defs"]
    sections["Chip"]["properties"]["htp_arch"] |= {"type": ["integer", "string"]}
    sections["Target"]["properties"]["soc"]["examples"] = [soc.id for soc in SOCS]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def starter(model: str, soc: str, preset: str, context: int, kv_bits: int, output: str) -> str:
    chosen = PRESETS[preset]
    rounding = "gptq" if chosen.bits == 4 else "nearest"
    return Template(Path(__file__).with_name("starter.yaml").read_text()).substitute(
        model=json.dumps(model, ensure_ascii=False),  # a JSON string is a YAML string
        output=json.dumps(output, ensure_ascii=False),
        soc=soc,
        preset=preset,
        context=context,
        prefill=min(128, context // 2),
        kv_bits=kv_bits,
        bits=chosen.bits,
        block_size=chosen.block_size or "null",
        embedding_bits=chosen.embedding_bits,
        rounding=rounding,
        calibration_tokens=CALIBRATION_TOKENS[rounding],
        max_kl=chosen.max_kl,
    )
