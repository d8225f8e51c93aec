"""Evens out keys and values, so that the one scale of an 8-bit cache rounds them all finely.

What is taken from the keys is given to the queries, and what is taken from the values to o_proj,
so attention computes the same. The keys also lose their mean, which is about half of their power
and adds the same to all of a query's scores.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.modules import Rotary, Weights, by_input, by_output

_MOST_KEY_GAIN = 256.0
# Of the mean key. A sink's key is near zero, so without all of the mean it would set the range.
_REMOVED_SHARE = 0.75
_LEAST_POWER = 1e-3  # of the median channel's, so that one which the sample left silent is no issue
# o_proj's weights grow as the values shrink, and then round worse. So the values are left alone
# unless their range falls by this factor, and no part of them moves by more than the other two.
_WORTHWHILE, _MOST_SHRINK, _MOST_GROWTH = 2.0, 8.0, 2.0
_WIDER = 1.25  # how far a range may grow for the sake of a sink's values


def mean_keys(attention: Attention, keys: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Find what to subtract from each head's keys after RoPE, [heads, D]: most of their mean.

    `keys` are those before RoPE, [1, T, heads, D]. `tables` are the means of its cos and sin over
    all positions. They are near 0 for the channels that turn quickly, so only slow ones
    keep a mean.
    """
    mean = keys.mean((0, 1)) * _REMOVED_SHARE
    if attention.rope_start is None:
        return mean
    pairs = slice(attention.rope_start, attention.rope_start + attention.head_dim // 2)
    turned: Tensor = Rotary()(mean, *(table[pairs].to(mean) for table in tables))
    return turned


def key_gains(attention: Attention, queries: Tensor, keys: Tensor, removed: Tensor) -> Tensor:
    """Find the keys' gains: [heads, D], or [1, D] where they share a norm.

    `queries` and `keys` are [1, T, heads, D]. `removed` is the mean that the keys will lose.

    A score's error is the keys' step times the queries' length, which is least when a channel is
    as large in both. The two channels that RoPE turns into each other share a gain, so the scores
    stay the same at every position.
    """
    size = attention.head_dim
    groups = 1 if attention.qk_norm == "each head" else attention.kv_heads

    def power(squares: Tensor) -> Tensor:
        mean = squares.view(groups, -1, size).mean(1)
        turned = mean.view(groups, 2, -1)[..., : attention.rotary_pairs]
        turned[:] = turned.mean(1, keepdim=True)
        return mean.clamp(min=0) + _LEAST_POWER * mean.median().abs() + 1e-20

    # Subtracting s times a mean m takes (2 s - s^2) m^2 from the power.
    key_power = power(keys.square().mean((0, 1)) - (2 / _REMOVED_SHARE - 1) * removed.square())
    gains = (key_power / power(queries.square().mean((0, 1)))) ** 0.25
    gains *= (key_power / gains.square()).mean(1, keepdim=True).sqrt()  # the heads share a scale
    return (gains / gains.median()).clamp_(1 / _MOST_KEY_GAIN, _MOST_KEY_GAIN)


def balance_keys(attention: Attention, weights: Weights, gains: Tensor) -> None:
    """Divide each key channel by its gain, and multiply its queries' by it."""
    attention.scale_heads(weights, "k", 1 / gains)
    if len(gains) > 1:
        gains = gains.repeat_interleave(attention.heads // len(gains), 0)
    attention.scale_heads(weights, "q", gains)


def value_mixing(values: Tensor, sinks: Tensor) -> Tensor | None:
    """Find a [D, D] matrix for each head of `values`, [heads, T, D]; None if they need none.

    `sinks` are the tokens that are attention sinks.
    """
    mixing = _levelling(values)
    if len(sinks):
        levelled = values if mixing is None else values @ mixing.mT
        mirror = _onto_an_axis(levelled, levelled[:, sinks].mean(1))
        return mirror if mixing is None else mirror @ mixing
    return mixing


def _peaks(x: Tensor) -> Tensor:
    return x.abs().amax((1, 2), keepdim=True).clamp_(min=1e-20)


def _levelling(values: Tensor) -> Tensor | None:
    """Find a matrix that levels the values.

    With no norm before v_proj, as in OLMo 2, the first token's values are many times the others'
    and lie along one direction. This shrinks that direction, and levels the heads.
    """
    largest_first = values * values.square().sum(-1, keepdim=True)
    direction = torch.linalg.eigh(largest_first.mT @ values).eigenvectors[..., -1:]
    projection = direction @ direction.mT
    along = values @ projection
    shrink = (_peaks(along) / _peaks(values - along)).clamp_(1, _MOST_SHRINK)
    mixing = torch.eye(values.shape[-1], device=values.device) + (1 / shrink - 1) * projection
    left = _peaks(values @ mixing)
    mixing *= (left.median() / left).clamp_(1 / _MOST_SHRINK, _MOST_GROWTH)
    return mixing if _peaks(values).max() > _WORTHWHILE * _peaks(values @ mixing).max() else None


def _onto_an_axis(values: Tensor, sink: Tensor) -> Tensor:
    """Find the reflection that turns a sink's values onto one axis.

    Behind a norm, a sink's values are small and always the same, and most attention goes to them:
    so their rounding is most of the cache's error. This reflection leaves all their channels but
    one at zero, which rounds exactly. A head whose range that would widen is left alone.
    """
    identity = torch.eye(values.shape[-1], device=values.device)
    normal = normalize(normalize(sink, dim=1) - identity[0], dim=1)[..., None]
    mirror = identity - 2 * normal @ normal.mT
    return mirror.where(_peaks(values @ mirror) <= _WIDER * _peaks(values).max(), identity)


def balance_values(weights: Weights, mixing: Tensor) -> None:
    (heads, size, _), undoing = mixing.shape, torch.linalg.inv(mixing)
    for name in by_output(weights, "v_proj"):
        weights[name] = (mixing @ weights[name].reshape(heads, size, -1)).view_as(weights[name])
    for name in by_input(weights, "o_proj"):
        columns = weights[name].unflatten(1, (heads, -1, size))
        weights[name] = torch.einsum("rhgd,hde->rhge", columns, undoing).flatten(1)
