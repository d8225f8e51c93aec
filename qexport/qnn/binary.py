"""Reads a context binary's metadata with libQnnSystem, and compares it with a manifest.

This is the only way to open a weight-shared binary on x86. The records' offsets were found by
reading those of known binaries, with each release in `qairt.PACKAGES`. Call `read_binary` in a
child process only.
"""

import ctypes
import math
import mmap
from collections.abc import Iterator, Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int32, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.qairt import library, release

Ports = Mapping[str, Mapping[str, Any]]  # as the manifest has a graph's inputs or its outputs

_CREATE, _GET_INFO, _FREE = 32, 40, 56  # in the library's function table
_INFO_VERSION = 3
_BUILD, _GRAPH_COUNT, _GRAPHS, _HARDWARE, _SOC_MODEL = 16, 96, 104, 128, 136
_HTP_ARCH = 4
_GRAPH_BYTES, _GRAPH_NAME, _SIDES = 88, 8, {"inputs": (16, 24), "outputs": (32, 40)}
_TENSOR_BYTES, _NAME, _TYPE, _SCALE, _OFFSET, _RANK, _SHAPE = 144, 16, 32, 48, 52, 80, 88
_QUANTIZED_TYPES = {0x408: "uint8", 0x416: "uint16"}
_TYPES = _QUANTIZED_TYPES | {0x32: "int32", 0x108: "uint8", 0x216: "float16"}


@dataclass(frozen=True)
class Contents:
    qairt: str | None  # the release that compiled it
    soc_model: int
    htp_arch: int
    graphs: dict[str, dict[str, Ports]]


def read_binary(file: Path) -> Contents | None:
    """Describe a context binary, or return None if the library does not recognize the file."""
    if not file.stat().st_size:
        return None
    providers, count, handle, info = POINTER(pointer)(), c_uint32(), pointer(), pointer()
    library("QnnSystem").QnnSystemInterface_getProviders(byref(providers), byref(count))

    def call(function: int, *arguments: Any) -> int:
        signature = CFUNCTYPE(c_uint64, *[pointer] * len(arguments))
        return int(signature(_at(providers[0] + function, pointer))(*arguments))

    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        start = ctypes.addressof(ctypes.c_char.from_buffer(data))
        call(_CREATE, byref(handle))
        try:
            failed = call(_GET_INFO, handle, start, len(data), byref(info), byref(c_uint64()))
            return _contents(info.value) if not failed and info.value else None
        finally:
            call(_FREE, handle)


def _at(address: int, kind: Any = c_uint32) -> Any:
    value = kind.from_address(address).value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _records(owner: int, count: int, first: int, size: int) -> list[int]:
    return [_at(owner + first, pointer) + n * size for n in range(_at(owner + count))]


def _contents(info: int) -> Contents | None:
    if _at(info) != _INFO_VERSION:
        return None
    graphs: dict[str, dict[str, Ports]] = {
        _at(graph + _GRAPH_NAME, c_char_p): {
            side: dict(map(_tensor, _records(graph, *places, _TENSOR_BYTES)))
            for side, places in _SIDES.items()
        }
        for graph in _records(info, _GRAPH_COUNT, _GRAPHS, _GRAPH_BYTES)
    }
    arch = _at(_at(info + _HARDWARE, pointer) + _HTP_ARCH)
    return Contents(release(_at(info + _BUILD, c_char_p)), _at(info + _SOC_MODEL), arch, graphs)


def _tensor(tensor: int) -> tuple[str, dict[str, Any]]:
    kind = _at(tensor + _TYPE)
    encoding = {
        "scale": _at(tensor + _SCALE, c_float),
        "zero_point": -_at(tensor + _OFFSET, c_int32),
    }
    return _at(tensor + _NAME, c_char_p), {
        "shape": [_at(size) for size in _records(tensor, _RANK, _SHAPE, ctypes.sizeof(c_uint32))],
        "dtype": _TYPES.get(kind, hex(kind)),
        "encoding": encoding if kind in _QUANTIZED_TYPES else None,
    }


def differences(found: Contents | None, wanted: Contents) -> Iterator[str]:
    """Describe each difference between a binary's metadata and the expected metadata."""
    if found is None:
        yield "it is not a QNN context binary"
        return
    for label, actual, expected in (
        ("QAIRT", found.qairt, release(wanted.qairt or found.qairt or "")),
        ("soc_model", found.soc_model, wanted.soc_model),
        ("HTP generation", found.htp_arch, wanted.htp_arch),
        ("list of graphs", sorted(found.graphs), sorted(wanted.graphs)),
    ):
        if actual != expected:
            yield f"its {label} is {actual}, not {expected}"
    for graph in sorted(found.graphs.keys() & wanted.graphs.keys()):
        for side in _SIDES:
            ports, listed = found.graphs[graph][side], wanted.graphs[graph][side]
            if odd := ", ".join(sorted(ports.keys() ^ listed.keys())):
                yield f"the {side} of {graph} differ in {odd}"
            for name in sorted(ports.keys() & listed.keys()):
                for key in ("shape", "dtype", "encoding"):
                    if not _agree(actual := ports[name][key], expected := listed[name][key]):
                        yield f"the {key} of {name} in {graph} is {actual}, not {expected}"


def _agree(found: Any, wanted: Any) -> bool:
    if not (isinstance(found, dict) and isinstance(wanted, dict)):
        return bool(found == wanted)
    same_scale = math.isclose(found["scale"], wanted["scale"], rel_tol=1e-6)  # one is a float32
    return same_scale and found["zero_point"] == wanted["zero_point"]
