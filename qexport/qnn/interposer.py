"""Intercepts two calls from ONNX Runtime's provider to QNN, which no option can change.

The provider adds a hash to each graph's name, and GenieX refuses such a name. So this wraps entries
of the function table that QNN hands to the provider. That is undocumented: the places below were
found by trial, and hold for the releases in `qairt.PACKAGES`. The plan refuses any other, and every
binary's names are read back once it is built.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from typing import Any

from qexport.qairt import library

_TABLE_OFFSET, _CONTEXT_CREATE, _GRAPH_CREATE = 40, 9, 15
_ContextCreate = CFUNCTYPE(c_uint64, c_void_p, c_void_p, c_void_p, c_void_p)
_GraphCreate = CFUNCTYPE(c_uint64, c_void_p, c_char_p, c_void_p, c_void_p)

_wrappers: list[Any] = []  # the provider copies the table, so they must outlive their block


@contextlib.contextmanager
def plain_graph_names(names: Sequence[str]) -> Iterator[None]:
    """Remove the hash that the provider appends to a graph's name, for the graphs in `names`."""
    encoded = [name.encode() for name in names]

    def create(original: Any, context: int, name: bytes, config: int, graph: int) -> Any:
        plain = next(
            (candidate for candidate in encoded if name.startswith(candidate + b"_")), name
        )
        return original(context, plain, config, graph)

    with wrapped(_GRAPH_CREATE, _GraphCreate, create):
        yield


@contextlib.contextmanager
def unshared_weights() -> Iterator[None]:
    """Drop a context's config, so that its graphs do not share weights and x86 can load it."""

    def create(original: Any, backend: int, device: int, config: int, context: int) -> Any:
        return original(backend, device, None, context)

    with wrapped(_CONTEXT_CREATE, _ContextCreate, create):
        yield


def table_entry(slot: int) -> c_void_p:
    providers, count = POINTER(c_void_p)(), c_uint32()
    library("QnnHtp").QnnInterface_getProviders(byref(providers), byref(count))
    return c_void_p.from_address(providers[0] + _TABLE_OFFSET + slot * ctypes.sizeof(c_void_p))


@contextlib.contextmanager
def wrapped(slot: int, signature: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have the provider call `wrapper`, with the original function and then its arguments."""
    entry = table_entry(slot)
    before = entry.value
    _wrappers.append(signature(lambda *arguments: wrapper(signature(before), *arguments)))
    entry.value = ctypes.cast(_wrappers[-1], c_void_p).value
    try:
        yield
    finally:
        entry.value = before
