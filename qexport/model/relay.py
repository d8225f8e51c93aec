"""Carries what a layer reads besides the residual stream and its own past.

That is its row of a per-layer table for each token, and the keys and values that an earlier layer
lends it. Most models have neither, and their relays stay empty.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from qexport.model.spec import ModelSpec
from qexport.sublayers.declarations import TOKEN_INPUT, Axis, Carry


class HasTokenInputs(Protocol):
    spec: ModelSpec

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor:
        """Look up a layer's part of the per-layer table, as [1, 1, T, size]."""


class Relay:
    """Follows one run of tokens through the layers."""

    def __init__(self, model: HasTokenInputs, ids: Sequence[int]) -> None:
        self._model, self._ids = model, ids
        self.lent: dict[str, Tensor] = {}  # as LAYER.OUTPUT

    def inputs(self, layer: int, start: int = 0, count: int | None = None) -> dict[str, Tensor]:
        """Give a layer's inputs for some of the tokens, by their declared names."""
        given, count = {}, len(self._ids) - start if count is None else count
        for own in self._model.spec.layer_kinds[layer].tensors:
            if own.name == TOKEN_INPUT:
                given[own.name] = self._model.token_inputs(layer, self._ids[start : start + count])
            elif own.lender is not None and own.carry is Carry.STEP:
                lent = self.lent[f"{own.lender}.{own.output}"]
                given[own.name] = lent.narrow(own.shape.index(Axis.TOKENS), start, count)
        return given

    def names(self, layer: int) -> list[str]:
        """Name a layer's outputs after the hidden state, if it lends them."""
        spec = self._model.spec
        lent = spec.layer_kinds[layer].carried if layer in spec.lenders else ()
        return [f"{layer}.{own.output}" for own in lent]

    def keep(self, layer: int, outputs: Sequence[Tensor]) -> None:
        """Take a layer's outputs after the hidden state. Its steps come in order."""
        carried = self._model.spec.layer_kinds[layer].carried
        for name, own, new in zip(self.names(layer), carried, outputs, strict=False):
            self.lent[name] = (
                torch.cat([self.lent[name], new], own.axis) if name in self.lent else new
            )
