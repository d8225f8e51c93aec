"""Compiled bundles, in Qualcomm's own runtime, against transformers."""

import json

import pytest

from qexport import inference
from qexport.session import Options
from tests import tiny
from tests.helpers import (
    assert_genie_text,
    genie_tokens,
    greedy_regret,
    random_ids,
    reference_model,
    reference_tokenizer,
    simulated_regret,
    stages,
)

PROMPT = random_ids(37)  # three prefill steps, the last one partly filled
UNSHARED = "target.weight_sharing=false"


def assert_genie_follows(project, folder):
    """Rounding noise may swap two near choices of the float model, but not the simulation's."""
    answer = genie_tokens(project.output, PROMPT, 12)
    assert len(answer) == 12
    assert simulated_regret(project.cache, folder, PROMPT, answer).max() < 0.1
    regret = greedy_regret(reference_model(folder), PROMPT, answer)
    assert regret.max() < 0.5
    assert (regret == 0).sum() >= 9


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_genie_follows_the_float_model(project, checkpoint, family):
    folder = checkpoint(family)
    report = project.run(f"model.id={folder}", UNSHARED, "target.splits=2")
    assert report.quality.kl < 0.01
    assert report.warnings == []
    assert_genie_follows(project, folder)
    assert_genie_text(project.output, folder, family)


@pytest.mark.parametrize(
    "overrides",
    [
        ["target.splits=4", "quantizer.embedding.bits=8"],  # the embedding and head on their own
        ["target.splits=1", "quantizer.kv_cache.bits=16", "quantizer.rotate=false"],
        ["target.context_length=[48, 96]", "quantizer.activations.observer=mse"],
    ],
)
def test_other_layouts(project, checkpoint, overrides):
    folder = checkpoint("llama3")
    project.run(f"model.id={folder}", UNSHARED, *overrides)
    assert_genie_follows(project, folder)


def test_a_wrong_rope_setting_would_be_noticed(project, checkpoint):
    folder = checkpoint("llama3")
    project.run(f"model.id={folder}", UNSHARED, "evaluation.tokens=0")
    file = project.output / "genie_config.json"
    config = json.loads(file.read_text())
    del config["dialog"]["engine"]["model"]["positional-encoding"]["rope-scaling"]
    file.write_text(json.dumps(config))
    answer = genie_tokens(project.output, PROMPT, 12)
    assert greedy_regret(reference_model(folder), PROMPT, answer).max() > 1


def test_generate_streams_genies_answer_to_the_templated_prompt(project):
    model = tiny.make_model("mistral")
    tokenizer = reference_tokenizer(tiny.save(model, project.folder / "model"))
    for token in range(tiny.VOCABULARY):  # let it speak only in whole characters
        model.lm_head.weight[token] *= tokenizer.decode([token]).strip().isalpha()
    overrides = UNSHARED, f"model.id={tiny.save(model, project.folder / 'model')}"
    pieces = []
    options = Options(listener=lambda event: pieces.append(getattr(event, "text", "")))
    inference.generate(project.config(*overrides), options, "Hello there", 12)

    assert stages(project.run(*overrides, "target.verify=false"))["compile"].cached
    chat = [{"role": "user", "content": "Hello there"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = "".join(pieces).removeprefix(" ")
    assert text == tokenizer.decode(genie_tokens(project.output, ids, 12, poll=True))
    assert text != tokenizer.decode(genie_tokens(project.output, [0, *ids], 12))
