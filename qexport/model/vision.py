"""Describes a vision-language model's vision encoder, with the projector after it.

It takes one tile of an image at a time, and gives the features that stand for the tile among the
text's embeddings. Its blocks are a stem, which embeds the patches, the layers, and the projector.
Qwen3-VL has more projectors, on earlier layers, whose features are added after the decoder's first
layers (DeepStack).
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qexport.errors import InputError
from qexport.model.dialects import size
from qexport.model.network import VISION, BlockKind, BlockSpec, LayerKind, Network
from qexport.model.sublayers.encoder_attention import QKV, EncoderAttention
from qexport.model.sublayers.encoder_mlp import EncoderMlp
from qexport.model.tiling import ROWS, Layout, Tiling, read_tiling

Shape = tuple[int, ...]
_FIXED_SIDE = 448  # for an encoder that takes any size. Patches of 14 and of 16 both divide it.
TEXT_ONLY_ADVICE = "Set model.vision: false to export its text model alone"


@dataclass(frozen=True)
class VisionFamily:
    layout: Layout
    defaults: Mapping[str, Any]  # those of transformers, for the config and its vision_config
    stem: Mapping[str, str]  # our name for each module or tensor, and the checkpoint's
    layers: str
    layer: Mapping[str, str]
    projector: Mapping[str, str]
    requires: Mapping[str, Any]  # keys for which no other value is supported
    side_projector: Mapping[str, str] = field(default_factory=dict)  # {} is its number
    rms_norms: bool = False
    activations: tuple[str, ...] = ("gelu", "gelu_pytorch_tanh")
    has_geniex_driver: bool = False  # one that shows it a picture as its processor does


_IDEFICS = VisionFamily(
    "idefics3",
    {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
        "attention_bias": True,
        "scale_factor": 2,
        "image_token_id": 128257,
    },
    stem={
        "patch": "model.vision_model.embeddings.patch_embedding",
        "positions": "model.vision_model.embeddings.position_embedding.weight",
    },
    layers="model.vision_model.encoder.layers",
    layer={
        "attention_norm": "layer_norm1",
        **{name: f"self_attn.{name}" for name in QKV},
        "o_proj": "self_attn.out_proj",
        "mlp_norm": "layer_norm2",
        "fc1": "mlp.fc1",
        "fc2": "mlp.fc2",
    },
    projector={
        "norm": "model.vision_model.post_layernorm",
        "out": "model.connector.modality_projection.proj",
    },
    requires={},
)
_INTERNVL = VisionFamily(
    "internvl",
    {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 448,
        "patch_size": 14,
        "attention_bias": False,
        "downsample_ratio": 0.5,
        "image_token_id": 151667,
    },
    stem={
        "patch": "model.vision_tower.embeddings.patch_embeddings.projection",
        "positions": "model.vision_tower.embeddings.position_embeddings",
        "class_token": "model.vision_tower.embeddings.cls_token",
    },
    layers="model.vision_tower.encoder.layer",
    layer={
        "attention_norm": "layernorm_before",
        **{name: f"attention.{name}" for name in QKV},
        "o_proj": "attention.projection_layer",
        "o_proj_gain": "lambda_1",
        "mlp_norm": "layernorm_after",
        "fc1": "mlp.fc1",
        "fc2": "mlp.fc2",
        "fc2_gain": "lambda_2",
    },
    projector={
        "wide_norm": "model.multi_modal_projector.layer_norm",
        "inner": "model.multi_modal_projector.linear_1",
        "out": "model.multi_modal_projector.linear_2",
    },
    requires={
        "norm_type": "layer_norm",
        "use_qk_norm": False,
        "use_mask_token": False,
        "use_mean_pooling": True,
        "use_absolute_position_embeddings": True,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "default",
    },
)
_QWEN_KEYS = {"patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_heads": 16}
_QWEN_LAYER = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "o_proj": "attn.proj",
    "mlp_norm": "norm2",
}
_QWEN2_5 = VisionFamily(
    "qwen",
    {
        **_QWEN_KEYS,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "depth": 32,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
        "image_token_id": 151655,
        "mrope_section": [16, 24, 24],
    },
    stem={"patch": "model.visual.patch_embed.proj"},
    layers="model.visual.blocks",
    layer=_QWEN_LAYER | {"gate": "mlp.gate_proj", "fc1": "mlp.up_proj", "fc2": "mlp.down_proj"},
    projector={
        "norm": "model.visual.merger.ln_q",
        "inner": "model.visual.merger.mlp.0",
        "out": "model.visual.merger.mlp.2",
    },
    requires={},
    rms_norms=True,
    activations=("silu",),
    has_geniex_driver=True,
)
_QWEN3_MERGER = {"inner": "linear_fc1", "out": "linear_fc2"}
_QWEN3 = VisionFamily(
    "qwen",
    {
        **_QWEN_KEYS,
        "patch_size": 16,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "depth": 27,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
        "image_token_id": 151655,
        "mrope_section": [24, 20, 20],
    },
    stem={"patch": "model.visual.patch_embed.proj", "positions": "model.visual.pos_embed.weight"},
    layers="model.visual.blocks",
    layer=_QWEN_LAYER | {"fc1": "mlp.linear_fc1", "fc2": "mlp.linear_fc2"},
    projector={
        ours: f"model.visual.merger.{stored}"
        for ours, stored in ({"norm": "norm"} | _QWEN3_MERGER).items()
    },
    requires={},
    has_geniex_driver=True,
    side_projector={
        ours: f"model.visual.deepstack_merger_list.{{}}.{stored}"
        for ours, stored in ({"wide_norm": "norm"} | _QWEN3_MERGER).items()
    },
)
VISION_ENCODERS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "internvl": _INTERNVL,
    "qwen2_5_vl": _QWEN2_5,
    "qwen3_vl": _QWEN3,
}
_OUTER_KEYS = (
    *("scale_factor", "downsample_ratio", "image_token_id", "projector_hidden_act"),
    *("vision_feature_layer", "vision_feature_select_strategy"),
)
_QWEN_WORDS = {
    "num_hidden_layers": "depth",
    "num_attention_heads": "num_heads",
    "scale_factor": "spatial_merge_size",
}
_CANNOT = {
    "gemma3": "its decoder lets an image's tokens see each other both ways, and Genie gives no "
    "such mask"
}


@dataclass(frozen=True)
class VisionSpec(Network):
    name = VISION

    model_type: str
    hidden_size: int
    inner_size: int
    depth: int  # in layers
    heads: int
    patch: int  # pixels along its side
    shuffle: int  # so many patches along each side make one row of features
    norm_eps: float
    attention_bias: bool
    text_size: int
    tiling: Tiling
    # The rest are Qwen's.
    stored_grid: int = 0  # patches along a side of the stored positions, which are resized
    window: int = 0  # a layer attends within squares of so many patches along a side,
    full_layers: tuple[int, ...] = ()  # unless it is one of these
    tapped_layers: tuple[int, ...] = ()  # whose outputs have a projector too
    rope_theta: float = 0
    # In the decoder, how many of RoPE's pairs encode a token's time, its row and its column.
    sections: tuple[int, ...] = ()

    @property
    def family(self) -> VisionFamily:
        return VISION_ENCODERS[self.model_type]

    @property
    def grid(self) -> int:
        """Count the patches along a tile's side."""
        return self.tiling.side // self.patch

    @property
    def has_class_token(self) -> bool:
        return "class_token" in self.family.stem

    @property
    def rows(self) -> int:
        """Count the tokens in the layers. A class token starts one more row of the grid, since the
        compiler takes no odd number."""
        return self.grid * (self.grid + self.has_class_token)

    @cached_property
    def blocks(self) -> tuple[BlockSpec, ...]:
        layers = [BlockSpec(n + 1, BlockKind.LAYER, n) for n in range(self.depth)]
        taps = [None, *(layer + 1 for layer in self.tapped_layers)]
        projectors = (
            BlockSpec(n, BlockKind.HEAD, taps=tap) for n, tap in enumerate(taps, self.depth + 1)
        )
        return BlockSpec(0, BlockKind.EMBEDDING), *layers, *projectors

    @property
    def projectors(self) -> tuple[BlockSpec, ...]:
        return self.blocks[self.depth + 1 :]

    @cached_property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        shared: dict[str, Any] = {
            "hidden_size": self.hidden_size,
            "has_norm": True,
            "has_out_norm": False,
            "layer_norms": not self.family.rms_norms,
        }
        gated, has_rope = "gate" in self.family.layer, bool(self.rope_theta)
        mlp = EncoderMlp(
            **shared, biases=("gate", "fc1", "fc2"), inner_size=self.inner_size, gated=gated
        )

        def attention(layer: int) -> EncoderAttention:
            # A mask hides the blank patches after a class token, or the patches of other windows.
            is_windowed = self.window and layer not in self.full_layers
            return EncoderAttention(
                **shared,
                biases=("q_proj", "o_proj", *["k_proj"] * has_rope),
                heads=self.heads,
                tokens=self.rows,
                has_rope=has_rope,
                mask_rows=self.rows if is_windowed else int(self.has_class_token),
            )

        return tuple(LayerKind((attention(layer), mlp)) for layer in range(self.depth))

    @property
    def rope_axes(self) -> list[int]:
        """Give each RoPE pair's axis: 0 for time, 1 for row, 2 for column. Qwen3-VL interleaves."""
        if not self.family.side_projector:
            return [axis for axis, pairs in enumerate(self.sections) for _ in range(pairs)]
        pairs = range(sum(self.sections))
        return [pair % 3 if pair < 3 * self.sections[pair % 3] else 0 for pair in pairs]

    def modules(self, block: int) -> Mapping[str, str]:
        """Give the checkpoint's names for a block's parts."""
        family, side = self.family, block - self.depth - 2
        if side >= 0:
            return {ours: stored.format(side) for ours, stored in family.side_projector.items()}
        if not 0 < block <= self.depth:
            return family.projector if block else family.stem
        return {
            ours: f"{family.layers}.{block - 1}.{stored}" for ours, stored in family.layer.items()
        }

    def linears(self, block: int) -> dict[str, tuple[int, int]]:
        """Give the [outputs, inputs] of a block's linears, as the checkpoint has them."""
        hidden, inner, text = self.hidden_size, self.inner_size, self.text_size
        wide = hidden * self.shuffle**2
        between = wide if self.tiling.patching or "inner" not in self.family.projector else text
        shapes = {
            "patch": (hidden, math.prod(self._kernel)),
            "qkv": (3 * hidden, hidden),
            **dict.fromkeys((*QKV, "o_proj"), (hidden, hidden)),
            **dict.fromkeys(("gate", "fc1"), (inner, hidden)),
            "fc2": (hidden, inner),
            "inner": (between, wide),
            "out": (text, between),
        }
        return {name: shapes[name] for name in self.modules(block) if name in shapes}

    @property
    def _kernel(self) -> Shape:
        return 3, *self.tiling.patching[2:], self.patch, self.patch

    def places(self, block: int) -> Iterator[tuple[str, str, Shape]]:
        """Yield each of a block's tensors: our name, the checkpoint's, and its shape there."""
        hidden, linears = self.hidden_size, self.linears(block)
        for name, stored in self.modules(block).items():
            shapes: dict[str, Shape]
            if name in linears:
                rows, columns = linears[name]
                shapes = {".weight": (rows, *(self._kernel if name == "patch" else [columns]))}
                shapes |= {".bias": (rows,)} if self._has_bias(name) else {}
            elif name.endswith("norm"):
                width = hidden * self.shuffle**2 if name == "wide_norm" else hidden
                shapes = dict.fromkeys((".weight", ".bias")[: 2 - self.family.rms_norms], (width,))
            elif name == "positions":
                has_class, grid = self.has_class_token, self.stored_grid or self.grid
                shapes = {"": (*[1] * has_class, grid**2 + has_class, hidden)}
            else:
                shapes = {"": (1, 1, hidden) if name == "class_token" else (hidden,)}
            yield from ((name + part, stored + part, shape) for part, shape in shapes.items())

    @property
    def stored_shapes(self) -> dict[str, Shape]:
        """Give every tensor's shape, by the checkpoint's name."""
        return {name: shape for block in self.blocks for _, name, shape in self.places(block.index)}

    def _has_bias(self, linear: str) -> bool:
        lacking = {
            **dict.fromkeys(QKV, not self.attention_bias),
            "patch": "positions" not in self.family.stem,
            "out": "inner" not in self.family.projector,
        }
        return not lacking.get(linear)

    @property
    def named_linears(self) -> dict[str, tuple[int, int]]:
        """Give every linear's shape, by the checkpoint's name."""
        return {
            self.modules(block.index)[name]: shape
            for block in self.blocks
            for name, shape in self.linears(block.index).items()
        }

    @property
    def products(self) -> int:
        """Count the multiplications for one tile."""
        layer = sum(rows * columns for rows, columns in self.linears(1).values())
        return self.depth * self.rows * (layer + 2 * self.rows * self.hidden_size)


