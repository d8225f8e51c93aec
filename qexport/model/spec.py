"""`config.json` to a ModelSpec: all that the static decoder needs to know about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qexport.errors import InputError
from qexport.model.rope import Rope, read_rope

ATTENTION_LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_LINEARS = ("gate_proj", "up_proj", "down_proj")
LINEARS = ATTENTION_LINEARS + MLP_LINEARS
HEAD = "lm_head"

_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
_QUANTIZATION_KEYS = ("quantization_config", "quantization")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_UNSUPPORTED_KEYS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


@dataclass(frozen=True)
class Family:
    """What a `model_type` means, beyond the keys of its `config.json`."""

    sizes: tuple[int, ...]  # transformers' defaults for _SIZE_KEYS, which a text_config leaves out
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys the file leaves out
    biases: tuple[str, ...] = ()
    qk_norm: bool = False
    fused: bool = False  # qkv_proj and gate_up_proj
    sandwich: bool = False  # a norm after attention and the MLP too; gains stored minus one
    kv_bits: int = 8


_SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
_QWEN = {"use_sliding_window": False, "max_position_embeddings": 32768, "max_window_layers": 28}

FAMILIES = {
    "llama": Family((32000, 4096, 11008, 32, 32)),
    "mistral": Family(
        (32000, 4096, 14336, 32, 32),
        {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    ),
    # The biases of Q and K make keys too wide for 8 bits.
    "qwen2": Family(
        (151936, 4096, 22016, 32, 32), _QWEN, biases=("q_proj", "k_proj", "v_proj"), kv_bits=16
    ),
    "qwen3": Family((151936, 4096, 22016, 32, 32), _QWEN | {"head_dim": 128}, qk_norm=True),
    "phi3": Family(
        (32064, 3072, 8192, 32, 32),
        {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
        },
        fused=True,
    ),
    "granite": Family((32000, 4096, 11008, 32, 32), {"attention_multiplier": 1.0}),
    "smollm3": Family(
        (128256, 2048, 11008, 36, 16),
        {
            "rope_theta": 2e6,
            "max_position_embeddings": 32768,
            "no_rope_layer_interval": 4,
            "num_key_value_heads": 4,
            "use_sliding_window": False,
            "tie_word_embeddings": True,
        },
    ),
    "gemma3_text": Family(
        (262208, 2304, 9216, 26, 8),
        {
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "num_key_value_heads": 4,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": True,
        },
        qk_norm=True,
        sandwich=True,
    ),
}


# The family of a multimodal model's text_config that names none.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "idefics2": "mistral",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "smolvlm": "llama",
}
_TIED_BY_DEFAULT = ("gemma3", "internvl", "mistral3")


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    hidden_act: str
    rms_norm_eps: float
    max_position_embeddings: int
    tie_word_embeddings: bool
    layer_windows: tuple[int | None, ...]  # how far back each layer attends; None is all the way
    biases: frozenset[str]
    ropes: tuple[Rope, ...]
    layer_ropes: tuple[int | None, ...]  # an index into `ropes`: the only way that graphs differ
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    multimodal_type: str | None = None  # the checkpoint's model_type, if this is its text model

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def context_limits(self) -> dict[str, int]:
        """The longest contexts that one static graph gets right, by their reasons."""
        limits = {
            "the model's max_position_embeddings": self.max_position_embeddings,
            "the model's sliding window, and Genie gives all layers one mask": min(
                filter(None, self.layer_windows), default=None
            ),
            "the length at which longrope switches its frequencies": self.ropes[0].max_context,
        }
        return {reason: limit for reason, limit in limits.items() if limit}

    @property
    def rotary_pairs(self) -> int:
        return len(self.ropes[0].divisors)

    @property
    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of each linear in a layer."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        return {
            "q_proj": (queries, hidden),
            "k_proj": (keys, hidden),
            "v_proj": (keys, hidden),
            "o_proj": (hidden, queries),
            "gate_proj": (inner, hidden),
            "up_proj": (inner, hidden),
            "down_proj": (hidden, inner),
        }

    @property
    def layer_parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.linear_shapes.values())


def module_name(layer: int, linear: str) -> str:
    """Hugging Face's name for a linear."""
    return f"model.layers.{layer}.{'mlp' if linear in MLP_LINEARS else 'self_attn'}.{linear}"


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    """Read a `config.json` of transformers 4 or 5; refuse by name what cannot be expressed."""
    try:
        text = text_config(config)
        _refuse_unsupported(text)
        spec = _read_spec(_DEFAULTS | dict(FAMILIES[text["model_type"]].defaults) | dict(text))
        return spec if text is config else replace(spec, multimodal_type=config["model_type"])
    except KeyError as error:
        fault = f"lacks the key {error}"
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        fault = f"has a wrong value ({error})"
    raise InputError(f"The model's config.json {fault}. Save the model again with transformers.")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The text model's part of a multimodal `config.json`; any other as it is."""
    kind = config["model_type"]
    if kind in FAMILIES or not isinstance(config.get("text_config"), dict):
        return config
    text = {"model_type": _TEXT_TYPES.get(kind, kind), **config["text_config"]}
    if family := FAMILIES.get(text["model_type"]):
        text = dict(zip(_SIZE_KEYS, family.sizes, strict=True)) | text
    # transformers 4 ties the head by the inner key, and 5 by the outer one. A head that the
    # checkpoint stores is used either way.
    if config.get("tie_word_embeddings", kind in _TIED_BY_DEFAULT):
        text["tie_word_embeddings"] = True
    return text | {key: config[key] for key in _QUANTIZATION_KEYS if config.get(key)}


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    kind = config["model_type"]
    if any(config.get(key) for key in _QUANTIZATION_KEYS):
        method = (config.get("quantization_config") or {}).get("quant_method", "unnamed method")
        raise InputError(
            f"The checkpoint is already quantized ({method}: see quantization_config in its "
            "config.json). Point model.id at the float model that it was made from."
        )
    if any((config.get(key) or 0) > 1 for key in _EXPERT_KEYS):
        raise InputError(
            f"{kind} is a mixture of experts, which a static graph cannot express. "
            "Point model.id at a dense model."
        )
    if kind not in FAMILIES:
        raise InputError(
            f"The architecture {kind!r} (model_type in config.json) is not supported. "
            f"Point model.id at one of: {', '.join(FAMILIES)}."
        )
    for key in _UNSUPPORTED_KEYS:
        if config.get(key):
            raise InputError(f"config.json sets {key}, which is not supported. Use another model.")


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = config[key] if default is None else config.get(key) or default
    limit = 1024 if key == "num_hidden_layers" else 1 << 24
    if type(value) is not int or not 0 < value <= limit:
        raise ValueError(f"{key} is {value!r}, not a whole number from 1 to {limit}")
    return value


