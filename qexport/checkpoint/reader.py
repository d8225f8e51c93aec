"""Reads a checkpoint a piece at a time, as float32 under the static decoder's names."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from qexport.checkpoint.adapter import Updates, read_adapter
from qexport.checkpoint.conversions import Converted
from qexport.checkpoint.layout import (
    EMBEDDING_TENSOR,
    HEAD_TENSOR,
    TOKEN_NORM_TENSOR,
    TOKEN_PROJECTION_TENSOR,
    TOKEN_ROWS_TENSOR,
    Place,
    layer_places,
    read_tensors,
)
from qexport.checkpoint.low_rank import LowRank
from qexport.checkpoint.quantized.dequantize import dequantize
from qexport.checkpoint.source import ModelFiles
from qexport.checkpoint.tensors import StoredTensor
from qexport.errors import InputError
from qexport.kernels.matmul import linear
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.modules import Weights, by_output
from qexport.model.vision_blocks import Features, with_features

_WHOLE = slice(None)
_SLICE_WEIGHTS = 1 << 22


class Checkpoint:
    """Every read returns new tensors on `device`, with `merged` and the multipliers folded in."""

    def __init__(
        self,
        spec: ModelSpec,
        files: Sequence[Path],
        merged: Sequence[Path] = (),
        switchable: Sequence[Path] = (),
        device: str = "cpu",
    ) -> None:
        """`merged` and `switchable` are the folders of adapters."""
        self.spec, self.device = spec, torch.device(device)
        self._tensors = read_tensors(spec, files)
        self.features: Features = {}  # the features of the image tiles whose tokens `embed` accepts
        self._merged: list[Updates] = []
        for folder in merged:
            lora = read_adapter(folder, self.spec)
            self.spec = lora.spec
            self._merged.append(lora.updates)
            # a switchable adapter's whole tensors are known to equal the base's
            if folder not in switchable:
                self._tensors |= lora.replacements
        self.switchable = [read_adapter(folder, self.spec).updates for folder in switchable]

    def vocabulary_slices(self) -> list[slice]:
        """Give row ranges in which to work through the embedding and the head."""
        total, step = self.spec.vocab_size, min(_SLICE_WEIGHTS // self.spec.hidden_size, 8192)
        return [slice(start, min(start + step, total)) for start in range(0, total, step)]

    def embedding(self, rows: slice | Tensor) -> Tensor:
        return self.tensor(EMBEDDING_TENSOR, rows).mul_(self.spec.embedding_multiplier)

    def embed(self, input_ids: Tensor) -> Tensor:
        """Map [T] ids to the first hidden state, [1, 1, T, C]."""
        return with_features(input_ids, self._look_up, self.features)

    def _look_up(self, input_ids: Tensor) -> Tensor:
        used, order = input_ids.cpu().unique(return_inverse=True)
        rows = self.tensor(EMBEDDING_TENSOR, used)[order.to(self.device)]
        return rows.mul_(self.spec.embedding_multiplier)[None, None]

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor:
        return self.token_table(torch.tensor(ids), self.spec.token_columns(layer))[None, None]

    def token_table(self, rows: slice | Tensor, columns: slice = _WHOLE) -> Tensor:
        """Compute the per-layer embeddings of some tokens. `columns` must cover whole layers.

        The projection of a token's embedding depends only on that token, so it is added here once,
        and the device does not compute it.
        """
        spec, size = self.spec, self.spec.token_input_size
        projection = self.tensor(TOKEN_PROJECTION_TENSOR, columns).mul_(spec.hidden_size**-0.5)
        by_layer = linear(self.embedding(rows), projection).unflatten(1, (-1, size))
        normed = rms_norm(by_layer, [size], self.tensor(TOKEN_NORM_TENSOR), spec.rms_norm_eps)
        looked_up = self.tensor(TOKEN_ROWS_TENSOR, rows, columns)
        return normed.flatten(1).add_(looked_up, alpha=size**0.5).mul_(0.5**0.5)

    def token_table_bound(self) -> float:
        """Return an upper bound on the per-layer embeddings' magnitude, without computing them."""
        table_peak = max(
            self.tensor(TOKEN_ROWS_TENSOR, s).abs_().max() for s in self.vocabulary_slices()
        )
        largest = table_peak + self.tensor(TOKEN_NORM_TENSOR).abs().max()
        return float(largest * (self.spec.token_input_size / 2) ** 0.5)

    def layer(self, layer: int, with_switchable: bool = False) -> Weights:
        """Read a layer's weights.

        `with_switchable` adds each adapter's factors, padded to one rank and stacked along it:
        `LINEAR.stacked_a` is [ranks, inputs] and `LINEAR.stacked_b` is [outputs, ranks]. Whatever
        rescales or rotates a linear does the same to them."""
        spec, places = self.spec, dict(layer_places(self.spec, layer))
        weights = {name: self.tensor(place.tensor, place.rows) for name, place in places.items()}
        kind = spec.layer_kinds[layer]
        for name, rank in kind.lora_ranks if with_switchable else ():
            a, b = self._stacked(places[f"{name}.weight"], kind.linears[name], rank)
            weights |= {f"{name}.stacked_a": a, f"{name}.stacked_b": b}
        for sublayer in kind.sublayers:
            for norm in sublayer.norms:
                weights[f"{norm}.weight"] += spec.family.gain_offset
            sublayer.fold_constants(weights)
            if spec.residual_multiplier != 1:
                for projection in sublayer.output_projections:
                    for name in by_output(weights, projection):
                        weights[name] *= spec.residual_multiplier
        return weights

    def norm_gain(self, layer: int, norm: str) -> Tensor:
        place = dict(layer_places(self.spec, layer))[f"{norm}.weight"]
        return self.tensor(place.tensor).add_(self.spec.family.gain_offset)

    def head(self, rows: slice) -> Weights:
        spec = self.spec
        divisor = spec.logits_scaling * (spec.logit_cap or 2) / 2
        gain = self.tensor(spec.family.final_norm).add_(spec.family.gain_offset)
        weights = {
            "norm.weight": gain,
            "lm_head.weight": self.tensor(HEAD_TENSOR, rows).div_(divisor),
        }
        if spec.logit_cap:
            cap = gain.new_tensor([spec.logit_cap])
            weights |= {"soft_cap.span": 2 * cap, "soft_cap.cap": cap}
        return weights

    def _stacked(self, place: Place, shape: tuple[int, int], rank: int) -> tuple[Tensor, Tensor]:
        a = torch.zeros(len(self.switchable), rank, shape[1], device=self.device)
        b = torch.zeros(shape[0], len(self.switchable), rank, device=self.device)
        for number, updates in enumerate(self.switchable):
            start = 0
            for update in (u for u in updates.get(place.tensor, ()) if u.touches(place.rows)):
                left, right = self._factors(update, place.shape[0])
                ranks = slice(start, start := start + update.rank)
                a[number, ranks] = right
                b[:, number, ranks] = left[place.rows] * update.scale
        return a.flatten(0, 1), b.flatten(1)

    def tensor(
        self, name: str, rows: slice | Tensor | list[int] = _WHOLE, columns: slice = _WHOLE
    ) -> Tensor:
        """Read a tensor by its Hugging Face name, with adapters merged in and nothing folded."""
        rows = torch.tensor(rows) if isinstance(rows, list) else rows
        tensor = self._load(self._tensors[name], rows, columns)
        module, _, parameter = name.rpartition(".")
        height = self._tensors[name].shape[0]
        for update in (u for updates in self._merged for u in updates.get(f"{module}.weight", ())):
            if parameter == "weight":
                left, right = self._factors(update, height)
                tensor.addmm_(left[rows], right[:, columns], alpha=update.scale)
            if parameter == "weight" and update.magnitude:
                norms = self._vector(update.magnitude, update, height)[rows]
                is_changed = _aligned(tensor.new_ones(update.shape[0], 1), update, height)[rows] > 0
                present = tensor.norm(dim=1, keepdim=True).clamp_min_(1e-30)
                tensor *= torch.where(is_changed, norms / present, 1)
            if parameter == "bias" and update.bias:
                tensor.add_(
                    self._vector(update.bias, update, height)[rows][:, 0], alpha=update.scale
                )
        return tensor

    def _factors(self, update: LowRank, height: int) -> tuple[Tensor, Tensor]:
        """Read an update's factors, as [height, rank] and [rank, inputs]."""
        a, b = self._load(update.a), self._load(update.b)
        left, right = (a.T, b.T) if update.transposed else (b, a)
        return _aligned(left, update, height), right

    def _vector(self, source: StoredTensor, update: LowRank, height: int) -> Tensor:
        """Read a vector that has a value for each of an update's rows, as [height, 1]."""
        return _aligned(self._load(source)[:, None], update, height)

    def _load(
        self, source: StoredTensor, rows: slice | Tensor = _WHOLE, columns: slice = _WHOLE
    ) -> Tensor:
        if isinstance(source, Converted):
            whole = torch.cat([self._load(part, taken) for part, taken in source.parts])
            whole = whole.movedim(-1, 1) if source.channels_last else whole.view(source.shape)
            return whole[..., columns][rows].contiguous().add_(source.offset)
        if source.scaling:
            stored = dequantize(source, rows, _read)[..., columns]
        else:
            stored = _read(source)[..., columns][rows]
        return _finite(stored.to(self.device, torch.float32, copy=not source.scaling), source)


