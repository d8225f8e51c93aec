"""Which tensors a checkpoint must hold, and a check of its files that reads only their headers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

from qexport.checkpoint.conversions import Rows, from_mlx, regrouped, stacked_experts
from qexport.checkpoint.folder import CONFIG
from qexport.checkpoint.names import (
    is_auxiliary,
    is_in_classifier,
    is_in_encoder,
    model_name,
    named_twice,
    renamed,
    unwrapped,
)
from qexport.checkpoint.quantized.formats import with_scales
from qexport.checkpoint.tensors import StoredTensor, read_headers
from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.delta_net import DeltaNet
from qexport.model.vision import TEXT_ONLY_ADVICE

EMBEDDING_TENSOR = "model.embed_tokens.weight"
HEAD_TENSOR = "lm_head.weight"
# The per-layer embeddings are made from a stored table and a normalized projection of the token
# embedding.
TOKEN_ROWS_TENSOR = "model.embed_tokens_per_layer.weight"
TOKEN_PROJECTION_TENSOR = "model.per_layer_model_projection.weight"
TOKEN_NORM_TENSOR = "model.per_layer_projection_norm.weight"

# Buffers that are computed anew, and the scales of a quantized KV cache, which qexport sets itself.
_RECOMPUTED = re.compile(
    r".*\.(inv_freq|cos_cached|sin_cached|causal_mask|masked_bias|_extra_state)"
    r"|.*\.self_attn\.(\w+\.)?([qkv]|kv|prob)_(scale|zero_point|global_scale)"
)
# Gemma 4 is published with these for every layer, even those that read another layer's cache.
_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d{1,4})\.self_attn\.[kv]_(proj|norm)\.")
_PEFT_PART = re.compile(r"\.(base_layer|lora_\w+|modules_to_save|linear(?=\.weight))(\.|$)")
_IF_TIED = " If the head is the embedding, set tie_word_embeddings to true in config.json."
_DELTA_NET_QKV = ("in_proj_q", "in_proj_k", "in_proj_v")
# The modules that a layer may have in another library, each with the projections stacked in it.
_OTHER_MODULES = {
    # Tinker's for Qwen 3.5
    **{f"linear_attn.{name}": (name,) for name in _DELTA_NET_QKV},
    # Llama's, which are also MLX's for Granite 4 and Unsloth's for Phi
    **{f"self_attn.{name}": (name,) for name in ("q_proj", "k_proj", "v_proj", "o_proj")},
    **{f"mlp.{name}": (name,) for name in ("gate_proj", "up_proj", "down_proj")},
    # Phi's, which are also vLLM's for most families
    "self_attn.qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "mlp.gate_up_proj": ("gate_proj", "up_proj"),
}


@dataclass(frozen=True, slots=True)
class Place:
    """Where one of a block's parameters lies in the checkpoint."""

    tensor: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: slice | list[int]


def stored_module(spec: ModelSpec, layer: int, linear: str) -> tuple[str, tuple[str, ...]]:
    """Name the checkpoint's module that holds a linear, and all the linears stacked in it."""
    modules = spec.family.modules
    if linear not in modules:
        return spec.module_name(layer, linear), (linear,)
    parts = tuple(name for name in modules if modules[name] == modules[linear])
    return f"model.layers.{layer}.{modules[linear]}", parts


def layer_places(spec: ModelSpec, layer: int) -> Iterator[tuple[str, Place]]:
    """Yield each of a layer's parameters by the static decoder's name, with its place."""
    kind = spec.layer_kinds[layer]
    shapes = kind.linears
    for linear in shapes:
        if linear in (owner := kind.owner(linear)).stacked:
            continue
        module, parts = stored_module(spec, layer, linear)
        heights = [shapes[part][0] for part in parts]
        start = sum(heights[: parts.index(linear)])
        rows = owner.interleaved_rows(linear) or slice(start, start + shapes[linear][0])
        yield f"{linear}.weight", Place(f"{module}.weight", (sum(heights), shapes[linear][1]), rows)
        if linear in owner.biases and f"{linear}.bias" not in owner.constants:
            yield f"{linear}.bias", Place(f"{module}.bias", (sum(heights),), rows)
    for sublayer in kind.sublayers:
        for norm, size in sublayer.norms.items():
            stored = f"model.layers.{layer}.{spec.family.norms[norm]}.weight"
            yield f"{norm}.weight", Place(stored, (size,), slice(None))
        for name, constant in sublayer.constants.items():
            yield (
                name,
                Place(f"model.layers.{layer}.{constant.stored}", constant.shape, slice(None)),
            )


def other_modules(spec: ModelSpec) -> dict[str, list[Rows]]:
    """Map each module that only other libraries have to the rows that it stands for, in order."""
    others = {}
    for layer, kind in enumerate(spec.layer_kinds):
        rows = {
            linear: (place.tensor.removesuffix(".weight"), range(place.shape[0])[place.rows])
            for name, place in layer_places(spec, layer)
            if (linear := name.removesuffix(".weight")) in kind.linears
            and isinstance(place.rows, slice)
            and len(place.shape) == 2
        }
        if delta_net := kind.find(DeltaNet):
            bounds = pairwise(accumulate(delta_net.widths, initial=0))
            for name, (start, stop) in zip(_DELTA_NET_QKV, bounds, strict=True):
                rows[name] = rows["in_proj_qkv"][0], range(start, stop)
        native = {module for module, _ in rows.values()}
        for name, parts in _OTHER_MODULES.items():
            module = f"model.layers.{layer}.{name}"
            if module not in native and rows.keys() >= set(parts):
                others[module] = [rows[part] for part in parts]
    return others


