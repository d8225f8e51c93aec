"""Translates the keys of a family's `config.json` into those that most families use."""

import math
from collections.abc import Mapping
from typing import Any

from qexport.errors import InputError

Config = Mapping[str, Any]


def size(config: Config, key: str, default: int | None = None, least: int = 1) -> int:
    value = config[key] if default is None else config.get(key) or default
    limit = 1024 if key == "num_hidden_layers" else 1 << 24
    if type(value) is not int or not least <= value <= limit:
        raise ValueError(f"{key} is {value!r}, not a whole number from {least} to {limit}")
    return value


def lfm2(config: Config) -> Config:
    layers, width = range(size(config, "num_hidden_layers")), config["intermediate_size"]
    attending = layers if config.get("full_attn_idxs") is None else config["full_attn_idxs"]
    width = config.get("block_ff_dim", width)
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if (factor := config["block_ffn_dim_multiplier"]) is not None:
            multiple = config["block_multiple_of"]
            width = multiple * math.ceil(int(factor * width) / multiple)
    return {
        "layer_types": config.get("layer_types")
        or ["full_attention" if layer in attending else "conv" for layer in layers],
        "intermediate_size": width,
        "rms_norm_eps": config["norm_eps"],
        "tie_word_embeddings": config.get("tie_embedding", config["tie_word_embeddings"]),
    }


def qwen3_5(config: Config) -> Config:
    period, layers = config["full_attention_interval"], range(size(config, "num_hidden_layers"))
    kinds = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in layers]
    return {"layer_types": config.get("layer_types") or kinds}


def qwen3_moe(config: Config) -> Config:
    return {} if config["use_sliding_window"] else {"sliding_window": None}


def gemma4(config: Config) -> Config:
    if config["attention_k_eq_v"] or not config["hidden_size_per_layer_input"]:
        raise InputError(
            "This Gemma 4 takes its values from its keys (attention_k_eq_v), or has no per-layer "
            "embeddings, which is not supported. Point model.id at an E2B or an E4B."
        )
    if config["vocab_size_per_layer_input"] != config["vocab_size"]:
        raise ValueError("vocab_size_per_layer_input is not vocab_size")
    layers = range(size(config, "num_hidden_layers"))
    usual = ["sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in layers]
    head_dims = (
        overrides.get("head_dim") for overrides in (config.get("per_layer_config") or {}).values()
    )
    unlisted = config["head_dim" if "per_layer_config" in config else "global_head_dim"]
    return {
        "layer_types": [*(config.get("layer_types") or usual)[:-1], "full_attention"],
        "global_head_dim": next(filter(None, head_dims), unlisted),
        "num_experts": (config.get("num_experts") or 2) if config.get("enable_moe_block") else 0,
        "query_pre_attn_scalar": 1,
        "use_bidirectional_attention": config.get("use_bidirectional_attention") == "all",
    }
