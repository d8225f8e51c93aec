"""Moves range from the keys to the queries, so that an 8-bit cache rounds them more finely."""

from torch import Tensor

from qexport.model.checkpoint import scale_heads
from qexport.model.decoder import Weights, float_block
from qexport.model.spec import ModelSpec

_MOST = 16.0


def balance_keys(spec: ModelSpec, layer: int, weights: Weights, hidden: Tensor) -> None:
    """Divide each key channel, and multiply its query's, by one gain measured on `hidden`.

    A score's error is the keys' step times the queries' length, which is least when a channel is
    as large in both. The two channels that RoPE turns into each other share a gain, so the scores
    stay the same at every position.
    """
    block = float_block(spec, layer, weights)
    x, size, pairs = block.attention_norm(hidden), spec.head_dim, spec.rotary_pairs
    one_gain = (
        spec.norm_sizes.get("k_norm") == size == spec.norm_sizes.get("q_norm")
    )  # for all heads
    groups = 1 if one_gain else spec.num_key_value_heads

    def power(heads: Tensor) -> Tensor:
        mean = heads.view(x.shape[2], groups, -1, size).square().mean((0, 2))
        turned = mean[:, : 2 * pairs].view(groups, 2, pairs)
        turned[:] = turned.mean(1, keepdim=True)
        return mean + 0.01 * mean.mean() + 1e-20

    queries, keys = map(power, block.queries_and_keys(x))
    gain = (keys / queries) ** 0.25
    gain *= (keys / gain.square()).mean(1, keepdim=True).sqrt()  # the heads share one encoding
    gain = (gain / gain.median()).clamp_(1 / _MOST, _MOST)
    per_query = gain.repeat_interleave(spec.num_attention_heads // groups, 0)
    scale_heads(weights, spec, "k", 1 / gain)
    scale_heads(weights, spec, "q", gain if one_gain else per_query)
