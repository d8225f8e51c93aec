"""Simulates a QuantizedBlock on the host, much faster than the converted PT2E graph.

Weights are dequantized once rather than on every call, and each quantize/dequantize pair is four
in-place operations. Both are bit-exact. Large linears run in integers and long attention runs in
chunks, which changes only the rounding of float sums.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qexport.ir import integer_linear
from qexport.ir.block import MOVES, REQUANTIZE, Encoding, Op, QuantizedBlock, Weight
from qexport.kernels.matmul import bf16_operand, differentiable_linear, linear, matmul
from qexport.model.sublayers import routing
from qexport.model.sublayers.delta_rule import delta_rule
from qexport.model.sublayers.modules import attend_in_chunks, masked_softmax
from qexport.model.vision_blocks import patch_linear

# The ops that differ from `torch.ops.aten.<name>(*args)`, or that have a faster entry point.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    REQUANTIZE: torch.clone,
    "gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
    "add": torch.add,
    "mul": torch.mul,
    "masked_softmax": masked_softmax,
    "delta_rule": delta_rule,
    "patch_linear": patch_linear,
    **routing.FUNCTIONS,
}
# Overrides for simulation: fast matmuls without gradients, and a state that is rounded to float16.
_SIMULATED: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "matmul": matmul,
    "delta_rule": partial(delta_rule, state_type=torch.float16),
}


def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Keep each size that is given as 0, as ONNX does."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


_DIFFERENTIABLE: dict[str, Callable[..., Any]] = {
    "linear": differentiable_linear,
    "reshape": _reshape,
}


def plain_function(op: Op) -> Callable[..., Any]:
    """Give the function that computes an op, before its result is rounded."""
    function: Callable[..., Any] = _FUNCTIONS.get(op.target) or getattr(torch.ops.aten, op.target)
    return function


def differentiable_function(op: Op) -> Callable[..., Any]:
    return _DIFFERENTIABLE.get(op.target) or plain_function(op)


def fake_quantize_(x: Tensor, encoding: Encoding) -> Tensor:
    low, high = -encoding.zero_point, encoding.top - encoding.zero_point
    return x.mul_(1 / encoding.scale).round_().clamp_(low, high).mul_(encoding.scale)


def dequantize(weight: Weight, encoding: Encoding | None, device: torch.device) -> Tensor:
    """Return a weight's real values, with the shape `weight.shape`."""
    if weight.scales is None:
        assert encoding is not None
        return torch.from_numpy(encoding.dequantize(weight.data)).to(device)
    scales = torch.from_numpy(np.ascontiguousarray(weight.scales)).to(device)
    values = torch.from_numpy(weight.integers()).to(device).float()
    return values.view(*scales.shape, -1).mul_(scales[..., None]).view(weight.shape)


# An op, what computes it, and the encoding that its first result is then rounded to.
_Step = tuple[Op, Callable[..., Tensor | list[Tensor]], Encoding | None]


class Simulation:
    def __init__(self, block: QuantizedBlock, device: torch.device) -> None:
        self.block = block
        steps = [_step(op, block, device) for op in block.ops]
        read = {name for op, _, _ in steps for name in op.inputs}
        constants = {
            name: dequantize(weight, block.encodings.get(name), device)
            for name, weight in block.weights.items()
            if name in read
        }
        if "past_key" in block.inputs:  # so its attention is causal
            steps = _with_chunked_attention(steps, constants, block.outputs)
        self._program = _Program(steps, constants, block.inputs, block.outputs)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        encodings = map(self.block.encodings.get, self.block.inputs)
        return self._program.run(
            *(
                tensor if encoding is None else fake_quantize_(tensor.clone(), encoding)
                for tensor, encoding in zip(inputs, encodings, strict=True)
            )
        )


def differentiable(
    block: QuantizedBlock, device: torch.device
) -> Callable[..., tuple[Tensor, ...]]:
    """Run a block with its quantized weights but unrounded activations, so that it has gradients.

    Its linears multiply in bfloat16 where the processor has it.
    """
    matrices = {op.args[1] for op in block.ops if op.target == "linear"}
    constants = {}
    for name, weight in block.weights.items():
        values = dequantize(weight, block.encodings.get(name), device)
        constants[name] = bf16_operand(values) if name in matrices else values
    steps: list[_Step] = [(op, differentiable_function(op), None) for op in block.ops]
    return _Program(steps, constants, block.inputs, block.outputs).run


