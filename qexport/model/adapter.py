"""A PEFT LoRA adapter: which tensors it changes, and by what."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.model.layout import EMBEDDING_TENSOR, HEAD_TENSOR, expected_shapes, read_headers
from qexport.model.spec import ModelSpec

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
)
_TENSOR = re.compile(r"base_model\.model\.(.+?)\.(lora_[AB]\.weight|lora_embedding_[AB])")


@dataclass(frozen=True)
class LowRank:
    """The change `scale * B @ A`; for an embedding, its transpose."""

    a: str
    b: str
    scale: float


@dataclass(frozen=True)
class Adapter:
    file: Path
    updates: dict[str, LowRank] = field(default_factory=dict)  # by the checkpoint's tensor name
    replacements: dict[str, str] = field(default_factory=dict)  # tensors that were saved whole


def read_adapter(folder: Path, spec: ModelSpec) -> Adapter:
    config = read_json_object(folder / ADAPTER_CONFIG)
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        unsupported.append(f"peft_type {config['peft_type']}")
    if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq")):
        unsupported.append(f"init_lora_weights {config['init_lora_weights']}")  # alters the base
    if unsupported:
        raise _cannot_merge(f"it uses {', '.join(unsupported)}, and only plain LoRA is supported")
    adapter = Adapter(folder / ADAPTER_WEIGHTS)
    tensors = read_headers([adapter.file])
    shapes = expected_shapes(spec)
    shapes[HEAD_TENSOR] = shapes[EMBEDDING_TENSOR]
    for name, stored in tensors.items():
        if match := _TENSOR.fullmatch(name):
            module, target = match[1], f"{match[1]}.weight"
            a, b = (name.removesuffix(match[2]) + re.sub("[AB]", x, match[2]) for x in "AB")
            if a not in tensors or b not in tensors:
                raise _cannot_merge(f"{name} lacks its other half")
            shape: tuple[int, ...] = (tensors[b].shape[0], tensors[a].shape[1])
            shape = shape[::-1] if target == EMBEDDING_TENSOR else shape
            rank, alpha = tensors[a].shape[0], config.get("lora_alpha", 8)
            for pattern, value in (config.get("alpha_pattern") or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    alpha = value
                    break
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
            adapter.updates[target] = LowRank(a, b, scale)
        else:
            target = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            shape = stored.shape
            adapter.replacements[target] = name
        if shapes.get(target) != shape:
            raise InputError(
                f"model.adapter: {name} does not fit this model. "
                "Set model.id to the model that the adapter was trained on."
            )
    return adapter


def _cannot_merge(reason: str) -> InputError:
    return InputError(
        f"model.adapter cannot be merged: {reason}. "
        "Merge it with PEFT's merge_and_unload(), save the result, and point model.id at that."
    )
