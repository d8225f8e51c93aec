"""Configures and calls Genie's embedding API. Make an `Embedder` in a child process only."""

import json
from collections.abc import Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_float, c_uint32, c_void_p
from typing import Any

from qexport.genie.config import BACKEND_CONFIG, TOKENIZER_FILE
from qexport.genie.dialog import call
from qexport.model.embedder import EmbedderSpec
from qexport.text.embedder import TextFormat

_OnVector = CFUNCTYPE(None, POINTER(c_uint32), c_uint32, POINTER(c_float), c_void_p)


def embedding_config(
    spec: EmbedderSpec, text_format: TextFormat, binary: str, platform: str
) -> dict[str, Any]:
    """Make genie_config.json. The graph pools and normalizes, since Genie does neither."""
    backend = {
        "version": 1,
        "use-mmap": platform != "windows",  # there, a mapped binary does not load
        "spill-fill-bufsize": 0,
        "allow-async-init": False,
        "pooled-output": True,
        "disable-kv-cache": True,
    }
    sizes = {"n-vocab": spec.vocab_size, "ctx-size": spec.length, "embed-size": spec.vector_size}
    body = {
        "version": 1,
        "context": {"version": 1, **sizes, "pad-token": text_format.pad_token},
        "prompt": {"version": 1, "prompt-template": [text_format.before, text_format.after]},
        "tokenizer": {"version": 1, "path": TOKENIZER_FILE},
        "truncate-input": True,
        "engine": {
            "version": 1,
            "backend": {
                "version": 1,
                "type": "QnnHtp",
                "QnnHtp": backend,
                "extensions": BACKEND_CONFIG,
            },
            "model": {
                "version": 1,
                "type": "binary",
                "binary": {"version": 1, "ctx-bins": [binary]},
            },
        },
    }
    return {"embedding": body}


class Embedder:
    """Genie reads the config's paths from the working directory."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        parsed, self._handle = c_void_p(), c_void_p()
        call("GenieEmbeddingConfig_createFromJson", json.dumps(config).encode(), byref(parsed))
        call("GenieEmbedding_create", parsed, byref(self._handle))

    def embed(self, text: str) -> list[float]:
        vector: list[float] = []
        receive = _OnVector(lambda sizes, rank, values, _: vector.extend(values[: sizes[rank - 1]]))
        call("GenieEmbedding_generate", self._handle, text.encode(), receive, None)
        return vector
