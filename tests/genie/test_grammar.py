"""chat.grammar: Genie and the host allow the same tokens, and so give the same answers."""

import json
import random
import re

import pytest
import tokenizers
import torch

from qexport.errors import InputError
from qexport.runtime.constraints import Constraints
from qexport.text.grammar import Grammar
from tests.helpers import decibels, in_genie, reference_model
from tests.support.settings import RIGHT_DB, UNSHARED

SCHEMA = {
    "type": "object",
    "properties": {
        "team": {"enum": ["returns", "billing"], "description": "Équipe"},
        "sure": {"type": "number", "minimum": 0, "maximum": 1},
        "note": {"type": "string", "maxLength": 3},
    },
    "required": ["team", "sure", "note"],
}


@pytest.mark.parametrize("family", ["qwen3", "mistral", "lfm2", "gemma3"])
def test_genie_allows_the_very_tokens_that_the_host_does(project, checkpoint, family):
    (file := project.folder / "answer.json").write_text(json.dumps(SCHEMA))
    folder = checkpoint(family, **{"sliding_window": 24} if family == "gemma3" else {})
    settings = [f"chat.grammar.json_schema={file}", "target.context_length=128"]
    project.run(f"model.id={folder}", UNSHARED, "target.verify=false", *settings)
    assert str(project.folder) not in (project.output / "manifest.json").read_text()
    stops = json.loads((project.output / "genie_config.json").read_text())["dialog"]["context"][
        "eos-token"
    ]
    tokenizer = tokenizers.Tokenizer.from_file(str(project.output / "tokenizer.json"))
    matcher = Constraints(tokenizer, 512, stops).compile(Grammar.of_schema(SCHEMA)).start()
    walk, whole, masks, generator = [], [], [], random.Random(0)
    fed, rows = tokenizer.encode("Hi there", add_special_tokens=False).ids, []
    while not set(walk) & set(stops):
        masks.append(matcher.allowed(torch.zeros(512)).isfinite())
        spelled = {n: tokenizer.decode([n], False) for n in masks[-1].nonzero()[:, 0].tolist()}
        walk.append(
            generator.choice([n for n, text in spelled.items() if text.strip() and text.isascii()])
        )
        rows.append(len(fed) - 1)
        whole += [walk[-1], *(jumped := matcher.accept(walk[-1]))]
        fed += jumped or walk[-1:]
    result = in_genie(project.output, turns=[{"prompt": "Hi there", "force": walk}])
    logits = result["logits"]
    assert result["answers"][0].strip() == tokenizer.decode(whole, False).strip()
    assert whole != walk  # it jumps over the same forced text
    wanted = reference_model(folder)(torch.tensor([fed])).logits[0, rows]
    assert decibels(*(scores[torch.stack(masks)] for scores in (logits, wanted))) > RIGHT_DB - 2
    assert (logits > logits.amin(1, keepdim=True)).equal(torch.stack(masks))
    assert json.loads(tokenizer.decode(whole)).keys() == SCHEMA["properties"].keys()


def test_the_score_is_of_the_answers_that_genie_gives(project):
    pattern, questions = "(returns|billing|shipping) [a-z]{6}", ["A kettle?", "Twice!", "Lost"]
    (task := project.folder / "task.txt").write_text("\n".join(questions))
    settings = [
        UNSHARED,
        f"evaluation.prompts={task}",
        "quantizer.kv_cache.bits=16",
        "target.embedding=table",
        "target.runtime=genie",  # so that the table is the same with a grammar and without
    ]
    free = project.run(*settings, until="evaluate")
    assert not any(re.fullmatch(pattern, answer["quantized"]) for answer in free.answers)
    report = project.run(*settings, f"chat.grammar.regex={pattern}")
    assert all(
        re.fullmatch(pattern, answer[side])
        for answer in report.answers
        for side in ("float", "quantized")
    )
    turns = [
        {"prompt": f"<s><|user|>{answer['prompt']}</s><|assistant|>", "reset": True}
        for answer in report.answers
    ]
    genie_answers = in_genie(project.output, turns=turns)["answers"]
    assert genie_answers == [
        f"{answer['quantized']}</s>" for answer in report.answers
    ]  # as the README warns
    assert "prints the stop token" in (project.output / "README.md").read_text()
    first = report.answers[0]
    assert (
        project.cli("generate", project.output, first["prompt"]).stdout == f"{first['quantized']}\n"
    )

    # The README's later turn holds under a grammar too.
    tokenizer = tokenizers.Tokenizer.from_file(str(project.output / "tokenizer.json"))
    turns = [
        {"prompt": f"{before}<|user|>Hi</s><|assistant|>", "force": [tokenizer.token_to_id("a"), 1]}
        for before in ("<s>", "</s>")
    ]
    (project.output / "grammar.regex").write_text("[a-z]+")
    held = in_genie(project.output, turns=turns)["logits"]
    project.run(*settings)
    allowed = held > held.amin(1, keepdim=True)
    assert held[allowed].equal(in_genie(project.output, turns=turns)["logits"][allowed])


@pytest.mark.parametrize(
    ("grammar", "fault"),
    [
        ("{regex: '(a'}", "XGrammar cannot use the regex"),
        ("{regex: '(yes|日本)'}", "spells out '日'"),
        ("{json_schema: missing.json}", "missing.json"),
        ("{json_schema: a.json, regex: a}", "either json_schema or regex"),
    ],
)
def test_a_grammar_that_cannot_work_is_refused_early(project, grammar, fault):
    with pytest.raises(InputError, match=fault):
        project.run(f"chat.grammar={grammar}", until="load")


def test_a_tokenizer_that_adds_a_space_to_forced_text_is_refused(project, checkpoint):
    with pytest.raises(InputError, match="puts a space before every text"):
        project.run(f"model.id={checkpoint('phi3')}", "chat.grammar.regex=abc", until="load")