def expected_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    table = (spec.vocab_size, spec.hidden_size)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING_TENSOR: table}
    shapes[spec.family.final_norm] = table[1:]
    if not spec.tie_word_embeddings:
        shapes[HEAD_TENSOR] = table
    if spec.vision:
        shapes |= spec.vision.stored_shapes
    if width := spec.token_table_width:
        shapes[TOKEN_ROWS_TENSOR] = (spec.vocab_size, width)
        shapes[TOKEN_PROJECTION_TENSOR] = (width, spec.hidden_size)
        shapes[TOKEN_NORM_TENSOR] = (spec.token_input_size,)
    for layer in range(spec.num_hidden_layers):
        shapes |= {place.tensor: place.shape for _, place in layer_places(spec, layer)}
    return shapes


def is_harmless(name: str, spec: ModelSpec) -> bool:
    """Tell whether a tensor is known to have no effect on the model that is exported."""
    if spec.multimodal_type and not spec.vision and is_in_encoder(name):
        return True
    if match := _KEYS_AND_VALUES.match(model_name(name) or ""):
        kinds = spec.layer_kinds[int(match[1]) :][:1]
        if any(tensor.kv_source_layer is not None for kind in kinds for tensor in kind.tensors):
            return True
    return is_auxiliary(name) or bool(_RECOMPUTED.fullmatch(unwrapped(name)))


def read_tensors(spec: ModelSpec, files: Sequence[Path]) -> dict[str, StoredTensor]:
    """List the text model's tensors under a plain decoder's names.

    A tied model has both the embedding and the head, whichever of them is stored.
    """
    tensors: dict[str, StoredTensor] = {}
    for plain, stored in renamed(read_headers(files), spec.multimodal_type).items():
        if is_harmless(plain, spec):
            continue
        if is_in_classifier(plain):
            raise InputError(
                f"The checkpoint in {files[0].parent} is a classifier or a reward model: it holds "
                f"{stored.name}, a head that scores a text. qexport exports models that generate "
                "text. Point model.id at a causal LM."
            )
        if _PEFT_PART.search(stored.name):
            raise InputError(
                f"The checkpoint in {files[0].parent} was saved with its LoRA layers still in it "
                f"({stored.name}), and does not say how strong they are. Call PEFT's "
                "merge_and_unload() and save the model that it returns; or save the adapter alone "
                "with the PeftModel's save_pretrained, and give it as model.adapter."
            )
        if (other := tensors.setdefault(model_name(plain) or plain, stored)) is not stored:
            raise named_twice(other, stored)
    tensors = with_scales(
        tensors, read_json_object(files[0].with_name(CONFIG)), expected_shapes(spec)
    )
    tensors = regrouped(tensors, other_modules(spec))
    tensors = stacked_experts(tensors) if spec.experts else tensors
    tensors = from_mlx(tensors, expected_shapes(spec), spec.model_type)
    table = tensors.get(EMBEDDING_TENSOR) or tensors.get(HEAD_TENSOR)
    if spec.tie_word_embeddings and table:
        return {EMBEDDING_TENSOR: table, HEAD_TENSOR: table} | tensors
    return tensors


def check_checkpoint(spec: ModelSpec, files: Sequence[Path]) -> None:
    tensors = read_tensors(spec, files)
    expected = expected_shapes(replace(spec, tie_word_embeddings=False))
    if spec.vision and not any(map(is_in_encoder, tensors)):
        raise InputError(
            f"The checkpoint in {files[0].parent} has no vision encoder. Some tools, such as "
            f"mlx_lm.fuse, save only the text model. {TEXT_ONLY_ADVICE}."
        )
    for name, shape in expected.items():
        found = tensors.get(name)
        if found is None:
            if unknown := sorted(tensors.keys() - expected.keys()):
                raise InputError(
                    f"The checkpoint in {files[0].parent} lacks {name}, and holds "
                    f"{tensors[unknown[0]].name}, a name that transformers' {spec.model_type} "
                    "model does not have. Convert it to the Hugging Face format with the tool "
                    "that wrote it, or use the config.json that was saved with these weights."
                )
            raise InputError(
                f"The checkpoint in {files[0].parent} lacks {name}. Check that every shard is "
                "there, and that config.json belongs to these weights."
                + _IF_TIED
                * (name == HEAD_TENSOR)
            )
        if found.shape != shape:
            raise InputError(
                f"{found.name} in {found.file} has shape {list(found.shape)}, but config.json "
                f"implies {list(shape)}. Use the config.json that was saved with these weights."
            )
    for name in sorted(tensors.keys() - expected.keys()):
        raise InputError(
            f"The checkpoint holds {tensors[name].name}, which a {spec.model_type} model with "
            "this config.json does not use. Use the config.json saved with these weights. If the "
            "tensor has no part in generating text, load the model with transformers and save it "
            "again, which drops it."
        )
