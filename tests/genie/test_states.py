"""Models with states, borrowed caches and per-layer tables, in Genie against transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from qexport.commands.model_source import open_model_source
from qexport.commands.runtimes import open_runtime
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.genie import interface
from qexport.ir.block import Encoding, Op, QuantizedModel
from qexport.model.sublayers.declarations import Carry, TensorSpec
from qexport.plan.planner import make_plan
from qexport.plan.splits import Splitter
from qexport.runtime.interface import GenerationRequest
from qexport.text.grammar import Grammar
from tests.helpers import decibels, in_genie, random_ids, reference_model, worst_turn
from tests.support.settings import IS_MENDED, UNSHARED

pytestmark = pytest.mark.shares_exports

BAR_DB, BROKEN_DB = 28, 18
TURNS = [(37, 3), (17, 4), (21, 2)]  # no prompt ends with a prefill step, and the last outgrows 64
EXACT = [UNSHARED, "quantizer.kv_cache.bits=16", "target.context_length=[64, 128]"]
QUICK = [UNSHARED, "target.context_length=128", "target.verify=false", "evaluation.tokens=0"]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("lfm2", ["target.splits=3"]),
        ("lfm2", ["target.splits=1", "target.embedding=table", "quantizer.embedding.bits=16"]),
        ("qwen3_5", ["target.splits=1"]),
        ("qwen3_5", ["target.splits=3", "target.embedding=table", "quantizer.embedding.bits=16"]),
        ("gemma4", ["target.splits=1", "quantizer.embedding.bits=16"]),
        ("gemma4", ["target.splits=3"]),
    ],
)
def test_three_turns_follow_the_float_model(project, checkpoint, family, layout):
    folder = checkpoint(family, **({"sliding_window": 24} if family == "gemma4" else {}))
    project.run(f"model.id={folder}", *EXACT, *layout, "evaluation.tokens=0")
    forgotten = [{"prompt": random_ids(20, 7), "force": [30, 1]}]  # by a reset
    assert worst_turn(project.output, reference_model(folder), TURNS, forgotten) > BAR_DB
    assert json.loads((project.output / "manifest.json").read_text())["runtimes"] == ["genie"]


def renaming(old, new):
    """Give some ports other names, which Genie does not know."""

    def patch(monkeypatch):
        real = interface._layer_ports

        def ports(spec, variant, layer):
            for port in real(spec, variant, layer):
                is_hit = port.tensor and port.tensor.name.startswith(old)
                yield replace(port, name=new(port)) if is_hit else port

        monkeypatch.setattr(interface, "_layer_ports", ports)

    return patch


def tampering(change):
    def patch(monkeypatch):
        real = QuantizedModel.block
        monkeypatch.setattr(QuantizedModel, "block", lambda *arguments: change(real(*arguments)))

    return patch


def only_the_last_rows(monkeypatch):
    def cut(block):
        if "past_rows" not in block.inputs:
            return block
        hidden, rows, state = block.outputs
        op = Op("slice", (rows, 2, -2, 1 << 20), ("last",))
        cut = replace(block, ops=(*block.ops, op), outputs=(hidden, "last", state))
        return cut.with_encoding("last", block.encodings[rows])

    real = TensorSpec.output_shape
    monkeypatch.setattr(
        TensorSpec, "output_shape", lambda self, n: real(self, n * (self.carry is not Carry.SLIDE))
    )
    tampering(cut)(monkeypatch)


def a_state_beside_the_head(monkeypatch):
    monkeypatch.setattr(Splitter, "_mended", lambda _, splits: splits)
    monkeypatch.setattr(Splitter, "_costs", [[0, 0, 2, 1, 1]])


def test_no_split_with_the_head_has_states_alone(project, checkpoint, monkeypatch):
    monkeypatch.setattr(Splitter, "_costs", [[0, 0, 2, 1, 1]])
    plan = make_plan(project.config(f"model.id={checkpoint('lfm2')}", "target.splits=2"), 1 << 34)
    assert [len(split.blocks) for split in plan.splits] == [4, 1]


TRAPS = {
    "lfm2": {
        "no recurrent state": renaming("unused", lambda port: f"idle_{port.name[-5:]}"),
        "only the last rows": only_the_last_rows,
        "a state in the head's split": a_state_beside_the_head,
    },
    "qwen3_5": {
        "a mask with a zero point": tampering(
            lambda block: block.with_encoding("real", Encoding(16, 1 / 32767, 32768))
        ),
    },
    "gemma4": {"no lender's keys": renaming("new_", lambda port: f"copy_{port.name[-11:]}_x")},
}


@pytest.mark.parametrize("family", TRAPS)
def test_each_trap_would_be_noticed(project, checkpoint, family):
    folder = checkpoint(family)
    settings, reference = [f"model.id={folder}", *QUICK, "target.splits=2"], reference_model(folder)
    for name, spring in TRAPS[family].items():
        with pytest.MonkeyPatch.context() as patch:
            spring(patch)
            project.run(*settings)
        assert worst_turn(project.output, reference, TURNS) < BROKEN_DB, name
        for lowered in project.cache.glob("entries/lower-*"):
            shutil.rmtree(lowered)


def test_what_the_readme_forbids_does_go_wrong(project, checkpoint):
    folder = checkpoint("lfm2")
    project.run(f"model.id={folder}", *QUICK, "chat.system_prompt=Be brief.")
    readme = (project.output / "README.md").read_text()
    assert "Do not use `GenieDialog_save`" in readme
    assert "Paying for the system prompt once" not in readme
    start = {"prompt": "The ferry leaves", "part": 1, "save": str(project.folder / "saved")}
    rest = {"prompt": " at", "part": 3, "force": [20, 1]}
    turns = [start, rest, rest | {"restore": start["save"]}]
    right, restored = in_genie(project.output, turns=turns)["logits"][-4:].chunk(2)
    assert decibels(restored, right) < BROKEN_DB

    file = project.output / "genie_config.json"
    file.write_text(file.read_text().replace('attention": true', 'attention": false'))
    assert worst_turn(project.output, reference_model(folder), TURNS) < BROKEN_DB


def test_token_ids_miss_the_per_layer_table_as_the_readme_says(project, checkpoint):
    folder, ids = checkpoint("gemma4"), random_ids(9)
    project.run(f"model.id={folder}", *QUICK)
    assert "never token ids" in (project.output / "README.md").read_text()
    result = in_genie(project.output, turns=[{"prompt": ids, "force": [1]}], raw_ids=True)["logits"]
    wanted = reference_model(folder)(torch.tensor([ids])).logits[0, -1:]
    assert (decibels(result, wanted) > BROKEN_DB) == IS_MENDED
    with open_runtime(open_model_source(project.output, []), Options(), "compiled") as runtime:
        ids, grammar = runtime.chat_format.tokenizer.encode("Hi"), Grammar.of_schema({})
        with pytest.raises(InputError, match="where a grammar forces text"):
            runtime.generate(GenerationRequest("Hi", ids, 4, runtime.sampler, grammar), print)


@pytest.mark.parametrize(
    ("family", "setting", "named"),
    [
        ("lfm2", "target.genie={stop-sequence: [END]}", "stop-sequence"),
        ("lfm2", "target.qairt='2.48'", "carry a state needs QAIRT 2.49"),
        ("gemma4", "target.qairt='2.49'", "per-layer embeddings needs QAIRT 2.50"),
        ("lfm2", "target.runtime=geniex", "carries no state"),
        ("qwen3_5", "target.soc=SM8635", "has no float16"),
        ("gemma4", "chat.grammar.regex=yes|no", "where a grammar forces text"),
        ("gemma4", "target.embedding=graph", "per-layer embeddings only beside"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(project, checkpoint, family, setting, named):
    with pytest.raises(InputError, match=named):
        project.run(f"model.id={checkpoint(family)}", setting, until="plan")
