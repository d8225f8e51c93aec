"""Describes an embedding model: a body of layers, and the pooler that makes one vector of a text.

The body is an encoder such as BERT (Devlin et al., 2019), or a decoder without its LM head.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

from qexport.errors import InputError
from qexport.model.dialects import size
from qexport.model.network import EMBEDDER, BlockKind, BlockSpec, LayerKind, Network
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.encoder_attention import EncoderAttention
from qexport.model.sublayers.encoder_mlp import EncoderMlp

# For each family of encoders, whether its positions start after the padding token's id.
ENCODERS = {"bert": False, "roberta": True, "xlm-roberta": True, "camembert": True}
ENCODER_LINEARS = {
    "q_proj": "attention.self.query",
    "k_proj": "attention.self.key",
    "v_proj": "attention.self.value",
    "o_proj": "attention.output.dense",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}
_REQUIRED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
}


@dataclass(frozen=True)
class EncoderSpec(Network):
    """A post-norm encoder. Each of its norms is taken as the start of the next sublayer."""

    name = EMBEDDER

    model_type: str
    vocab_size: int
    hidden_size: int
    inner_size: int
    depth: int
    heads: int
    norm_eps: float
    stored_positions: int
    first_position: int  # the row of the position table that a text's first token takes
    token_types: int

    @property
    def max_position_embeddings(self) -> int:
        return self.stored_positions - self.first_position

    @cached_property
    def blocks(self) -> tuple[BlockSpec, ...]:
        layers = (BlockSpec(n + 1, BlockKind.LAYER, n) for n in range(self.depth))
        return BlockSpec(0, BlockKind.EMBEDDING), *layers, BlockSpec(self.depth + 1, BlockKind.HEAD)

    @cached_property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        shared: dict[str, Any] = {"hidden_size": self.hidden_size, "has_out_norm": False}
        shared |= dict.fromkeys(("has_norm", "layer_norms", "is_post_norm"), True)
        attention = EncoderAttention(
            **shared, biases=("q_proj", "o_proj"), heads=self.heads, takes_mask=True
        )
        mlp = EncoderMlp(**shared, biases=("fc1", "fc2"), inner_size=self.inner_size, gated=False)
        return (LayerKind((attention, mlp)),) * self.depth

    def module_name(self, layer: int, linear: str) -> str:
        return f"encoder.layer.{layer}.{ENCODER_LINEARS[linear]}"


@dataclass(frozen=True)
class Dense:
    """A linear after the pooling."""

    folder: str  # of its weights, within the model's
    inputs: int
    outputs: int
    has_bias: bool
    has_tanh: bool


@dataclass(frozen=True)
class Pooling:
    mode: Literal["mean", "cls", "lasttoken"]
    dense: tuple[Dense, ...]
    normalizes: bool


@dataclass(frozen=True)
class EmbedderSpec(Network):
    """The body's blocks, with the pooler in the place of any LM head."""

    name = EMBEDDER

    body: EncoderSpec | ModelSpec
    pooling: Pooling
    length: int  # the most tokens of a text, which is what every text costs on the device

    def as_key(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def hidden_size(self) -> int:
        return self.body.hidden_size

    @property
    def vocab_size(self) -> int:
        return self.body.vocab_size

    @property
    def norm_eps(self) -> float:
        return self.body.norm_eps

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        return self.body.layer_kinds

    @cached_property
    def blocks(self) -> tuple[BlockSpec, ...]:
        *body, head = self.body.blocks
        return *body, BlockSpec(head.index, BlockKind.HEAD)

    @property
    def vector_size(self) -> int:
        return self.pooling.dense[-1].outputs if self.pooling.dense else self.hidden_size

    @property
    def products(self) -> int:
        """Count the multiplications for one text."""
        attended = (kind.linears["o_proj"][1] for kind in self.layer_kinds)
        linears = sum(kind.parameters for kind in self.layer_kinds)
        return self.length * (linears + 2 * self.length * sum(attended))


def read_encoder(config: Mapping[str, Any]) -> EncoderSpec:
    kind = config["model_type"]
    try:
        for key, allowed in _REQUIRED.items():
            if config.get(key, allowed[0]) not in allowed:
                raise ValueError(f"{key} is {config[key]!r}")
        keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
        vocabulary, hidden, inner, depth = (size(config, key) for key in keys)
        if hidden % (heads := size(config, "num_attention_heads")):
            raise ValueError("its heads do not divide its hidden size")
        return EncoderSpec(
            kind,
            vocabulary,
            hidden,
            inner,
            depth,
            heads,
            norm_eps=float(config.get("layer_norm_eps", 1e-12)),
            stored_positions=size(config, "max_position_embeddings"),
            first_position=int(config.get("pad_token_id", 1)) + 1 if ENCODERS[kind] else 0,
            token_types=int(config.get("type_vocab_size", 2)),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"This {kind} model is not supported: {error}. Use the config.json that was saved "
            "with it, or another model."
        ) from None
