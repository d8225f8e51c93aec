"""Activations of many windows, kept in a file, so that memory does not grow with the tokens."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_IN_MEMORY_BYTES = 128 << 20


class ActivationStore:
    """A sequence of float32 [1, 1, T, C] tensors that is written once and read many times."""

    def __init__(self, stream: IO[bytes], device: torch.device) -> None:
        self._stream, self._device = stream, device
        self._shapes: list[Sequence[int]] = []

    @classmethod
    def temporary(
        cls, tensors: Iterable[Tensor], folder: Path, device: torch.device
    ) -> "ActivationStore":
        """Store tensors in memory up to a size limit, and beyond it in a file in `folder`."""
        windows = cls(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder)), device)  # noqa: SIM115
        for tensor in tensors:
            windows.append(tensor)
        return windows

    @classmethod
    def open(
        cls, file: Path, lengths: Sequence[int], width: int, device: torch.device
    ) -> "ActivationStore":
        """Open what `write_windows` wrote."""
        windows = cls(file.open("rb"), device)
        windows._shapes = [(1, 1, length, width) for length in lengths]
        return windows

    def append(self, tensor: Tensor) -> None:
        """Add a window. This is allowed only before the first read."""
        self._stream.write(_raw(tensor))
        self._shapes.append(tensor.shape)

    def __iter__(self) -> Iterator[Tensor]:
        position = 0
        for shape in self._shapes:
            tensor = torch.empty(shape)
            self._stream.seek(position)
            position += self._stream.readinto(_raw(tensor))  # type: ignore[attr-defined]
            yield tensor.to(self._device)

    def __del__(self) -> None:
        self._stream.close()


def _raw(tensor: Tensor) -> Any:
    return tensor.cpu().contiguous().numpy().data.cast("B")


def write_windows(file: Path, tensors: Iterable[Tensor]) -> None:
    with file.open("wb") as stream:
        for tensor in tensors:
            stream.write(_raw(tensor))