def read_float(source: StoredTensor) -> Tensor:
    """Read a tensor that is not quantized, as float32."""
    return _finite(_read(source).to(torch.float32, copy=True), source)


def _finite(tensor: Tensor, source: StoredTensor) -> Tensor:
    if not tensor.sum().isfinite():
        raise InputError(
            f"{source.name} in {source.file} holds NaN or infinite values. The training diverged "
            "or the file is damaged: use an earlier checkpoint, or download it again."
        )
    return tensor


def _aligned(matrix: Tensor, update: LowRank, height: int) -> Tensor:
    """Pad or crop an update's rows, [rows, N], to those of its weight, [height, N]."""
    return pad(matrix, (0, 0, update.offset, height - update.offset - len(matrix)))


def _read(source: StoredTensor) -> Tensor:
    # Opened for each read: the mapped pages count as this process's memory while they are held.
    with safe_open(source.file, "pt") as stored:
        tensor: Tensor = stored.get_tensor(source.name)
    return tensor


def open_checkpoint(
    files: ModelFiles, spec: ModelSpec, device: str, applied: int | None = None
) -> Checkpoint:
    """Open the model's weights. `applied` merges in one of the switchable adapters."""
    merged = [files.adapter] if files.adapter else []
    merged += [] if applied is None else [files.switchable[applied]]
    return Checkpoint(spec, files.shards, merged, files.switchable, device)
