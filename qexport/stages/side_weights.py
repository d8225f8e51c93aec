"""Write the weights that ship beside the binaries: embedding tables, and switchable adapters."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.bundle.contents import CachedFile
from qexport.cache.store import Entry
from qexport.execution.events import Meter
from qexport.execution.session import Session
from qexport.execution.task import FileDigest, Task
from qexport.files import write_json
from qexport.genie.config import TOKEN_TABLE, adapter_folder, lora_settings
from qexport.model.sublayers.declarations import TOKEN_INPUT
from qexport.plan.estimates import MIB
from qexport.plan.planner import Plan
from qexport.stages.quantize import Quantized

_SETTINGS_FILE = "settings.json"
_SLASH = "+"  # an entry has no folders in it


@dataclass(frozen=True)
class SideWeights:
    files: dict[str, CachedFile]  # by their place in the bundle
    settings: dict[str, Any]  # to merge into Genie's dialog


@dataclass(frozen=True, kw_only=True)
class SideWeightsTask(Task[SideWeights]):
    stage = "lower"

    model: Quantized
    has_table: bool
    in_float: bool
    adapters: tuple[str, ...]

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.digest, self.has_table, self.in_float, self.adapters]

    def items(self) -> dict[str, int]:
        return {}  # the stage counts graphs

    def build(self, folder: Path, meter: Meter) -> None:
        from qexport.genie.lora import adapter_tensors
        from qexport.genie.table import token_table_settings, write_float_table, write_table
        from qexport.ir.block import QuantizedBlock
        from qexport.ir.token_table import TokenTable

        model, settings = self.model.open(), lora_settings(self.adapters) if self.adapters else {}
        if self.has_table:
            write = write_float_table if self.in_float else write_table
            settings["embedding"] = write(model.block(0), folder)
        if width := self.model.spec.token_table_width:
            encoding = QuantizedBlock.load(model.folders[0], False).encodings[TOKEN_INPUT]
            table = TokenTable(model.folders[0], width, encoding)
            settings[TOKEN_TABLE] = token_table_settings(table, folder)
        for number, name in enumerate(self.adapters):
            for file, values in adapter_tensors(model, self.model.spec, number):
                values.tofile(folder / f"{adapter_folder(name)}/{file}".replace("/", _SLASH))
        write_json(folder / _SETTINGS_FILE, settings)

    def result(self, entry: Entry) -> SideWeights:
        files = {
            name.replace(_SLASH, "/"): CachedFile(entry.path / name, checksum)
            for name, checksum in entry.checksums().items()
        }
        # The per-layer table ships as it was quantized, since a copy would take gigabytes.
        files |= {
            name: CachedFile(self.model.folders[0] / name, checksum)
            for name, checksum in self.model.embedding.checksums().items()
            if name.endswith(".raw")
        }
        return SideWeights(files, json.loads(files.pop(_SETTINGS_FILE).file.read_text()))


def side_weights(session: Session, plan: Plan, model: Quantized) -> SideWeights:
    if not plan.has_table and not plan.switchable and not plan.spec.token_input_size:
        return SideWeights({}, {})
    memory = 200 * MIB + 3 * plan.sizes[plan.spec.blocks[0]].bytes
    names = tuple(plan.switchable)
    return session.ensure(
        SideWeightsTask(
            model=model,
            has_table=plan.has_table,
            in_float=plan.has_float_table,
            adapters=names,
            memory=memory,
        )
    )
