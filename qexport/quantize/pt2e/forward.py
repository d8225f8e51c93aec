"""The code that calibration runs for a prepared block: its graph, with attention in bands.

The scores' observers then miss most of the scores that the mask hides. The NPU may clip those at
no cost, since it replaces them before the softmax.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from qexport.ir.flatten import op_name
from qexport.model.decoder import attend_in_bands

Forward = Callable[..., Any]  # of a module that holds the observers and weights, and the inputs


def banded_forward(prepared: GraphModule) -> Forward:
    """It runs on any copy of `prepared`."""
    graph = Graph()
    module = graph.placeholder("module")
    graph.output(graph.graph_copy(prepared.graph, {}))
    for softmax in [node for node in graph.nodes if op_name(node) == "masked_softmax"]:
        chain = _scores_to_values(softmax)
        first, last = chain[0], chain[-1]
        inputs = [*first.all_input_nodes, last.all_input_nodes[1], softmax.all_input_nodes[1]]
        reads = dict.fromkeys(read for node in chain for read in node.all_input_nodes)
        inputs += [read for read in reads if read not in inputs + chain]  # a soft cap's constant
        attend = _in_bands(_compiled(prepared, _subgraph(chain, inputs)))
        with graph.inserting_before(last):
            last.replace_all_uses_with(graph.call_function(attend, (module, *inputs)))
        for node in reversed(chain):
            graph.erase_node(node)
    forward = _compiled(prepared, graph)
    return lambda module, *inputs: forward(module, module, *inputs)  # a graph cannot name `self`


def _scores_to_values(softmax: Node) -> list[Node]:
    """One group's attention, observers included. Each node is the only reader of the one before."""
    chain = [softmax]
    while op_name(chain[0]) != "matmul":
        chain.insert(0, chain[0].all_input_nodes[0])
    while op_name(chain[-1]) != "matmul":
        (reader,) = chain[-1].users
        chain.append(reader)
    return chain


def _subgraph(nodes: list[Node], inputs: list[Node]) -> Graph:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[nodes[-1]])
    return graph


def _in_bands(forward: Forward) -> Forward:
    def attend(module: nn.Module, *inputs: Tensor) -> Tensor:
        sliced, constants = inputs[:4], inputs[4:]
        return attend_in_bands(lambda *band: forward(module, *band, *constants), *sliced)

    return attend


def _compiled(root: nn.Module, graph: Graph) -> Forward:
    return type(GraphModule(root, graph)).forward
