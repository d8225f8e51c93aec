"""Reads each family's mixture of experts from its `config.json`, for one layer."""

from typing import Any

from qexport.errors import InputError
from qexport.model.dialects import Config, size
from qexport.model.sublayers.experts import Experts

COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


def _experts(config: Config, usual_count: int, **traits: Any) -> Experts:
    key = next((key for key in COUNT_KEYS if key in config), COUNT_KEYS[1])
    count, chosen = size(config, key, usual_count, least=2), size(config, "num_experts_per_tok")
    if chosen >= count or config["hidden_act"] != "silu":
        raise ValueError(f"num_experts_per_tok must be less than {key}, and hidden_act silu")
    common: dict[str, Any] = {"has_norm": True, "has_out_norm": False}
    return Experts(
        hidden_size=config["hidden_size"], count=count, chosen=chosen, **common, **traits
    )


def granite(config: Config, layer: int, shared_size: int = 0) -> Experts | None:
    if not config["num_local_experts"]:
        return None
    width = size(config, "intermediate_size")
    return _experts(config, 8, stored="block_sparse_moe", inner_size=width, shared_size=shared_size)


def granite_shared(config: Config, layer: int) -> Experts | None:
    return granite(config, layer, size(config, "shared_intermediate_size", 0, least=0))


def olmoe(config: Config, layer: int) -> Experts:
    if config.get("clip_qkv"):
        raise InputError("config.json sets clip_qkv, which is not supported. Use another model.")
    width, normalizes = size(config, "intermediate_size"), bool(config.get("norm_topk_prob"))
    return _experts(config, 64, stored="mlp", inner_size=width, normalizes=normalizes)


def qwen3(config: Config, layer: int) -> Experts | None:
    is_skipped = (layer + 1) % size(config, "decoder_sparse_step", 1)
    if is_skipped or layer in (config.get("mlp_only_layers") or ()):
        return None
    width, normalizes = size(config, "moe_intermediate_size", 768), config.get("norm_topk_prob")
    return _experts(config, 128, stored="mlp", inner_size=width, normalizes=bool(normalizes))


def lfm2(config: Config, layer: int) -> Experts | None:
    if layer < config.get("num_dense_layers", 2):
        return None
    return _experts(
        config,
        32,
        stored="feed_forward",
        inner_size=size(config, "moe_intermediate_size", 1792),
        sigmoid=True,
        has_choice_offset=bool(config.get("use_expert_bias", True)),
        normalizes=bool(config.get("norm_topk_prob", True)),
        gain=float(config.get("routed_scaling_factor", 1)),
    )
