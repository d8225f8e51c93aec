"""The graphs that Genie asks for, and the table of their inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from qexport.model.spec import BlockSpec, ModelSpec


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

    def graph_name(self, split: Split) -> str:
        kind = "token" if self.role is Role.DECODE else "prompt"
        return f"{kind}_ar{self.tokens}_cl{self.context}_{split.label}"


def graph_variants(prefill_length: int, contexts: Sequence[int]) -> tuple[Variant, ...]:
    """With a prefill of one token, the decode graph reads the prompt too."""
    steps = [(Role.PREFILL, prefill_length)] * (prefill_length > 1) + [(Role.DECODE, 1)]
    return tuple(Variant(role, tokens, context) for context in contexts for role, tokens in steps)


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    role: str  # one of the block's `inputs` or `outputs`
    is_input: bool
    name: str  # by which Genie finds it
    shape: tuple[int, ...]


def block_ports(spec: ModelSpec, split: Split, variant: Variant, block: BlockSpec) -> list[Port]:
    """Those of a block's inputs and outputs that are also its graph's."""
    tokens, context, layer = variant.tokens, variant.context, block.layer
    heads, size, past = spec.num_key_value_heads, spec.head_dim, context - tokens
    hidden = (1, tokens, spec.hidden_size)
    table = (1, 1, tokens, spec.rotary_pairs * len(spec.ropes))
    inputs: dict[str, tuple[str, tuple[int, ...]]] = {
        "input_ids": ("input_ids", (1, tokens)),
        "mask": ("attention_mask", (1, 1, tokens, context)),
        "cos": ("position_ids_cos", table),
        "sin": ("position_ids_sin", table),
        "past_key": (f"past_key_{layer}_in", (heads, 1, size, past)),
        "past_value": (f"past_value_{layer}_in", (heads, 1, past, size)),
    }
    outputs: dict[str, tuple[str, tuple[int, ...]]] = {
        "key": (f"past_key_{layer}_out", (heads, 1, size, tokens)),
        "value": (f"past_value_{layer}_out", (heads, 1, tokens, size)),
        "logits": ("logits", (1, tokens, spec.vocab_size)),
    }
    # Genie joins splits where an output and an input share a name: that of the block it enters.
    if block == split.blocks[0]:
        name = "inputs_embeds" if split.number == 1 else f"hidden_states_{block.index}"
        inputs["hidden"] = (name, hidden)
    if block == split.blocks[-1]:
        outputs["hidden"] = (f"hidden_states_{block.index + 1}", hidden)
    return [
        *(Port(role, True, *inputs[role]) for role in block.inputs if role in inputs),
        *(Port(role, False, *outputs[role]) for role in block.outputs if role in outputs),
    ]
