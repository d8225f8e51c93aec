import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from qexport.checkpoint.text_files import TextFiles
from qexport.config.schema import Config
from qexport.data.checks import data_faults
from qexport.data.prepare import prepare_texts
from qexport.model.vision import read_vision_encoder
from qexport.stages.load import open_chat_format


@pytest.fixture
def jsonl(tmp_path):
    def write(records, name="task.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        return str(tmp_path / name)

    return write


@pytest.fixture
def prepare(tmp_path, checkpoint):
    """Do what the load stage does with the text. Its keywords are the sections of a config."""

    def run(model=None, template=None, calibration=(), evaluation=(), target=(), **sections):
        model, folder = model or checkpoint("qwen3"), Path(tempfile.mkdtemp(dir=tmp_path))
        config = Config(
            model={"id": "x"},
            calibration={"tokens": 128} | dict(calibration),
            evaluation={"tokens": 0} | dict(evaluation),
            target={"soc": "SM8750"} | dict(target),
            **sections,
        )
        if template:
            (tmp_path / "template.jinja").write_text(template)
        files = TextFiles(model, None, template and tmp_path / "template.jinja")
        chat_format = open_chat_format(files, 576, config.chat)
        settings, tiling = json.loads((model / "config.json").read_text()), None
        if "vision_config" in settings:
            tiling = read_vision_encoder(settings, model, 96, None, None).tiling
        texts = prepare_texts(config, chat_format, False, folder, tiling)
        return SimpleNamespace(
            texts=texts,
            folder=folder,
            faults="\n".join(data_faults(config, texts)),
            calibration=json.loads((folder / "calibration.json").read_text()),
            decode=chat_format.tokenizer.decode,
        )

    return run
