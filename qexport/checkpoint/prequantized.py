"""Recognizes checkpoints that are stored quantized: FP8, and compressed-tensors' formats.

The tensors decide, since a merged QLoRA has float weights and a leftover `quantization_config`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qexport.checkpoint.leftover_scales import needs_scale
from qexport.checkpoint.tensors import (
    FLOAT_BYTES,
    Scaling,
    StoredTensor,
    read_integers,
    read_sample,
)
from qexport.errors import InputError

_ONE_VALUE_EACH = ("F8_E4M3", "F8_E5M2", "I8")
_PACKED_BITS = (2, 4, 8)
_FLOAT4_BITS = 4
# What GPTQ, AWQ, bitsandbytes, HQQ and MLX store in place of a float weight, or beside one.
_FOREIGN = re.compile(r".*\.(qweight|W_q|scales|SCB|absmax|quant_state\..*)")
# The ranges of a linear's activations, which qexport calibrates itself.
_ACTIVATION_RANGE = re.compile(
    r"(input|output|activation)_(scale|scale_ub|zero_point|global_scale)"
)
_SCALES = ("weight_scale", "weight_scale_inv")
_BESIDE_A_SCALE = ("weight_zero_point", "weight_g_idx", "weight_global_scale", "weight_shape")


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    places = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config", "quantization")
    found = (place.get(key) for place in places for key in keys)
    return next(
        (candidate for candidate in found if candidate and isinstance(candidate, Mapping)), {}
    )


def _weight_schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = (settings.get("config_groups") or {}).values()
    return [
        group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")
    ]


def _refusal(config: Mapping[str, Any], evidence: str) -> InputError:
    method = _settings(config).get("quant_method", "MLX" if "quantization" in config else "unnamed")
    fixes = {
        "bitsandbytes": "Load its base in bf16, merge the LoRA into that, and save the result; or "
        "give the float base as model.id and the LoRA as model.adapter.",
        "MLX": "Write float weights with `mlx_lm.fuse --dequantize`.",
    }
    return InputError(
        f"The checkpoint is already quantized ({method}: {evidence}), and only FP8 and "
        "compressed-tensors weights can be read. "
        + fixes.get(method, "Point model.id at the float model that it was made from.")
    )


def declares_quantization(config: Mapping[str, Any]) -> bool:
    return bool(_settings(config))


def declared_bits(config: Mapping[str, Any]) -> set[object]:
    """Give the widths of weights that a compressed-tensors config lists."""
    return {scheme.get("num_bits") for scheme in _weight_schemes(_settings(config))}


def refuse_foreign_formats(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> None:
    """Refuse a format that cannot be read. This needs only the tensors' names."""
    if foreign := next(filter(_FOREIGN.fullmatch, tensors), None):
        raise _refusal(config, f"it holds {tensors[foreign].name}")


