"""The float model and the quantized one behind one interface, each loaded a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from qexport.ir import simulate
from qexport.ir.block import QuantizedModel
from qexport.model.checkpoint import Checkpoint
from qexport.model.decoder import float_block, float_head
from qexport.model.inputs import BlockFunction, Past, advance
from qexport.model.spec import ModelSpec


class Streamed(Protocol):
    spec: ModelSpec

    def embed(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]: ...

    def layer(self, layer: int) -> BlockFunction: ...

    def head_slices(self) -> Iterator[BlockFunction]: ...


class FloatModel:
    """The checkpoint as it is: no rotation, no rounding."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.spec = checkpoint, checkpoint.spec

    def embed(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        return (self.checkpoint.embed(torch.tensor(ids)) for ids in sequences)

    def layer(self, layer: int) -> BlockFunction:
        return float_block(self.spec, layer, self.checkpoint.layer(layer))

    def head_slices(self) -> Iterator[BlockFunction]:
        for part in self.checkpoint.vocabulary_slices():
            yield float_head(self.spec, self.checkpoint.head(part))


class SimulatedModel:
    """The integers and encodings that are compiled, run in float arithmetic."""

    def __init__(self, model: QuantizedModel, checkpoint: Checkpoint) -> None:
        self.model, self.spec, self.device = model, checkpoint.spec, checkpoint.device
        self._slices = checkpoint.vocabulary_slices()

    def embed(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        table = self.model.block(0)
        return (simulate.embed(table, torch.tensor(ids), self.device) for ids in sequences)

    def layer(self, layer: int) -> BlockFunction:
        return simulate.Simulation(self.model.block(self.spec.layers[layer].index), self.device)

    def head_slices(self) -> Iterator[BlockFunction]:
        head = self.model.block(-1)
        return (simulate.head_slice(head, part, self.device) for part in self._slices)


def logits(model: Streamed, hidden: Tensor) -> Tensor:
    """[T, vocabulary], for a few tokens."""
    return torch.cat([head(hidden)[0][0, 0] for head in model.head_slices()], -1)


def generate(
    model: Streamed,
    prompts: Sequence[Sequence[int]],
    length: int,
    stop: Sequence[int],
    on_step: Callable[[], None],
) -> list[list[int]]:
    """Greedy answers to all prompts at once, since each new token reloads every layer."""
    answers: list[list[int]] = [[] for _ in prompts]
    pending = dict(enumerate(prompts))
    pasts: dict[tuple[int, int], Past] = {}
    while pending:
        hidden = dict(zip(pending, model.embed(list(pending.values())), strict=True))
        for layer in range(model.spec.num_hidden_layers):
            block = model.layer(layer)
            for n, x in hidden.items():
                hidden[n], pasts[n, layer] = advance(
                    block, model.spec, layer, x, pasts.get((n, layer))
                )
        last = torch.cat([x[:, :, -1:] for x in hidden.values()], 2)
        for n, token in zip(hidden, logits(model, last).argmax(-1).tolist(), strict=True):
            pending[n] = [token]
            if token not in stop:
                answers[n].append(token)
            if token in stop or len(answers[n]) == length:
                del pending[n]
        on_step()
    return answers
