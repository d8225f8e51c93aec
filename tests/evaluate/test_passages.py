"""Tasks whose prompts have passages: their template, their gates and their context lengths."""

import json
import os
import pty
import sys

import pytest
import torch

from qexport.cli import chat
from qexport.config.schema import Evaluation
from qexport.data.prompts import read_prompts
from qexport.data.records import Fields
from qexport.errors import InputError
from qexport.report import verdict
from qexport.report.results import Quality, Report, TaskScore
from tests.helpers import reference_model, reference_tokenizer, simulated_logits
from tests.support.generation import asked_ids, greedy, last_logits

RECORD = {"Question": "Which pier?", "passage": "It is {north}.", "subject": "sea", "answer": "N"}


def asked(tmp_path, template, fields=None):
    (file := tmp_path / "task.jsonl").write_text(json.dumps(RECORD))
    settings = Evaluation(prompts=str(file), prompt_template=template)
    return read_prompts(settings, fields or Fields())[0].last_question


def test_the_context_comes_first_unless_a_template_places_it(tmp_path):
    assert asked(tmp_path, None) == "It is {north}.\n\nWhich pier?"
    template = "On the {subject} {{x}}: {question}\n<doc>{context}</doc>"
    assert asked(tmp_path, template) == "On the sea {x}: Which pier?\n<doc>It is {north}.</doc>"


def test_a_template_neither_leaks_the_answer_nor_drops_the_passage_in_silence(tmp_path):
    with pytest.raises(InputError, match=r"prompt_template has \{answer\}"):
        asked(tmp_path, "{question} {answer}")
    assert asked(tmp_path, "{question}", fields := Fields()) == "Which pier?"
    assert list(fields.dropped) == ["passage"]
    for template in ("{question", "no field", "{question!r}", "{}"):
        with pytest.raises(ValueError, match="name each field in braces"):
            Evaluation(prompt_template=template)


def failed(**scores):
    checks = verdict.quality_checks(Report("m", "w8a16", max_fall=0.01, **scores))
    return [check.name for check in checks if check.status == "failed"]


@pytest.mark.parametrize(("lost", "names"), [(5, []), (6, ["categories"])])
def test_a_category_may_not_fall_by_more_than_chance(lost, names):
    """Five losses in a row have a chance of 1/32, and each of two categories may risk 1/40."""
    parts = {"a": TaskScore(50, 40, 40 - lost, lost, lost), "b": TaskScore(50, 30, 30 + lost, 0, 9)}
    task = TaskScore(100, 70, 70, lost, 20, categories=parts)
    assert failed(task=task, category_risk=0.05) == names


@pytest.mark.parametrize(("kl", "tokens", "fails"), [(0.06, 300, 1), (0.06, 40, 0), (0.11, 40, 1)])
def test_the_kl_of_the_answers_is_a_gate(kl, tokens, fails):
    assert failed(on_answers=Quality(2, 2, kl, 1, tokens), max_kl=0.05) == ["answer KL"] * fails


def test_kl_is_scored_on_the_float_models_answers(project, checkpoint, task):
    settings, questions, _ = task
    report = project.run(
        *settings,
        "quantizer.preset=w4a16",
        "quantizer.rounding=nearest",
        "evaluation.max_lost=12",
        until="evaluate",
    )
    model, tokenizer, found = reference_model(checkpoint()), reference_tokenizer(checkpoint()), []
    for question in questions:
        prompt = asked_ids(tokenizer, question)
        ids = prompt + greedy(last_logits(model), prompt, 4)
        exact = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        rounded = simulated_logits(project.cache, checkpoint(), ids).log_softmax(-1)
        found += (exact.exp() * (exact - rounded)).sum(-1)[len(prompt) - 1 :].tolist()
    assert report.on_answers.tokens == len(found)
    assert report.on_answers.kl == pytest.approx(sum(found) / len(found), rel=0.05)


@pytest.mark.parametrize(("words", "lengths"), [(5, 2048), (300, [2048])])
def test_a_short_context_that_no_prompt_fits_is_left_out(project, words, lengths):
    (file := project.folder / "task.txt").write_text("Where, oh where? " * (words // 3))
    settings = [f"evaluation.prompts={file}", "target.context_length=2048"]
    assert project.run(*settings, until="load").config["target"]["context_length"] == lengths


def test_pasted_lines_are_one_turn(monkeypatch):
    keyboard, terminal = pty.openpty()
    with open(terminal) as stdin, open(keyboard, "wb", buffering=0):
        monkeypatch.setattr(sys, "stdin", stdin)
        turns = chat._typed()
        os.write(keyboard, b"The ferry leaves at nine.\n\nWhen does it leave?\n")
        assert next(turns) == "The ferry leaves at nine.\n\nWhen does it leave?"
        os.write(keyboard, b"Thanks\n")
        assert next(turns) == "Thanks"
