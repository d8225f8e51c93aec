"""Templates, stop tokens and the files that they come from, against transformers."""

import json
import shutil

import pytest

from qexport.checkpoint.text_files import TextFiles
from qexport.errors import InputError
from qexport.genie.text import check_text, for_genie
from qexport.text import template
from qexport.text.chat import Chat, ChatFormat
from qexport.text.tokenizer import Tokenizer
from tests import tiny, tiny_text
from tests.helpers import reference_tokenizer

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {}}}]
MESSAGES = [
    {"role": "user", "content": "When is high water? "},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "user", "content": "Größe 日本"},
]
HELLO = Chat.asking("Hello")


def chat_format(folder, adapter=None):
    files = TextFiles(folder, adapter)
    return ChatFormat(files, Tokenizer(files, tiny.VOCABULARY))


@pytest.fixture
def bare(checkpoint, tmp_path):
    """A model with no template."""
    ignored = shutil.ignore_patterns("*.safetensors", "*.jinja")
    return shutil.copytree(checkpoint(), tmp_path / "bare", ignore=ignored)


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_renders_encodes_and_stops_as_it_should(checkpoint, family):
    ours, theirs = chat_format(checkpoint(family)), reference_tokenizer(checkpoint(family))
    text = tiny_text.TEXTS[family]
    dated = text.template.replace("strftime_now('%d %b %Y')", "'15 Jan 2025'")
    options = {"tools": TOOLS, "add_generation_prompt": True, "chat_template": dated}
    prompt = ours.prompt(Chat(MESSAGES, TOOLS))
    assert prompt == theirs.apply_chat_template(MESSAGES, tokenize=False, **options)
    assert (
        ours.tokenizer.encode(prompt) == theirs.apply_chat_template(MESSAGES, **options).input_ids
    )
    assert set(ours.stop_tokens()) == {1, theirs.convert_tokens_to_ids(text.closing)}
    assert list(ours.warnings()) == []


@pytest.mark.parametrize("home", ["chat_template.json", "tokenizer_config.json"])
@pytest.mark.parametrize("named", [False, True])
def test_a_template_in_json(bare, home, named):
    templates = [
        {"name": "default", "template": "A {{ messages[0].content }}"},
        {"name": "tool_use", "template": "T {{ messages[0].content }}"},
    ]
    edit_json(bare / home, chat_template=templates if named else templates[0]["template"])
    assert chat_format(bare).prompt(HELLO) == "A Hello"
    assert chat_format(bare).prompt(Chat(HELLO.messages, TOOLS)) == "AT"[named] + " Hello"


def test_a_jinja_file_saved_on_windows_and_one_that_wants_typed_parts(bare):
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}\n.{% endfor %}"
    (bare / "chat_template.jinja").write_text(parts, encoding="utf-8-sig", newline="\r\n")
    assert chat_format(bare).prompt(HELLO) == "Hello."


def test_no_template_is_said(bare):
    assert chat_format(bare).prompt(HELLO) == "<s>Hello"
    assert "plain text" in next(chat_format(bare).warnings())


def test_a_turn_that_no_single_token_closes_is_said(bare):
    (bare / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}END{% endfor %}"
    )
    assert chat_format(bare).stop_tokens() == [1]
    assert "'END'" in chat_format(bare).ending_fault()


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n=namespace(s='x') %}{% for a in range(99) %}{% set n.s=n.s ~ n.s %}{% endfor %}",
        "{{ 'x' * 10 ** 11 }}",
        "{{ 'x' * 10 ** 7 }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_without_end_is_stopped(bare, monkeypatch, endless):
    monkeypatch.setattr(template, "_CPU_SECONDS", 0.5)
    (bare / "chat_template.jinja").write_text(endless)
    with pytest.raises(InputError, match="loops or grows without end"):
        chat_format(bare).prompt(HELLO)


def test_what_was_saved_beside_an_adapter_wins(checkpoint, tmp_path):
    base = checkpoint("llama3")
    assert chat_format(base, tmp_path).prompt(HELLO) == chat_format(base).prompt(HELLO)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[9, 10])
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    assert chat_format(base, tmp_path).prompt(HELLO) == "<|begin_of_text|>Hello"
    assert chat_format(base, tmp_path).stop_tokens()[:2] == [9, 10]

    (tmp_path / "chat_template.jinja").unlink()
    tiny_text.save("llama2", tmp_path)  # a tokenizer.model, which the base's .json must not hide
    learned = chat_format(base, tmp_path)
    assert learned.prompt(HELLO) == "<s>[INST] Hello [/INST]"
    expected = reference_tokenizer(checkpoint("llama2")).encode("Hello", add_special_tokens=False)
    assert learned.tokenizer.encode("Hello") == expected


def test_a_tokenizer_without_a_decoder_keeps_its_spaces(bare):
    edit_json(bare / "tokenizer.json", decoder=None)
    tokenizer = chat_format(bare).tokenizer
    check_text(for_genie(tokenizer), tokenizer, "a b")
    with pytest.raises(InputError, match="Genie would print"):
        check_text(tokenizer.to_json(), tokenizer, "a b")
