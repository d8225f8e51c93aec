"""Prints the top-level keys of a metadata.json that qai-hub-models' own schema refuses."""

import json
import sys
from pathlib import Path

import pydantic

sys.path.append(str(Path(sys.prefix, "qualcomm-schema")))  # where the Makefile unpacks it
from qai_hub_models.configs.model_metadata import ModelMetadata

try:
    ModelMetadata.model_validate_json(Path(sys.argv[1]).read_text())
    print("[]")
except pydantic.ValidationError as error:
    print(json.dumps([fault["loc"][0] for fault in error.errors()]))
