"""The files that the load stage leaves for the others."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

CALIBRATION_FILE = "calibration.json"  # apart, so that its checksum can key the quantization
DOCUMENTS_FILE = "documents.json"  # what `qexport data` shows
_FILE = "texts.json"


@dataclass(frozen=True)
class Texts:
    evaluation: list[list[int]]
    full_context: list[int]
    prompts: list[tuple[str, list[int]]]  # the user's: as written, and in the chat template
    sample_prompt: str
    sample_ids: list[int]
    stop_tokens: list[int]
    calibration_tokens: int
    overlap: float  # the share of the evaluation text that calibration saw
    warnings: list[str]  # about the template, and about text that goes unused

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Texts":
        return cls(**json.loads((folder / _FILE).read_text()))
