"""Reads a LoRA adapter of PEFT or MLX: which of the model's tensors it changes, and by what."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qexport.checkpoint.folder import ADAPTER_CONFIG, adapter_weights
from qexport.checkpoint.layout import (
    EMBEDDING_TENSOR,
    HEAD_TENSOR,
    TOKEN_ROWS_TENSOR,
    expected_shapes,
    is_harmless,
)
from qexport.checkpoint.names import model_name, unwrapped
from qexport.checkpoint.tensors import (
    FLOAT_BYTES,
    StoredTensor,
    are_equal,
    read_floats,
    read_headers,
)
from qexport.errors import InputError
from qexport.files import read_json_object
from qexport.model.spec import ModelSpec

# The values of init_lora_weights that do not modify the base model. PiSSA, OLoRA, LoftQ and similar
# methods subtract the adapter's initial value from the base, so they need that modified base.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT turns each variant of LoRA on with a key like these, so a newer one is refused too.
_VARIANT_KEY = re.compile(
    r"use_\w+|\w+_config|lora_bias|layer_replication|alora_invocation_tokens"
    r"|trainable_token_indices"
)
_PLAIN_KEYS = {"use_rslora", "runtime_config", "megatron_config"} | {
    f"{init}_config" for init in ("eva", "loftq", "corda", "astra", "lora_ga")
}

# A state dict that is saved without PEFT's help keeps the adapter's name, such as `default`.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])"
    r"(\.(?!weight$)(?P<adapter>[^.]+))?(\.weight)?"
)
_WRAPPED = re.compile(
    r"\.(?P<frozen>base_layer|original_module)(?=\.)"
    r"|\.modules_to_save(\.(?P<adapter>[^.]+))?(?=\.)"
)
_MLX_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[ab])")
# These kinds of adapter add to the prompt or choose among experts, so they cannot be merged.
_UNMERGEABLE = re.compile(r".*PROMPT.*|PREFIX_TUNING|P_TUNING|CPT|XLORA|POLY|CARTRIDGE")
_TABLES = (EMBEDDING_TENSOR, HEAD_TENSOR)
# Relative errors: of a QR decomposition in float32, and of factors that were rounded to 16 bits.
_EPSILON, _EPSILON_16_BIT = 2**-20, {"bfloat16": 2**-7, "float16": 2**-10}


@dataclass(frozen=True)
class LowRank:
    """The change `scale * B @ A`, or its transpose."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    transposed: bool  # as an embedding's is

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (self.b.shape[0], self.a.shape[1])
        return shape[::-1] if self.transposed else shape

    def is_zero(self) -> bool:
        """Tell whether the change is zero, apart from the rounding of its factors.

        Neither factor need be zero: PEFT's orthogonal initialization starts from two that cancel.
        """
        a, b = (read_floats(factor).astype("float64") for factor in (self.a, self.b))
        # Their sum is |B @ A|², and their trace is what that would be without any cancellation.
        terms = (b.T @ b) * (a @ a.T)
        # PEFT saves float32 even where it initialized the factors in a 16-bit model's type.
        rounded = (eps for dtype, eps in _EPSILON_16_BIT.items() if (a.astype(dtype) == a).all())
        epsilon = next(rounded, _EPSILON)
        return not self.scale or bool(terms.sum() <= epsilon**2 * terms.trace() < math.inf)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    spec: ModelSpec  # of the merged model, whose vocabulary may differ from the base's
    updates: dict[str, LowRank]  # by the name of the tensor that each changes
    replacements: dict[str, StoredTensor]  # tensors that were saved whole

    def changes_nothing(self, base: Mapping[str, StoredTensor]) -> bool:
        """Tell whether the adapter leaves the model as it was.

        A tensor that was saved whole counts as a change unless `base` has the same.
        """
        return all(update.is_zero() for update in self.updates.values()) and all(
            name in base and are_equal(tensor, base[name])
            for name, tensor in self.replacements.items()
        )


