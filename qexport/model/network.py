"""Defines a network: an embedding block, layers of sublayers, and one or more head blocks.

A model is a few named networks, such as its decoder and its vision encoder. Each is quantized a
block at a time, and lowered to separate graphs.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, TypeVar

from qexport.model.sublayers.declarations import Axis, Carry, Sublayer, TensorSpec

SublayerT = TypeVar("SublayerT", bound=Sublayer)

DECODER, VISION, EMBEDDER = "decoder", "vision", "embedder"
ADDED_FEATURES, DEEPSTACK_PORT = "added_features", "deepstack_visual_embeds_{layer}"


class BlockKind(StrEnum):
    EMBEDDING = "embedding"  # of tokens, or of an image's patches
    LAYER = "layer"
    HEAD = "head"  # makes an output: the logits, a projector's image features, or a text's vector


@dataclass(frozen=True)
class LayerKind:
    """Holds all that sets one layer's graph apart from another's."""

    sublayers: tuple[Sublayer, ...]
    lora_ranks: tuple[tuple[str, int], ...] = ()  # of the linears that a switchable adapter changes
    side_linears: tuple[str, ...] = ()  # the linears that have one; only calibration can tell
    has_compander: bool = False  # after its last sublayer; only calibration can tell that too
    added_features: int = 0  # the width of the image features that are added after it, if any

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """Give the [outputs, inputs] of each linear."""
        return {
            name: shape for sublayer in self.sublayers for name, shape in sublayer.linears.items()
        }

    @property
    def parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.linears.values())

    @property
    def used_shares(self) -> dict[str, float]:
        """Give the share of each linear that one token uses."""
        return {n: each.stacked.get(n, 1) for each in self.sublayers for n in each.linears}

    @property
    def active_parameters(self) -> int:
        shares = self.used_shares
        return round(sum(shares[n] * rows * columns for n, (rows, columns) in self.linears.items()))

    @cached_property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """List the layer's inputs after the hidden state."""
        declared = [tensor for sublayer in self.sublayers for tensor in sublayer.tensors]
        if self.added_features:
            shape = (1, 1, Axis.TOKENS, self.added_features)
            declared.append(TensorSpec(ADDED_FEATURES, shape, Carry.STEP, DEEPSTACK_PORT))
        return tuple(dict.fromkeys(declared))

    @cached_property
    def carried(self) -> tuple[TensorSpec, ...]:
        """List those that come from the step before, in the order of the layer's outputs."""
        return tuple(tensor for tensor in self.tensors if tensor.carry is not Carry.STEP)

    @property
    def has_state(self) -> bool:
        return any(tensor.is_state for tensor in self.tensors)

    def find(self, kind: type[SublayerT]) -> SublayerT | None:
        return next((sublayer for sublayer in self.sublayers if isinstance(sublayer, kind)), None)

    def owner(self, linear: str) -> Sublayer:
        return next(sublayer for sublayer in self.sublayers if linear in sublayer.linears)


@dataclass(frozen=True, slots=True)
class BlockSpec:
    """A part of a network that is quantized as one."""

    index: int  # in `Network.blocks`
    kind: BlockKind
    layer: int | None = None
    outputs: tuple[str, ...] = field(default=("hidden",), compare=False)
    taps: int | None = None  # the index of the block that it reads, if not the one before it

    @property
    def source(self) -> int:
        """Give the index of the block whose output it reads; -1 is the network's input."""
        return self.index - 1 if self.taps is None else self.taps


class Network:
    """What the code that builds, rounds and lowers layers knows of a network."""

    name: ClassVar[str]

    if TYPE_CHECKING:  # a subclass has each of these as a field or as a property

        @property
        def hidden_size(self) -> int: ...

        @property
        def norm_eps(self) -> float: ...

        @property
        def layer_kinds(self) -> tuple[LayerKind, ...]: ...

        @property
        def blocks(self) -> tuple[BlockSpec, ...]: ...

    @property
    def networks(self) -> dict[str, "Network"]:
        """Give this network, and any others that its model has, by name."""
        return {self.name: self}

    @property
    def layers(self) -> tuple[BlockSpec, ...]:
        return tuple(block for block in self.blocks if block.kind is BlockKind.LAYER)
