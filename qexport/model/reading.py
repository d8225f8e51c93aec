"""Reads `config.json` into a ModelSpec. An unsupported feature raises an error that names it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from qexport.errors import InputError
from qexport.model.dialects import size
from qexport.model.families import (
    COMMON_DEFAULTS,
    FAMILIES,
    MULTIMODAL,
    SIZE_KEYS,
    Family,
    SlidingLayers,
)
from qexport.model.mixtures import COUNT_KEYS
from qexport.model.network import LayerKind
from qexport.model.rope import Rope, read_rope
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import Sublayer
from qexport.model.sublayers.gated_mlp import ACTIVATIONS, GatedMlp
from qexport.model.sublayers.token_gate import TokenGate

_SOFTCAP_KEYS = ("attn_logit_softcapping", "final_logit_softcapping")
_MLP_LINEARS = ("gate_proj", "up_proj", "down_proj")
_WIDTH_KEYS = (
    *("intermediate_size", "shared_intermediate_size"),
    *("num_attention_heads", "num_key_value_heads"),
)
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    """Read a `config.json` of transformers 4 or 5."""
    try:
        text = text_config(config := uniform_config(config))
        family = FAMILIES.get(text["model_type"])
        complete = COMMON_DEFAULTS | dict(family.defaults if family else {}) | dict(text)
        complete |= family.dialect(complete) if family else {}
        _refuse_unsupported(complete)
        spec = _read_spec(complete)
        return spec if text is config else replace(spec, multimodal_type=config["model_type"])
    except KeyError as error:
        fault = f"lacks the key {error}"
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        fault = f"has a wrong value ({error})"
    raise InputError(f"The model's config.json {fault}. Save the model again with transformers.")


def uniform_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rewrite what pruning or merging left in a config, as transformers' models need it.

    Widths that are given for each layer become the largest, since the tensors tell each layer's.
    A `layer_types` of one type gets an entry for each layer, which mergekit does not see to.
    """
    if isinstance(config.get("text_config"), dict):
        return {**config, "text_config": uniform_config(config["text_config"])}
    result = dict(config)
    for key in _WIDTH_KEYS:
        if isinstance(config.get(key), list):
            result[key] = max(config[key])
    if config.get("per_layer_config") and config.get("model_type") != "gemma4_text":
        overrides = result.pop("per_layer_config").values()
        for key in sorted({key for layer in overrides for key in layer} - set(_WIDTH_KEYS)):
            raise InputError(
                f"config.json's per_layer_config sets {key}, and layers may differ only in "
                f"{', '.join(_WIDTH_KEYS)}. Use another model."
            )
    types = config.get("layer_types")
    if types and len(types) != (layers := size(config, "num_hidden_layers", len(types))):
        if len(set(types)) > 1:
            raise InputError(
                f"config.json has {layers} for num_hidden_layers, but {len(types)} layer_types. "
                "Set layer_types to the type that each layer had in the model that it came from."
            )
        result["layer_types"] = types[:1] * layers
    return result


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the text model's part of a multimodal `config.json`; any other as it is."""
    kind = config["model_type"]
    if kind in MULTIMODAL and "text_config" not in config and "vision_config" in config:
        return {**config, "model_type": MULTIMODAL[kind][0]}  # as Qwen2.5-VL is published
    if kind in FAMILIES or not isinstance(config.get("text_config"), dict):
        return config
    text_type, tied_by_default = MULTIMODAL.get(kind, (kind, False))
    text = {"model_type": text_type, **config["text_config"]}
    if family := FAMILIES.get(text["model_type"]):
        text = dict(zip(SIZE_KEYS, family.sizes, strict=True)) | text
    # transformers 4 ties the head by the inner key, and 5 by the outer one. A head that the
    # checkpoint stores is used either way.
    if config.get("tie_word_embeddings", tied_by_default):
        text["tie_word_embeddings"] = True
    return text


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    kind = config["model_type"]
    mixtures = [name for name, family in FAMILIES.items() if family.experts]
    if kind not in mixtures and any((config.get(key) or 0) > 1 for key in COUNT_KEYS):
        raise InputError(
            f"This {kind} is a mixture of experts, and those are supported for "
            f"{', '.join(mixtures)}. Point model.id at one of those, or at a dense model."
        )
    if kind not in FAMILIES:
        raise InputError(
            f"The architecture {kind!r} (model_type in config.json) is not supported. "
            f"Point model.id at one of: {', '.join(FAMILIES)}."
        )
    known = _ATTENTION_LAYERS | FAMILIES[kind].mixers.keys()
    if others := sorted(set(config.get("layer_types") or ()) - known):
        raise InputError(
            f"This {kind} is a hybrid, with {' and '.join(others)} layers, which are not "
            "supported. Point model.id at a model with attention in every layer."
        )
    for key in ("use_bidirectional_attention", *(() if FAMILIES[kind].softcaps else _SOFTCAP_KEYS)):
        if config.get(key):
            raise InputError(f"config.json sets {key}, which is not supported. Use another model.")