def _read_spec(config: Mapping[str, Any]) -> ModelSpec:
    family = FAMILIES[config["model_type"]]
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    head_dim = _size(config, "head_dim", hidden // heads)
    kv_heads = _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    activation = config["hidden_activation" if family.post_norms else "hidden_act"]
    if activation not in _ACTIVATIONS:
        raise InputError(
            f"The activation {activation!r} is not supported. "
            f"Use a model with one of: {', '.join(_ACTIVATIONS)}."
        )
    layers = _size(config, "num_hidden_layers")
    sliding = _sliding_layers(config, layers)
    ropes, layer_ropes = _read_ropes(config, head_dim, sliding)
    score_divisor = config["query_pre_attn_scalar"] if family.post_norms else head_dim
    multipliers = config if config["model_type"] == "granite" else {}
    return ModelSpec(
        model_type=config["model_type"],
        vocab_size=_size(config, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=_size(config, "intermediate_size"),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        hidden_act=activation,
        rms_norm_eps=float(config["rms_norm_eps"]),
        max_position_embeddings=int(config["max_position_embeddings"]),
        tie_word_embeddings=bool(config["tie_word_embeddings"]),
        layer_windows=tuple(config.get("sliding_window") if slides else None for slides in sliding),
        biases=frozenset(
            family.biases
            + (ATTENTION_LINEARS if config.get("attention_bias") and not family.biases else ())
            + (MLP_LINEARS if config.get("mlp_bias") else ())
        ),
        ropes=ropes,
        layer_ropes=layer_ropes,
        embedding_multiplier=float(
            multipliers.get("embedding_multiplier", hidden**0.5 if family.post_norms else 1)
        ),
        attention_multiplier=float(multipliers.get("attention_multiplier", score_divisor**-0.5)),
        residual_multiplier=float(multipliers.get("residual_multiplier", 1)),
        logits_scaling=float(multipliers.get("logits_scaling", 1)),
    )


def _sliding_layers(config: Mapping[str, Any], layers: int) -> list[bool]:
    if config.get("layer_types"):
        return [config["layer_types"][layer] == "sliding_attention" for layer in range(layers)]
    if config["model_type"] == "gemma3_text":
        return [(layer + 1) % config["sliding_window_pattern"] != 0 for layer in range(layers)]
    used = bool(config.get("sliding_window") and config.get("use_sliding_window", True))
    return [used and layer >= config.get("max_window_layers", 0) for layer in range(layers)]


def _read_ropes(
    config: Mapping[str, Any], head_dim: int, sliding: list[bool]
) -> tuple[tuple[Rope, ...], tuple[int | None, ...]]:
    def rope(parameters: Mapping[str, Any] | None, theta_key: str) -> Rope:
        merged = {"rope_theta": config[theta_key], **(parameters or {})}
        if original := config.get("original_max_position_embeddings"):
            merged["original_max_position_embeddings"] = original
        share = merged.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
        if config["model_type"] != "phi3":
            share = 1  # transformers turns whole heads in every other family
        elif merged.get("rope_type", merged.get("type")) in ("su", "yarn"):
            merged["rope_type"] = "longrope"  # its earlier names in Phi-3's files
        return read_rope(merged, int(head_dim * share) // 2, config["max_position_embeddings"])

    given = config.get("rope_parameters") or {}
    if config["model_type"] == "gemma3_text":
        full = rope(config.get("rope_scaling") or given.get("full_attention"), "rope_theta")
        local = rope(given.get("sliding_attention"), "rope_local_base_freq")
        return (full, local), tuple(int(slides) for slides in sliding)
    turned = [True] * len(sliding)
    if config["model_type"] == "smollm3":
        # Despite its name, no_rope_layers holds a 1 for each layer that has RoPE.
        listed, interval = config.get("no_rope_layers"), config["no_rope_layer_interval"]
        turned = [bool(listed[n] if listed else (n + 1) % interval) for n in range(len(sliding))]
    only = rope(config.get("rope_scaling") or given, "rope_theta")
    return (only,), tuple(0 if has_rope else None for has_rope in turned)
