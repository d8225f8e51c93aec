"""Writes the ONNX from which qnn/switching.py makes a step that reads only the chosen experts.

ONNX Runtime's provider has no op that switches a weight. So every expert is written out, and the
first few become slots as they reach QNN. **Such a graph's result on the CPU is meaningless.**
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qexport.ir.block import Encoding, Op, QuantizedBlock
from qexport.lower.builder import GraphBuilder, Value
from qexport.lower.experts import SIGNED_SHARE, choose, expert_ops, scatter
from qexport.lower.linear import Matrix, lower_convolution
from qexport.model.sublayers.experts import Experts

SWITCHED = "switched_experts"  # the op that stands for all of a layer's
# The nodes that qnn/switching.py looks for are named KIND.LAYER, and then a matrix and a number.
LINEAR, SLOT, JOIN = "switch", "slot", "join"
_ELEMENTWISE = {"mul": "Mul", "sigmoid": "Sigmoid"}


def with_switched_experts(block: QuantizedBlock, experts: Experts, layer: int) -> QuantizedBlock:
    before, route, slots, after = expert_ops(block)
    linears = [op for op in slots if op.target == "expert_linear"]
    matrices = [op.args[1] for op in linears]
    layout = _Slots(experts, layer, route, slots, block.encodings)
    joined = Op(
        SWITCHED,
        (layout, linears[0].args[0], *route.args[:2], matrices),
        (*slots[-1].outputs, *route.outputs),
    )
    return replace(block, ops=(*before, joined, *after))


class _Slots:
    def __init__(
        self,
        experts: Experts,
        layer: int,
        route: Op,
        ops: Sequence[Op],
        encodings: Mapping[str, Encoding],
    ) -> None:
        self._experts, self._layer, self._route = experts, layer, route
        self._ops, self._encodings = ops, encodings

    def _value(self, name: str, label: object) -> Value:
        return Value(f"experts{self._layer}.{name}.{label}", self._encodings[name])

    def lower(
        self,
        graph: GraphBuilder,
        out: Sequence[Value],
        x: Value,
        *routing: Value,
        matrices: Sequence[Matrix],
    ) -> None:
        experts, total = self._experts, self._ops[-1].outputs[0]
        graph.op(
            "Reshape",
            [x, graph.integers([1, -1, 1, 1])],
            [x := self._value(self._ops[0].args[0], "column")],
        )
        shares = self._shares(graph, out[1], *routing)
        results = [
            self._expert(graph, x, shares[n % experts.chosen], matrices, n)
            for n in range(experts.count)
        ]
        sums = []
        for own in (range(experts.chosen), range(experts.chosen, experts.count)):
            sums.append(results[own.start])
            for n in own[1:]:
                op = "Sub" if n % 2 else "Add"
                graph.op(op, [sums.pop(), results[n]], [added := self._value(total, n)])
                sums.append(added)
        graph.op("Add", sums, [joined := self._value(total, JOIN)], label=f"{JOIN}.{self._layer}")
        graph.op("Reshape", [joined, graph.integers([1, 1, 1, -1])], out[:1])

    def _shares(
        self, graph: GraphBuilder, out: Value, weights: Value, scores: Value
    ) -> list[Value]:
        """Add each slot's share, and a node that shows which tensor is its index."""
        name, chosen = self._route.outputs[0], self._experts.chosen
        indices, shares = choose(
            graph, self._value(name, "all"), weights, scores, *self._route.args[2:]
        )
        spread = scatter(graph, indices, shares, self._experts.count)
        graph.op("Reshape", [spread, graph.integers([1, 1, 1, -1])], [out])
        graph.op("Reshape", [out, graph.integers([-1])], [listed := self._value(name, "list")])
        graph.node("Reshape", [indices, graph.integers([-1])], [flat := f"{indices}.list"])
        found = [self._value(name, slot) for slot in range(chosen)]
        for slot, share in enumerate(found):
            bounds = graph.integers([slot]), graph.integers([slot + 1])
            graph.node("Slice", [flat, *bounds], [index := f"{flat}.{slot}"])
            graph.op("Gather", [listed, index], [share], label=f"{SLOT}.{self._layer}.{slot}")
            if slot % 2:  # lower/experts.py says why
                found[slot] = Value(f"{share.name}.negated", SIGNED_SHARE)
                graph.op("Mul", [share, graph.constant(-1, SIGNED_SHARE)], [found[slot]])
        return found

    def _expert(
        self, graph: GraphBuilder, x: Value, share: Value, matrices: Sequence[Matrix], expert: int
    ) -> Value:
        values, stacks = {self._ops[0].args[0]: x}, enumerate(matrices)
        for op in self._ops[:-1]:
            result = values[op.outputs[0]] = self._value(op.outputs[0], expert)
            if op.target == "expert_linear":
                number, stack = next(stacks)
                height = stack.weight.shape[0] // self._experts.count
                own = stack.weight.rows(slice(expert * height, (expert + 1) * height))
                label = f"{LINEAR}.{self._layer}.{number}.{expert}"
                lower_convolution(graph, result, values[op.args[0]], Matrix(label, own), label)
            elif op.target == "times_shares":
                graph.op("Mul", [values[op.args[0]], share], [result])
            else:
                graph.op(_ELEMENTWISE[op.target], [values[name] for name in op.args], [result])
        return result


def lower_switched(
    graph: GraphBuilder,
    out: Sequence[Value],
    slots: _Slots,
    x: Value,
    weights: Value,
    scores: Value,
    matrices: Sequence[Matrix],
) -> None:
    slots.lower(graph, out, x, weights, scores, matrices=matrices)
