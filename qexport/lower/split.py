"""Writes one split as QDQ ONNX: a file for each variant, and one file of weights for all."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qexport.lower.attention import regroup_attention
from qexport.lower.builder import GraphBuilder, Value, WeightFile
from qexport.lower.graphs import SIDE_INPUTS, WEIGHTS_FILE, Split, Variant, cache_name, hidden_name
from qexport.lower.ops import lower_block
from qexport.model.spec import ModelSpec
from qexport.quantized import QuantizedBlock


def lower_split(
    blocks: Callable[[int], QuantizedBlock],
    spec: ModelSpec,
    split: Split,
    variants: Sequence[Variant],
    folder: Path,
) -> dict[str, Any]:
    """Returns each graph's inputs and outputs, with their encodings."""
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        weights = WeightFile(stream)
        graphs = [_Graph(spec, split, variant, weights) for variant in variants]
        for index in split.blocks:
            block = blocks(index)
            for graph in graphs:
                graph.append(index, block)
    for graph in graphs:
        (folder / f"{graph.name}.onnx").write_bytes(graph.builder.model.SerializeToString())
    return {graph.name: graph.interface for graph in graphs}


class _Graph:
    """Joins blocks, and gives the result the inputs and outputs that Genie looks for."""

    def __init__(self, spec: ModelSpec, split: Split, variant: Variant, weights: WeightFile):
        self.spec, self.split, self.variant = spec, split, variant
        self.name = variant.graph_name(split)
        self.builder = GraphBuilder(self.name, weights)
        self.interface: dict[str, dict[str, Any]] = {"inputs": {}, "outputs": {}}

    def append(self, index: int, block: QuantizedBlock) -> None:
        spec, tokens = self.spec, self.variant.tokens
        is_head = index == spec.num_hidden_layers + 1
        bound = {"hidden": f"residual_{index}", block.outputs[0]: f"residual_{index + 1}"}
        if index == 0:
            bound["input_ids"] = "input_ids"
            self._port("inputs", Value("input_ids", None), [1, tokens])
        elif index == self.split.start:
            outer = Value(hidden_name(index), block.encodings["hidden"])
            self._port("inputs", outer, [1, tokens, spec.hidden_size])
            self._reshape(outer, bound["hidden"], [1, 1, tokens, spec.hidden_size])
        if index and not is_head:
            bound |= self._attention_ports(index - 1, block)
            block = regroup_attention(block, spec, tokens)

        lower_block(self.builder, block, f"block{index}", bound)

        if index == self.split.stop - 1:
            inner = Value(bound[block.outputs[0]], block.encodings[block.outputs[0]])
            name = "logits" if is_head else hidden_name(index + 1)
            shape = [1, tokens, spec.vocab_size if is_head else spec.hidden_size]
            self._reshape(inner, name, shape)
            self._port("outputs", Value(name, inner.encoding), shape)

    def _attention_ports(self, layer: int, block: QuantizedBlock) -> dict[str, str]:
        spec, tokens, context = self.spec, self.variant.tokens, self.variant.context
        heads, size = spec.num_key_value_heads, spec.head_dim
        table = [1, 1, tokens, spec.rotary_pairs * len(spec.ropes)]
        _, key, value = block.outputs
        ports = [
            ("mask", SIDE_INPUTS["mask"], [1, 1, tokens, context]),
            ("cos", SIDE_INPUTS["cos"], table),
            ("sin", SIDE_INPUTS["sin"], table),
            ("past_key", cache_name("key", layer, "in"), [heads, 1, size, context - tokens]),
            ("past_value", cache_name("value", layer, "in"), [heads, 1, context - tokens, size]),
            (key, cache_name("key", layer, "out"), [heads, 1, size, tokens]),
            (value, cache_name("value", layer, "out"), [heads, 1, tokens, size]),
        ]
        for inner, outer, shape in ports:
            if inner in block.encodings:  # a layer without RoPE reads no tables
                side = "inputs" if inner in block.inputs else "outputs"
                self._port(side, Value(outer, block.encodings[inner]), shape)
        return {inner: outer for inner, outer, _ in ports}

    def _reshape(self, value: Value, name: str, shape: list[int]) -> None:
        target = self.builder.integers(shape)
        self.builder.op("Reshape", [value, target], [Value(name, value.encoding)])

    def _port(self, side: str, value: Value, shape: list[int]) -> None:
        if value.name not in self.interface[side]:
            self.builder.declare(value, shape, is_input=side == "inputs")
            self.interface[side][value.name] = {
                "shape": shape,
                "dtype": value.encoding.dtype if value.encoding else "int32",
                "encoding": value.encoding and asdict(value.encoding),
            }
