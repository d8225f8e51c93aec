"""Turns a graph's first experts into slots, whose weights QNN's ElementWiseMux switches.

It rewrites the nodes that lower/switched_experts.py names, as the provider hands them to QNN. That
is undocumented: the places below were found by trial, and hold for `qairt.SWITCHES_EXPERTS`.
"""

import contextlib
import ctypes
import struct
from collections.abc import Iterator, Sequence
from ctypes import CFUNCTYPE, c_char_p, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any

from qexport.lower.switched_experts import JOIN, LINEAR, SLOT
from qexport.qnn.interposer import table_entry, wrapped

_ADD_NODE, _CREATE_TENSOR = 18, 24
_PARAMETER_BYTES, _TENSOR_BYTES = 160, 144
_ID, _DATA = 8, 104  # in a tensor's record
_INNER_TENSOR, _FAILED = 3, 1


class _NodeRecord(ctypes.Structure):
    _fields_ = (
        ("version", c_uint64),
        *((name, c_char_p) for name in ("name", "package", "kind")),
        *(
            field
            for name in ("parameters", "inputs", "outputs")
            for field in ((f"{name}_count", c_uint32), (name, c_void_p))
        ),
    )


_AddNode = CFUNCTYPE(c_uint64, c_void_p, _NodeRecord)
_CreateTensor = CFUNCTYPE(c_uint64, c_void_p, c_char_p)


@dataclass(frozen=True)
class _Node:
    name: str
    kind: bytes
    parameters: Sequence[bytes]
    inputs: Sequence[bytes]
    outputs: Sequence[bytes]

    @classmethod
    def of(cls, record: _NodeRecord) -> "_Node":
        def listed(name: str, size: int) -> list[bytes]:
            first, count = getattr(record, name), getattr(record, f"{name}_count")
            return [ctypes.string_at(first + n * size, size) for n in range(count)]

        tensors = (listed(name, _TENSOR_BYTES) for name in ("inputs", "outputs"))
        return cls(
            record.name.decode(), record.kind, listed("parameters", _PARAMETER_BYTES), *tensors
        )

    @property
    def label(self) -> tuple[str, ...]:
        """Split the name that lowering gave. ONNX Runtime may have added to it."""
        return tuple(self.name.partition("_")[0].split("."))


def _tensor_id(record: bytes) -> bytes:
    return record[_ID : _ID + 4]


class _Switcher:
    """Holds back a layer's experts until their sum, and then adds what the slots' sum needs."""

    def __init__(self) -> None:
        self._held: dict[bytes, _Node] = {}  # by the id of its output
        self._indices: dict[tuple[str, ...], bytes] = {}  # by layer and slot
        self._weights: dict[tuple[str, ...], dict[int, bytes]] = {}  # by layer and matrix
        self._buffers: list[Any] = []  # QNN keeps pointers to them
        self.error: Exception | None = None

    def add_node(self, original: Any, graph: int, record: _NodeRecord) -> int:
        self._original, self._graph = original, graph
        try:
            return 0 if self._takes(_Node.of(record)) else int(original(graph, record))
        except Exception as error:  # it cannot pass through QNN's frames
            self.error = error
            return _FAILED

    def _takes(self, node: _Node) -> bool:
        kind, *place = node.label
        if kind == JOIN and node.kind != b"Transpose":
            self._release(node.inputs[0])
            self._add(replace(node, kind=b"Reshape", parameters=[], inputs=node.inputs[:1]))
            self._held.clear()
            return True
        if kind == SLOT and node.kind == b"Gather":
            self._indices[tuple(place)] = node.inputs[1]
        if is_switched := kind == LINEAR and node.kind == b"Conv2d":
            self._weights.setdefault(tuple(place[:2]), {})[int(place[2])] = node.inputs[1]
        if is_switched or any(_tensor_id(tensor) in self._held for tensor in node.inputs):
            self._held[_tensor_id(node.outputs[0])] = node
            return True
        return False

    def _release(self, tensor: bytes) -> None:
        if not (node := self._held.pop(_tensor_id(tensor), None)):
            return
        for source in node.inputs:
            self._release(source)
        if node.kind == b"Conv2d":
            _, layer, matrix, slot = node.label
            weight, choices = (
                self._like(node.inputs[1], f"{node.name}.weight"),
                self._weights[layer, matrix],
            )
            inputs = [self._indices[layer, slot], *(choices[n] for n in range(len(choices)))]
            self._add(_Node(f"{node.name}.mux", b"ElementWiseMux", [], inputs, [weight]))
            node = replace(node, inputs=[node.inputs[0], weight, *node.inputs[2:]])
        self._add(node)

    def _like(self, constant: bytes, name: str) -> bytes:
        """Create a tensor of a constant's shape and encoding, for a node to compute."""
        label, record = self._buffer(name.encode()), self._buffer(constant)
        struct.pack_into("<I4xQI", record, _ID, 0, ctypes.addressof(label), _INNER_TENSOR)
        struct.pack_into("<QI", record, _DATA, 0, 0)
        if _CreateTensor(table_entry(_CREATE_TENSOR).value or 0)(self._graph, record):
            raise RuntimeError(f"QNN refuses the tensor {name}")
        return bytes(record.raw[:_TENSOR_BYTES])

    def _add(self, node: _Node) -> None:
        fields: list[int | None] = []
        for records in (node.parameters, node.inputs, node.outputs):
            address = ctypes.addressof(self._buffer(b"".join(records))) if records else None
            fields += [len(records), address]
        record = _NodeRecord(1, node.name.encode(), b"qti.aisw", node.kind, *fields)
        if self._original(self._graph, record):
            raise RuntimeError(f"QNN refuses the {node.kind.decode()} {node.name}")

    def _buffer(self, content: bytes) -> Any:
        self._buffers.append(ctypes.create_string_buffer(content))
        return self._buffers[-1]


@contextlib.contextmanager
def switched_weights() -> Iterator[None]:
    switcher = _Switcher()
    try:
        with wrapped(_ADD_NODE, _AddNode, switcher.add_node):
            yield
    finally:
        if switcher.error:
            raise switcher.error
