"""Talking to the float, the simulated and the compiled model."""

import json
import re
import shutil
from datetime import datetime

import pytest
import torch
import transformers

from qexport.commands.conversation import Conversation
from qexport.commands.model_source import ModelSource, open_model_source
from qexport.commands.runtimes import open_runtime
from qexport.config.schema import Sampler
from qexport.errors import InputError
from qexport.execution.session import Options
from qexport.runtime.decoding import sample
from qexport.runtime.interface import GenerationRequest
from qexport.text import template
from qexport.text.grammar import Grammar
from tests import tiny
from tests.helpers import (
    decibels,
    genie_tokens,
    random_ids,
    reference_model,
    reference_tokenizer,
    simulated_logits,
    stages,
)
from tests.support.generation import greedy, last_logits
from tests.support.settings import QUICK


def letters_only_model(project, family):
    """A model that answers only in letters, so that its text gives the same tokens back."""
    model = tiny.make_model(family)
    tokenizer = reference_tokenizer(tiny.save(model, project.folder / "model"))
    for token in range(tiny.VOCABULARY):
        text = tokenizer.decode([token]).strip()
        model.lm_head.weight[token] *= text.isalpha() and text.isascii()
    return tiny.save(model, project.folder / "model"), tokenizer


def test_chats_logits_are_the_evaluations(project, checkpoint):
    folder = checkpoint("gemma3", sliding_window=12)
    config = project.config(f"model.id={folder}", "quantizer.preset=w4a16")
    ids = random_ids(40)
    with open_runtime(ModelSource(config), Options(), "simulated") as runtime:
        runtime.prefix_cache.prefill(
            [*ids[:20], 9, 9]
        )  # a past whose end the later prompts do not have
        stepped_logits = torch.stack(
            [runtime.prefix_cache.prefill(ids[:length])[1] for length in range(30, 41)]
        )
    assert decibels(stepped_logits, simulated_logits(project.cache, folder, ids)[29:]) > 45
    assert (
        decibels(stepped_logits, reference_model(folder)(torch.tensor([ids])).logits[0, 29:]) < 25
    )


def test_a_piped_chat_keeps_its_history_and_system_prompt(project):
    folder, tokenizer = letters_only_model(project, "qwen3")
    settings = [f"model.id={folder}", "target.context_length=256", "chat.system_prompt=Unused."]
    settings += ["chat.template_options.enable_thinking=false"]
    flags = ["--float", "--max-tokens=5", "--system=Be brief.", *(f"--set={s}" for s in settings)]
    result = project.cli("chat", project.file, *flags, stdin="\ufeffHello\r\n\r\nAnd then?")
    chat, logits = (
        [{"role": "system", "content": "Be brief."}],
        last_logits(reference_model(folder)),
    )
    for question in ("Hello", "And then?"):
        chat.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)
        text = tokenizer.decode(greedy(logits, ids["input_ids"], 5))
        chat.append({"role": "assistant", "content": text})
    assert result.stdout.splitlines() == [chat[2]["content"], chat[4]["content"]]
    assert [line for line in result.stderr.splitlines() if not line.startswith("load: ")] == []


def test_a_full_context_forgets_the_first_turns_and_says_so(project):
    warnings = []
    with open_runtime(ModelSource(project.config()), Options(), "float") as runtime:
        conversation = Conversation(runtime, 4, warnings.append)
        for number in range(6):
            conversation.reply(f"Question {number}", lambda _: None)
        assert "turns are forgotten" in warnings[0]
        assert conversation.history[0]["content"] != "Question 0"
        with pytest.raises(InputError, match="at most 48 on the device"):
            conversation.reply("word " * 100, print)


def test_the_sampler_draws_as_transformers_does():
    logits, generator = torch.randn(1, 40, generator=torch.manual_seed(1)) * 2, torch.manual_seed(0)
    sampler = Sampler(temperature=1.5, top_k=12, top_p=0.8)
    drawn = torch.tensor([sample(logits[0], sampler, generator) for _ in range(4000)])
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(12),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    wanted, found = warpers(None, logits).softmax(-1)[0], drawn.bincount(minlength=40) / 4000
    assert (found > 0).tolist() == (wanted > 0).tolist()
    torch.testing.assert_close(found, wanted, atol=0.03, rtol=0)


def answer(model_source, form="compiled"):
    pieces = []
    with open_runtime(model_source, Options(), form) as runtime:
        Conversation(runtime, 8, print).reply("Hello there", pieces.append)
    return "".join(pieces).removeprefix(" ")


