"""The parameters of the outlier transforms, which the scan derives from calibration text."""

from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from qexport.model.network import LayerKind
from qexport.model.spec import ModelSpec
from qexport.quantize.weights.compander import CompanderSpan

_FILE = "outliers.safetensors"
_MODEL_WIDE = ("sink", "bands")
_BY_LAYER = ("neuron_gains", "key_gains", "mean_keys", "value_mixing")


@dataclass
class Outliers:
    """The parameters of each transform. The dicts omit the layers that need no transform."""

    sink: Tensor | None = None  # the sink's direction, [C], in the checkpoint's basis
    bands: Tensor | None = None  # the basis of bands.py, [C, C], if the recipe uses one
    compander: CompanderSpan | None = None
    neuron_gains: dict[int, Tensor] = field(default_factory=dict)  # [neurons]
    key_gains: dict[int, Tensor] = field(default_factory=dict)  # [kv_heads or 1, D]
    mean_keys: dict[int, Tensor] = field(default_factory=dict)  # [kv_heads, D]
    value_mixing: dict[int, Tensor] = field(default_factory=dict)  # [kv_heads, D, D]

    def layer_kinds(self, spec: ModelSpec) -> list[LayerKind]:
        """Return the model's layer kinds, with the modules that the transforms add."""
        ends = (span.compressed_after, span.expanded_after) if (span := self.compander) else ()
        return [
            replace(
                kind,
                side_linears=tuple(
                    sublayer.output_projection
                    for sublayer in kind.sublayers
                    if (sublayer.neurons or sublayer.stacked) and layer in self.neuron_gains
                ),
                has_compander=layer in ends,
            )
            for layer, kind in enumerate(spec.layer_kinds)
        ]

    def save(self, folder: Path) -> None:
        tensors = {
            name: tensor for name in _MODEL_WIDE if (tensor := getattr(self, name)) is not None
        }
        if self.compander:
            tensors["compander"] = torch.tensor(astuple(self.compander), dtype=torch.float64)
        for kind in _BY_LAYER:
            tensors |= {f"{kind}.{layer}": tensor for layer, tensor in getattr(self, kind).items()}
        save_file(
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, folder / _FILE
        )

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "Outliers":
        tensors = load_file(folder / _FILE, str(device))
        found = cls()
        for name in _MODEL_WIDE:
            setattr(found, name, tensors.pop(name, None))
        if "compander" in tensors:
            first, last, gain, knee = tensors.pop("compander").tolist()
            found.compander = CompanderSpan(int(first), int(last), gain, knee)
        for name, tensor in tensors.items():
            kind, layer = name.split(".")
            getattr(found, kind)[int(layer)] = tensor
        return found
