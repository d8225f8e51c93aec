"""The supported architectures. Each is a row of independent traits, whose defaults are Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal

from qexport.model import dialects, mixtures
from qexport.model.dialects import Config
from qexport.model.sublayers import short_conv
from qexport.model.sublayers.attention import GATE
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.delta_net import DeltaNet
from qexport.model.sublayers.experts import ROUTER, Experts

SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
COMMON_DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}

# The static decoder's name for each norm, and the checkpoint's.
_PRE_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_POST_NORMS = {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
_SANDWICH_NORMS = _PRE_NORMS | {"mlp_norm": "pre_feedforward_layernorm"} | _POST_NORMS
_QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}

_QKV = ("q_proj", "k_proj", "v_proj")
_FUSED_QKV = dict.fromkeys(_QKV, "self_attn.qkv_proj")
_FUSED_MLP = dict.fromkeys(("gate_proj", "up_proj"), "mlp.gate_up_proj")
_GRANITE_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_GRANITE_MODULES = dict.fromkeys(_FUSED_MLP, "shared_mlp.input_linear") | {
    "down_proj": "shared_mlp.output_linear",
    ROUTER: "block_sparse_moe.router",
}


class SlidingLayers(Enum):
    """Which layers attend within `sliding_window`."""

    NONE = auto()  # transformers ignores the key
    ALL = auto()
    # For the following members, `layer_types` takes precedence if the config has it.
    LISTED_OR_ALL = auto()
    LATE = auto()  # with use_sliding_window, those from max_window_layers on
    WITHOUT_ROPE = auto()  # with use_sliding_window
    ALTERNATE = auto()
    PATTERN = auto()  # all but one in each sliding_window_pattern


@dataclass(frozen=True)
class Family:
    """What a `model_type` means, beyond the keys of its `config.json`."""

    sizes: tuple[int, ...]  # transformers' defaults for SIZE_KEYS, which a text_config leaves out
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for other keys that are left out
    dialect: Callable[[Config], Config] = dict  # translates the family's keys into the usual ones

    # The sublayers that replace attention, by a layer's entry in `layer_types`. Each function
    # builds one from config.json.
    mixers: Mapping[str, Callable[[Config], Sublayer]] = field(default_factory=dict)

    # Builds a layer's mixture of experts from config.json, or gives None for a gated MLP.
    experts: Callable[[Config, int], Experts | None] | None = None

    # Tensors
    # linears that map to the same module are stacked in it
    modules: Mapping[str, str] = field(default_factory=dict)
    biases: tuple[str, ...] = ()  # the linears that always have one
    attention_biases: tuple[str, ...] = (*_QKV, "o_proj")  # those that attention_bias gives one
    inner_size_key: str = "intermediate_size"
    norms: Mapping[str, str] = field(default_factory=lambda: _PRE_NORMS)
    final_norm: str = "model.norm.weight"
    qk_norm_spans_heads: bool = False  # one norm over all heads, not one for each
    gain_offset: float = 0  # to add to a norm's stored gain

    # Arithmetic
    activation_key: str = "hidden_act"
    scales_embedding: bool = False  # by the root of the hidden size
    # the scores are divided by this key's square root, instead of the head size's
    score_divisor_key: str | None = None
    multipliers: bool = False  # config.json scales the embedding, scores, residuals and logits
    gated_attention: bool = False
    norms_values: bool = False
    shares_caches: bool = False  # the last num_kv_shared_layers use an earlier layer's KV cache
    token_inputs: bool = False  # each layer ends with a gate on its per-layer embedding
    softcaps: bool = False  # config.json may bound the scores and the logits with a tanh

    # Positions
    interleaved_rope: bool = False  # it pairs adjacent channels, not a head's two halves
    rope_switch_key: str | None = None  # which must say "rope" for any layer to have positions
    partial_rotary: bool = False  # partial_rotary_factor counts
    longrope_aliases: tuple[str, ...] = ()
    local_rope: bool = False  # the sliding layers have frequencies of their own
    full_head_dim_key: str = "head_dim"  # of the layers that do not slide
    query_gain: bool = False  # past RoPE's original length, queries grow by llama_4_scaling_beta
    skips_rope: bool = False  # in the layers that no_rope_layers says
    windows: SlidingLayers = SlidingLayers.NONE

    @property
    def qk_norm(self) -> Literal["each head", "all heads"] | None:
        if "q_norm" not in self.norms:
            return None
        return "all heads" if self.qk_norm_spans_heads else "each head"

    @property
    def post_norms(self) -> bool:
        """Tell whether attention and the MLP end in a norm."""
        return "attention_out_norm" in self.norms


def _short_conv(config: Config) -> Sublayer:
    return short_conv.ShortConv(
        hidden_size=config["hidden_size"],
        has_norm=True,
        has_out_norm=False,
        biases=short_conv.LINEARS if config["conv_bias"] else (),
        kernel=dialects.size(config, "conv_L_cache", least=2),
    )


def _delta_net(config: Config) -> Sublayer:
    key_heads, heads = (dialects.size(config, f"linear_num_{of}_heads") for of in ("key", "value"))
    if heads % key_heads:
        raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
    if config["hidden_act"] != "silu":
        raise ValueError("hidden_act of a gated delta net must be silu")
    return DeltaNet(
        hidden_size=config["hidden_size"],
        has_norm=True,
        has_out_norm=False,
        key_heads=key_heads,
        heads=heads,
        key_size=dialects.size(config, "linear_key_head_dim"),
        value_size=dialects.size(config, "linear_value_head_dim"),
        kernel=dialects.size(config, "linear_conv_kernel_dim", least=2),
        eps=float(config["rms_norm_eps"]),
    )


_QWEN = {
    "use_sliding_window": False,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "sliding_window": 4096,
}
_QWEN2 = Family(
    (151936, 4096, 22016, 32, 32),
    _QWEN,
    biases=_QKV,
    attention_biases=(),
    windows=SlidingLayers.LATE,
)
_QWEN3 = Family(
    _QWEN2.sizes,
    _QWEN | {"head_dim": 128},
    norms=_PRE_NORMS | _QK_NORMS,
    windows=SlidingLayers.LATE,
)
_GEMMA = Family(
    (256000, 2304, 9216, 26, 8),
    {
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    norms=_SANDWICH_NORMS,
    gain_offset=1,
    activation_key="hidden_activation",
    scales_embedding=True,
    score_divisor_key="query_pre_attn_scalar",
    windows=SlidingLayers.ALTERNATE,
)
_OLMO = Family(
    (50304, 4096, 11008, 32, 32),
    {"rms_norm_eps": 1e-5},
    norms=_POST_NORMS | _QK_NORMS,
    qk_norm_spans_heads=True,
)

FAMILIES = {
    "llama": Family((32000, 4096, 11008, 32, 32)),
    "mistral": Family(
        (32000, 4096, 14336, 32, 32),
        {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
        windows=SlidingLayers.LISTED_OR_ALL,
    ),
    "ministral3": Family(
        (131072, 4096, 14336, 34, 32),
        {
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        query_gain=True,
        windows=SlidingLayers.ALL,
    ),
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "qwen2_5_vl_text": replace(
        _QWEN2,
        sizes=(152064, 8192, 29568, 80, 64),
        defaults={
            **_QWEN,
            "num_key_value_heads": 8,
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
            "max_window_layers": 80,
        },
    ),
    "qwen3_vl_text": replace(
        _QWEN3,
        defaults={**_QWEN3.defaults, "rope_theta": 5e5, "max_position_embeddings": 128000},
        windows=SlidingLayers.NONE,
    ),
    "qwen3_5_text": Family(
        (248320, 4096, 12288, 32, 16),
        {
            "full_attention_interval": 4,
            "head_dim": 256,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_value_head_dim": 128,
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "partial_rotary_factor": 0.25,
        },
        dialects.qwen3_5,
        mixers={"linear_attention": _delta_net},
        modules=dict.fromkeys(("q_proj", GATE), "self_attn.q_proj"),
        attention_biases=(*_QKV, GATE, "o_proj"),
        norms=_PRE_NORMS | _QK_NORMS | {"linear_attn_norm": "input_layernorm"},
        gain_offset=1,
        gated_attention=True,
        partial_rotary=True,
    ),
    "lfm2": Family(
        (65536, 2560, 12288, 32, 32),
        {
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
            "conv_L_cache": 3,
            "conv_bias": False,
            "intermediate_size": 12288,
            "max_position_embeddings": 128000,
            "norm_eps": 1e-5,
            "num_key_value_heads": 8,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        },
        dialects.lfm2,
        mixers={"conv": _short_conv},
        modules={
            **dict.fromkeys(short_conv.LINEARS[:3], "conv.in_proj"),
            "o_proj": "self_attn.out_proj",
            "gate_proj": "feed_forward.w1",
            "up_proj": "feed_forward.w3",
            "down_proj": "feed_forward.w2",
        },
        norms={
            "attention_norm": "operator_norm",
            "conv_norm": "operator_norm",
            "mlp_norm": "ffn_norm",
            "q_norm": "self_attn.q_layernorm",
            "k_norm": "self_attn.k_layernorm",
        },
        final_norm="model.embedding_norm.weight",
    ),
    "phi3": Family(
        (32064, 3072, 8192, 32, 32),
        {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
        },
        modules=_FUSED_QKV | _FUSED_MLP,
        partial_rotary=True,
        longrope_aliases=("su", "yarn"),
        windows=SlidingLayers.ALL,
    ),
    "granite": Family(
        (32000, 4096, 11008, 32, 32), {"attention_multiplier": 1.0}, multipliers=True
    ),
    # Granite 4. By default it is a hybrid with Mamba, which is not supported.
    "granitemoehybrid": Family(
        (32000, 4096, 11008, 32, 32),
        {
            "attention_multiplier": 1.0,
            "layer_types": ["mamba"],
            **_GRANITE_EXPERTS,
            "shared_intermediate_size": 1024,
        },
        experts=mixtures.granite_shared,
        modules=_GRANITE_MODULES,
        inner_size_key="shared_intermediate_size",
        multipliers=True,
        rope_switch_key="position_embedding_type",
    ),
    "olmo2": _OLMO,
    "olmo3": replace(
        _OLMO,
        defaults={
            **_OLMO.defaults,
            "rope_theta": 5e5,
            "rope_local_base_freq": 5e5,
            "sliding_window": 4096,
            "sliding_window_pattern": 4,
        },
        local_rope=True,
        windows=SlidingLayers.PATTERN,
    ),
    "glm": Family(
        (151552, 4096, 13696, 40, 32),
        {
            "attention_bias": True,
            "head_dim": 128,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 2,
            "partial_rotary_factor": 0.5,
            "rms_norm_eps": 1.5625e-7,
        },
        modules=_FUSED_MLP,
        attention_biases=_QKV,
        interleaved_rope=True,
        partial_rotary=True,
    ),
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
        skips_rope=True,
        windows=SlidingLayers.WITHOUT_ROPE,
    ),
    "gemma2": replace(
        _GEMMA,
        defaults={
            **_GEMMA.defaults,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "max_position_embeddings": 8192,
        },
        softcaps=True,
    ),
    "gemma3_text": replace(
        _GEMMA,
        sizes=(262208, *_GEMMA.sizes[1:]),
        defaults={
            **_GEMMA.defaults,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": 6,
        },
        norms=_SANDWICH_NORMS | _QK_NORMS,
        local_rope=True,
        windows=SlidingLayers.PATTERN,
    ),
    "gemma4_text": replace(
        _GEMMA,
        sizes=(262144, 2304, 9216, 30, 8),
        defaults={
            **_GEMMA.defaults,
            "attention_k_eq_v": False,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 256,
            "max_position_embeddings": 131072,
            "rope_local_base_freq": 1e4,
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 1e6,
                    "partial_rotary_factor": 0.25,
                }
            },
            "sliding_window": 512,
            "vocab_size_per_layer_input": 262144,
        },
        dialect=dialects.gemma4,
        norms=_SANDWICH_NORMS | _QK_NORMS | {"per_layer_out_norm": "post_per_layer_input_norm"},
        gain_offset=0,
        norms_values=True,
        shares_caches=True,
        token_inputs=True,
        softcaps=True,
        local_rope=True,
        full_head_dim_key="global_head_dim",
    ),
}
FAMILIES["granitemoe"] = replace(
    FAMILIES["granite"],
    defaults={"attention_multiplier": 1.0, **_GRANITE_EXPERTS},
    experts=mixtures.granite,
    modules=_GRANITE_MODULES,
)
FAMILIES["granitemoeshared"] = replace(FAMILIES["granitemoe"], experts=mixtures.granite_shared)
FAMILIES["olmoe"] = replace(
    _OLMO,
    sizes=(50304, 2048, 2048, 16, 16),
    defaults={**_OLMO.defaults, "max_position_embeddings": 4096, "num_experts_per_tok": 8},
    experts=mixtures.olmoe,
    modules={ROUTER: "mlp.gate"},
    norms=_PRE_NORMS | _QK_NORMS,
)
FAMILIES["qwen3_moe"] = replace(
    _QWEN3,
    sizes=(151936, 2048, 6144, 24, 32),
    defaults={**_QWEN, "num_key_value_heads": 4, "num_experts_per_tok": 8},
    dialect=dialects.qwen3_moe,
    experts=mixtures.qwen3,
    modules={ROUTER: "mlp.gate"},
    windows=SlidingLayers.ALL,
)
FAMILIES["lfm2_moe"] = replace(
    FAMILIES["lfm2"],
    sizes=(65536, 2048, 7168, 32, 32),
    defaults={
        **FAMILIES["lfm2"].defaults,
        "block_auto_adjust_ff_dim": False,
        "intermediate_size": 7168,
        "num_experts_per_tok": 4,
    },
    experts=mixtures.lfm2,
    modules={**FAMILIES["lfm2"].modules, ROUTER: "feed_forward.gate"},
)

# Defaults for what a multimodal config may omit: its text model's family, and whether the embedding
# and the head are tied.
MULTIMODAL = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "idefics2": ("mistral", False),
    "idefics3": ("llama", False),
    "internvl": ("qwen2", True),
    "llava": ("llama", False),
    "llava_next": ("llama", False),
    "llava_onevision": ("qwen2", False),
    "mistral3": ("mistral", True),
    "qwen2_5_vl": ("qwen2_5_vl_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
    "qwen3_5": ("qwen3_5_text", False),
    "smolvlm": ("llama", False),
}
