"""Defines ModelSpec: all that the static decoder needs to know of a model."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from qexport.errors import InputError
from qexport.model.families import FAMILIES, Family
from qexport.model.network import DECODER, BlockKind, BlockSpec, LayerKind, Network
from qexport.model.rope import Rope
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.experts import Experts
from qexport.model.tiling import Tiling
from qexport.model.vision import VisionSpec

HEAD = "lm_head"
LORA_STRENGTH = "lora_strength"


@dataclass(frozen=True)
class ModelSpec(Network):
    """The decoder's network, and the other networks of its model."""

    name = DECODER

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of the widest MLP, or of a token's experts together
    num_hidden_layers: int
    num_attention_heads: int  # the most that a layer has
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
    vision: VisionSpec | None = None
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
            BlockSpec(n + 1, BlockKind.LAYER, n, ("hidden", *(t.output for t in kind.carried)))
            for n, kind in enumerate(self.layer_kinds)
        ]
        head = BlockSpec(len(layers) + 1, BlockKind.HEAD, outputs=("logits",))
        return BlockSpec(0, BlockKind.EMBEDDING), *layers, head

    @property
    def networks(self) -> dict[str, Network]:
        return {network.name: network for network in (self, self.vision) if network}

    @property
    def norm_eps(self) -> float:
        return self.rms_norm_eps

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
        return {
            attention.head_dim
            for kind in set(self.layer_kinds)
            if (attention := kind.find(Attention))
        }

    @property
    def tiling(self) -> Tiling | None:
        return self.vision.tiling if self.vision else None

    @property
    def token_table_width(self) -> int:
        return self.num_hidden_layers * self.token_input_size

    def token_columns(self, layer: int) -> slice:
        """Give a layer's part of the per-layer table."""
        return slice(layer * self.token_input_size, (layer + 1) * self.token_input_size)

    @property
    def has_float16_state(self) -> bool:
        return any(tensor.float16 for kind in set(self.layer_kinds) for tensor in kind.tensors)

    @property
    def needs_float16(self) -> str | None:
        """Say what the NPU computes in float16, if anything."""
        if self.has_float16_state:
            return f"a {self.model_type} model keeps its recurrent states"
        return f"a {self.model_type} model chooses its experts" if self.experts else None

    @cached_property
    def experts(self) -> Experts | None:
        """Give the mixture of experts, which is the same in all layers that have one."""
        return next(filter(None, (kind.find(Experts) for kind in self.layer_kinds)), None)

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

    def with_vision_encoder(self, vision: VisionSpec) -> "ModelSpec":
        added = range(len(vision.tapped_layers))
        kinds = tuple(
            replace(kind, added_features=self.hidden_size * (layer in added))
            for layer, kind in enumerate(self.layer_kinds)
        )
        if len(added) > len(kinds) or (
            vision.sections and sum(vision.sections) != self.head_dim // 2
        ):
            raise InputError(
                "The model's config.json has an mrope_section or deepstack_visual_indexes that "
                "does not fit its text model. Save the model again with transformers."
            )
        return replace(self, vision=vision, layer_kinds=kinds)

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
