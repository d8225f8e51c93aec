"""The graphs that Genie asks for: a split of the model, at one step size and context length."""

from dataclasses import dataclass

WEIGHTS_FILE = "weights.data"  # beside a split's ONNX files, which all refer to it
SIDE_INPUTS = {"mask": "attention_mask", "cos": "position_ids_cos", "sin": "position_ids_sin"}


@dataclass(frozen=True)
class Split:
    """A run of blocks. Block 0 is the embedding, block n + 1 is layer n, the last is the head."""

    number: int  # from 1
    count: int
    start: int
    stop: int

    @property
    def blocks(self) -> range:
        return range(self.start, self.stop)

    @property
    def label(self) -> str:
        return f"{self.number}_of_{self.count}"


@dataclass(frozen=True)
class Variant:
    tokens: int  # a step
    context: int

    def graph_name(self, split: Split) -> str:
        kind = "token" if self.tokens == 1 else "prompt"
        return f"{kind}_ar{self.tokens}_cl{self.context}_{split.label}"


def hidden_name(block: int) -> str:
    """The tensor that enters a block. Genie joins splits where an output and an input share it."""
    return f"hidden_states_{block}"


def cache_name(kind: str, layer: int, direction: str) -> str:
    return f"past_{kind}_{layer}_{direction}"
