"""Carries what a layer reads besides the residual stream and its own past.

That is its row of a per-layer table for each token, the keys and values that an earlier layer lends
it, and what pictures change: rows that are added to the stream, and the tokens' positions. Most
models have none of these, and their relays stay empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from qexport.model.spec import ADDED_FEATURES, ModelSpec
from qexport.model.sublayers.declarations import TOKEN_INPUT, Axis, Carry
from qexport.model.tower_blocks import Features, with_features

SHIFTS = "shifts"  # [T, pairs]: how far each of RoPE's pairs is from the token's plain position


class ContextSource(Protocol):
    spec: ModelSpec

    @property
    def features(self) -> Features: ...

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor:
        """Look up a layer's part of the per-layer table, as [1, 1, T, size]."""


class ForwardContext:
    """Follows one run of tokens through the layers."""

    def __init__(
        self,
        model: ContextSource,
        ids: Sequence[int],
        basis: Callable[[Tensor], Tensor] = lambda features: features,
        earlier_rows: Sequence[int] | None = None,
    ) -> None:
        """`basis` takes the model's features to the stream's. `earlier_rows` counts, for each
        token, the pictures' rows before it, if the tokens are not one whole sequence."""
        self._model, self._ids, self._basis, self._earlier_rows = model, ids, basis, earlier_rows
        self.lent: dict[str, Tensor] = {}  # as LAYER.OUTPUT

    def inputs(self, layer: int, start: int = 0, count: int | None = None) -> dict[str, Tensor]:
        """Give a layer's inputs for some of the tokens, by their declared names."""
        spec, count = self._model.spec, len(self._ids) - start if count is None else count
        given, ids = {}, self._ids[start : start + count]
        for own in spec.layer_kinds[layer].tensors:
            if own.name == TOKEN_INPUT:
                given[own.name] = self._model.token_inputs(layer, ids)
            elif own.name == ADDED_FEATURES:
                given[own.name] = self._added_features(layer, ids)
            elif own.kv_source_layer is not None and own.carry is Carry.STEP:
                lent = self.lent[f"{own.kv_source_layer}.{own.output}"]
                given[own.name] = lent.narrow(own.shape.index(Axis.TOKENS), start, count)
        if spec.tower and spec.tower.sections:
            given[SHIFTS] = self._shifts(spec.tower.tiling.tokens)[
                start : start + count, spec.tower.rope_axes
            ]
        return given

    def _added_features(self, layer: int, ids: Sequence[int]) -> Tensor:
        features = self._model.features
        zeros = torch.zeros(1, 1, len(ids), self._model.spec.hidden_size)
        if min(ids) >= 0:
            return zeros
        zeros = zeros.to(next(iter(features.values())))
        return self._basis(with_features(torch.tensor(ids), lambda _: zeros, features, layer + 1))

    def _shifts(self, tokens: int) -> Tensor:
        """Give each token's time, row and column, less its plain position, [T, 3].

        A picture's tokens all have its first one's time, and spread from there by row and column.
        The text after it goes on from the furthest of those.
        """
        is_row, side = (torch.tensor(self._ids) < 0).long(), math.isqrt(tokens)
        rows = (
            is_row.cumsum(0) - is_row
            if self._earlier_rows is None
            else torch.tensor(self._earlier_rows)
        )
        within = rows % tokens
        own = torch.stack([0 * within, within // side, within % side], 1) - within[:, None]
        return own - (rows // tokens * (tokens - side))[:, None]

    def names(self, layer: int) -> list[str]:
        """Name a layer's outputs after the hidden state, if it lends them."""
        spec = self._model.spec
        lent = spec.layer_kinds[layer].carried if layer in spec.kv_source_layers else ()
        return [f"{layer}.{own.output}" for own in lent]

    def keep(self, layer: int, outputs: Sequence[Tensor]) -> None:
        """Take a layer's outputs after the hidden state. Its steps come in order."""
        carried = self._model.spec.layer_kinds[layer].carried
        for name, own, new in zip(self.names(layer), carried, outputs, strict=False):
            self.lent[name] = (
                torch.cat([self.lent[name], new], own.axis) if name in self.lent else new
            )
