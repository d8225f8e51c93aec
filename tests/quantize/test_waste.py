"""Kinds of waste, each guarded by counting calls and not seconds."""

import gc
import sys
from collections import Counter

import torch

from qexport.genie.interface import Role, Split, Variant
from qexport.ir import simulate
from qexport.lower import ops
from qexport.lower.attention import regroup_attention
from qexport.lower.split import lower_split
from qexport.quantize import layerwise
from qexport.quantize.pt2e import graphs
from tests.helpers import cached_model, open_checkpoint


def count_calls(work):
    calls = Counter()

    def profiler(frame, event, function):
        if event in ("call", "c_call"):
            calls[frame.f_code.co_name if event == "call" else function.__name__] += 1

    sys.setprofile(profiler)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def test_pt2e_never_sees_the_whole_model(project, checkpoint, monkeypatch):
    """So its look-ups for each node walk one block, and their number for a layer is constant."""
    monkeypatch.setattr(
        layerwise, "export_blocks", layerwise.export_blocks.real
    )  # not the fixture's
    exports = spy(monkeypatch, torch.export, "export")
    prepares = spy(monkeypatch, graphs, "prepare_pt2e")
    conversions, convert = [], graphs.convert_pt2e

    def counted(module, **options):
        nodes, done = len(module.graph.nodes), []
        calls = count_calls(lambda: done.append(convert(module, **options)))
        conversions.append((nodes, calls["named_modules"] // nodes))
        return done[0]

    monkeypatch.setattr(graphs, "convert_pt2e", counted)
    project.run(until="convert")
    shallow = set(conversions)
    project.run(f"model.id={checkpoint(num_hidden_layers=6)}", until="convert")
    assert len(exports) == len(prepares) == 3 + 3  # embedding, block and head, at either depth
    assert len(conversions) == 4 + 8
    assert set(conversions) == shallow
    assert all(nodes < 1000 for nodes, _ in conversions)
    assert max(walks for _, walks in conversions) > 0  # the counter does see torchao's walks


def test_no_layers_weights_outlive_its_conversion(project, checkpoint):
    model = checkpoint(num_hidden_layers=6, intermediate_size=176)
    project.run(f"model.id={model}", "quantizer.weights={bits: 4, block_size: 16}", until="convert")
    control = torch.zeros(176, 3)  # the search below must be able to find a tensor
    gc.unfreeze()  # or the run's objects would not be listed
    gc.collect()
    tensors = [
        item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)
    ]
    assert [t.shape for t in tensors if not t.is_meta and t.dim() == 2 and 176 in t.shape] == [
        control.shape
    ]


def test_lowering_visits_each_op_once(project, checkpoint, monkeypatch, tmp_path):
    folder = checkpoint(num_hidden_layers=6)
    project.run(f"model.id={folder}", until="convert")
    model, spec = cached_model(project.cache), open_checkpoint(folder).spec
    blocks = [model.block(index) for index in range(8)]

    def lower(layers):
        split = Split(1, 1, spec.layers[:layers])
        return lower_split(
            blocks.__getitem__, spec, split, [Variant(Role.PREFILL, 16, 64)], tmp_path
        )

    one, six = (count_calls(lambda n=n: lower(n)) for n in (1, 6))
    assert six.total() <= 6 * one.total()
    visits = []
    for name, rule in ops.RULES.items():
        monkeypatch.setitem(
            ops.RULES, name, lambda *a, r=rule: visits.append(a[1][0].name) or r(*a)
        )
    lower(6)
    layers = [
        regroup_attention(block, spec.layer_kinds[0].sublayers[0], 16) for block in blocks[1:7]
    ]
    assert len(visits) == len(set(visits)) == sum(len(block.ops) for block in layers)


def test_weights_are_dequantized_once_a_layer_not_once_a_batch(project, monkeypatch):
    calls, counts = spy(monkeypatch, simulate, "dequantize"), []
    for tokens in (64, 640):
        project.run(f"evaluation.tokens={tokens}", until="evaluate")
        counts.append(sum(weight.scales is not None for weight, *_ in calls))
        calls.clear()
    assert counts == [2 * 8 + 1] * 2  # two layers of seven linears and the key mix, and the head
