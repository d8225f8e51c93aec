"""Lowers one split to QDQ ONNX: one file per graph variant, and one shared file of weights."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import singledispatch
from pathlib import Path
from typing import Any

from qexport.genie.interface import UNREAD, Port, Split, Variant, block_ports, derives_mask
from qexport.genie.qwen_drivers import PICTURE_MASK
from qexport.ir.block import QuantizedBlock
from qexport.lower import embedder, geniex
from qexport.lower.attention import regroup_attention, split_constant_mask
from qexport.lower.builder import WEIGHTS_FILE, GraphBuilder, Value, WeightFile
from qexport.lower.cache import scatter_cache
from qexport.lower.experts import with_every_expert
from qexport.lower.ops import lower_block
from qexport.lower.switched_experts import with_switched_experts
from qexport.model.embedder import EmbedderSpec
from qexport.model.network import ADDED_FEATURES, BlockSpec, Network
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.attention import Attention
from qexport.model.sublayers.declarations import TOKEN_INPUT, Sublayer
from qexport.model.sublayers.encoder_attention import EncoderAttention
from qexport.model.sublayers.experts import Experts


def lower_split(
    blocks: Callable[[int], QuantizedBlock],
    spec: Network,
    split: Split,
    variants: Sequence[Variant],
    folder: Path,
) -> dict[str, Any]:
    """Lower a split, and return each graph's inputs and outputs, with their encodings."""
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        weights = WeightFile(stream)
        graphs = [_Graph(spec, split, variant, weights) for variant in variants]
        for part in split.blocks:
            block = blocks(part.index)
            for graph in graphs:
                graph.append(part, block)
    for graph in graphs:
        (folder / f"{graph.name}.onnx").write_bytes(graph.builder.model.SerializeToString())
    return {graph.name: graph.interface for graph in graphs}


@singledispatch
def rewrite_sublayer(
    sublayer: Sublayer, block: QuantizedBlock, spec: Network, variant: Variant, layer: int
) -> QuantizedBlock:
    """Regroup a sublayer's ops for the NPU, without changing their arithmetic."""
    return block


@rewrite_sublayer.register
def _rewrite_attention(
    attention: Attention, block: QuantizedBlock, spec: Network, variant: Variant, layer: int
) -> QuantizedBlock:
    block = regroup_attention(block, attention, variant.tokens)
    if not isinstance(spec, ModelSpec):
        return embedder.without_cache(block)
    if variant.sliding_slots:
        return scatter_cache(block, spec, variant, layer, attention.head_dim)
    if derives_mask(spec, variant, layer):
        return geniex.derive_mask(block, spec, variant, layer)
    return block


@rewrite_sublayer.register
def _rewrite_encoder_attention(
    attention: EncoderAttention, block: QuantizedBlock, *_: object
) -> QuantizedBlock:
    return split_constant_mask(block, attention.tokens) if attention.mask_rows > 1 else block


@rewrite_sublayer.register
def _rewrite_experts(
    experts: Experts, block: QuantizedBlock, spec: Network, variant: Variant, layer: int
) -> QuantizedBlock:
    if variant.switches_experts:
        return with_switched_experts(block, experts, layer)
    return with_every_expert(block, experts)