def read_adapter(folder: Path, spec: ModelSpec) -> Adapter:
    """Check an adapter against a model, from its config and the header of its weights."""
    config = read_json_object(folder / ADAPTER_CONFIG)
    _refuse_variants(config)
    tensors = _text_tensors(adapter_weights(folder), spec)
    try:
        updates = _read_updates(tensors, config)
        for name, update in _read_mlx_updates(tensors, config, spec).items():
            _add_update(updates, name, update)
        replacements = _read_replacements(tensors, config, spec)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(
            f"model.adapter: {folder / ADAPTER_CONFIG} has a wrong value ({error}). Check its "
            "lora_alpha, alpha_pattern, target_parameters and modules_to_save, or save it again "
            "with PEFT."
        ) from None
    if spec.tie_word_embeddings and config.get("ensure_weight_tying"):
        _tie(updates)
        _tie(replacements)
    adapter = Adapter(folder, _resized(spec, replacements), updates, replacements)
    _check_shapes(adapter)
    return adapter


def _refuse_variants(config: Mapping[str, Any]) -> None:
    kind = "aLoRA" if config.get("alora_invocation_tokens") else str(config.get("peft_type"))
    if kind == "aLoRA" or _UNMERGEABLE.fullmatch(kind):
        raise InputError(
            f"model.adapter is a {kind} adapter, which changes how the model runs and cannot be "
            "merged into its weights, by qexport or by PEFT. Train a plain LoRA in its place."
        )
    if config.get("fine_tune_type", "lora") != "lora":
        raise InputError(
            f"model.adapter is MLX's {config['fine_tune_type']}, and only plain LoRA is supported. "
            "Merge it with `mlx_lm.fuse`, and point model.id at the result."
        )
    if "lora_parameters" in config:  # MLX's other keys are its trainer's
        return
    used = [k for k in config if config[k] and _VARIANT_KEY.fullmatch(k) and k not in _PLAIN_KEYS]
    if config.get("peft_type", "LORA") != "LORA":
        used.append(f"peft_type {config['peft_type']}")
    if str(config.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        used.append(
            f"init_lora_weights {config['init_lora_weights']}, which may change the base weights"
        )
    if used:
        raise _cannot_merge(f"it uses {', '.join(used)}, and only plain LoRA is supported")


def _text_tensors(file: Path, spec: ModelSpec) -> list[StoredTensor]:
    """Keep all tensors but those that are known to have no effect on the exported model."""
    stored = read_headers([file]).values()
    tensors = [tensor for tensor in stored if not is_harmless(tensor.name, spec)]
    empty = [tensor for tensor in tensors if 0 in tensor.shape]
    if empty or not stored:
        fault = f"{empty[0].name} with the shape {list(empty[0].shape)}" if empty else "no tensors"
        raise InputError(
            f"model.adapter: {file} holds {fault}, so the trained weights were not saved. That "
            "happens under DeepSpeed ZeRO-3 or FSDP: gather the weights, and save it again."
        )
    names = set()
    for tensor in tensors:
        if not model_name(tensor.name):
            raise InputError(
                f"model.adapter holds {tensor.name}, which belongs to no module that qexport knows "
                f"in a {spec.multimodal_type or spec.model_type} model, so it cannot be applied. "
                "Check that model.id is the adapter's base. If it is, merge the adapter with the "
                "tool that trained it, and point model.id at the result."
            )
        if tensor.dtype not in FLOAT_BYTES:
            raise _cannot_merge(f"{tensor.name} is {tensor.dtype}, not fp32, fp16 or bf16")
        if tensor.name.endswith(".bias") and ".lora_" in tensor.name:
            raise _cannot_merge(f"{tensor.name} is a bias, and only plain LoRA is supported")
        if match := _FACTOR.fullmatch(tensor.name) or _WRAPPED.search(tensor.name):
            names.add(match["adapter"])
    if len(named := sorted(filter(None, names))) > 1:
        raise InputError(
            f"model.adapter: {file} holds several adapters ({', '.join(named)}). "
            "Save the one to export with PEFT's save_pretrained."
        )
    return tensors


def _read_updates(tensors: Iterable[StoredTensor], config: Mapping[str, Any]) -> dict[str, LowRank]:
    factors: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
    for tensor in tensors:
        if match := _FACTOR.fullmatch(tensor.name):
            module = unwrapped(match["module"]).removeprefix("base_model.model.")
            pair = factors.setdefault((module, bool(match["embedding"])), {})
            _add_tensor(pair, match["factor"], tensor)
    updates: dict[str, LowRank] = {}
    for (module, transposed), pair in factors.items():
        if len(pair) < 2:
            raise _cannot_merge(f"{next(iter(pair.values())).name} lacks its other half")
        a, b = pair["A"], pair["B"]
        if len(a.shape) != 2 or b.shape[1:] != a.shape[:1]:
            raise _cannot_merge(f"{a.name} and {b.name} are not matrices of one rank")
        rank = a.shape[0]
        scale = _alpha(module, config) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        _add_update(updates, f"{model_name(module)}.weight", LowRank(a, b, scale, transposed))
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
    tensors: Iterable[StoredTensor], config: Mapping[str, Any], spec: ModelSpec
) -> dict[str, LowRank]:
    """Read MLX's factors. Each is the transpose of PEFT's, and one `scale` serves them all."""
    factors: dict[str, dict[str, StoredTensor]] = {}
    for tensor in tensors:
        if match := _MLX_FACTOR.fullmatch(tensor.name):
            name = f"{model_name(match['module'])}.weight"
            _add_tensor(factors.setdefault(name, {}), match["factor"], tensor)
    scale = (config.get("lora_parameters") or {}).get("scale")
    updates = {}
    for name, pair in factors.items():
        a, b = pair.get("a"), pair.get("b")
        if not (a and b and len(a.shape) == 2 and a.shape[1:] == b.shape[:1] and scale is not None):
            raise InputError(
                f"model.adapter: {name} lacks one of MLX's two factors, or {ADAPTER_CONFIG} lacks "
                "lora_parameters.scale. Merge it with `mlx_lm.fuse`, and point model.id at that."
            )
        updates[name] = LowRank(b, a, float(scale), transposed=name != EMBEDDING_TENSOR)
    if spec.tie_word_embeddings:
        _tie(updates)
    return updates


