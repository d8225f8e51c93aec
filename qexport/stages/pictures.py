"""Score the quantized model on the float model's answers about held-out pictures."""

from dataclasses import asdict, dataclass
from pathlib import Path

from qexport.cache.store import Entry
from qexport.data.tiles import read_tiles
from qexport.execution.events import VISION, Meter
from qexport.execution.task import FileDigest, Task
from qexport.files import read_json_object, write_json
from qexport.report.results import Quality
from qexport.stages.quantize import Quantized

_FILE = "quality.json"
_ANSWER_TOKENS = 48


@dataclass(frozen=True, kw_only=True)
class PicturesTask(Task[Quality]):
    stage = VISION
    packages = ("torch", "onnxruntime")

    model: Quantized
    texts: Entry
    prompts: list[list[int]]
    stop_tokens: list[int]
    device: str
    spare_bytes: int

    def input_files(self) -> list[Path]:
        return self.model.files.weight_files

    def depends_on(self, digest: FileDigest) -> object:
        return [self.model.whole_digest, self.prompts, self.stop_tokens]

    def build(self, folder: Path, meter: Meter) -> None:
        import torch

        from qexport.evaluate import scores
        from qexport.evaluate.answers import answer_all
        from qexport.quantize.device import open_on_device
        from qexport.runtime.models import FloatModel, SimulatedModel

        checkpoint = open_on_device(self.model.files, self.model.spec, self.device, meter.warn)
        sides = FloatModel(checkpoint), SimulatedModel(self.model.open(), checkpoint)
        step = meter.progress("score pictures", 4)
        with torch.no_grad():
            for side in sides:
                side.encode_images(read_tiles(self.texts.path, self.prompts))
                step()
            limits = _ANSWER_TOKENS, self.stop_tokens, self.spare_bytes
            answers = answer_all(sides[0], self.prompts, *limits)
            step()
            rotation = self.model.rotation(checkpoint)
            quality = scores.on_answers(sides, rotation, self.prompts, answers, folder)
            step()
        write_json(folder / _FILE, asdict(quality))

    def result(self, entry: Entry) -> Quality:
        return Quality(**read_json_object(entry.path / _FILE))
