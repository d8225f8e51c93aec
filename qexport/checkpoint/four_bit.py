"""Finds the linears that a checkpoint stores as symmetric 4-bit integers, as the NPU's are.

The tensors' headers decide. A config's `targets` and `ignore` may name modules as another release
of transformers did, and its `quantization_config` may be left over from before a merge.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qexport.checkpoint.layout import expected_shapes
from qexport.checkpoint.names import model_name
from qexport.checkpoint.prequantized import declared_bits
from qexport.checkpoint.tensors import StoredTensor
from qexport.model.spec import ModelSpec

_VALUES_IN_A_WORD = 8
_SMALLEST_GROUP = 16


@dataclass(frozen=True)
class FourBitGrid:
    """Describes a checkpoint in which some of the decoder's linears are on the NPU's 4-bit grid."""

    group_size: int | None  # None is one scale for each output channel
    modules: frozenset[str]  # those linears, by a plain decoder's names

    @property
    def preset(self) -> str:
        return "w4a16-block" if self.group_size else "w4a16"


def four_bit_grid(
    headers: Mapping[str, StoredTensor], spec: ModelSpec, config: Mapping[str, Any]
) -> FourBitGrid | None:
    """Find the 4-bit linears. With several group sizes, their greatest common divisor is used."""
    if not any(name.endswith(".weight_scale") for name in headers):
        return None
    tensors = {model_name(name) or name: tensor for name, tensor in headers.items()}
    unpacked_are_4_bit = declared_bits(config) == {4}  # `with_scales` checks that by their values
    groups, has_groups = {}, False
    for name, shape in expected_shapes(spec).items():
        is_linear = name.startswith("model.layers.") and len(shape) == 2
        if is_linear and (size := _group_size(tensors, name, shape, unpacked_are_4_bit)):
            groups[name.removesuffix(".weight")] = size
            has_groups |= size < shape[1]
    common = math.gcd(*groups.values()) if has_groups else None
    if not groups or (common and common % _SMALLEST_GROUP):
        return None
    return FourBitGrid(common, frozenset(groups))


def _group_size(
    tensors: Mapping[str, StoredTensor],
    weight: str,
    shape: tuple[int, ...],
    unpacked_are_4_bit: bool,
) -> int | None:
    """Give how many inputs share a scale, if a weight is stored as symmetric 4-bit integers."""
    (rows, columns), scale = shape, tensors.get(f"{weight}_scale")
    if packed := tensors.get(f"{weight}_packed"):
        words = math.ceil(columns / _VALUES_IN_A_WORD)
        is_4_bit = (packed.dtype, packed.shape) == ("I32", (rows, words))
    else:
        is_4_bit = unpacked_are_4_bit and weight in tensors and tensors[weight].dtype == "I8"
    # A zero point shifts the grid, and a g_idx scatters a group over the row.
    is_regular = not any(f"{weight}_{part}" in tensors for part in ("zero_point", "g_idx"))
    if not (is_4_bit and is_regular and scale):
        return None
    scale_rows, count = (*scale.shape, 1, 1)[:2]
    return columns // count if scale_rows == rows and count and not columns % count else None
