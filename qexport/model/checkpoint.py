"""Reads a checkpoint a piece at a time, as float32 under the static decoder's names."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from qexport.errors import InputError
from qexport.model.adapter import LowRank, read_adapter
from qexport.model.decoder import Weights
from qexport.model.layout import (
    EMBEDDING_TENSOR,
    HEAD_TENSOR,
    NORM_TENSOR,
    layer_places,
    read_tensors,
)
from qexport.model.source import ModelFiles
from qexport.model.spec import ModelSpec
from qexport.model.tensors import Stored

_WHOLE = slice(None)
_SLICE_WEIGHTS = 1 << 22


class Checkpoint:
    """Every read returns new tensors on `device`, with the adapter and multipliers merged in."""

    def __init__(
        self,
        spec: ModelSpec,
        files: Sequence[Path],
        adapter: Path | None = None,
        device: str = "cpu",
    ) -> None:
        self.spec, self.device = spec, torch.device(device)
        self._tensors = read_tensors(spec, files)
        self._updates: dict[str, LowRank] = {}
        if adapter:
            lora = read_adapter(adapter, spec)
            self.spec, self._updates = lora.spec, lora.updates
            self._tensors |= lora.replacements

    def vocabulary_slices(self) -> list[slice]:
        """Row ranges in which to work through the embedding and the head."""
        total, step = self.spec.vocab_size, min(_SLICE_WEIGHTS // self.spec.hidden_size, 8192)
        return [slice(start, min(start + step, total)) for start in range(0, total, step)]

    def embedding(self, rows: slice) -> Tensor:
        return self._read(EMBEDDING_TENSOR, rows).mul_(self.spec.embedding_multiplier)

    def embed(self, input_ids: Tensor) -> Tensor:
        """[T] ids to the first hidden state, [1, 1, T, C]."""
        used, order = input_ids.cpu().unique(return_inverse=True)
        rows = self._read(EMBEDDING_TENSOR, used)[order.to(self.device)]
        return rows.mul_(self.spec.embedding_multiplier)[None, None]

    def layer(self, layer: int) -> Weights:
        spec = self.spec
        weights = {
            name: self._read(place.tensor, place.rows) for name, place in layer_places(spec, layer)
        }
        for name, tensor in weights.items():
            if name.endswith("norm.weight"):
                tensor += spec.family.gain_offset
        gain = torch.ones(spec.head_dim, device=self.device)
        if (rope := spec.layer_ropes[layer]) is not None:
            gain[: 2 * spec.rotary_pairs] = spec.ropes[rope].gain
        scale_heads(weights, spec, "q", gain * spec.attention_multiplier)
        scale_heads(weights, spec, "k", gain)
        for name, tensor in weights.items():
            if name.startswith(("o_proj", "down_proj")) and spec.residual_multiplier != 1:
                tensor *= spec.residual_multiplier
        return weights

    def head(self, rows: slice) -> Weights:
        return {
            "norm.weight": self._read(NORM_TENSOR).add_(self.spec.family.gain_offset),
            "lm_head.weight": self._read(HEAD_TENSOR, rows).div_(self.spec.logits_scaling),
        }

    def _read(self, name: str, rows: slice | Tensor = _WHOLE) -> Tensor:
        tensor = self._load(self._tensors[name], rows)
        if update := self._updates.get(name):
            a, b = self._load(update.a), self._load(update.b)
            left, right = (a.T, b.T) if update.transposed else (b, a)
            tensor.addmm_(left[rows], right, alpha=update.scale)
        return tensor

    def _load(self, source: Stored, rows: slice | Tensor = _WHOLE) -> Tensor:
        file, name = source.file, source.name
        # Opened for each read: the mapped pages count as this process's memory until it is closed.
        with safe_open(file, "pt") as stored:
            tensor: Tensor = stored.get_tensor(name)[rows].to(self.device, torch.float32, copy=True)
        if not tensor.sum().isfinite():
            raise InputError(
                f"{name} in {file} holds NaN or infinite values. The training diverged or the "
                "file is damaged: use an earlier checkpoint, or download it again."
            )
        return tensor


def open_checkpoint(files: ModelFiles, spec: ModelSpec, device: str) -> Checkpoint:
    """`device` is auto, cpu or cuda. Every tensor follows the checkpoint's to its device."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"--device cuda: torch {torch.__version__} sees no GPU. "
            "Install a CUDA build of torch, or use --device cpu."
        )
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return Checkpoint(spec, files.shards, files.adapter, device)


def scale_heads(weights: Weights, spec: ModelSpec, side: str, gain: Tensor) -> None:
    """Multiply the queries ("q") or keys ("k") by a gain of shape [D] or [heads, D], in place."""
    if spec.family.qk_norm:
        weights[f"{side}_norm.weight"] *= gain
        return
    weights[f"{side}_proj.weight"].view(-1, spec.head_dim, spec.hidden_size).mul_(gain[..., None])
    if f"{side}_proj.bias" in weights:
        weights[f"{side}_proj.bias"].view(-1, spec.head_dim).mul_(gain)
