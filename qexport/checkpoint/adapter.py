"""Reads a LoRA adapter of PEFT or MLX: which of the model's tensors it changes, and by what."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qexport.checkpoint.adapter_config import (
    cannot_merge,
    classifier_error,
    peft_scale,
    refuse_variants,
)
from qexport.checkpoint.conversions import is_same
from qexport.checkpoint.folder import ADAPTER_CONFIG, adapter_weights
from qexport.checkpoint.layout import (
    EMBEDDING_TENSOR,
    HEAD_TENSOR,
    TOKEN_ROWS_TENSOR,
    expected_shapes,
    is_harmless,
    other_modules,
)
from qexport.checkpoint.low_rank import LowRank
from qexport.checkpoint.names import is_in_classifier, model_name, renamed, unwrapped
from qexport.checkpoint.side_files import tensors_beside_adapter
from qexport.checkpoint.tensors import FLOAT_BYTES, StoredTensor, are_equal, read_headers
from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.model.spec import ModelSpec

Tensors = Mapping[str, StoredTensor]
Updates = dict[str, tuple[LowRank, ...]]  # by the name of the weight that they change

# A state dict that is saved without PEFT's help keeps the adapter's name, such as `default`.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB]|magnitude_vector)"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(\.weight|\.(?P<bias>bias))?"
)
_WRAPPED = re.compile(
    r"\.(?P<frozen>base_layer|original_module)(?=\.)"
    r"|\.modules_to_save(\.(?P<adapter>[^.]+))?(?=\.)"
)
_MLX_FACTOR = re.compile(r"(?P<module>.+)\.(?P<factor>lora_a|lora_b|m)")
_IN_EXPERTS = re.compile(r"\.(experts|block_sparse_moe\.(in|out)put_linear)\.")
_TABLES = (EMBEDDING_TENSOR, HEAD_TENSOR)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    spec: ModelSpec  # of the merged model, whose vocabulary may differ from the base's
    updates: Updates
    replacements: dict[str, StoredTensor]  # tensors that were saved whole

    def changes_nothing(self, base: Mapping[str, StoredTensor]) -> bool:
        """Tell whether the adapter leaves the model as it was.

        A tensor that was saved whole counts as a change unless `base` has the same.
        """
        return all(term.is_zero() for terms in self.updates.values() for term in terms) and all(
            name in base and is_same(tensor, base[name])
            for name, tensor in self.replacements.items()
        )


def read_adapter(folder: Path, spec: ModelSpec) -> Adapter:
    """Check an adapter against a model, from its config and the header of its weights."""
    config = read_json_object(folder / ADAPTER_CONFIG)
    refuse_variants(config, folder)
    tensors = _text_tensors(adapter_weights(folder), spec)
    try:
        by_module = _read_updates(tensors, config)
        for name, update in _read_mlx_updates(tensors, config, spec).items():
            _add_update(by_module, name, update)
        replacements = _read_replacements(tensors, config, spec)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(
            f"model.adapter: {folder / ADAPTER_CONFIG} has a wrong value ({error}). Check its "
            "lora_alpha, alpha_pattern, target_parameters and modules_to_save, or save it again "
            "with PEFT."
        ) from None
    if spec.tie_word_embeddings and config.get("ensure_weight_tying"):
        _tie(by_module)
        _tie(replacements)
    updates = _placed(by_module, spec)
    beside = tensors_beside_adapter(folder, spec, updates.keys())
    for name, tensor in _read_replacements(beside, config, spec).items():
        _add_tensor(replacements, name, tensor)
    adapter = Adapter(folder, _resized(spec, replacements), updates, replacements)
    _check_shapes(adapter, by_module)
    return adapter


def _text_tensors(file: Path, spec: ModelSpec) -> Tensors:
    """Keep all tensors but those that are known to have no effect on the exported model."""
    stored = renamed(read_headers([file]), spec.multimodal_type)
    tensors = {name: tensor for name, tensor in stored.items() if not is_harmless(name, spec)}
    empty = [tensor for tensor in tensors.values() if 0 in tensor.shape]
    if empty or not stored:
        fault = f"{empty[0].name} with the shape {list(empty[0].shape)}" if empty else "no tensors"
        raise InputError(
            f"model.adapter: {file} holds {fault}, so the trained weights were not saved. That "
            "happens under DeepSpeed ZeRO-3 or FSDP: gather the weights, and save it again."
        )
    names = set()
    for name, tensor in tensors.items():
        if is_in_classifier(name):
            raise classifier_error(f"it holds the head {tensor.name}")
        if not model_name(name):
            raise InputError(
                f"model.adapter holds {tensor.name}, which belongs to no module that qexport knows "
                f"in a {spec.multimodal_type or spec.model_type} model, so it cannot be applied. "
                "Check that model.id is the adapter's base. If it is, merge the adapter with the "
                "tool that trained it, and point model.id at the result."
            )
        if _IN_EXPERTS.search(name):
            raise cannot_merge(f"it changes a mixture's experts ({tensor.name})")
        if tensor.dtype not in FLOAT_BYTES:
            raise cannot_merge(f"{tensor.name} is {tensor.dtype}, not fp32, fp16 or bf16")
        if match := _FACTOR.fullmatch(name) or _WRAPPED.search(name):
            names.add(match["adapter"])
    if len(named := sorted(filter(None, names))) > 1:
        raise InputError(
            f"model.adapter: {file} holds several adapters ({', '.join(named)}). "
            "Save the one to export with PEFT's save_pretrained."
        )
    return tensors


def _read_updates(tensors: Tensors, config: Mapping[str, Any]) -> dict[str, LowRank]:
    """Read PEFT's factors, by the name of the trainer's weight."""
    factors: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        if match := _FACTOR.fullmatch(name):
            module = unwrapped(match["module"])
            parts = factors.setdefault((module, bool(match["embedding"])), {})
            _add_tensor(parts, match["bias"] or match["factor"], tensor)
    if config.get("use_dora") and any(transposed for _, transposed in factors):
        raise cannot_merge("it applies DoRA to an embedding")
    updates: dict[str, LowRank] = {}
    for (module, transposed), parts in factors.items():
        a, b, magnitude = map(parts.get, ("A", "B", "magnitude_vector"))
        if not (a and b):
            raise cannot_merge(f"{next(iter(parts.values())).name} lacks its other half")
        if len(a.shape) != 2 or b.shape[1:] != a.shape[:1]:
            raise cannot_merge(f"{a.name} and {b.name} are not matrices of one rank")
        for key, part in (("use_dora", "magnitude_vector"), ("lora_bias", "bias")):
            if config.get(key) and part not in parts and not transposed:
                raise cannot_merge(f"its config sets {key}, but {b.name} has no {part} beside it")
        trained_as = unwrapped(a.name).removeprefix("base_model.model.").rpartition(".lora_")[0]
        scale = peft_scale(trained_as, a.shape[0], config)
        update = LowRank(a, b, scale, transposed, parts.get("bias"), magnitude)
        _add_update(updates, f"{model_name(module)}.weight", update)
    return updates


def _placed(by_module: Mapping[str, LowRank], spec: ModelSpec) -> Updates:
    """Assign each of the trainer's updates to the rows of transformers' weights that it changes."""
    others = other_modules(spec)
    updates: Updates = {}
    for name, update in by_module.items():
        offsets, start = {}, 0
        for module, rows in others.get(name.removesuffix(".weight"), ()):
            offsets[f"{module}.weight"] = rows.start - start
            start += len(rows)
        for weight, offset in (offsets or {name: 0}).items():
            for other in updates.get(weight, ()):
                if other.touches(slice(offset, offset + update.shape[0])):
                    raise _saved_twice(other.a, update.a)
            updates[weight] = (*updates.get(weight, ()), replace(update, offset=offset))
    return updates


def _add_tensor(tensors: dict[str, StoredTensor], name: str, tensor: StoredTensor) -> None:
    """Add a tensor. PEFT may save one under two names, and then the copies must be the same."""
    other = tensors.setdefault(name, tensor)
    if other is not tensor and not are_equal(other, tensor):
        raise _saved_twice(other, tensor)


def _add_update(updates: dict[str, LowRank], name: str, update: LowRank) -> None:
    if (other := updates.setdefault(name, update)) is not update:
        raise _saved_twice(other.a, update.a)


def _read_mlx_updates(
    tensors: Tensors, config: Mapping[str, Any], spec: ModelSpec
) -> dict[str, LowRank]:
    """Read MLX's factors. Each is the transpose of PEFT's, and one `scale` serves them all."""
    factors: dict[str, dict[str, StoredTensor]] = {}
    for plain, tensor in tensors.items():
        if match := _MLX_FACTOR.fullmatch(plain):
            name = f"{model_name(match['module'])}.weight"
            _add_tensor(factors.setdefault(name, {}), match["factor"], tensor)
    scale = (config.get("lora_parameters") or {}).get("scale")
    updates = {}
    for name, pair in factors.items():
        a, b = pair.get("lora_a"), pair.get("lora_b")
        if not (a and b and len(a.shape) == 2 and a.shape[1:] == b.shape[:1] and scale is not None):
            raise InputError(
                f"model.adapter: {name} lacks one of MLX's two factors, or {ADAPTER_CONFIG} lacks "
                "lora_parameters.scale. Merge it with `mlx_lm.fuse`, and point model.id at that."
            )
        is_embedding = name in (EMBEDDING_TENSOR, TOKEN_ROWS_TENSOR)
        if is_embedding and "m" in pair:
            raise InputError(
                "model.adapter applies DoRA to an embedding. Merge it with `mlx_lm.fuse`, and "
                "point model.id at the result."
            )
        updates[name] = LowRank(b, a, float(scale), not is_embedding, magnitude=pair.get("m"))
    if spec.tie_word_embeddings:
        _tie(updates)
    return updates


def _read_replacements(
    tensors: Tensors, config: Mapping[str, Any], spec: ModelSpec
) -> dict[str, StoredTensor]:
    """Read the tensors that an adapter saved whole.

    PEFT trains a copy of each of `modules_to_save`. It also saves the base's own embedding and head
    if they were resized, and those two are one tensor in a tied model.
    """
    copied = tuple(f"{module}.weight" for module in config.get("modules_to_save") or ())
    # With ensure_weight_tying it also copies a head that modules_to_save does not list.
    originals = (unwrapped(name) for name in tensors if ".original_module." in name)
    copied += tuple(name.replace(".original_module.", ".") for name in originals)
    trained: dict[str, StoredTensor] = {}
    frozen: dict[str, StoredTensor] = {}
    for plain, tensor in tensors.items():
        if _FACTOR.fullmatch(plain) or _MLX_FACTOR.fullmatch(plain):
            continue
        name = model_name(_WRAPPED.sub("", plain)) or plain
        if wrapped := _WRAPPED.search(plain):
            is_frozen = bool(wrapped["frozen"])
        else:
            is_frozen = name in _TABLES and not unwrapped(plain).endswith(copied)
        _add_tensor(frozen if is_frozen else trained, name, tensor)
    if spec.tie_word_embeddings:
        _tie(frozen)
    return frozen | trained


def _tie(changes: dict[str, Any]) -> None:
    """Give the head the embedding's change, or the reverse, where only one of them has any."""
    if len(found := [changes[name] for name in _TABLES if name in changes]) == 1:
        changes.update(dict.fromkeys(_TABLES, found[0]))


