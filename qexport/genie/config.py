"""Genie's two config files, derived from the model and the chip."""

from collections.abc import Sequence
from typing import Any

from qexport.model.rope import Rope, plain_frequencies
from qexport.model.spec import ModelSpec

GENIE_CONFIG = "genie_config.json"
TOKENIZER_FILE = "tokenizer.json"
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
        "positional-encoding": _positional_encoding(spec.ropes, context),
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


def backend_config(soc_model: int, htp_arch: int, weight_sharing: bool) -> dict[str, Any]:
    core = {"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}
    return {
        "devices": [{"soc_model": soc_model, "dsp_arch": f"v{htp_arch}", "cores": [core]}],
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": weight_sharing},
    }


def _positional_encoding(ropes: Sequence[Rope], context_length: int) -> dict[str, Any]:
    """Genie's `positional-encoding` for one table that holds every RoPE side by side."""
    frequencies = [frequency for rope in ropes for frequency in rope.frequencies]
    first = ropes[0]
    encoding = {"type": "rope", "rope-dim": len(frequencies), "rope-theta": first.theta}
    if len(ropes) == 1 and first.genie_scaling:
        return encoding | {"rope-scaling": dict(first.genie_scaling)}
    if len(ropes) == 1 and set(first.divisors) == {1.0}:
        return encoding
    # Genie's longrope takes a divisor for each frequency, so it can spell any table. With a
    # factor of 1 it applies no gain.
    plain = plain_frequencies(first.theta, len(frequencies))
    divisors = [base / wanted for base, wanted in zip(plain, frequencies, strict=True)]
    scaling = {
        "rope-type": "longrope",
        "factor": 1.0,
        "original-max-position-embeddings": context_length,
        "short-factor": divisors,
        "long-factor": divisors,
    }
    return encoding | {"rope-scaling": scaling}