def has_vision_encoder(config: Mapping[str, Any]) -> bool:
    return bool(config.get("vision_config")) or config["model_type"] in {*VISION_ENCODERS, *_CANNOT}


def read_vision_encoder(
    config: Mapping[str, Any],
    folder: Path,
    text_size: int,
    most_tiles: int | None = None,
    side: int | None = None,
) -> VisionSpec:
    """Read the vision encoder of a `config.json`, and its processor's files in `folder`.

    The last two are model.max_tiles and model.image_size.
    """
    kind = config["model_type"]
    if kind not in VISION_ENCODERS:
        reason = _CANNOT.get(
            kind, f"qexport has the vision encoders of {', '.join(VISION_ENCODERS)}, and no other"
        )
        raise InputError(f"model.id ({kind}) takes images, but {reason}. {TEXT_ONLY_ADVICE}.")
    try:
        vision = _read_spec(kind, _keys(config, side), folder, text_size)
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(
            f"This {kind}'s vision encoder is not supported: {error}. {TEXT_ONLY_ADVICE}."
        ) from None
    return replace(vision, tiling=vision.tiling.limited(most_tiles))


def _keys(config: Mapping[str, Any], side: int | None) -> dict[str, Any]:
    """Gather the vision encoder's keys, in the words of Idefics."""
    family, text = VISION_ENCODERS[config["model_type"]], config.get("text_config") or config
    outer = {key: config[key] for key in _OUTER_KEYS if key in config}
    keys = {**family.defaults, **outer, **(config.get("vision_config") or {})}
    for key, value in {**family.requires, "num_channels": 3, "in_channels": 3}.items():
        if keys.get(key, value) != value:
            raise ValueError(f"{key} is {keys[key]!r}")
    for key in keys.keys() & {"hidden_act", "projector_hidden_act"}:
        if keys[key] not in family.activations:
            raise ValueError(f"{key} is {keys[key]!r}")
    if family.layout == "qwen":
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        if rope.get("rope_type", rope.get("type")) not in (None, "default", "mrope"):
            raise ValueError("Genie cannot scale the RoPE of a model that takes images")
        keys["mrope_section"] = rope.get("mrope_section", keys["mrope_section"])
        keys |= {ours: keys[theirs] for ours, theirs in _QWEN_WORDS.items()}
        keys["image_size"], step = side or _FIXED_SIDE, keys["patch_size"] * keys["scale_factor"]
        if keys["image_size"] % step:
            raise InputError(f"model.image_size: this model needs a multiple of {step}. Give one.")
    elif side:
        raise InputError("model.image_size: this model's tiles have one size. Use model.max_tiles.")
    for key in ("image_size", "patch_size"):  # which may be given as a height and a width
        if isinstance(keys[key], list) and len(set(keys[key])) == 1:
            keys[key] = keys[key][0]
    if "downsample_ratio" in family.defaults:
        keys["scale_factor"] = round(1 / keys["downsample_ratio"])
    return keys


