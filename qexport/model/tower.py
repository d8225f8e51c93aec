"""Describes a vision-language model's tower: its image encoder, and the projector after it.

The tower takes one tile at a time, and gives the rows that stand for it among the text's
embeddings. Its blocks are a stem, which embeds the patches, the layers, and the projector.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qexport.errors import InputError
from qexport.model.dialects import size
from qexport.model.tiling import Layout, Tiling, read_tiling

Shape = tuple[int, ...]
LAYER_LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj", "fc1", "fc2")
TEXT_ALONE = "Set model.vision: false to export its text model alone"


@dataclass(frozen=True)
class TowerFamily:
    layout: Layout
    defaults: Mapping[str, Any]  # transformers' own, for the config and its vision_config
    stem: Mapping[str, str]  # our name for each module or tensor, and the checkpoint's
    layers: str
    layer: Mapping[str, str]
    projector: Mapping[str, str]
    requires: Mapping[str, Any]  # keys for which no other value is supported


_IDEFICS = TowerFamily(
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
        **{name: f"self_attn.{name}" for name in LAYER_LINEARS[:3]},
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
_INTERNVL = TowerFamily(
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
        **{name: f"attention.{name}" for name in LAYER_LINEARS[:3]},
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
TOWERS = {"idefics3": _IDEFICS, "smolvlm": _IDEFICS, "internvl": _INTERNVL}
_CANNOT = {
    "gemma3": "its decoder lets an image's tokens see each other both ways, and Genie gives no "
    "such mask"
}
_GELUS = ("gelu", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class TowerSpec:
    model_type: str
    hidden_size: int
    inner_size: int
    layers: int
    heads: int
    patch: int  # pixels along its side
    shuffle: int  # so many patches along each side make one row of features
    eps: float
    attention_bias: bool
    text_size: int
    tiling: Tiling

    @property
    def family(self) -> TowerFamily:
        return TOWERS[self.model_type]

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

    @property
    def blocks(self) -> range:
        return range(self.layers + 2)

    def modules(self, block: int) -> Mapping[str, str]:
        """Give the checkpoint's names for a block's parts."""
        family = self.family
        if not 0 < block <= self.layers:
            return family.projector if block else family.stem
        return {ours: f"{family.layers}.{block - 1}.{own}" for ours, own in family.layer.items()}

    def linears(self, block: int) -> dict[str, tuple[int, int]]:
        """Give the [outputs, inputs] of a block's linears."""
        hidden, inner, text = self.hidden_size, self.inner_size, self.text_size
        if block == 0:
            return {"patch": (hidden, 3 * self.patch**2)}
        if block <= self.layers:
            attention = dict.fromkeys(LAYER_LINEARS[:4], (hidden, hidden))
            return attention | {"fc1": (inner, hidden), "fc2": (hidden, inner)}
        wide = hidden * self.shuffle**2
        if "inner" in self.family.projector:
            return {"inner": (text, wide), "out": (text, text)}
        return {"out": (text, wide)}

    def places(self, block: int) -> Iterator[tuple[str, str, Shape]]:
        """Yield each of a block's tensors: our name, the checkpoint's, and its shape there."""
        hidden, linears = self.hidden_size, self.linears(block)
        for name, stored in self.modules(block).items():
            shapes: dict[str, Shape]
            if name in linears:
                rows, columns = linears[name]
                kernel = (3, self.patch, self.patch) if name == "patch" else (columns,)
                shapes = {".weight": (rows, *kernel)}
                shapes |= {".bias": (rows,)} if self._has_bias(name) else {}
            elif name.endswith("norm"):
                width = hidden * self.shuffle**2 if name == "wide_norm" else hidden
                shapes = dict.fromkeys((".weight", ".bias"), (width,))
            elif name == "positions":
                has_class = self.has_class_token
                shapes = {"": (*[1] * has_class, self.grid**2 + has_class, hidden)}
            else:
                shapes = {"": (1, 1, hidden) if name == "class_token" else (hidden,)}
            yield from ((name + part, stored + part, shape) for part, shape in shapes.items())

    def _has_bias(self, linear: str) -> bool:
        if linear == "out":
            return "inner" in self.family.projector
        return self.attention_bias or linear not in LAYER_LINEARS[:3]

    @property
    def named_linears(self) -> dict[str, tuple[int, int]]:
        """Give every linear's shape, by the checkpoint's name."""
        return {
            self.modules(block)[name]: shape
            for block in self.blocks
            for name, shape in self.linears(block).items()
        }

    @property
    def products(self) -> int:
        """Count the multiplications for one tile."""
        layer = sum(rows * columns for rows, columns in self.linears(1).values())
        return self.layers * self.rows * (layer + 2 * self.rows * self.hidden_size)


def has_tower(config: Mapping[str, Any]) -> bool:
    return bool(config.get("vision_config")) or config["model_type"] in {*TOWERS, *_CANNOT}


def read_tower(
    config: Mapping[str, Any], folder: Path, text_size: int, most_tiles: int | None
) -> TowerSpec:
    """Read the tower of a `config.json`, and its processor's files in `folder`."""
    kind = config["model_type"]
    if kind not in TOWERS:
        reason = _CANNOT.get(kind, f"qexport has the towers of {', '.join(TOWERS)}, and no other")
        raise InputError(f"model.id ({kind}) takes images, but {reason}. {TEXT_ALONE}.")
    try:
        tower = _read_tower(kind, config, folder, text_size)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(f"This {kind}'s tower is not supported: {error}. {TEXT_ALONE}.") from None
    return replace(tower, tiling=tower.tiling.limited(most_tiles))


def _read_tower(kind: str, config: Mapping[str, Any], folder: Path, text_size: int) -> TowerSpec:
    family, outer = TOWERS[kind], {k: v for k, v in config.items() if k != "hidden_size"}
    keys = {**family.defaults, **outer, **(config.get("vision_config") or {})}
    for key, value in {**family.requires, "num_channels": 3}.items():
        if keys.get(key, value) != value:
            raise ValueError(f"{key} is {keys[key]!r}")
    for key in ("hidden_act", "projector_hidden_act"):
        if keys.get(key, "gelu") not in _GELUS:
            raise ValueError(f"{key} is {keys[key]!r}")
    for key in ("image_size", "patch_size"):  # which may be given as a height and a width
        if isinstance(keys[key], list) and len(set(keys[key])) == 1:
            keys[key] = keys[key][0]
    if "downsample_ratio" in family.defaults:
        keys["scale_factor"] = round(1 / keys["downsample_ratio"])
    side, patch, shuffle = (size(keys, key) for key in ("image_size", "patch_size", "scale_factor"))
    hidden, heads = size(keys, "hidden_size"), size(keys, "num_attention_heads")
    if side // patch % shuffle or hidden % heads or side < patch:
        raise ValueError("its patches or its heads do not divide evenly")
    tokens = (side // patch // shuffle) ** 2
    return TowerSpec(
        model_type=kind,
        hidden_size=hidden,
        inner_size=size(keys, "intermediate_size"),
        layers=size(keys, "num_hidden_layers"),
        heads=heads,
        patch=patch,
        shuffle=shuffle,
        eps=float(keys.get("layer_norm_eps", 1e-6)),
        attention_bias=bool(keys["attention_bias"]),
        text_size=text_size,
        tiling=read_tiling(folder, family.layout, side, tokens, int(keys["image_token_id"])),
    )
