"""Sums over the calibration tokens that a linear is rounded and corrected from."""

import torch
from torch import Tensor

from qexport.kernels.matmul import (
    as_bytes,
    bf16_linear,
    bf16_operand,
    byte_linear,
    multiplies_bytes,
    peaks_along,
)
from qexport.kernels.parallel import map_windows

_BATCH = 4096  # tokens in one product; with few, adding it to the sum costs as much again
_STRIPS, _NARROWEST_STRIP = 16, 192
_FEWEST_BYTE_CHANNELS = 512  # below this, rounding to bytes costs more than it saves


class _Channels:
    """A batch of tokens, as [channels, tokens], in the type that this processor multiplies fastest.

    With VNNI that is bytes, with a scale for each channel. Their rounding adds at most 2% to the
    Hessian's diagonal, which damping raises by far more.
    """

    def __init__(self, windows: list[Tensor], in_bytes: bool) -> None:
        self.scales: Tensor | None = None
        if in_bytes:
            peaks = torch.cat([peaks_along(window, 0) for window in windows]).amax(0)
            rounded = list(map_windows(lambda _, x: as_bytes(x, peaks), windows))
            parts, self.scales = [integers for integers, _ in rounded], rounded[0][1]
        else:
            parts = list(map(bf16_operand, windows))
        self.values = torch.cat(list(map_windows(lambda _, x: x.T.contiguous(), parts)), 1)

    def add_products(self, sums: Tensor, other: "_Channels", columns: slice) -> None:
        """Add to `sums` the products of the first channels with some of another's."""
        left, right = self.values[: len(sums)], other.values[columns]
        if self.scales is None or other.scales is None:
            sums += bf16_linear(left, right)
            return
        products = byte_linear(left, right).mul_(other.scales[columns])
        sums.addcmul_(products, self.scales[: len(sums), None])


class Moments:
    """Sums x^T x over all tokens, and error^T x over those that come with an error."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.tokens = self.tokens_with_errors = 0
        self._cross: Tensor | None = None
        self._upper = torch.zeros(size, size, device=device)
        self._in_bytes = multiplies_bytes(device) and size >= _FEWEST_BYTE_CHANNELS
        # The windows that wait for a full batch: those alone, and those with their errors.
        self._alone: list[Tensor] = []
        self._paired: list[Tensor] = []
        self._errors: list[Tensor] = []

    def add(self, inputs: Tensor, token_weights: Tensor, errors: Tensor | None = None) -> None:
        """Add a window, whose last two axes are the tokens and the channels."""
        waiting = self._alone if errors is None else self._paired
        waiting.append((inputs * token_weights)[0, 0])
        self.tokens += inputs.shape[2]
        if errors is not None:
            self._errors.append((errors * token_weights)[0, 0])
            self.tokens_with_errors += inputs.shape[2]
        if sum(map(len, waiting)) >= _BATCH:
            self._sum(waiting)

    def _sum(self, waiting: list[Tensor]) -> None:
        if not waiting:
            return
        x, errors, size = _Channels(waiting, self._in_bytes), None, len(self._upper)
        waiting.clear()
        if waiting is self._paired:
            errors, self._errors = _Channels(self._errors, self._in_bytes), []
            if self._cross is None:
                self._cross = self._upper.new_zeros(len(errors.values), size)
        width = max(size // _STRIPS, _NARROWEST_STRIP)
        starts = range(0, size, width)[::-1]  # the longest strip first

        def add_strip(number: int, sums: Tensor) -> None:
            own = slice(starts[number], starts[number] + width)
            x.add_products(sums, x, own)
            if errors is not None and self._cross is not None:
                errors.add_products(self._cross[:, own], x, own)

        # x^T x is symmetric, so one triangle will do.
        list(map_windows(add_strip, (self._upper[: n + width, n : n + width] for n in starts)))

    def cross(self) -> Tensor:
        """Give error^T x."""
        self._sum(self._paired)
        assert self._cross is not None
        return self._cross

    def inputs(self) -> Tensor:
        """Give x^T x."""
        self._sum(self._alone)
        self._sum(self._paired)
        full = self._upper
        for start in range(0, len(full), _NARROWEST_STRIP):
            stop = start + _NARROWEST_STRIP
            corner = full[start:stop, start:stop]
            corner.triu_().add_(corner.triu(1).T)
            full[stop:, start:stop] = full[start:stop, stop:].T
        return full
