"""Compiled bundles, in Qualcomm's own runtime, against transformers."""

import json

import pytest
import torch

from qexport.execution.session import Options
from qexport.inference import conversation
from tests import tiny
from tests.helpers import (
    assert_genie_text,
    decibels,
    forced_logits,
    genie_tokens,
    random_ids,
    reference_model,
    reference_tokenizer,
    simulated_logits,
    stages,
)

UNSHARED = "target.weight_sharing=false"
RIGHT_DB, WRONG_DB = 22, 15  # of Genie's logits against transformers'


def assert_genie_follows(project, folder):
    """Three prefill steps, the last one partly filled, and then twelve decode steps."""
    ids, logits = forced_logits(project.output, random_ids(37), random_ids(12, seed=1))
    assert decibels(logits, reference_model(folder)(torch.tensor([ids])).logits[0, 36:]) > RIGHT_DB
    assert decibels(logits, simulated_logits(project.cache, folder, ids)[36:]) > RIGHT_DB + 5


def assert_wrong_rope_is_noticed(project, folder):
    file = project.output / "genie_config.json"
    config = json.loads(file.read_text())
    config["dialog"]["engine"]["model"]["positional-encoding"]["rope-theta"] *= 30
    file.write_text(json.dumps(config))
    ids, logits = forced_logits(project.output, random_ids(37), random_ids(4, seed=1))
    assert decibels(logits, reference_model(folder)(torch.tensor([ids])).logits[0, 36:]) < WRONG_DB


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_genie_follows_the_float_model(project, checkpoint, family):
    folder = checkpoint(family)
    report = project.run(f"model.id={folder}", UNSHARED, "target.splits=2")
    assert report.quality.kl < 0.01
    assert report.warnings == []
    assert_genie_follows(project, folder)
    assert_genie_text(project.output, folder, family)
    assert_wrong_rope_is_noticed(project, folder)


@pytest.mark.parametrize(
    "overrides",
    [
        ["target.splits=4", "quantizer.embedding.bits=8"],  # the embedding and head on their own
        ["target.splits=1", "quantizer.kv_cache.bits=16", "quantizer.rotate=false"],
        ["target.context_length=[44, 96]", "quantizer.activations.observer=mse"],
    ],
)
def test_other_layouts(project, checkpoint, overrides):
    folder = checkpoint("llama3")
    project.run(f"model.id={folder}", UNSHARED, *overrides)
    assert_genie_follows(project, folder)


def test_generate_streams_genies_answer_to_the_templated_prompt(project):
    model = tiny.make_model("mistral")
    tokenizer = reference_tokenizer(tiny.save(model, project.folder / "model"))
    for token in range(tiny.VOCABULARY):  # let it speak only in whole characters
        model.lm_head.weight[token] *= tokenizer.decode([token]).strip().isalpha()
    overrides = UNSHARED, f"model.id={tiny.save(model, project.folder / 'model')}"
    pieces = []
    options = Options(listener=lambda event: pieces.append(getattr(event, "text", "")))
    conversation.generate(project.config(*overrides), options, "Hello there", 12)

    assert stages(project.run(*overrides, "target.verify=false"))["compile"].cached
    chat = [{"role": "user", "content": "Hello there"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = "".join(pieces).removeprefix(" ")
    assert text == tokenizer.decode(genie_tokens(project.output, ids, 12, poll=True))
    assert text != tokenizer.decode(genie_tokens(project.output, [0, *ids], 12))
