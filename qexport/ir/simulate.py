"""Runs a QuantizedBlock in float arithmetic, with the same bits as the converted PT2E graph.

It is faster than that graph because weights are dequantized once, not on every call, and each
quantize/dequantize pair is four operations in place.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qexport.ir.block import MOVES, REQUANTIZE, Encoding, QuantizedBlock, Weight
from qexport.model.decoder import masked_softmax
from qexport.model.products import linear, matmul

# Where the op differs from `torch.ops.aten.<name>(*args)`, or torch has a quicker way in.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    REQUANTIZE: torch.clone,
    "gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
    "linear": linear,
    "add": torch.add,
    "mul": torch.mul,
    "matmul": matmul,
    "masked_softmax": masked_softmax,
}


def fake_quantize_(x: Tensor, encoding: Encoding) -> Tensor:
    low, high = -encoding.zero_point, encoding.top - encoding.zero_point
    return x.mul_(1 / encoding.scale).round_().clamp_(low, high).mul_(encoding.scale)


def dequantize(weight: Weight, encoding: Encoding | None, device: torch.device) -> Tensor:
    if weight.scales is None:
        assert encoding is not None
        return torch.from_numpy(encoding.dequantize(weight.data)).to(device)
    scales = torch.from_numpy(np.ascontiguousarray(weight.scales)).to(device)
    values = torch.from_numpy(weight.integers()).to(device).float()
    return values.view(*scales.shape, -1).mul_(scales[..., None]).view(weight.shape)


class Simulation:
    def __init__(self, block: QuantizedBlock, device: torch.device) -> None:
        self.block = block
        self._weights = {
            name: dequantize(weight, block.encodings.get(name), device)
            for name, weight in block.weights.items()
        }
        last_reader = {name: op for op in block.ops for name in op.inputs}
        self._steps = [
            (
                op,
                _FUNCTIONS.get(op.target) or getattr(torch.ops.aten, op.target),
                None if op.target in MOVES else block.encodings[op.outputs[0]],
                {name for name in op.inputs if last_reader[name] is op} - set(block.outputs),
            )
            for op in block.ops
        ]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        block, values = self.block, dict(self._weights)
        for name, tensor in zip(block.inputs, inputs, strict=True):
            encoding = block.encodings.get(name)
            values[name] = tensor if encoding is None else fake_quantize_(tensor.clone(), encoding)
        for op, function, encoding, finished in self._steps:
            result = function(*_resolved(op.args, values))
            if isinstance(result, Tensor):
                result = [result if encoding is None else fake_quantize_(result, encoding)]
            values.update(zip(op.outputs, result, strict=True))
            for name in finished:
                del values[name]
        return tuple(values[name] for name in block.outputs)


def _resolved(args: Sequence[object], values: Mapping[str, Tensor]) -> list[object]:
    return [
        _resolved(arg, values)
        if isinstance(arg, list)
        else values[arg]
        if isinstance(arg, str)
        else arg
        for arg in args
    ]


def embed(embedding: QuantizedBlock, input_ids: Tensor, device: torch.device) -> Tensor:
    """[T] ids to the first hidden state, dequantizing only the rows that they name."""
    ((name, table),) = embedding.weights.items()
    used = embedding.with_weight(name, table.rows(input_ids.cpu().numpy()))
    return Simulation(used, device)(torch.arange(len(input_ids), device=device)[None])[0]


def head_slice(head: QuantizedBlock, rows: slice, device: torch.device) -> Simulation:
    name = "lm_head.weight"
    return Simulation(head.with_weight(name, head.weights[name].rows(rows)), device)
