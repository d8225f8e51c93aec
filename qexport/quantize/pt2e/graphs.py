"""Export and prepare a block once; then copy, fill and convert it for every layer."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from qexport.config.recipe import Recipe
from qexport.ir.block import Encoding, QuantizedBlock, Weight
from qexport.ir.flatten import flatten
from qexport.model.decoder import Block, Embedding, Head, with_weights
from qexport.model.network import LayerKind, Network
from qexport.model.spec import ModelSpec
from qexport.model.sublayers.declarations import TensorSpec
from qexport.model.sublayers.modules import Weights
from qexport.quantize.pt2e.observers import BlockScales, ChannelScales
from qexport.quantize.pt2e.quantizer import DECLARED, SUBLAYERS, HtpQuantizer
from qexport.quantize.weights.rounding import QuantParams

# Example sizes only. No op of the decoder names them, so the exported graphs take any number of new
# and past tokens. Symbolic sizes would give the same graphs, and take twice as long.
_TOKENS, _PAST = 3, 5
_FORWARD = "qexport_forward"  # in a prepared block's `meta`, what runs it and its copies


def export_embedding(spec: ModelSpec) -> GraphModule:
    with torch.device("meta"):
        ids = torch.empty(1, _TOKENS, dtype=torch.int32)
        return export(Embedding(spec), [ids])


def export_head(spec: ModelSpec, scaled: bool = False) -> GraphModule:
    with torch.device("meta"):
        return export(Head(spec, scaled), [torch.empty(1, 1, _TOKENS, spec.hidden_size)])


def export_block(
    spec: Network, kind: LayerKind, mix_keys: bool = False, scaled: bool = False
) -> GraphModule:
    with torch.device("meta"):
        exported = export_declared(Block(spec, kind, mix_keys, scaled), spec, kind.tensors)
    exported.graph.find_nodes(op="placeholder")[0].meta[SUBLAYERS] = kind.sublayers
    return exported


def export_declared(module: nn.Module, spec: Network, tensors: Sequence[TensorSpec]) -> GraphModule:
    """Export a module that takes a hidden state and these tensors."""
    shapes = [(1, 1, _TOKENS, spec.hidden_size), *(t.input_shape(_TOKENS, _PAST) for t in tensors)]
    exported = export(module, [torch.empty(shape, device="meta") for shape in shapes])
    # The quantizer and the lowering find a block's inputs by their declared names.
    for node, tensor in zip(exported.graph.find_nodes(op="placeholder")[1:], tensors, strict=True):
        node.name = node.target = tensor.name
        node.meta[DECLARED] = tensor
    exported.graph.set_codegen(CodeGen())
    exported.recompile()
    return exported


def export(module: nn.Module, inputs: list[Tensor]) -> GraphModule:
    """Export a module that has no weights yet."""
    program = torch.export.export(module.requires_grad_(False), tuple(inputs))
    graph_module = program.module(check_guards=False)
    graph = graph_module.graph
    # Assertions on the sizes; what is left is arithmetic on tensors.
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return graph_module


def prepare(
    exported: GraphModule, recipe: Recipe, quantizer: type[HtpQuantizer] = HtpQuantizer
) -> GraphModule:
    prepared: GraphModule = prepare_pt2e(exported, quantizer(recipe))
    for node in prepared.graph.nodes:
        node.meta.clear()  # provenance and fake tensors, which each copy and conversion would walk
    plain = Graph()  # without the code that checks and flattens its arguments on every call
    plain.output(plain.graph_copy(prepared.graph, {}))
    prepared.meta[_FORWARD] = type(GraphModule(prepared, plain)).forward
    return prepared


class _UncompiledGraph(Graph):
    """A GraphModule compiles its graph to Python after each pass, which would be half of a layer's
    conversion. A converted graph is only read, and an observed one runs the prepared one's code."""

    def python_code(self, *args: Any, **options: Any) -> Any:
        return Graph().python_code(*args, **options)


def _uncompiled_copy(module: GraphModule) -> GraphModule:
    graph = _UncompiledGraph()
    graph.output(graph.graph_copy(module.graph, {}))
    parts = {
        node.target: attrgetter(node.target)(module)
        for node in graph.nodes
        if node.op in ("get_attr", "call_module")
    }
    copied = GraphModule(copy.deepcopy(parts), graph)
    copied.meta.update(module.meta)
    return copied


def _drop_tensors(module: nn.Module) -> None:
    for part in module.modules():
        held = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
        for name, _ in [*held, *(i for i in vars(part).items() if isinstance(i[1], Tensor))]:
            setattr(part, name, None)


class ObservedBlock:
    """One layer's copy of a prepared block. Call it on calibration data, then convert it."""

    def __init__(self, prepared: GraphModule, inputs: Mapping[str, Encoding] | None = None) -> None:
        """`inputs` has the encodings that earlier blocks have settled."""
        self.module, self._forward = _uncompiled_copy(prepared), prepared.meta[_FORWARD]
        graph = self.module.graph
        self._inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
        self._constants = {str(node.target): node for node in graph.find_nodes(op="get_attr")}
        for name, encoding in (inputs or {}).items():
            self._observer(self._inputs[name]).preset = encoding

    def load(self, weights: Weights, grids: Mapping[str, QuantParams]) -> None:
        """Take float weights, the linears' already rounded onto their grids."""
        with_weights(self.module, weights)
        for linear, grid in grids.items():
            (observer,) = self._constants[f"{linear}.weight"].users
            block_size = grid.format.block_size
            self.module.set_submodule(
                str(observer.target),
                BlockScales(grid.scales, block_size)
                if block_size
                else ChannelScales(grid.scales, grid.format.bits),
            )

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the block. A layer takes `hidden`, [1, 1, tokens, C], and its declared inputs."""
        return tuple(self._forward(self.module, *inputs))

    def convert(self) -> QuantizedBlock:
        """Convert a calibrated module, which this consumes."""
        observed = {
            observer: name for name, node in self._constants.items() for observer in node.users
        }
        parameters = {
            user.name: [observed[read] for read in user.all_input_nodes if read in observed]
            for observer in observed
            for user in observer.users
        }
        converted = convert_pt2e(self.module, fold_quantize=False)
        block = flatten(converted, parameters)
        # torchao keeps every module that it has converted in a cache that is never emptied, which
        # would add up to the whole model.
        _drop_tensors(self.module)
        _drop_tensors(converted)
        return block

    def convert_slices(
        self, slices: Iterable[tuple[Weights, Mapping[str, QuantParams]]]
    ) -> QuantizedBlock:
        """Convert the embedding or the head a slice of the vocabulary at a time, and join them.

        Converting a tensor takes several times its size in memory.
        """
        parts = []
        for weights, grids in slices:
            self.load(weights, grids)
            parts.append(ObservedBlock(self.module).convert())
        name = next(name for name, weight in parts[0].weights.items() if len(weight.shape) == 2)
        return parts[0].with_weight(name, Weight.stack([part.weights[name] for part in parts]))

    def _observer(self, node: Node) -> Any:
        """Find the observer that watches a node's output."""
        (observer,) = node.users
        return self.module.get_submodule(str(observer.target))
