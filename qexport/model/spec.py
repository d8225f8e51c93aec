"""Defines ModelSpec: all that the static decoder needs to know of a model."""

from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeVar

from qexport.errors import InputError
from qexport.model.families import FAMILIES, Family
from qexport.model.rope import Rope
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import Axis, Carry, Sublayer, TensorSpec
from qexport.model.tiling import Tiling
from qexport.model.tower import TowerSpec

SublayerT = TypeVar("SublayerT", bound=Sublayer)

HEAD = "lm_head"
LORA_STRENGTH = "lora_strength"
ADDED_FEATURES, DEEPSTACK_PORT = "added_features", "deepstack_visual_embeds_{layer}"


class BlockKind(StrEnum):
    EMBEDDING = "embedding"
    LAYER = "layer"
    HEAD = "head"


@dataclass(frozen=True)
class LayerKind:
    """Holds all that sets one layer's graph apart from another's."""

    sublayers: tuple[Sublayer, ...]
    lora_ranks: tuple[tuple[str, int], ...] = ()  # of the linears that a switchable adapter changes
    side_linears: tuple[str, ...] = ()  # the linears that have one; only calibration can tell
    has_compander: bool = False  # after its last sublayer; only calibration can tell that too
    added_features: int = 0  # the width of a tower's rows that are added after it, if any are

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """Give the [outputs, inputs] of each linear."""
        return {name: shape for own in self.sublayers for name, shape in own.linears.items()}

    @property
    def parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.linears.values())

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """List the layer's inputs after the hidden state."""
        declared = [tensor for own in self.sublayers for tensor in own.tensors]
        if self.added_features:
            shape = (1, 1, Axis.TOKENS, self.added_features)
            declared.append(TensorSpec(ADDED_FEATURES, shape, Carry.STEP, DEEPSTACK_PORT))
        return tuple(dict.fromkeys(declared))

    @property
    def carried(self) -> tuple[TensorSpec, ...]:
        """List those that come from the step before, in the order of the layer's outputs."""
        return tuple(tensor for tensor in self.tensors if tensor.carry is not Carry.STEP)

    @property
    def has_state(self) -> bool:
        return any(tensor.is_state for tensor in self.tensors)

    def find(self, kind: type[SublayerT]) -> SublayerT | None:
        return next((own for own in self.sublayers if isinstance(own, kind)), None)

    def owner(self, linear: str) -> Sublayer:
        return next(own for own in self.sublayers if linear in own.linears)


@dataclass(frozen=True, slots=True)
class BlockSpec:
    """A part of the model that is quantized as one: the embedding, a decoder layer or the head."""

    index: int  # in `ModelSpec.blocks`
    kind: BlockKind
    layer: int | None = None
    outputs: tuple[str, ...] = field(default=("hidden",), compare=False)


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of the widest MLP
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    tie_word_embeddings: bool
    sliding_windows: tuple[int | None, ...]  # how far back each layer attends; None is all the way
    ropes: tuple[Rope, ...]
    layer_kinds: tuple[LayerKind, ...]
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    logit_cap: float | None  # a logit x becomes cap * tanh(x / cap)
    token_input_size: int = 0  # of a layer's part of the per-layer table
    query_gain_from: int | None = None  # a position past which our graphs would lack that gain
    tower: TowerSpec | None = None
    multimodal_type: str | None = None  # the checkpoint's model_type, if this is its text model

    def as_key(self) -> dict[str, Any]:
        """Describe the model for a key of the cache."""
        return asdict(self)

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @cached_property
    def blocks(self) -> tuple[BlockSpec, ...]:
        """List the blocks in the order in which they run."""
        layers = [
            BlockSpec(n + 1, BlockKind.LAYER, n, ("hidden", *(own.output for own in kind.carried)))
            for n, kind in enumerate(self.layer_kinds)
        ]
        head = BlockSpec(len(layers) + 1, BlockKind.HEAD, outputs=("logits",))
        return BlockSpec(0, BlockKind.EMBEDDING), *layers, head

    @property
    def layers(self) -> tuple[BlockSpec, ...]:
        return tuple(block for block in self.blocks if block.kind is BlockKind.LAYER)

    @cached_property
    def has_state(self) -> bool:
        """Tell whether any layer sums up the past in a state, and not in a KV cache."""
        return any(kind.has_state for kind in set(self.layer_kinds))

    @cached_property
    def kv_source_layers(self) -> frozenset[int]:
        """Give the layers whose KV caches later layers read."""
        tensors = (tensor for kind in set(self.layer_kinds) for tensor in kind.tensors)
        return frozenset(
            tensor.kv_source_layer for tensor in tensors if tensor.kv_source_layer is not None
        )

    @cached_property
    def head_dims(self) -> set[int]:
        return {own.head_dim for kind in set(self.layer_kinds) if (own := kind.find(Attention))}

    @property
    def tiling(self) -> Tiling | None:
        return self.tower.tiling if self.tower else None

    @property
    def token_table_width(self) -> int:
        return self.num_hidden_layers * self.token_input_size

    def token_columns(self, layer: int) -> slice:
        """Give a layer's part of the per-layer table."""
        return slice(layer * self.token_input_size, (layer + 1) * self.token_input_size)

    @property
    def needs_float16(self) -> bool:
        return any(tensor.float16 for kind in set(self.layer_kinds) for tensor in kind.tensors)

    @property
    def context_limits(self) -> dict[str, int]:
        """Give the longest contexts that one static graph gets right, by their reasons."""
        limits = {
            "the model's max_position_embeddings": self.max_position_embeddings,
            "the length at which longrope switches its frequencies": self.ropes[0].max_context,
            "the length at which the model begins to amplify its queries": self.query_gain_from,
        }
        return {reason: limit for reason, limit in limits.items() if limit}

    @property
    def sliding_window(self) -> int | None:
        """Give the window of the sliding layers, if there are any."""
        return max(filter(None, self.sliding_windows), default=None)

    def with_tower(self, tower: TowerSpec) -> "ModelSpec":
        added = range(len(tower.tapped_layers))
        kinds = tuple(
            replace(kind, added_features=self.hidden_size * (layer in added))
            for layer, kind in enumerate(self.layer_kinds)
        )
        if len(added) > len(kinds) or (
            tower.sections and sum(tower.sections) != self.head_dim // 2
        ):
            raise InputError(
                "The model's config.json has an mrope_section or deepstack_visual_indexes that "
                "does not fit its text model. Save the model again with transformers."
            )
        return replace(self, tower=tower, layer_kinds=kinds)

    def lora_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Give the shapes of a layer's parameters that the applied adapter sets."""
        shapes: dict[str, tuple[int, ...]] = {}
        for linear, rank in self.layer_kinds[layer].lora_ranks:
            rows, columns = self.layer_kinds[layer].linears[linear]
            shapes[f"{linear}.lora_a"] = (1, 1, columns, rank)
            shapes[f"{linear}.lora_b"] = (1, 1, rank, rows)
            shapes[f"{linear}.{LORA_STRENGTH}"] = (1,)
        return shapes

    def module_name(self, layer: int, linear: str) -> str:
        """Give Hugging Face's name for a linear."""
        module = self.layer_kinds[layer].owner(linear).module
        return ".".join(filter(None, [f"model.layers.{layer}", module, linear]))

    @property
    def layer_parameters(self) -> int:
        """Count the weights of the largest layer."""
        return max(kind.parameters for kind in set(self.layer_kinds))
