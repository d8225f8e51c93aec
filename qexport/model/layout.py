"""Which tensors a checkpoint must hold, and a check of its files that reads only their headers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qexport.errors import InputError
from qexport.model.spec import LINEARS, ModelSpec, module_name

EMBEDDING_TENSOR = "model.embed_tokens.weight"
HEAD_TENSOR = "lm_head.weight"
NORM_TENSOR = "model.norm.weight"

_FLOAT_TYPES = ("F32", "F16", "BF16")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_MAX_HEADER_BYTES = 100 << 20


@dataclass(frozen=True, slots=True)
class Stored:
    file: Path
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Place:
    """Where one of a block's parameters lies in the checkpoint."""

    tensor: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: slice


def stored_module(spec: ModelSpec, layer: int, linear: str) -> tuple[str, tuple[str, ...]]:
    """The checkpoint's module that holds a linear, and all the linears stacked in it."""
    name = module_name(layer, linear)
    for fused, parts in _FUSED.items():
        if spec.family.fused and linear in parts:
            return name.removesuffix(linear) + fused, parts
    return name, (linear,)


def layer_places(spec: ModelSpec, layer: int) -> Iterator[tuple[str, Place]]:
    shapes = spec.linear_shapes
    for linear in LINEARS:
        module, parts = stored_module(spec, layer, linear)
        heights = [shapes[part][0] for part in parts]
        start = sum(heights[: parts.index(linear)])
        rows = slice(start, start + shapes[linear][0])
        yield f"{linear}.weight", Place(f"{module}.weight", (sum(heights), shapes[linear][1]), rows)
        if linear in spec.biases:
            yield f"{linear}.bias", Place(f"{module}.bias", (sum(heights),), rows)
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if spec.family.sandwich:
        norms["attention_out_norm"] = "post_attention_layernorm"
        norms["mlp_norm"] = "pre_feedforward_layernorm"
        norms["mlp_out_norm"] = "post_feedforward_layernorm"
    if spec.family.qk_norm:
        norms |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
    for ours, theirs in norms.items():
        size = spec.head_dim if ours in ("q_norm", "k_norm") else spec.hidden_size
        yield f"{ours}.weight", Place(f"model.layers.{layer}.{theirs}.weight", (size,), slice(None))


def expected_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    table = (spec.vocab_size, spec.hidden_size)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING_TENSOR: table, NORM_TENSOR: table[1:]}
    if not spec.tie_word_embeddings:
        shapes[HEAD_TENSOR] = table
    for layer in range(spec.num_hidden_layers):
        shapes |= {place.tensor: place.shape for _, place in layer_places(spec, layer)}
    return shapes


def refuse_lfs_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(24).startswith(b"version https://git-lfs"):
            raise InputError(
                f"{file} is a Git LFS pointer, not the file itself. "
                "Run `git lfs install && git lfs pull` in that folder."
            )


def read_headers(files: Sequence[Path]) -> dict[str, Stored]:
    tensors = {}
    for file in files:
        refuse_lfs_pointer(file)
        try:
            with file.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
            header.pop("__metadata__", None)
            end = 8 + length + max((item["data_offsets"][1] for item in header.values()), default=0)
            for name, item in header.items():
                tensors[name] = Stored(file, item["dtype"], tuple(item["shape"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{file} is truncated or is not a safetensors file. Download or copy it again."
            ) from None
        if (size := file.stat().st_size) != end:
            raise InputError(
                f"{file} is {'truncated' if size < end else 'damaged'}: it has {size:,} bytes and "
                f"its header needs {end:,}. Download or copy it again."
            )
    return tensors


def check_checkpoint(spec: ModelSpec, files: Sequence[Path]) -> None:
    tensors, expected = read_headers(files), expected_shapes(spec)
    for name, shape in expected.items():
        found = tensors.get(name)
        if found is None:
            raise InputError(
                f"The checkpoint in {files[0].parent} lacks {name}. Check that every shard is "
                "there, and that config.json belongs to these weights."
            )
        if found.dtype not in _FLOAT_TYPES:
            raise InputError(
                f"{name} in {found.file} is {found.dtype}, so the checkpoint is already quantized "
                "or not float. Point model.id at fp32, fp16 or bf16 weights."
            )
        if found.shape != shape:
            raise InputError(
                f"{name} in {found.file} has shape {list(found.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that was saved with these weights."
            )
    for name in tensors.keys() - expected.keys():
        if name.endswith((".weight", ".bias")) and name != HEAD_TENSOR:
            raise InputError(
                f"The checkpoint holds {name}, which a {spec.model_type} model with this "
                "config.json does not use. Use the config.json that was saved with these weights."
            )