class _Graph:
    """Joins blocks, and gives the result the inputs and outputs that Genie looks for."""

    def __init__(self, spec: Network, split: Split, variant: Variant, weights: WeightFile):
        self.spec, self.split, self.variant = spec, split, variant
        self.name = variant.graph_name(split)
        self.builder = GraphBuilder(self.name, weights, variant.tokens)
        self.interface: dict[str, dict[str, Any]] = {"inputs": {}, "outputs": {}}

    def append(self, part: BlockSpec, block: QuantizedBlock) -> None:
        # A block's inputs are named after their roles, and its outputs after the ops that produce
        # them.
        outputs = dict(zip(part.outputs, block.outputs, strict=True))
        first, last = f"residual_{part.source + 1}", f"residual_{part.index + 1}"
        bound, closing = {"hidden": first, block.outputs[0]: last}, None
        read = {name for op in block.ops for name in op.inputs}
        ports = block_ports(self.spec, self.split, self.variant, part)
        for port in (port for port in ports if port.role != UNREAD):
            name = port.role if port.is_input else outputs[port.role]
            value = Value(port.name, block.encodings.get(name))
            if name == "hidden":
                self._port(port, value)
                self._reshape(value, first, (1, *port.shape))
            elif name == block.outputs[0]:
                closing = port
            elif name == ADDED_FEATURES:
                self._port(port, value)
                bound[name] = f"{port.name}.rows"
                if self.variant.for_geniex:
                    geniex.spread_rows(self.builder, value, PICTURE_MASK, bound[name])
                else:
                    self._reshape(value, bound[name], (1, 1, *port.shape))
            elif name == TOKEN_INPUT and part.layer is not None:
                assert isinstance(self.spec, ModelSpec)
                self._port(port, value)
                bound[name] = self._columns(value, self.spec.token_columns(part.layer))
            # RoPE's tables may be unused
            elif not port.is_input or not port.tensor or name in read:
                bound[name] = port.name
                self._port(port, value)

        if unread := [port for port in ports if port.role == UNREAD]:
            values = [Value(port.name, geniex.COUNTS) for port in unread]
            geniex.keep_inputs(self.builder, values[:-1], values[-1])
            for port, value in zip(unread, values, strict=True):
                self._port(port, value)
        if isinstance(self.spec, EmbedderSpec):
            bound |= embedder.bind_inputs(self.builder, self.spec, block)
        elif isinstance(self.spec, ModelSpec) and "mask" in bound and part.layer is not None:
            bound[geniex.SLIDING_MASK] = geniex.sliding_mask_name(
                self.spec, self.variant, part.layer
            )
        if part.layer is not None:
            for sublayer in (
                self.spec.networks[self.split.network].layer_kinds[part.layer].sublayers
            ):
                block = rewrite_sublayer(sublayer, block, self.spec, self.variant, part.layer)
        lower_block(self.builder, block, f"block{part.index}", bound)

        if closing:
            encoding = block.encodings[block.outputs[0]]
            result = Value(last, encoding)
            if closing.rows:
                order = self.builder.integers(closing.rows)
                result = Value(f"{last}.ordered", encoding)
                self.builder.op("Gather", [Value(last, encoding), order], [result], axis=2)
            self._reshape(result, closing.name, closing.shape)
            self._port(closing, Value(closing.name, encoding))

    def _reshape(self, value: Value, name: str, shape: Sequence[int]) -> None:
        target = self.builder.integers(shape)
        self.builder.op("Reshape", [value, target], [Value(name, value.encoding)])

    def _columns(self, value: Value, columns: slice) -> str:
        """Slice columns of [1, T, C], and return the name of the result, [1, 1, T, columns]."""
        rows, cut = (
            Value(f"{value.name}.{part}", value.encoding) for part in ("rows", columns.start)
        )
        if self.builder.is_new(rows.name):
            self._reshape(value, rows.name, (1, 1, self.variant.tokens, -1))
        bounds = (self.builder.integers([n]) for n in (columns.start, columns.stop, 3))
        self.builder.op("Slice", [rows, *bounds], [cut])
        return cut.name

    def _port(self, port: Port, value: Value) -> None:
        side, shape = "inputs" if port.is_input else "outputs", list(port.shape)
        # Declare each port once: layers share inputs, and may read an earlier layer's output.
        if not any(value.name in declared for declared in self.interface.values()):
            plain = "float16" if port.tensor and port.tensor.float16 else "int32"
            plain = "uint8" if port.role == PICTURE_MASK else plain
            dtype = value.encoding.dtype if value.encoding else plain
            self.builder.declare(value.name, dtype, shape, port.is_input)
            self.interface[side][value.name] = {
                "shape": shape,
                "dtype": dtype,
                "encoding": value.encoding and asdict(value.encoding),
            }
