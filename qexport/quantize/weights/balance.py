"""Equalizes key and value channels, so that one scale per tensor suits an 8-bit KV cache.

Each transform of the keys is inverted in the queries, and each transform of the values in o_proj,
so the attention output is unchanged. The keys' mean is also subtracted. It accounts for about half
of their power, and it only adds a constant to a query's scores, which softmax ignores.

Shapes: T is the number of tokens and D the head dimension.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.modules import Rotary, Weights, by_input, by_output

_MAX_KEY_GAIN = 256.0
# The fraction of the mean key that is subtracted. An attention sink's key is near zero, so it would
# determine the range if the whole mean were subtracted.
_REMOVED_SHARE = 0.75
# A floor on a channel's power, relative to the median channel's, for channels that are zero
# throughout the sample.
_MIN_POWER = 1e-3
# Shrinking the values enlarges o_proj's weights, which then quantize worse. So the values are
# transformed only if their range falls by the first factor, and the other two limit the scaling.
_MIN_RANGE_REDUCTION, _MAX_SHRINK, _MAX_GROWTH = 2.0, 8.0, 2.0
# The factor by which the range may grow when a sink's values are reflected onto one axis.
_MAX_RANGE_GROWTH = 1.25


def mean_keys(attention: Attention, keys: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Compute the offset, [heads, D], to subtract from the keys after RoPE: most of their mean.

    `keys` is [1, T, heads, D], before RoPE. `tables` holds RoPE's cos and sin, each [pairs],
    averaged over all positions. These are near 0 at high frequencies, so only the low-frequency
    channels keep a mean.
    """
    mean = keys.mean((0, 1)) * _REMOVED_SHARE
    if attention.rope_start is None:
        return mean
    pairs = slice(attention.rope_start, attention.rope_start + attention.head_dim // 2)
    rotated: Tensor = Rotary()(mean, *(table[pairs].to(mean) for table in tables))
    return rotated


def key_gains(attention: Attention, queries: Tensor, keys: Tensor, removed: Tensor) -> Tensor:
    """Compute the divisor of each key channel: [heads, D], or [1, D] if the heads share a norm.

    `queries` and `keys` are [1, T, heads, D]. `removed` is the result of `mean_keys`.

    A score's error is proportional to the keys' quantization step times the query's norm, which is
    smallest when each channel has the same magnitude in both:

        gain ~ (E[k^2] / E[q^2]) ^ (1/4)

    This is the scaling of SmoothQuant (Xiao et al., 2023) with alpha = 0.5, applied to RMS values.
    The two channels of a RoPE pair share a gain, so the scores are unchanged at every position.
    """
    size = attention.head_dim
    groups = 1 if attention.qk_norm == "each head" else attention.kv_heads

    def power(squares: Tensor) -> Tensor:
        mean = squares.view(groups, -1, size).mean(1)
        rotated = mean.view(groups, 2, -1)[..., : attention.rotary_pairs]
        rotated[:] = rotated.mean(1, keepdim=True)
        return mean.clamp(min=0) + _MIN_POWER * mean.median().abs() + 1e-20

    # Subtracting s times the mean m reduces the power by (2 s - s^2) m^2.
    key_power = power(keys.square().mean((0, 1)) - (2 / _REMOVED_SHARE - 1) * removed.square())
    gains = (key_power / power(queries.square().mean((0, 1)))) ** 0.25
    gains *= (key_power / gains.square()).mean(1, keepdim=True).sqrt()  # the heads share a scale
    return (gains / gains.median()).clamp_(1 / _MAX_KEY_GAIN, _MAX_KEY_GAIN)


def balance_keys(attention: Attention, weights: Weights, gains: Tensor) -> None:
    """Divide the key channels by `gains`, [kv_heads or 1, D], and multiply the queries by them."""
    attention.scale_heads(weights, "k", 1 / gains)
    if len(gains) > 1:
        gains = gains.repeat_interleave(attention.heads // len(gains), 0)
    attention.scale_heads(weights, "q", gains)


def value_mixing(values: Tensor, sinks: Tensor) -> Tensor | None:
    """Compute a transform, [heads, D, D], of `values`, [heads, T, D], or None if none is needed.

    `sinks` holds the positions of the attention sinks.
    """
    mixing = _equalizing_matrices(values)
    if len(sinks):
        equalized = values if mixing is None else values @ mixing.mT
        reflection = _onto_an_axis(equalized, equalized[:, sinks].mean(1))
        return reflection if mixing is None else reflection @ mixing
    return mixing


def _peaks(x: Tensor) -> Tensor:
    """Return each head's largest magnitude: [heads, T, D] -> [heads, 1, 1]."""
    return x.abs().amax((1, 2), keepdim=True).clamp_(min=1e-20)


def _equalizing_matrices(values: Tensor) -> Tensor | None:
    """Compute matrices, [heads, D, D], that reduce the range of `values`, [heads, T, D].

    With no norm before v_proj, as in OLMo 2, the first token's values are many times the others'
    and lie along one direction. This shrinks that direction, and levels the heads.
    """
    largest_first = values * values.square().sum(-1, keepdim=True)
    direction = torch.linalg.eigh(largest_first.mT @ values).eigenvectors[..., -1:]
    projection = direction @ direction.mT
    along = values @ projection
    shrink = (_peaks(along) / _peaks(values - along)).clamp_(1, _MAX_SHRINK)
    mixing = torch.eye(values.shape[-1], device=values.device) + (1 / shrink - 1) * projection
    left = _peaks(values @ mixing)
    mixing *= (left.median() / left).clamp_(1 / _MAX_SHRINK, _MAX_GROWTH)
    return (
        mixing
        if _peaks(values).max() > _MIN_RANGE_REDUCTION * _peaks(values @ mixing).max()
        else None
    )


def _onto_an_axis(values: Tensor, sink: Tensor) -> Tensor:
    """Compute Householder reflections, [heads, D, D], that map a sink's values onto one axis.

    `values` is [heads, T, D] and `sink` is [heads, D]. After a norm, a sink's values are small and
    constant, and they receive most of the attention, so they cause most of the cache's error. The
    reflection makes all their channels but one zero, which is quantized exactly. A head gets the
    identity if the reflection would widen the range too much.
    """
    identity = torch.eye(values.shape[-1], device=values.device)
    normal = normalize(normalize(sink, dim=1) - identity[0], dim=1)[..., None]
    reflection = identity - 2 * normal @ normal.mT
    return reflection.where(
        _peaks(values @ reflection) <= _MAX_RANGE_GROWTH * _peaks(values).max(), identity
    )


def balance_values(weights: Weights, mixing: Tensor) -> None:
    """Fold `mixing`, [heads, D, D], into v_proj and its inverse into o_proj, in place."""
    (heads, size, _), inverse = mixing.shape, torch.linalg.inv(mixing)
    for name in by_output(weights, "v_proj"):
        weights[name] = (mixing @ weights[name].reshape(heads, size, -1)).view_as(weights[name])
    for name in by_input(weights, "o_proj"):
        columns = weights[name].unflatten(1, (heads, -1, size))
        weights[name] = torch.einsum("rhgd,hde->rhge", columns, inverse).flatten(1)
