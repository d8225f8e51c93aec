"""Calibration's attention in bands, against torch's own interpreter on the prepared graph."""

import copy

import pytest
import torch

from qexport.config.schema import Recipe
from qexport.ir.flatten import op_name
from qexport.model import decoder
from qexport.model.decoder import with_weights
from qexport.model.inputs import side_inputs
from qexport.quantize.pt2e import graphs
from qexport.quantize.pt2e.observers import MinMaxObserver
from tests.helpers import open_checkpoint, random_ids

BAND = 5


class Whole(torch.fx.Interpreter):
    """Keeps what each softmax is given."""

    def __init__(self, module):
        super().__init__(module)
        self.scores = {}

    def run_node(self, node):
        if op_name(node) == "masked_softmax":
            observer = node.args[0]
            self.scores[observer.target] = self.env[observer]
        return super().run_node(node)


@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma2"])  # the last has a soft cap
def test_bands_miss_only_scores_that_the_mask_hides(checkpoint, monkeypatch, family):
    source, recipe = open_checkpoint(checkpoint(family)), Recipe(rotate=False)
    spec, weights = source.spec, source.layer(0)
    prepared = graphs.prepare(graphs.export_block(spec, spec.layer_kinds[0], False), recipe)
    hidden = source.embed(torch.tensor(random_ids(23)))
    inputs = (hidden, *side_inputs(spec, 0, hidden))
    whole = Whole(with_weights(copy.deepcopy(prepared), weights))
    expected = whole.run(*inputs, enable_io_processing=False)

    monkeypatch.setattr(decoder, "_BAND_SCORES", 0)
    monkeypatch.setattr(decoder, "_BAND_TOKENS", BAND)
    observed = graphs.ObservedBlock(prepared)
    observed.load(weights, {})
    torch.testing.assert_close(observed(*inputs), tuple(expected))

    band = torch.arange(23) // BAND
    assert len(whole.scores) == spec.num_key_value_heads
    for name, scores in whole.scores.items():
        seen = scores[..., band[:, None] >= band]
        bounds = min(float(seen.min()), 0), max(float(seen.max()), 0)
        assert observed.module.get_submodule(name).bounds() == pytest.approx(bounds, rel=1e-4)
    readers = [node for node in prepared.graph.nodes if op_name(node) == "masked_softmax"]
    inside = {
        node.target for node in prepared.graph.nodes if leads_to_a_softmax_alone(node, readers)
    }
    others = [
        (name, observer)
        for name, observer in whole.module.named_modules()
        if isinstance(observer, MinMaxObserver) and name not in inside
    ]
    assert len(others) > 15
    for name, observer in others:
        ours = observed.module.get_submodule(name).bounds()
        assert ours == pytest.approx(observer.bounds(), rel=1e-4)


def leads_to_a_softmax_alone(node, softmaxes):
    """With no product on the way: so it holds scores, before or after a soft cap."""
    while len(node.users) == 1 and node not in softmaxes:
        (node,) = node.users
        if op_name(node) == "matmul":
            return False
    return node in softmaxes
