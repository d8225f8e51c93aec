"""Rotary position embeddings: the frequencies that a model's `config.json` means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qexport.errors import InputError

ROPE_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")
_STILL = 1e30  # a divisor that stops a pair from turning


@dataclass(frozen=True)
class Rope:
    theta: float
    divisors: tuple[float, ...]  # one a pair of channels: how much slower than plain RoPE it turns
    gain: float = 1.0  # on cos and sin; folded into Q and K, so that the tables stay in [-1, 1]
    genie_scaling: Mapping[str, Any] | None = None  # the divisors' name, if both runtimes know it
    max_context: int | None = None  # past this the model switches to other frequencies
    still_pairs: int = 0  # the last ones, which a partial RoPE does not turn

    @property
    def frequencies(self) -> list[float]:
        plain = plain_frequencies(self.theta, len(self.divisors))
        return [frequency / by for frequency, by in zip(plain, self.divisors, strict=True)]

    def widened(self, pairs: int) -> "Rope":
        """Spell a partial RoPE as one over a whole head, the only width that GenieX computes."""
        if not (still := pairs - len(self.divisors)):
            return self
        plain = plain_frequencies(self.theta, pairs)
        turned = (base / own for base, own in zip(plain, self.frequencies, strict=False))
        divisors = (*turned, *[_STILL] * still)
        return replace(self, divisors=divisors, genie_scaling=None, still_pairs=still)


def plain_frequencies(theta: float, pairs: int) -> list[float]:
    return [theta ** (-pair / pairs) for pair in range(pairs)]


def read_rope(parameters: Mapping[str, Any], pairs: int, max_positions: int) -> Rope:
    """Interpret one set of `rope_parameters`, as transformers 5 names them."""
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    theta = float(parameters["rope_theta"])
    original = parameters.get("original_max_position_embeddings") or max_positions
    factor = parameters.get("factor") or max_positions / original
    gain = parameters.get("attention_factor")
    if kind in ("default", "mrope"):  # for text, the three positions of M-RoPE are one
        return Rope(theta, (1.0,) * pairs)
    if kind == "linear":
        return Rope(theta, (factor,) * pairs)
    if kind == "proportional":  # only the first pairs turn, and they are not moved together
        turned = int(parameters.get("partial_rotary_factor", 1) * pairs)
        return Rope(theta, (parameters.get("factor", 1.0),) * turned + (_STILL,) * (pairs - turned))
    if kind == "llama3":
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        turns = [original * f / math.tau for f in plain_frequencies(theta, pairs)]
        scaling = {
            "rope-type": "llama3",
            "factor": factor,
            "low-freq-factor": low,
            "high-freq-factor": high,
            "original-max-position-embeddings": original,
        }
        return Rope(theta, _blend([(high - n) / (high - low) for n in turns], factor), 1.0, scaling)
    if kind == "longrope":
        divisors = tuple(float(by) for by in parameters["short_factor"])
        if len(divisors) != pairs:
            raise ValueError(f"short_factor has {len(divisors)} values, not {pairs}")
        gain = gain or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        return Rope(theta, divisors, gain, max_context=original)
    if kind == "yarn":
        slowed = _yarn_ramp(parameters, theta, pairs, original)
        return Rope(theta, _blend(slowed, factor), gain or _yarn_gain(parameters, factor))
    raise InputError(
        f"RoPE type {kind!r} cannot be expressed in a static graph. "
        f"Use a model whose RoPE type is one of: {', '.join(ROPE_TYPES)}."
    )


def _blend(slowed: Sequence[float], factor: float) -> tuple[float, ...]:
    """Give divisors that move each frequency from itself (0) to `factor` times slower (1)."""
    shares = (min(max(share, 0.0), 1.0) for share in slowed)
    return tuple(1 / (1 - share + share / factor) for share in shares)


def _yarn_ramp(
    parameters: Mapping[str, Any], theta: float, pairs: int, original: int
) -> list[float]:
    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau), theta)

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return [(pair - first) / (last - first or 1e-3) for pair in range(pairs)]


def _yarn_gain(parameters: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    top, bottom = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return float((1 + top * growth) / (1 + bottom * growth)) if top and bottom else 1 + growth
