"""Collects the nodes of one QDQ ONNX graph. Weights go to a data file that graphs share.

For each tensor of each op, onnxruntime-qnn copies and compares the name of every initializer. So
equal constants are written once, and initializers get names short enough to need no allocation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from qexport.ir.block import Array, Encoding

WEIGHTS_FILE = "weights.data"  # beside a split's ONNX files, which all refer to it

_OPSET, _IR_VERSION = 23, 11  # opset 23 has RMSNormalization
_ALIGNMENT = 4096

Data = Array | Callable[[], Array]  # a function is called only for the first graph that reads it


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of the graph."""

    name: str
    encoding: Encoding | None  # None for token ids, cache indices and a state in float16


class WeightFile:
    """Writes each tensor once, however many graphs read it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._tensors: dict[str, TensorProto] = {}

    def tensor(self, name: str, data: Data, kind: int, shape: Sequence[int]) -> TensorProto:
        if name not in self._tensors:
            data = data() if callable(data) else data
            self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
            place = {"location": WEIGHTS_FILE, "offset": self._stream.tell(), "length": data.nbytes}
            self._stream.write(np.ascontiguousarray(data).data)
            tensor = TensorProto(data_type=kind, dims=shape, data_location=TensorProto.EXTERNAL)
            tensor.name = f"w{len(self._tensors)}"
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            self._tensors[name] = tensor
        return self._tensors[name]


def element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class GraphBuilder:
    def __init__(self, name: str, weights: WeightFile, tokens: int = 1) -> None:
        self.tokens = tokens  # the number of tokens in one step
        self.model = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="qexport",
        )
        self._graph = self.model.graph
        self._weights = weights
        self._encodings: dict[Encoding, list[str]] = {}
        self._inlined: dict[tuple[object, ...], str] = {}
        self._constants: dict[tuple[float, Encoding], str] = {}
        self._made: set[str] = set()

    def declare(self, name: str, dtype: str, shape: Sequence[int], is_input: bool) -> None:
        ports = self._graph.input if is_input else self._graph.output
        ports.append(helper.make_tensor_value_info(name, element_type(dtype), shape))

    def is_new(self, name: str) -> bool:
        """Return True only on the first call for a name, so that a shared tensor is built once."""
        is_new = name not in self._made
        self._made.add(name)
        return is_new

    def stored(self, name: str, data: Data, kind: int, shape: Sequence[int]) -> str:
        """Store an initializer, and give its name in the graph. `name` only tells tensors apart."""
        tensor = self._weights.tensor(name, data, kind, shape)
        if self.is_new(tensor.name):
            self._graph.initializer.append(tensor)
        return str(tensor.name)

    def integers(self, values: int | Sequence[int], dtype: str = "int64") -> str:
        return self._inline(np.array(values, dtype))

    def floats(self, values: float | Array) -> str:
        """Add a float32 constant, for the ops that run unquantized."""
        return self._inline(np.atleast_1d(np.asarray(values, np.float32)))

    def constant(self, real: float, encoding: Encoding) -> Value:
        """Add a constant.

        It is not shared between encodings: a tensor of the QNN graph has only one.
        """
        if (key := (real, encoding)) not in self._constants:
            name = self._constants[key] = f"c{len(self._constants)}"
            integer = encoding.quantize(np.array([real]))
            self._graph.initializer.append(numpy_helper.from_array(integer, name))
        return Value(self._constants[key], encoding)

    def is_visible(self, mask: Value) -> str:
        """Add a boolean tensor that is true where an additive attention mask lets a token through.

        A runtime that quantizes the mask may round 0 to a neighbouring integer. So the mask is
        first narrowed to 8 bits, which takes that integer back to 0. A comparison with a threshold
        would do the same, but slows a prefill step.
        """
        if self.is_new(name := f"{mask.name}.is_visible"):
            assert mask.encoding is not None
            depth = mask.encoding.zero_point * mask.encoding.scale
            encoding = Encoding(8, depth / 255, 255)
            narrow = Value(f"{mask.name}.narrow", encoding)
            self.quantize(self.dequantized(mask), narrow)
            zero = self.constant(0, encoding)
            self.node("Equal", [self.dequantized(narrow), self.dequantized(zero)], [name])
        return name

    def node(
        self,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        domain: str | None = None,
        label: str | None = None,
        **fields: Any,
    ) -> None:
        node = self._graph.node.add(op_type=op, input=inputs, output=outputs, domain=domain)
        node.name = label or f"n{len(self._graph.node)}"
        node.attribute.extend(helper.make_attribute(key, value) for key, value in fields.items())

    def temporary(self) -> str:
        """Make a name for the output of the next node."""
        return f"t{len(self._graph.node)}"

    def dequantized(self, value: Value) -> str:
        """Add a DequantizeLinear for one consumer, as the compiler cannot fuse a shared one."""
        if value.encoding is None:
            return value.name
        real = self.temporary()
        self.node("DequantizeLinear", [value.name, *self.parameters(value.encoding)], [real])
        return real

    def quantize(self, real: str, value: Value) -> None:
        assert value.encoding is not None
        self.node("QuantizeLinear", [real, *self.parameters(value.encoding)], [value.name])

    def op(
        self, op: str, inputs: Sequence[Value | str], outputs: Sequence[Value], **fields: Any
    ) -> None:
        """Add an op between dequantized inputs and quantized outputs. A string is used as it is."""
        reals = [item if isinstance(item, str) else self.dequantized(item) for item in inputs]
        results = [f"{self.temporary()}_{n}" for n in range(len(outputs))]
        self.node(op, reals, results, **fields)
        for real, value in zip(results, outputs, strict=True):
            self.quantize(real, value)

    def parameters(self, encoding: Encoding) -> list[str]:
        """Add an encoding's scale and zero point."""
        if encoding not in self._encodings:
            self._encodings[encoding] = [
                self._inline(np.array(encoding.scale, np.float32)),
                self._inline(np.array(encoding.zero_point, encoding.dtype)),
            ]
        return self._encodings[encoding]

    def _inline(self, array: Array) -> str:
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._inlined:
            name = self._inlined[key] = f"i{len(self._inlined)}"
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        return self._inlined[key]
