"""Open a tiny vision-language model in float."""

import json

from qexport.checkpoint.reader import Checkpoint
from qexport.checkpoint.text_files import TextFiles
from qexport.config import schema
from qexport.model.reading import read_spec
from qexport.model.vision import read_vision_encoder
from qexport.runtime.models import FloatModel
from qexport.stages.load import open_chat_format
from qexport.text.pictures import ImageProcessor
from tests.tiny_vision import SIDE


def open_whole(folder, adapter=None, tiles=None):
    config = json.loads((folder / "config.json").read_text())
    spec = read_spec(config)
    side = SIDE if "qwen" in config["model_type"] else None
    spec = spec.with_vision_encoder(
        read_vision_encoder(config, folder, spec.hidden_size, tiles, side)
    )
    model = FloatModel(
        Checkpoint(spec, [folder / "model.safetensors"], [adapter] if adapter else [])
    )
    chat_format = open_chat_format(TextFiles(folder), spec.vocab_size, schema.ChatSection())
    return model, ImageProcessor(chat_format, spec.tiling)