def _alpha(module: str, config: Mapping[str, Any]) -> float:
    """Find a module's alpha as PEFT does.

    PEFT matches `alpha_pattern` against the name by which it chose the module: that of the weight
    for `target_parameters`, and that of the module otherwise.
    """
    weight, targets = f"{module}.weight", config.get("target_parameters") or ()
    name = weight if any(f".{weight}".endswith(f".{target}") for target in targets) else module
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    alpha = float(next(matching, config.get("lora_alpha", 8)))
    if not math.isfinite(alpha):
        raise ValueError(f"an alpha of {alpha}")
    return alpha


def _read_replacements(
    tensors: Sequence[StoredTensor], config: Mapping[str, Any], spec: ModelSpec
) -> dict[str, StoredTensor]:
    """Read the tensors that an adapter saved whole.

    PEFT trains a copy of each of `modules_to_save`. It also saves the base's own embedding and head
    if they were resized, and those two are one tensor in a tied model.
    """
    copied = tuple(f"{module}.weight" for module in config.get("modules_to_save") or ())
    # With ensure_weight_tying it also copies a head that modules_to_save does not list.
    originals = (unwrapped(t.name) for t in tensors if ".original_module." in t.name)
    copied += tuple(name.replace(".original_module.", ".") for name in originals)
    trained: dict[str, StoredTensor] = {}
    frozen: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if _FACTOR.fullmatch(tensor.name) or _MLX_FACTOR.fullmatch(tensor.name):
            continue
        name = model_name(_WRAPPED.sub("", tensor.name)) or tensor.name
        if wrapped := _WRAPPED.search(tensor.name):
            is_frozen = bool(wrapped["frozen"])
        else:
            is_frozen = name in _TABLES and not unwrapped(tensor.name).endswith(copied)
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
        raise _cannot_merge("it adds tokens, and has no per-layer embeddings for them")
    return replace(spec, vocab_size=rows[HEAD_TENSOR])


def _check_shapes(adapter: Adapter) -> None:
    shapes = expected_shapes(replace(adapter.spec, tie_word_embeddings=False))
    for name, update in adapter.updates.items():
        if shapes.get(name) != update.shape:
            raise _does_not_fit(update.a)
    for name, tensor in adapter.replacements.items():
        if shapes.get(name) != tensor.shape:
            raise _does_not_fit(tensor)


def _does_not_fit(tensor: StoredTensor) -> InputError:
    return InputError(
        f"model.adapter: {tensor.name} does not fit this model. "
        "Set model.id to the model that the adapter was trained on."
    )


def _saved_twice(first: StoredTensor, second: StoredTensor) -> InputError:
    return InputError(
        f"model.adapter holds both {first.name} and {second.name}, which change the same weight, "
        "and either could be meant. Save the adapter again with PEFT's save_pretrained."
    )


def _cannot_merge(reason: str) -> InputError:
    return InputError(
        f"model.adapter cannot be merged: {reason}. "
        "Merge it with PEFT's merge_and_unload(), save the result, and point model.id at that."
    )
