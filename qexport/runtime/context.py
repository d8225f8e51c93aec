"""Holds a layer's inputs other than the residual stream and that layer's KV cache or state.

These are the per-layer embeddings, a KV cache shared from an earlier layer, and, with images, the
features that are added to the residual stream and the tokens' positions. Most models have none of
these, and their contexts stay empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from qexport.model.network import ADDED_FEATURES
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.declarations import TOKEN_INPUT, Axis, Carry
from qexport.model.vision_blocks import Features, with_features

SHIFTS = "shifts"  # [T, pairs]: each RoPE pair's position minus the token's index


class ContextSource(Protocol):
    spec: ModelSpec

    @property
    def features(self) -> Features: ...

    def token_inputs(self, layer: int, ids: Sequence[int]) -> Tensor:
        """Look up a layer's part of the per-layer table, as [1, 1, T, size]."""


class ForwardContext:
    """The extra inputs of one sequence of tokens during one pass through the layers."""

    def __init__(
        self,
        model: ContextSource,
        ids: Sequence[int],
        basis: Callable[[Tensor], Tensor] = lambda features: features,
        earlier_rows: Sequence[int] | None = None,
    ) -> None:
        """`basis` maps image features, [..., C], into the basis of the residual stream.

        `earlier_rows` gives the number of image tokens before each token. It is needed if `ids` is
        not one whole sequence.
        """
        self._model, self._ids, self._basis, self._earlier_rows = model, ids, basis, earlier_rows
        self.spec = model.spec
        self.shared_kv: dict[str, Tensor] = {}  # the shared KV caches, by LAYER.OUTPUT

    def inputs(self, layer: int, start: int = 0, count: int | None = None) -> dict[str, Tensor]:
        """Give a layer's inputs for some of the tokens, by their declared names."""
        spec, count = self.spec, len(self._ids) - start if count is None else count
        given, ids = {}, self._ids[start : start + count]
        for tensor in spec.layer_kinds[layer].tensors:
            if tensor.name == TOKEN_INPUT:
                given[tensor.name] = self._model.token_inputs(layer, ids)
            elif tensor.name == ADDED_FEATURES:
                given[tensor.name] = self._added_features(layer, ids)
            elif tensor.kv_source_layer is not None and tensor.carry is Carry.STEP:
                shared = self.shared_kv[f"{tensor.kv_source_layer}.{tensor.output}"]
                given[tensor.name] = shared.narrow(tensor.shape.index(Axis.TOKENS), start, count)
        if spec.vision and spec.vision.sections:
            given[SHIFTS] = self._shifts(spec.vision.tiling.tokens)[
                start : start + count, spec.vision.rope_axes
            ]
        return given

    def _added_features(self, layer: int, ids: Sequence[int]) -> Tensor:
        features = self._model.features
        zeros = torch.zeros(1, 1, len(ids), self.spec.hidden_size)
        if min(ids) >= 0:
            return zeros
        zeros = zeros.to(next(iter(features.values())))
        return self._basis(with_features(torch.tensor(ids), lambda _: zeros, features, layer + 1))

    def _shifts(self, tokens: int) -> Tensor:
        """Return each token's M-RoPE position (time, row, column) minus its index, [T, 3].

        All tokens of an image have the time of its first token, and their row and column count up
        from that value. The text after the image continues from the largest of these positions.
        """
        is_image_token, side = (torch.tensor(self._ids) < 0).long(), math.isqrt(tokens)
        rows = (
            is_image_token.cumsum(0) - is_image_token
            if self._earlier_rows is None
            else torch.tensor(self._earlier_rows)
        )
        within = rows % tokens
        offsets = torch.stack([0 * within, within // side, within % side], 1) - within[:, None]
        return offsets - (rows // tokens * (tokens - side))[:, None]

    def names(self, layer: int) -> list[str]:
        """Name a layer's outputs after the hidden state, if later layers share them."""
        spec = self.spec
        shared = spec.layer_kinds[layer].carried if layer in spec.kv_source_layers else ()
        return [f"{layer}.{tensor.output}" for tensor in shared]

    def keep(self, layer: int, outputs: Sequence[Tensor]) -> None:
        """Store a layer's new keys and values, if later layers share them. Steps come in order."""
        carried = self.spec.layer_kinds[layer].carried
        for name, tensor, new in zip(self.names(layer), carried, outputs, strict=False):
            self.shared_kv[name] = (
                torch.cat([self.shared_kv[name], new], tensor.axis)
                if name in self.shared_kv
                else new
            )