class _Program:
    """Runs steps in order, and frees each value after its last use."""

    def __init__(
        self,
        steps: Sequence[_Step],
        constants: Mapping[str, Tensor],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        self._constants, self._inputs, self._outputs = constants, inputs, outputs
        last_use = {name: op for op, _, _ in steps for name in op.inputs}
        self._steps = [
            (op, function, encoding, {n for n in op.inputs if last_use[n] is op} - set(outputs))
            for op, function, encoding in steps
        ]

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = {**self._constants, **dict(zip(self._inputs, inputs, strict=True))}
        for op, function, encoding, finished in self._steps:
            result = function(*resolved(op.args, values))
            result = [result] if isinstance(result, Tensor) else result
            if encoding is not None:
                fake_quantize_(result[0], encoding)
            values.update(zip(op.outputs, result, strict=True))
            for name in finished:
                del values[name]
        return tuple(values[name] for name in self._outputs)

    def first_output(self, *inputs: Tensor) -> Tensor:
        return self.run(*inputs)[0]


class _Experts:
    """Keeps the experts as integers, and converts only those that a step uses."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight

    def __call__(self, x: Tensor, shares: Tensor, chosen: int) -> Tensor:
        height, inputs = self._weight.shape[0] // shares.shape[-1], self._weight.shape[1]

        def apply(expert: int, rows: Tensor) -> Tensor:
            own = self._weight.rows(slice(expert * height, (expert + 1) * height))
            return linear(rows, dequantize(own, None, x.device))

        return routing.routed(apply, inputs, x, shares, chosen)


def _step(op: Op, block: QuantizedBlock, device: torch.device) -> _Step:
    encoding = None if op.target in MOVES else block.encodings[op.outputs[0]]
    if op.target == "linear" and integer_linear.can_use_int8(
        weight := block.weights[op.args[1]], device
    ):
        function = integer_linear.IntegerLinear(weight, block.encodings[op.args[0]])
        return Op(op.target, op.args[:1], op.outputs), function, encoding
    if op.target == "expert_linear":
        rest = op.args[0], *op.args[2:]
        return Op(op.target, rest, op.outputs), _Experts(block.weights[op.args[1]]), encoding
    return op, _SIMULATED.get(op.target) or plain_function(op), encoding


def _with_chunked_attention(
    steps: Sequence[_Step], constants: Mapping[str, Tensor], outputs: Collection[str]
) -> list[_Step]:
    """Merge each group's attention ops, from the scores to the weighted values, into one step."""
    ops, merged = [op for op, _, _ in steps], list(steps)
    products = [n for n, op in enumerate(ops) if op.target == "matmul"]
    for first, last in reversed(list(pairwise(products))):
        softmax = next((op for op in ops[first:last] if op.target == "masked_softmax"), None)
        if not softmax or any(op.outputs[0] in outputs for op in ops[first:last]):
            continue
        inputs = (*ops[first].args, ops[last].args[1], softmax.args[1])
        program = _Program(steps[first : last + 1], constants, inputs, ops[last].outputs)
        function = partial(attend_in_chunks, program.first_output)
        merged[first : last + 1] = [(Op("attention", inputs, ops[last].outputs), function, None)]
    return merged


def resolved(args: Sequence[object], values: Mapping[str, Tensor]) -> list[object]:
    """Replace the names in an op's arguments with their tensors."""
    return [
        resolved(arg, values)
        if isinstance(arg, list)
        else values[arg]
        if isinstance(arg, str)
        else arg
        for arg in args
    ]


def embed(embedding: QuantizedBlock, input_ids: Tensor, device: torch.device) -> Tensor:
    """Map ids, [T], to the first hidden state, [1, 1, T, C], dequantizing only their rows."""
    ((name, table),) = embedding.weights.items()
    used = embedding.with_weight(name, table.rows(input_ids.cpu().numpy()))
    return Simulation(used, device)(torch.arange(len(input_ids), device=device)[None])[0]
