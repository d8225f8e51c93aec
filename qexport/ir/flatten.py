"""Converts a quantized PT2E graph to a QuantizedBlock, in one pass over its nodes."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qexport.ir.block import (
    MOVES,
    REQUANTIZE,
    WITH_FLOAT16_STATE,
    Encoding,
    Op,
    QuantizedBlock,
    Weight,
)

# An Op has only positional arguments. Simulation and lowering assume these keyword values.
_KEYWORDS: dict[str, dict[str, Any]] = {"gelu": {"approximate": "tanh"}}


def op_name(node: Node) -> str:
    """Give ATen's name for a node's op without the overload; for other nodes, their kind."""
    if node.op != "call_function":
        return node.op
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def flatten(converted: GraphModule, parameters: dict[str, list[str]]) -> QuantizedBlock:
    """Turn a converted graph into a block.

    `parameters` names the constants that each op reads.

    The graph's constants are still in float. torchao's own folding would also dequantize each, and
    so take twice the time and memory.
    """
    names: dict[Node, Any] = {}  # a value's name; for a split, a tuple of them
    inputs: list[str] = []
    ops: list[Op] = []
    encodings: dict[str, Encoding] = {}
    weights: dict[str, Weight] = {}
    constants: dict[Node, tuple[Weight, Encoding | None]] = {}

    for node in converted.graph.nodes:
        target, source = op_name(node), next(iter(node.all_input_nodes), node)
        if target == "placeholder":
            names[node] = node.name
            inputs.append(node.name)
        elif target.startswith("quantize") and source.op == "get_attr":
            constants |= dict.fromkeys(node.users, _constant(converted, node))
        elif node in constants:
            continue
        elif target.startswith("dequantize"):
            names[node] = names[source]
        elif target == "quantize_per_tensor":
            name, encoding = names[source], _encoding(node)
            if encodings.setdefault(name, encoding) != encoding:
                ops.append(Op(REQUANTIZE, (name,), (f"{name}_{encoding.dtype}_{len(ops)}",)))
                name = ops[-1].outputs[0]
                encodings[name] = encoding
            names[node] = name
        elif target == "getitem":
            names[node] = names[source][node.args[1]]
        elif target not in ("get_attr", "output"):
            _check_keywords(node, target)
            reads = [read for read in node.all_input_nodes if read in constants]
            for read, name in zip(reads, parameters.get(node.name, ()), strict=True):
                names[read] = name
                weights[name], per_tensor = constants[read]
                if per_tensor is not None:
                    encodings[name] = per_tensor
            outputs: tuple[str, ...] = (node.name,)
            names[node] = node.name
            if target == "split_with_sizes" or target in WITH_FLOAT16_STATE:
                count = 2 if target in WITH_FLOAT16_STATE else len(node.args[1])
                outputs = names[node] = tuple(f"{node.name}_{n}" for n in range(count))
            args = map_arg(node.args, names.__getitem__)
            plain = tuple(list(arg) if isinstance(arg, list | tuple) else arg for arg in args)
            ops.append(op := Op(target, plain, outputs))
            if target in MOVES:
                (kept,) = {encodings[name] for name in op.inputs}
                encodings.update(dict.fromkeys(outputs, kept))

    _check_all_quantized(ops, encodings)
    results = tuple(names[node] for node in converted.graph.output_node().all_input_nodes)
    return QuantizedBlock(tuple(inputs), results, tuple(ops), encodings, weights)


def _check_keywords(node: Node, target: str) -> None:
    if node.kwargs != _KEYWORDS.get(target, {}):
        raise ValueError(
            f"{node.name}: {target} has the keyword arguments {dict(node.kwargs)}, but is "
            f"simulated and lowered with {_KEYWORDS.get(target, 'none')}"
        )


def _check_all_quantized(ops: list[Op], encodings: dict[str, Encoding]) -> None:
    states = {op.outputs[1] for op in ops if op.target in WITH_FLOAT16_STATE}
    if floats := sorted({name for op in ops for name in op.outputs} - encodings.keys() - states):
        raise ValueError(f"the quantizer left these tensors in float: {floats}")


def _encoding(node: Node) -> Encoding:
    args: tuple[Any, ...] = node.args
    _, scale, zero_point, _, _, dtype = args
    return Encoding(torch.iinfo(dtype).bits, scale, zero_point)


def _constant(converted: GraphModule, node: Node) -> tuple[Weight, Encoding | None]:
    """Compute a constant by running the node that quantizes it."""
    args: Any = map_arg(node.args, lambda read: attrgetter(str(read.target))(converted))
    assert callable(node.target)
    target, integers = op_name(node), np.asarray(node.target(*args, **node.kwargs).cpu())
    if target == "quantize_per_tensor":
        encoding = _encoding(node)
        return Weight(integers, encoding.bits), encoding
    bits = 4 if target == "quantize_affine" or args[5] == 7 else 8 * integers.itemsize
    scales = np.asarray(attrgetter(str(node.all_input_nodes[1].target))(converted).cpu())
    return Weight.signed(integers, bits, scales.reshape(len(integers), -1)), None