def _resized(spec: ModelSpec, replacements: Mapping[str, StoredTensor]) -> ModelSpec:
    """Give the model the vocabulary of the adapter's embedding and head, if it has them."""
    rows = dict.fromkeys(_TABLES, spec.vocab_size)
    for name in rows.keys() & replacements.keys():
        if replacements[name].shape[1:] != (spec.hidden_size,):
            raise _does_not_fit(replacements[name])
        rows[name] = replacements[name].shape[0]
    if rows[EMBEDDING_TENSOR] != rows[HEAD_TENSOR]:
        raise InputError(
            f"model.adapter: with it the embedding has {rows[EMBEDDING_TENSOR]:,} tokens and the "
            f"head {rows[HEAD_TENSOR]:,}. An adapter that adds tokens must hold both: save it "
            "again with save_pretrained(..., save_embedding_layers=True)."
        )
    is_resized = rows[HEAD_TENSOR] != spec.vocab_size
    if is_resized and spec.token_input_size and TOKEN_ROWS_TENSOR not in replacements:
        raise cannot_merge("it adds tokens, and has no per-layer embeddings for them")
    return replace(spec, vocab_size=rows[HEAD_TENSOR])


def _check_shapes(adapter: Adapter, by_module: Mapping[str, LowRank]) -> None:
    shapes = expected_shapes(replace(adapter.spec, tie_word_embeddings=False))
    trainers = shapes | {
        f"{module}.weight": (
            sum(len(rows) for _, rows in parts),
            shapes[f"{parts[0][0]}.weight"][1],
        )
        for module, parts in other_modules(adapter.spec).items()
    }
    for name, update in by_module.items():
        if trainers.get(name) != update.shape:
            raise _does_not_fit(update.a)
        for vector in filter(None, (update.bias, update.magnitude)):
            if vector.shape != update.shape[:1]:
                raise _does_not_fit(vector)
    for name, terms in adapter.updates.items():
        for bias in (term.bias for term in terms if term.bias):
            if f"{name.removesuffix('.weight')}.bias" not in shapes:
                raise InputError(
                    f"model.adapter: {bias.name} is a bias, and this model's linear has none to "
                    "add it to. Train the adapter without lora_bias."
                )
    for name, tensor in adapter.replacements.items():
        if shapes.get(name) != tensor.shape:
            raise _does_not_fit(tensor)


def _does_not_fit(tensor: StoredTensor) -> InputError:
    return InputError(
        f"model.adapter: {tensor.name} does not fit this model. "
        "Set model.id to the model that the adapter was trained on."
    )


def _saved_twice(first: StoredTensor, second: StoredTensor) -> InputError:
    fix = "Save the adapter again with PEFT's save_pretrained."
    if first.file != second.file:
        fix = "Move the stale file out of the folder."
    return InputError(
        f"model.adapter holds both {first.name} in {first.file.name} and {second.name} in "
        f"{second.file.name}, which change the same weight, and either could be meant. {fix}"
    )
