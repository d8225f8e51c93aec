"""A model that is rebuilt from a bundle's config is checked against it, and stays in the cache."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np

from qexport.cache import upkeep
from qexport.commands.conversation import Conversation
from qexport.commands.explanation import explain
from qexport.commands.model_source import ModelSource, open_model_source
from qexport.commands.runtimes import open_runtime
from qexport.execution.events import Notice
from qexport.execution.session import Options
from qexport.ir.block import QuantizedBlock
from tests import tiny
from tests.support.settings import QUICK


def warnings_of(bundle, *overrides, form="simulated", **options):
    events = []
    model_source = open_model_source(bundle, overrides)
    with open_runtime(model_source, Options(listener=events.append, **options), form):
        texts = [event.text for event in events if isinstance(event, Notice)]
    return "\n".join(text for text in texts if str(bundle) in text)


def save_with_one_weight_changed(block, *arguments, save=QuantizedBlock.save):
    name, weight = next(iter(block.weights.items()))
    save(block.with_weight(name, replace(weight, data=np.roll(weight.data, 1))), *arguments)


def answer(runtime, tokens=4):
    pieces = []
    Conversation(runtime, tokens, print).reply("Hello there", pieces.append)
    return "".join(pieces)


def test_a_rebuilt_model_that_is_not_the_bundles_is_reported(project, monkeypatch):
    folder, bundle = tiny.save(tiny.make_model(), project.folder / "model"), project.output
    project.run(*QUICK, f"model.id={folder}", "quantizer.kv_cache.bits=16")
    assert warnings_of(bundle, "chat.sampler.seed=3") == ""
    assert warnings_of(bundle, use_cache=False) == ""  # quantized again, to the same integers

    with monkeypatch.context() as another_release:
        another_release.setattr(QuantizedBlock, "save", save_with_one_weight_changed)
        warning_text = warnings_of(bundle, use_cache=False)
    assert "the result is not the bundle's model" in warning_text
    assert "cannot run the bundle's own binaries" in warning_text

    # An earlier release recorded no checksum, and had other built-in text and other windows.
    manifest = json.loads((file := bundle / "manifest.json").read_text())
    del manifest["quantized_checksum"]
    manifest["sources"]["calibration_tokens"] = "0" * 64
    manifest["sources"]["data"]["calibration.data"]["files"] = {"calibration.jsonl": "0" * 64}
    file.write_text(json.dumps(manifest))
    assert re.search("may not be the bundle's model.*the calibration tokens", warnings_of(bundle))
    assert warnings_of(bundle, form="float") == ""

    shutil.copy(folder / "chat_template.jinja", kept := project.folder / "kept.jinja")
    (folder / "chat_template.jinja").write_text("Hi. " + kept.read_text())
    assert "has another chat template" in warnings_of(bundle, form="float")
    assert warnings_of(bundle, f"chat.template={kept}", form="float") == ""


def test_a_speaker_keeps_its_layers_until_it_is_closed(project):
    model_source = ModelSource(project.config())
    with open_runtime(model_source, Options(), "simulated") as runtime:
        upkeep.prune(project.cache, 0, None)
        assert answer(runtime)
    upkeep.prune(project.cache, 0, None)
    assert upkeep.list_groups(project.cache) == []


def test_explain_follows_the_grammar_as_chat_does(project):
    pattern = "([a-z] then the ferry left ){3}[a-z]{6}"
    coarse = ["quantizer.preset=w4a16", "quantizer.rounding=nearest", "quantizer.rotate=false"]
    settings = [f"chat.grammar.regex={pattern}", "target.context_length=128", *coarse]
    model_source = ModelSource(project.config(*settings))
    found = explain(model_source, Options(), None, "Hello there", 80).prompt
    for side, form in (("float", "float"), ("quantized", "simulated")):
        with open_runtime(model_source, Options(), form) as runtime:
            assert found.answers[side] == answer(runtime, 80)
        assert re.fullmatch(pattern, found.answers[side])
        choices = found.parting.choices[side]
        assert found.answers[side].startswith(found.parting.shared + choices[0].token)
        assert all(re.fullmatch("[a-z ]+", choice.token) for choice in choices)
    assert "ferry" in found.parting.shared  # they part after text that the grammar jumped over
