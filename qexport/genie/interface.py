"""The graphs that Genie asks for, and the table of their inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from qexport.model.spec import LORA_STRENGTH, BlockSpec, ModelSpec

LORA_ALPHA = "lora_alpha"


@dataclass(frozen=True)
class Split:
    """A run of blocks that is compiled as one."""

    number: int  # from 1
    count: int
    blocks: tuple[BlockSpec, ...]

    @property
    def label(self) -> str:
        return f"{self.number}_of_{self.count}"


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True)
class Variant:
    """The shapes for which a split has a graph."""

    role: Role
    tokens: int  # a step
    context: int
    # Of a sliding layer's cache. With it, every cache has room for the new tokens, and an index
    # says where they go. Without it, they follow the cache.
    sliding_slots: int | None = None

    def graph_name(self, split: Split) -> str:
        kind = "token" if self.role is Role.DECODE else "prompt"
        return f"{kind}_ar{self.tokens}_cl{self.context}_{split.label}"


def graph_variants(
    spec: ModelSpec, prefill_length: int, contexts: Sequence[int]
) -> tuple[Variant, ...]:
    """With a prefill of one token, the decode graph reads the prompt too."""
    steps = [(Role.PREFILL, prefill_length)] * (prefill_length > 1) + [(Role.DECODE, 1)]
    slots = sliding_slots(spec, prefill_length, max(contexts))
    return tuple(Variant(role, tokens, size, slots) for size in contexts for role, tokens in steps)


def sliding_slots(spec: ModelSpec, prefill_length: int, context: int) -> int | None:
    """None if the window covers the whole context."""
    if not spec.window or spec.window >= context:
        return None
    # Genie keeps the last `window` tokens, and gives each step the first gap that holds it whole.
    # With no such gap it overwrites live tokens in silence. docs/models.md has the measurements.
    spare = min(spec.window + 3 * prefill_length, 6 * prefill_length)
    return min(math.ceil((spec.window + spare) / 32) * 32, context)


@dataclass(frozen=True)
class CacheGroup:
    """The layers whose KV caches Genie keeps alike, and the names of their tensors."""

    prefix: str
    mask: str
    index: str


FULL = CacheGroup("past_", "attention_mask", "cache_index")
SLIDING = CacheGroup("swa_", "swa_attention_mask", "swa_cache_index")


def layer_cache(spec: ModelSpec, variant: Variant, layer: int) -> tuple[CacheGroup, int]:
    """A layer's group, and how many tokens its queries are scored against.

    Genie needs a full-length group. So if every layer slides, the first has a full-length cache
    all the same, and its graph applies the window.
    """
    stands_in = layer == 0 and None not in spec.layer_windows
    if variant.sliding_slots and spec.layer_windows[layer] and not stands_in:
        return SLIDING, variant.sliding_slots
    return FULL, variant.context


def lora_name(layer: int, parameter: str) -> str:
    linear, _, part = parameter.partition(".")
    return LORA_ALPHA if part == LORA_STRENGTH else f"lora_{layer}_{linear}_{part[-1].upper()}"


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    role: str  # one of the block's `inputs` or `outputs`, a LoRA parameter, or "index"
    is_input: bool
    name: str  # by which Genie finds it
    shape: tuple[int, ...]


def block_ports(spec: ModelSpec, split: Split, variant: Variant, block: BlockSpec) -> list[Port]:
    """Those of a block's inputs and outputs that are also its graph's."""
    tokens, layer = variant.tokens, block.layer or 0
    group, columns = layer_cache(spec, variant, layer)
    heads, size = spec.num_key_value_heads, spec.head_dim
    past = columns if variant.sliding_slots else columns - tokens
    hidden = (1, tokens, spec.hidden_size)
    table = (1, 1, tokens, spec.rotary_pairs * len(spec.ropes))
    inputs: dict[str, tuple[str, tuple[int, ...]]] = {
        "input_ids": ("input_ids", (1, tokens)),
        "mask": (group.mask, (1, 1, tokens, columns)),
        "cos": ("position_ids_cos", table),
        "sin": ("position_ids_sin", table),
        "past_key": (f"{group.prefix}key_{layer}_in", (heads, 1, size, past)),
        "past_value": (f"{group.prefix}value_{layer}_in", (heads, 1, past, size)),
    }
    outputs: dict[str, tuple[str, tuple[int, ...]]] = {
        "key": (f"{group.prefix}key_{layer}_out", (heads, 1, size, tokens)),
        "value": (f"{group.prefix}value_{layer}_out", (heads, 1, tokens, size)),
        "logits": ("logits", (1, tokens, spec.vocab_size)),
    }
    more = []
    if block.layer is not None:
        lora = spec.lora_shapes(layer).items()
        more = [Port(name, True, lora_name(layer, name), shape) for name, shape in lora]
        more += [Port("index", True, group.index, (tokens,))] * bool(variant.sliding_slots)
    # Genie joins splits where an output and an input share a name: that of the block it enters.
    if block == split.blocks[0]:
        name = "inputs_embeds" if split.number == 1 else f"hidden_states_{block.index}"
        inputs["hidden"] = (name, hidden)
    if block == split.blocks[-1]:
        outputs["hidden"] = (f"hidden_states_{block.index + 1}", hidden)
    return [
        *(Port(role, True, *inputs[role]) for role in block.inputs if role in inputs),
        *more,
        *(Port(role, False, *outputs[role]) for role in block.outputs if role in outputs),
    ]
