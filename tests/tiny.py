"""Tiny random checkpoints of every family, written by transformers itself."""

import json
import re

import torch
import transformers

from tests import tiny_text
from tests.tiny_text import VOCABULARY

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,  # not a power of two
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# Each bends its RoPE within a few dozen positions, so that a wrong table shows in a short prompt.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 32.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 16,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.5,
                "mrope_section": [3, 3, 2],
                "mrope_interleaved": True,
            },
        },
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "intermediate_size": 220,
            "block_multiple_of": 32,
            "conv_bias": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        },
    ),
    "mistral": (
        "mistral",
        {
            "sliding_window": 64,
            "num_key_value_heads": 4,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 32,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 8.0,
                "original_max_position_embeddings": 256,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "phi3": (
        "phi3",
        {
            "hidden_size": 128,
            "original_max_position_embeddings": 128,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                "short_factor": [1.5 + 0.2 * n for n in range(12)],
                "long_factor": [4.0 + n for n in range(12)],
            },
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 6.0,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            "layer_types": ["attention", "attention"],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 192,
            "position_embedding_type": "rope",
            "mamba_n_heads": 4,
            "embedding_multiplier": 6.0,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
    "olmo2": ("olmo2", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "olmo3": (
        "olmo3",
        {
            "sliding_window": 24,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
                "full_attention": {
                    "rope_type": "yarn",
                    "rope_theta": 500.0,
                    "factor": 8.0,
                    "original_max_position_embeddings": 256,
                    "attention_factor": 1.208,
                },
            },
        },
    ),
    "glm": ("glm", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "sliding_window": 64,
            "attn_logit_softcapping": 4.0,
            "final_logit_softcapping": 5.0,
            "tie_word_embeddings": False,
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "sliding_window": 64,
            "tie_word_embeddings": False,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 2.0},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "head_dim": 32,
            "global_head_dim": 64,
            "sliding_window": 64,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCABULARY,
            "final_logit_softcapping": 5.0,
            "tie_word_embeddings": False,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 1e4,
                    "partial_rotary_factor": 0.25,
                },
            },
        },
    ),
}
_MULTIPLIERS = FAMILIES["granite"][1]
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# These are apart, since a test of a mixture must allow for near ties between its experts.
MIXTURES = {
    "granitemoeshared": (
        "granitemoeshared",
        _MULTIPLIERS
        | {"num_local_experts": 6, "intermediate_size": 64, "shared_intermediate_size": 32},
    ),
    "granitemoe": ("granitemoe", _MULTIPLIERS | {"num_local_experts": 6, "intermediate_size": 64}),
    "olmoe": ("olmoe", {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "lfm2_moe": (
        "lfm2_moe",
        _EXPERTS
        | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
        | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
}


def make_model(family="llama", seed=0, **changes):
    """Weights are large enough that attention is sharp and the next token is seldom a tie."""
    model_type, family_settings = (FAMILIES | MIXTURES)[family]
    settings = json.loads(json.dumps(_SHAPE | family_settings | changes))
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.add_(0.25 * torch.randn_like(parameter) + 0.5 * ("self_attn" in name))
        elif name.endswith("A_log"):  # from a memory of hundreds of tokens to one of a few
            parameter.copy_(torch.linspace(-6, 0, len(parameter)))
        elif ".experts." in name:
            parameter.normal_(0, parameter.shape[2] ** -0.5)
        elif name.endswith("bias") or parameter.dim() == 3:  # a convolution's taps
            parameter.normal_(0, 0.3)
        elif "embed_tokens" in name or "lm_head" in name:
            parameter.normal_(0, 0.2)
        else:
            gain = 1.6 if "self_attn" in name else 1
            parameter.normal_(0, gain * parameter.shape[1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("expert_bias"):
            buffer.normal_(0, 0.2)
    for layer in model.model.layers if model_type == "gemma4_text" else ():
        layer.layer_scalar.uniform_(0.5, 1)
        layer.self_attn.q_norm.weight *= 0.1  # nothing else scales its scores
    if model_type == "qwen3_5_text":  # its norms' gains are 1 + their weights
        model.model.layers[-1].self_attn.q_norm.weight -= 0.75
    model.lm_head.weight[: tiny_text.SPECIAL_TOKENS] *= 0.2  # so that answers run their full length
    model.family = family
    return model


def save(model, folder, **options):
    """With the family's kind of tokenizer, template and stop tokens, and its config's layout."""
    model.save_pretrained(folder, **options)
    tiny_text.save(getattr(model, "family", "llama"), folder)
    file = folder / "config.json"
    file.write_text(json.dumps(_as_published(json.loads(file.read_text()))))
    return folder


def _as_published(config):
    """Nearly every published config.json is transformers 4's, which spells RoPE in other keys."""
    is_new = config["model_type"] in ("smollm3", "ministral3", "qwen3_5_text", "gemma4_text")
    if is_new or "rope_parameters" not in config:
        return config
    rope = config.pop("rope_parameters")
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "lfm2":
        kinds = config.pop("layer_types")
        config["full_attn_idxs"] = [n for n, kind in enumerate(kinds) if kind != "conv"]
        config["block_ff_dim"] = config.pop("intermediate_size")
    if config["model_type"] == "gemma2":
        del config["layer_types"]
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention"] * len(config["layer_types"])
    if config["model_type"] == "gemma3_text":
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"] = config.pop("layer_types").index("full_attention") + 1
        config.pop("_sliding_window_pattern", None)
        rope = rope["full_attention"]
    if config["model_type"] == "olmo3":  # its one rope_scaling is for the full layers alone
        rope = rope["full_attention"]
    config["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if config["model_type"] == "phi3":
        rope = {"type": rope["rope_type"]} | {k: v for k, v in rope.items() if "_factor" in k}
    return config | {"rope_scaling": None if rope.get("rope_type") == "default" else rope}


def with_outliers(model, size, first_token=30):
    """As in a real Gemma: the norms after each projection write two channels of the residual stream
    `size` times as large as the rest, and the first token's are larger still. The norms that read
    the stream damp those two, and lift the others."""
    channels, lift = [7, 40], size / 8
    model.model.embed_tokens.weight[:, channels] = 0.2 * size
    model.model.embed_tokens.weight[0, channels] *= first_token
    for name, gain in model.named_parameters():
        if re.search("post_.*norm", name):
            gain[channels] = size
        elif re.search(r"layernorm|model\.norm", name):
            gain.add_(1).mul_(lift).sub_(1)[channels] = -0.5
    return model


def with_sink(model, size=3000):
    """As in a real Granite: on the template's tokens, one neuron of the first MLP fires and makes
    the hidden state `size` times as long as the others'. For an untied Llama."""
    channel, neuron, layer = 11, 77, model.model.layers[0]
    table = model.model.embed_tokens.weight
    table[:, channel], layer.self_attn.o_proj.weight[channel] = -3, 0
    table[: tiny_text.SPECIAL_TOKENS, channel] = 30
    for linear, gain in ((layer.mlp.gate_proj, 10), (layer.mlp.up_proj, size / 240)):
        linear.weight[neuron] = 0
        linear.weight[neuron, channel] = gain
    layer.mlp.down_proj.weight[:, neuron] = 0
    layer.mlp.down_proj.weight[[5, 60], neuron] = 2
    return model


def with_huge_values(model, size=60):
    """As in a real OLMo 2, which has no norm before v_proj: the template's tokens have values
    `size` times the others', which o_proj hardly reads."""
    channel, table = 11, model.model.embed_tokens.weight
    table[:, channel] = 0
    table[: tiny_text.SPECIAL_TOKENS, channel] = 1
    attention, head = model.model.layers[0].self_attn, model.config.hidden_size // 4
    attention.v_proj.weight[::head, channel] = size
    attention.o_proj.weight[:, ::head] /= size
    return model


def with_uneven_keys(model, size=200):
    """One pair of each head's key channels is `size` times the rest, and its queries as much less.
    The model computes the same. For a Llama's layout."""
    for layer in model.model.layers:
        attention, half = layer.self_attn, layer.self_attn.head_dim // 2
        attention.k_proj.weight[3::half] *= size
        attention.q_proj.weight[3::half] /= size
    return model


def with_key_bias(model, size=600):
    """As in a real Qwen 2.5: a bias on the keys' slowest channels, which the queries read too."""
    for layer in model.model.layers:
        half = layer.self_attn.head_dim // 2
        layer.self_attn.k_proj.bias[half - 1 :: half] = size
    return model