def test_genie_answers_from_a_config_and_from_a_bundle_alone(project):
    folder, tokenizer = letters_only_model(project, "mistral")
    settings = [f"model.id={folder}", "target.weight_sharing=false", *QUICK]
    text = answer(ModelSource(project.config(*settings)))
    assert stages(project.run(*settings))["compile"].cached
    chat = [{"role": "user", "content": "Hello there"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert text == tokenizer.decode(genie_tokens(project.output, ids, 8, poll=True))
    assert text != tokenizer.decode(genie_tokens(project.output, [0, *ids], 8))

    shutil.rmtree(folder)
    result = project.cli("generate", project.output, "Hello there", "--max-tokens=8")
    assert result.stdout.strip() == text.strip()


def test_a_bundle_is_simulated_from_its_own_sources_or_not_at_all(project):
    folder = tiny.save(tiny.make_model(), project.folder / "model")
    settings = [f"model.id={folder}", "quantizer.preset=w4a16", "quantizer.average_bits=5", *QUICK]
    project.run(*settings, "target.soc=[SM8650, SM8750]")
    with pytest.raises(InputError, match="Give one of them: SM8650, SM8750"):
        open_model_source(project.output, [])
    assert len(json.loads(project.cli("inspect", project.output, "--json").stdout)) == 2
    model_source = open_model_source(project.output / "SM8750", [])
    assert answer(model_source, "simulated") == answer(
        ModelSource(project.config(*settings)), "simulated"
    )
    assert len(list(project.cache.glob("entries/quantize-*"))) == 1

    # Copied without its report, it has to be told where its sources are.
    alone = shutil.copytree(project.output / "SM8750", project.folder / "copy")
    with pytest.raises(InputError, match=r"--set model\.id=PATH"):
        answer(open_model_source(alone, []), "simulated")
    told = open_model_source(alone, [f"model.id={folder}"])
    assert answer(told, "simulated") == answer(model_source, "simulated")

    tiny.save(tiny.make_model(seed=1), folder)
    changed = open_model_source(project.output / "SM8750", ["chat.sampler.seed=3"])
    for stale in (model_source, told, changed):
        with pytest.raises(InputError, match="was made from other weights"):
            answer(stale, "float")


def test_an_override_excuses_only_the_source_that_it_names(project):
    (text := project.folder / "text.txt").write_text("The ferry left at nine. " * 300)
    project.run(*QUICK, f"calibration.data={text}")
    assert answer(open_model_source(project.output, ["calibration.tokens=128"]), "float")
    text.write_text("The ferry left at ten. " * 300)
    with pytest.raises(InputError, match="other calibration text"):
        answer(open_model_source(project.output, ["calibration.tokens=128"]), "float")
    assert answer(open_model_source(project.output, ["calibration.data=builtin"]), "float")


@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_byte_tokens_neither_leak_from_the_prompt_nor_end_an_answer(project, checkpoint, family):
    model_source = ModelSource(project.config(f"model.id={checkpoint(family)}"))
    with open_runtime(model_source, Options(), "float") as runtime:
        ids, events = runtime.chat_format.tokenizer.encode("Say 你好"), []
        runtime.generate(
            GenerationRequest("", ids, 20, runtime.sampler, Grammar("regex", "[ö-ü]k")),
            events.append,
        )
        assert re.fullmatch("[ö-ü]k", "".join(event.text for event in events))
        for seed in range(8):  # these draw stray bytes
            runtime.generate(
                GenerationRequest("", ids, 20, Sampler(temperature=3, seed=seed), None),
                events.append,
            )
        assert "\ufffd" in "".join(event.text for event in events)


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d, %Y", "%Y-%m-%d %H:%M", "100%% %%d %j"])
def test_a_template_gets_the_fixed_date_in_any_format(checkpoint, form):
    source = "\n{% macro day() %}{{ strftime_now(form) }}{% endmacro %}"
    source += "{% if strftime_now is defined %}{{ day() }}{% endif %}"
    tokenizer, chat = reference_tokenizer(checkpoint()), [{"role": "user", "content": "Hi"}]
    wanted = "\n" + datetime(2025, 1, 15).strftime(form)
    assert template.render(tokenizer, source, chat, form=form) == wanted
    assert wanted != tokenizer.apply_chat_template(
        chat, chat_template=source, tokenize=False, form=form
    )
