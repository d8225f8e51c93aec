"""Measures the KL that each module is expected to cause in each 4-bit format, for `tune`."""

import json
from dataclasses import dataclass
from pathlib import Path

from qexport.cache.store import Entry
from qexport.config.rules import Format
from qexport.execution.events import Meter
from qexport.execution.task import FileDigest
from qexport.files import write_json
from qexport.stages.scan import CalibrationTask

_FILE = "sensitivities.json"

Sensitivities = dict[str, dict[Format, float]]  # by module


@dataclass(frozen=True, kw_only=True)
class SensitivityTask(CalibrationTask[Sensitivities]):
    """`recipe` is a 4-bit one, for its rotation and its rounding."""

    outliers: Entry
    formats: dict[str, list[Format]]  # by module

    def depends_on(self, digest: FileDigest) -> object:
        recipe, formats = self.recipe.model_dump(), repr(self.formats)
        return [*self.model_and_text(digest), self.outliers.digest(), recipe, formats]

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.quantize.weights.bands import with_bands
        from qexport.quantize.weights.mixed import expected_kl
        from qexport.quantize.weights.outliers import Outliers
        from qexport.quantize.weights.rotation import Rotation

        step, checkpoint = meter.progress("sensitivities", 1), self.checkpoint(meter)
        outliers = Outliers.load(self.outliers.path, checkpoint.device)
        with torch.no_grad():
            outliers = with_bands(outliers, checkpoint, self.recipe)
            rotation = Rotation(checkpoint, self.recipe, outliers)
            found = expected_kl(
                checkpoint, self.recipe, rotation, self.formats, self.windows(), folder
            )
        write_json(folder / _FILE, found)
        step()

    def result(self, entry: Entry) -> Sensitivities:
        found = json.loads((entry.path / _FILE).read_text())
        return {
            name: dict(zip(forms, found[name], strict=True)) for name, forms in self.formats.items()
        }