def with_scales(
    tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    """Join each quantized weight and its scales into one tensor, of the float weight's shape."""
    refuse_foreign_formats(tensors, config)
    rest = dict(tensors)
    for name in tensors:
        module, _, part = name.rpartition(".")
        matrices = [
            tensor
            for kind in ("weight_packed", "weight")
            if (tensor := tensors.get(f"{module}.{kind}")) and len(tensor.shape) == 2
        ]
        if _ACTIVATION_RANGE.fullmatch(part) and matrices:
            del rest[name]
        if part not in _SCALES:
            continue
        if not matrices:
            raise _refusal(config, f"{tensors[name].name} scales no matrix")
        scales = [tensors[key] for kind in _SCALES if (key := f"{module}.{kind}") in tensors]
        for first, second in (pair for pair in (matrices, scales) if len(pair) > 1):
            raise InputError(
                f"The checkpoint holds both {first.name} and {second.name}, and either could be "
                "meant. Save the model again, into an empty folder."
            )
        beside = [rest.pop(f"{module}.{kind}", None) for kind in _BESIDE_A_SCALE]
        rest.pop(f"{module}.weight_packed", None)
        rest[f"{module}.weight"] = _scaled(config, matrices[0], rest.pop(name), *beside)
    for name, tensor in rest.items():
        if name.endswith(".weight") and not (tensor.dtype in FLOAT_BYTES or tensor.scaling):
            raise _refusal(config, f"{tensor.name} is {tensor.dtype}, with no scale")
    return rest


def _scaled(
    config: Mapping[str, Any],
    values: StoredTensor,
    scale: StoredTensor,
    zero_point: StoredTensor | None,
    groups: StoredTensor | None,
    divisor: StoredTensor | None,
    shape: StoredTensor | None,
) -> StoredTensor:
    """Describe how a matrix that has a scale becomes floats."""
    settings = _settings(config)
    if settings.get("transform_config"):
        raise _refusal(config, "its transform_config rotates the linears' inputs as they run")
    bits, columns = _layout(values, shape, declared_bits(config))
    if not bits:
        raise _refusal(config, f"{values.name} is packed in an unknown way")
    if values.dtype in FLOAT_BYTES and not needs_scale(values, scale, divisor):
        return values
    if values.dtype == "I8" and declared_bits(config) == {4}:
        _refuse_wider_than_four_bits(values)
    sizes = (values.shape[0], columns)
    scaling = Scaling(bits, _block(sizes, scale, settings), scale, zero_point, groups, divisor)
    return replace(values, shape=sizes, scaling=scaling)


def _refuse_wider_than_four_bits(values: StoredTensor) -> None:
    """Check the config's claim that an I8 tensor holds 4-bit values, which the plan relied on."""
    sample = read_sample(values)
    if sample is not None and not -8 <= sample.min() <= sample.max() <= 7:
        raise InputError(
            f"{values.name} holds 8-bit integers, but config.json's quantization_config has "
            "num_bits: 4. Use the config.json saved with these weights, or set num_bits to 8."
        )


def _layout(
    values: StoredTensor, shape: StoredTensor | None, declared: set[object]
) -> tuple[int | None, int]:
    """Give the bits of one value, or None if that is unknown, and the values in a row."""
    stored = values.shape[1]
    if not values.name.endswith("weight_packed"):
        return (8 if values.dtype in (*_ONE_VALUE_EACH, *FLOAT_BYTES) else None), stored
    if values.dtype == "U8":
        return _FLOAT4_BITS, 2 * stored
    if values.dtype != "I32" or shape is None:
        return None, stored
    columns = read_integers(shape)[-1]
    # An odd width that the config lists may fill as many words as one of these does.
    widths = _PACKED_BITS if declared <= {*_PACKED_BITS} else declared & {*_PACKED_BITS}
    fitting = (b for b in _PACKED_BITS if b in widths and math.ceil(columns * b / 32) == stored)
    return next(fitting, None), columns


def _block(
    shape: tuple[int, int], scale: StoredTensor, settings: Mapping[str, Any]
) -> tuple[int, int]:
    """Find how many rows and columns share a scale. The last block of a side may be short."""
    counts = (*scale.shape, 1, 1)[:2]
    declared = [settings.get("weight_block_size")] + [
        scheme.get("block_structure") or [1, scheme.get("group_size")]
        for scheme in _weight_schemes(settings)
    ]
    even = [
        size // count if size % count == 0 else 0 for size, count in zip(shape, counts, strict=True)
    ]
    # 960 rows with 8 scales may be blocks of 120, or of 128 with a short last one.
    is_plain = all(
        count == 1 or block.bit_count() == 1 for block, count in zip(even, counts, strict=True)
    )
    for block in (*declared, *[even] * is_plain):
        is_whole = isinstance(block, list) and all(isinstance(n, int) and n > 0 for n in block)
        if (
            is_whole
            and tuple(math.ceil(a / b) for a, b in zip(shape, block, strict=False)) == counts
        ):
            return block[0], block[1]
    raise InputError(
        f"{scale.name} has the shape {list(scale.shape)}, which fits no block size in "
        "config.json's quantization_config. Use the config.json saved with these weights."
    )
