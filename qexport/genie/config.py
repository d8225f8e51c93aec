"""Genie's two config files, derived from the model and the chip."""

from collections.abc import Sequence
from typing import Any

from qexport.data.prepared import TOKENIZER_FILE
from qexport.model.rope import genie_positional_encoding
from qexport.model.spec import ModelSpec
from qexport.qnn.socs import Soc

BACKEND_CONFIG = "htp_backend_ext_config.json"


def genie_config(
    spec: ModelSpec, context: int, stop_tokens: Sequence[int], binaries: Sequence[str]
) -> dict[str, Any]:
    backend = {
        "version": 1,
        "use-mmap": True,
        "spill-fill-bufsize": 0,
        "mmap-budget": 0,
        "poll": True,
        "cpu-mask": "0xe0",
        "kv-dim": spec.head_dim,
        "allow-async-init": False,
    }
    model = {
        "version": 1,
        "type": "binary",
        "binary": {"version": 1, "ctx-bins": list(binaries)},
        "positional-encoding": genie_positional_encoding(spec.ropes, context),
    }
    return {
        "dialog": {
            "version": 1,
            "type": "basic",
            "context": {
                "version": 1,
                "size": context,
                "n-vocab": spec.vocab_size,
                "bos-token": -1,  # the prompt has it already, from the chat template
                "eos-token": list(stop_tokens) or -1,
            },
            "sampler": {"version": 1, "seed": 42, "temp": 0.0, "top-k": 1, "top-p": 1.0},
            "tokenizer": {"version": 1, "path": TOKENIZER_FILE},
            "engine": {
                "version": 1,
                "n-threads": 3,
                "backend": {
                    "version": 1,
                    "type": "QnnHtp",
                    "QnnHtp": backend,
                    "extensions": BACKEND_CONFIG,
                },
                "model": model,
            },
        }
    }


def backend_config(soc: Soc, weight_sharing: bool) -> dict[str, Any]:
    core = {"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}
    return {
        "devices": [{"soc_model": soc.soc_model, "dsp_arch": f"v{soc.htp_arch}", "cores": [core]}],
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": weight_sharing},
    }