def _read_spec(config: Mapping[str, Any]) -> ModelSpec:
    family = FAMILIES[config["model_type"]]
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    head_dim, full_head_dim, kv_heads = _head_sizes(config, family, hidden, heads)
    activation = _activation(config, family)
    layers = size(config, "num_hidden_layers")
    sliding = _sliding_layers(config, family, layers)
    ropes, layer_ropes = _read_ropes(config, family, (full_head_dim, head_dim), sliding)
    kv_source_layers = (
        _kv_source_layers(config, sliding) if family.shares_caches else [None] * layers
    )
    starts = [0, *accumulate(len(rope.divisors) for rope in ropes)]
    score_divisor = config[family.score_divisor_key] if family.score_divisor_key else head_dim
    score_cap, logit_cap = (float(config.get(key) or 0) or None for key in _SOFTCAP_KEYS)
    multipliers = config if family.multipliers else {}

    def attention(layer: int) -> Attention:
        rope, layer_head_dim = layer_ropes[layer], head_dim if sliding[layer] else full_head_dim
        optional = family.attention_biases if config.get("attention_bias") else ()
        return Attention(
            **_common_fields(family, hidden, Attention, family.biases + optional),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=layer_head_dim,
            qk_norm=family.qk_norm,
            score_multiplier=float(multipliers.get("attention_multiplier", score_divisor**-0.5)),
            score_cap=score_cap,
            table_width=starts[-1],
            rotary_pairs=layer_head_dim // 2 - ropes[0].unrotated_pairs,
            rope_start=None if rope is None else starts[rope],
            rope_gain=1.0 if rope is None else ropes[rope].gain,
            interleaved_rope=family.interleaved_rope,
            gated=family.gated_attention,
            value_norm_eps=float(config["rms_norm_eps"]) if family.norms_values else None,
            kv_source_layer=kv_source_layers[layer],
        )

    kinds, intermediate_size, token_size = _layer_kinds(
        config, hidden, activation, attention, kv_source_layers
    )
    return ModelSpec(
        model_type=config["model_type"],
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=intermediate_size,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rms_norm_eps=float(config["rms_norm_eps"]),
        max_position_embeddings=int(config["max_position_embeddings"]),
        tie_word_embeddings=bool(config["tie_word_embeddings"]),
        sliding_windows=tuple(
            config.get("sliding_window") if slides else None for slides in sliding
        ),
        ropes=ropes,
        layer_kinds=tuple(kinds),
        embedding_multiplier=float(
            multipliers.get("embedding_multiplier", hidden**0.5 if family.scales_embedding else 1)
        ),
        residual_multiplier=float(multipliers.get("residual_multiplier", 1)),
        logits_scaling=float(multipliers.get("logits_scaling", 1)),
        logit_cap=logit_cap,
        token_input_size=token_size,
        query_gain_from=_query_gain_from(config) if family.query_gain else None,
    )


def _head_sizes(
    config: Mapping[str, Any], family: Family, hidden: int, heads: int
) -> tuple[int, int, int]:
    """Return the head dimension of sliding layers and of full ones, and the KV head count."""
    head_dim = size(config, "head_dim", hidden // heads)
    full_head_dim = size(config, family.full_head_dim_key, head_dim)
    if head_dim % 2 or full_head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}, and RoPE turns pairs of channels")
    kv_heads = size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    return head_dim, full_head_dim, kv_heads


def _activation(config: Mapping[str, Any], family: Family) -> str:
    activation = config[family.activation_key]
    if activation not in ACTIVATIONS:
        raise InputError(
            f"The activation {activation!r} is not supported. "
            f"Use a model with one of: {', '.join(ACTIVATIONS)}."
        )
    return str(activation)


def _common_fields(
    family: Family, hidden: int, kind: type[Sublayer], biases: tuple[str, ...]
) -> dict[str, Any]:
    """Return the constructor arguments that every kind of sublayer takes."""
    has = {f"has_{part}": f"{kind.name}_{part}" in family.norms for part in ("norm", "out_norm")}
    return {"hidden_size": hidden, "biases": biases} | has


