"""The float model and the quantized one behind one interface, each loaded a block at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from qexport.checkpoint.reader import Checkpoint
from qexport.ir import simulate
from qexport.ir.block import QuantizedBlock, QuantizedModel
from qexport.ir.token_table import TokenTable
from qexport.kernels.matmul import has_int8_matmul, with_fast_linears
from qexport.model.decoder import float_block, float_head
from qexport.model.network import LayerKind
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.declarations import TOKEN_INPUT
from qexport.model.sublayers.experts import Experts
from qexport.model.tiling import Tiles
from qexport.model.vision_blocks import Features, with_features
from qexport.runtime.inputs import BlockFunction
from qexport.runtime.vision import float_vision_block, tile_features

_SLICES_IN_A_SESSION = (
    12  # of the vocabulary; a call of ONNX Runtime costs as much as a small slice
)


class Streamed(Protocol):
    spec: ModelSpec
    device: torch.device
    weight_bytes: int  # that each weight of a kept block takes

    @property
    def features(self) -> Features: ...

    def encode_images(self, tiles: Tiles) -> None:
        """Encode these image tiles, so that `embed` accepts their tokens."""

    def embed(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]: ...

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor: ...

    def layer(self, layer: int, kept_threads: int = 0) -> BlockFunction:
        """Load a layer. With `kept_threads`, it is kept for many short steps on so many threads."""

    def head_slices(self, kept_threads: int = 0) -> Iterator[BlockFunction]: ...


class FloatModel:
    """The checkpoint as it is: no rotation, no rounding."""

    weight_bytes = 4

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.spec, self.device = checkpoint, checkpoint.spec, checkpoint.device

    @property
    def features(self) -> Features:
        return self.checkpoint.features

    def encode_images(self, tiles: Tiles) -> None:
        if vision := self.spec.vision:
            load = partial(float_vision_block, vision, self.checkpoint.tensor)
            self.checkpoint.features = tile_features(
                vision, load, tiles, self.features, self.device
            )

    def embed(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        return (self.checkpoint.embed(torch.tensor(ids)) for ids in sequences)

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor:
        return self.checkpoint.token_inputs(layer, ids)

    def layer(self, layer: int, kept_threads: int = 0) -> BlockFunction:
        return with_fast_linears(float_block(self.spec, layer, self.checkpoint.layer(layer)))

    def head_slices(self, kept_threads: int = 0) -> Iterator[BlockFunction]:
        for part in self.checkpoint.vocabulary_slices():
            yield with_fast_linears(float_head(self.spec, self.checkpoint.head(part)))


class SimulatedModel:
    """The integers and encodings that are compiled, run in float arithmetic."""

    def __init__(self, model: QuantizedModel, checkpoint: Checkpoint) -> None:
        self.model, self.spec, self.device = model, checkpoint.spec, checkpoint.device
        self._slices, self.adapters = checkpoint.vocabulary_slices(), len(checkpoint.switchable)
        self.features: Features = {}
        is_narrow = self._can_use_onnx(self.spec.layer_kinds) or has_int8_matmul(self.device)
        self.weight_bytes = 1 if is_narrow else 2 if self.spec.experts else 4

    def _can_use_onnx(self, kinds: Iterable[LayerKind]) -> bool:
        """torch simulates a float16 state, whose ops are for a fixed number of tokens, and
        experts, of which ONNX Runtime would run all."""
        return self.device.type == "cpu" and not any(
            kind.find(Experts) or any(tensor.float16 for tensor in kind.tensors) for kind in kinds
        )

    @cached_property
    def _table(self) -> QuantizedBlock:
        return self.model.block(0)

    def encode_images(self, tiles: Tiles) -> None:
        def load(index: int) -> BlockFunction:
            return simulate.Simulation(QuantizedBlock.load(self.model.vision[index]), self.device)

        if vision := self.spec.vision:
            self.features = tile_features(vision, load, tiles, self.features, self.device)

    def embed(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        look_up = partial(simulate.embed, self._table, device=self.device)
        return (with_features(torch.tensor(ids), look_up, self.features) for ids in sequences)

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor:
        spec, encoding = self.spec, self._table.encodings[TOKEN_INPUT]
        table = TokenTable(self.model.folders[0], spec.token_table_width, encoding)
        rows = torch.from_numpy(table.read(ids, spec.token_columns(layer)))
        return rows.to(self.device)[None, None]

    def layer(self, layer: int, kept_threads: int = 0) -> BlockFunction:
        block, kind = self.model.block(self.spec.layers[layer].index), self.spec.layer_kinds[layer]
        exact = ["mask", *(tensor.name for tensor in kind.carried)]
        return self._runner(block, kept_threads * self._can_use_onnx([kind]), exact)

    def head_slices(self, kept_threads: int = 0) -> Iterator[BlockFunction]:
        head, threads = self.model.block(-1), kept_threads * self._can_use_onnx([])
        step = _SLICES_IN_A_SESSION if threads else 1
        runs = (self._slices[at : at + step] for at in range(0, len(self._slices), step))
        parts = (slice(run[0].start, run[-1].stop) for run in runs)
        return (self._runner(head.head_rows(part), threads) for part in parts)

    def _runner(
        self, block: QuantizedBlock, threads: int, exact: Sequence[str] = ()
    ) -> BlockFunction:
        if not threads:
            return simulate.Simulation(block, self.device)
        from qexport.runtime.onnx_block import OnnxBlock  # most tasks need no ONNX Runtime

        return OnnxBlock(block, threads, exact)


def logits(model: Streamed, hidden: Tensor) -> Tensor:
    """Compute the logits, [T, vocabulary], of a short hidden state, [1, 1, T, C]."""
    return torch.cat([head(hidden)[0][0, 0] for head in model.head_slices()], -1)


class Resident:
    """Keeps as many of a model's blocks in memory as fit, for work that runs them many times."""

    def __init__(
        self, model: Streamed, budget: int, at_once: int = 1, few_steps: bool = False
    ) -> None:
        """`at_once` is the number of threads that will call a block at the same time.

        For `few_steps`, a faster block is not worth its loading, if the usual one is as small.
        """
        spec, threads = (
            model.spec,
            torch.get_num_threads() * (not (few_steps and has_int8_matmul(model.device))),
        )
        self._threads = math.ceil(threads / at_once)
        self._model, self.spec, self.device = model, spec, model.device
        self.weight_bytes = size = model.weight_bytes
        head_bytes = size * spec.vocab_size * spec.hidden_size
        self._head = list(model.head_slices(threads)) if head_bytes <= budget else []
        self._kept = (budget - head_bytes * bool(self._head)) // (size * spec.layer_parameters)
        self._layers: dict[int, BlockFunction] = {}

    @property
    def features(self) -> Features:
        return self._model.features

    def encode_images(self, tiles: Tiles) -> None:
        self._model.encode_images(tiles)

    def embed(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        return self._model.embed(sequences)

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor:
        return self._model.token_inputs(layer, ids)

    def layer(self, layer: int, kept_threads: int = 0) -> BlockFunction:
        if layer < self._kept and layer not in self._layers:
            self._layers[layer] = self._model.layer(layer, self._threads)
        return self._layers.get(layer) or self._model.layer(layer)

    def head_slices(self, kept_threads: int = 0) -> Iterator[BlockFunction]:
        return iter(self._head) if self._head else self._model.head_slices()
