"""A new kind of sublayer is a class and a row of the families, and nothing else."""

import json
from dataclasses import dataclass, replace

import pytest
import torch

from qexport.cache import code
from qexport.evaluate import float_check as reference
from qexport.model import families
from qexport.model.sublayers.declarations import Sublayer
from qexport.stages.quantize import QuantizeTask
from tests import tiny
from tests.helpers import decibels, forced_logits, random_ids, rename_tensors
from tests.support.settings import RIGHT_DB, UNSHARED, WRONG_DB


@dataclass(frozen=True, kw_only=True)
class Gate(Sublayer):
    """out(sigmoid(in(x))), in the place of attention."""

    name, module = "attention", "gate"
    output_projection = "out_proj"
    ops = 5

    @property
    def linears(self):
        return dict.fromkeys(("in_proj", "out_proj"), (self.hidden_size, self.hidden_size))

    def inner(self, block, x, tensors):
        return (block.in_proj(x).sigmoid(),)


def gate_from(config):
    return Gate(hidden_size=config["hidden_size"], has_norm=True, has_out_norm=False)


@pytest.mark.parametrize("recipe", [[], ["quantizer={preset: w4a16-block, average_bits: 7.5}"]])
def test_a_new_sublayer_goes_through_every_stage_to_genie(project, monkeypatch, recipe):
    row = replace(families.FAMILIES["llama"], mixers={"conv": gate_from})
    monkeypatch.setitem(families.FAMILIES, "llama", row)
    monkeypatch.setattr(reference, "reference_errors", lambda *_: {"unknown to transformers": 0})
    model = tiny.make_model(num_hidden_layers=3)
    folder = tiny.save(model, project.folder / "model")
    config = json.loads((folder / "config.json").read_text())
    config["layer_types"] = ["full_attention", "conv", "full_attention"]
    (folder / "config.json").write_text(json.dumps(config))

    def renamed(name):
        if ".1.self_attn." not in name:
            return name
        part = {"q_proj": "in_proj", "o_proj": "out_proj"}.get(name.split(".")[4])
        return part and f"model.layers.1.gate.{part}.weight"

    rename_tensors(folder / "model.safetensors", renamed)
    report = project.run(f"model.id={folder}", UNSHARED, *recipe)
    assert "model.layers.1.gate.in_proj" in report.modules
    ids, logits = forced_logits(project.output, random_ids(20), random_ids(4, 1))
    assert decibels(logits, model(torch.tensor([ids])).logits[0, 19:]) < WRONG_DB
    attention = model.model.layers[1].self_attn
    attention.forward = lambda hidden_states, **_: (
        attention.o_proj(attention.q_proj(hidden_states).sigmoid()),
        None,
    )
    wanted = model(torch.tensor([ids]), use_cache=False).logits[0, 19:]
    assert decibels(logits, wanted) > RIGHT_DB - 4 * bool(recipe)


def test_the_key_of_a_quantized_model_covers_every_sublayer():
    covered = code.covered_modules(QuantizeTask.__module__, QuantizeTask.code_within)
    assert {name for name in code.sources() if ".model.sublayers." in name} <= covered