def _layer_kinds(
    config: Mapping[str, Any],
    hidden: int,
    activation: str,
    attention: Callable[[int], Attention],
    kv_source_layers: Sequence[int | None],
) -> tuple[list[LayerKind], int, int]:
    """Return the layers, the widest MLP's inner size, and the per-layer embeddings' size."""
    family, layers = FAMILIES[config["model_type"]], len(kv_source_layers)
    mlp = GatedMlp(
        **_common_fields(family, hidden, GatedMlp, _MLP_LINEARS if config.get("mlp_bias") else ()),
        inner_size=size(config, family.inner_size_key),
        activation=activation,
    )
    types = config["layer_types"] if family.mixers else ["attention"] * layers
    mixers = [
        family.mixers[types[layer]](config) if types[layer] in family.mixers else attention(layer)
        for layer in range(layers)
    ]
    wide = replace(mlp, inner_size=mlp.inner_size * (1 + bool(config.get("use_double_wide_mlp"))))
    token_size = size(config, "hidden_size_per_layer_input") if family.token_inputs else 0
    closing = (
        [TokenGate(**_common_fields(family, hidden, TokenGate, ()), size=token_size)]
        if token_size
        else []
    )
    mlps = [
        (family.experts and family.experts(config, layer)) or (mlp if source is None else wide)
        for layer, source in enumerate(kv_source_layers)
    ]
    kinds = [LayerKind((*pair, *closing)) for pair in zip(mixers, mlps, strict=True)]
    if not any(isinstance(mixer, Attention) for mixer in mixers):
        raise InputError(
            "This model has no layer of attention, and Genie loads none without a KV cache. "
            "Point model.id at another."
        )
    widest = max(each.inner_size * getattr(each, "chosen", 1) for each in mlps)
    return kinds, widest, token_size


def _kv_source_layers(config: Mapping[str, Any], sliding: list[bool]) -> list[int | None]:
    """Return, for each layer, the layer whose KV cache it shares, or None.

    The last layers share the cache of the last unshared layer of their kind, sliding or full.
    """
    unshared = len(sliding) - (config.get("num_kv_shared_layers") or 0)
    last = {slides: layer for layer, slides in enumerate(sliding[: max(unshared, 0)])}
    if last.keys() != set(sliding):
        raise ValueError("num_kv_shared_layers leaves a layer no cache to read")
    return [None if layer < unshared else last[slides] for layer, slides in enumerate(sliding)]


def _query_gain_from(config: Mapping[str, Any]) -> int | None:
    rope = config.get("rope_scaling") or config["rope_parameters"]
    return int(rope["original_max_position_embeddings"]) if rope["llama_4_scaling_beta"] else None


def _sliding_layers(config: Mapping[str, Any], family: Family, layers: int) -> list[bool]:
    rule, numbers = family.windows, range(layers)
    is_off = rule is SlidingLayers.NONE or (
        rule is SlidingLayers.LATE and not config["use_sliding_window"]
    )
    if is_off or not (config.get("sliding_window") or family.local_rope):
        return [False] * layers
    if rule is not SlidingLayers.ALL and config.get("layer_types"):
        return [config["layer_types"][layer] == "sliding_attention" for layer in numbers]
    if rule is SlidingLayers.LATE:
        return [layer >= config["max_window_layers"] for layer in numbers]
    if rule is SlidingLayers.WITHOUT_ROPE:
        return [bool(config["use_sliding_window"]) and not has for has in _has_rope(config, layers)]
    if rule in (SlidingLayers.ALTERNATE, SlidingLayers.PATTERN):
        period = config["sliding_window_pattern"] if rule is SlidingLayers.PATTERN else 2
        return [(layer + 1) % period != 0 for layer in numbers]
    return [True] * layers


def _has_rope(config: Mapping[str, Any], layers: int) -> list[bool]:
    """Tell which layers have RoPE.

    Despite its name, no_rope_layers holds a 1 for each layer that has RoPE.
    """
    listed, interval = config.get("no_rope_layers"), config["no_rope_layer_interval"]
    return [bool(listed[n] if listed else (n + 1) % interval) for n in range(layers)]


def _read_ropes(
    config: Mapping[str, Any], family: Family, head_dims: tuple[int, int], sliding: list[bool]
) -> tuple[tuple[Rope, ...], tuple[int | None, ...]]:
    """Give the RoPEs, and each layer's. `head_dims` are the full and the sliding layers'."""

    def rope(parameters: Mapping[str, Any] | None, theta_key: str, slides: bool = False) -> Rope:
        head_dim = head_dims[slides]
        merged = {"rope_theta": config[theta_key], **(parameters or {})}
        if original := config.get("original_max_position_embeddings"):
            merged["original_max_position_embeddings"] = original
        share = merged.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
        if merged.get("rope_type", merged.get("type")) in family.longrope_aliases:
            merged["rope_type"] = "longrope"
        share = share if family.partial_rotary else 1
        partial_rope = read_rope(
            merged, int(head_dim * share) // 2, config["max_position_embeddings"]
        )
        return partial_rope.widened(head_dim // 2)

    given = config.get("rope_parameters") or {}
    if family.local_rope:
        full = rope(config.get("rope_scaling") or given.get("full_attention"), "rope_theta")
        local = rope(given.get("sliding_attention"), "rope_local_base_freq", slides=True)
        if full == local:
            return (full,), (0,) * len(sliding)
        return (full, local), tuple(int(slides) for slides in sliding)
    has_ropes = [not family.rope_switch_key or config.get(family.rope_switch_key) == "rope"] * len(
        sliding
    )
    if family.skips_rope:
        has_ropes = _has_rope(config, len(sliding))
    only = rope(config.get("rope_scaling") or given, "rope_theta")
    return (only,), tuple(0 if has_rope else None for has_rope in has_ropes)