def _read_spec(kind: str, keys: Mapping[str, Any], folder: Path, text_size: int) -> VisionSpec:
    family = VISION_ENCODERS[kind]
    side, patch, shuffle = (size(keys, key) for key in ("image_size", "patch_size", "scale_factor"))
    hidden, heads = size(keys, "hidden_size"), size(keys, "num_attention_heads")
    tokens, layers = (side // patch // shuffle) ** 2, size(keys, "num_hidden_layers")
    if side // patch % shuffle or hidden % heads or not 0 < tokens <= ROWS:
        raise ValueError("its patches or its heads do not divide evenly")
    vision = VisionSpec(
        model_type=kind,
        hidden_size=hidden,
        inner_size=size(keys, "intermediate_size"),
        depth=layers,
        heads=heads,
        patch=patch,
        shuffle=shuffle,
        norm_eps=float(keys.get("layer_norm_eps", 1e-6)),
        attention_bias=bool(keys.get("attention_bias", True)),
        text_size=text_size,
        tiling=read_tiling(folder, family.layout, side, tokens, int(keys["image_token_id"])),
    )
    if family.layout != "qwen":
        return vision
    tapped = tuple(sorted(keys.get("deepstack_visual_indexes", ())))
    if not set(tapped) <= set(range(layers)):
        raise ValueError("deepstack_visual_indexes names a layer that it lacks")
    return replace(
        vision,
        tiling=replace(vision.tiling, patching=(patch, shuffle, size(keys, "temporal_patch_size"))),
        stored_grid=math.isqrt(keys.get("num_position_embeddings", 0)),
        window=keys.get("window_size", 0) // patch // shuffle * shuffle,
        full_layers=tuple(keys.get("fullatt_block_indexes", ())),
        tapped_layers=tapped,
        rope_theta=float((keys.get("rope_parameters") or {}).get("rope_theta", 1e4)),
        sections=tuple(keys["mrope_section"]),
    )
