"""The template that GenieX reads must turn its messages into the prompt that was scored."""

import json
import random
import re
import shutil

import jinja2
import pytest

from qexport.checkpoint.text_files import TextFiles
from qexport.text import minja
from qexport.text.chat import ChatFormat
from qexport.text.geniex import geniex_template
from qexport.text.tokenizer import Tokenizer
from tests import tiny
from tests.helpers import reference_tokenizer

ADDED = {"role": "system", "content": "You are a helpful AI assistant."}
ASKED = {"role": "user", "content": "When is high water?"}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
OPENING = "{% if add_generation_prompt %}assistant:{% endif %}"


def adapted(folder, system_prompt=None, options=None, tools=None):
    files = TextFiles(folder)
    found = ChatFormat(files, Tokenizer(files, tiny.VOCABULARY), system_prompt, options, (), tools)
    return geniex_template(found, options or {})


def rendered(folder, messages, **options):
    return reference_tokenizer(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **options
    )


def sent(folder, template, messages):
    return rendered(folder, messages, chat_template=template.text, enable_thinking=True)


@pytest.fixture
def with_template(checkpoint, tmp_path):
    def save(text):
        shutil.copytree(checkpoint(), tmp_path / "model")
        (tmp_path / "model" / "chat_template.jinja").write_text(text)
        return tmp_path / "model"

    return save


@pytest.mark.parametrize("system_prompt", [None, 'Say "aye",\xa0not \\yes.\n{{ 1 }} %}'])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_geniexs_system_prompt_gives_way_to_the_configs(checkpoint, system_prompt, tools):
    folder = checkpoint("qwen2")  # whose template has a system prompt of its own
    template = adapted(folder, system_prompt, tools=tools)
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    assert template.obstacle is None
    assert sent(folder, template, [ADDED, ASKED]) == rendered(folder, [*system, ASKED], tools=tools)
    assert rendered(folder, [ADDED, ASKED]) != rendered(folder, [*system, ASKED], tools=tools)

    from_the_app = [{"role": "system", "content": "Be brief."}, ASKED]
    assert sent(folder, template, from_the_app) == rendered(folder, from_the_app, tools=tools)
    assert sent(folder, template, [ASKED]) == rendered(folder, [ASKED])  # a later turn


def test_it_is_taken_out_of_the_users_text_where_there_is_no_system_turn(with_template):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}"
    folder = with_template(refusal + TURNS + OPENING)
    merged = {"role": "user", "content": f"{ADDED['content']}\n{ASKED['content']}"}
    assert sent(folder, adapted(folder), [merged]) == rendered(folder, [ASKED])


def test_thinking_stays_off_where_it_was_scored_off(with_template):
    folder = with_template(TURNS + OPENING + "{% if enable_thinking %}<think>{% endif %}")
    assert sent(folder, adapted(folder), [ADDED, ASKED]) == rendered(folder, [ASKED])
    thinking = adapted(folder, options={"enable_thinking": True})
    assert sent(folder, thinking, [ADDED, ASKED]).endswith("<think>")


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("messages | first", "`| first`"),
        ("1 is odd", "`is odd`"),
        ("'a{}'.format(1)", "`.format()`"),
        ("dict(a=1)", "`dict()`"),
    ],
)
def test_what_minja_lacks_is_named(with_template, expression, named):
    folder = with_template(f"{{% set unused = {expression} %}}{TURNS}{OPENING}")
    assert adapted(folder).obstacle.endswith(named)


def read_as_minja(source):
    """minja knows these escapes, and drops the backslash of any other."""
    known = dict(zip("nrtbf", "\n\r\t\b\f", strict=True))
    return re.sub(r"(?s)\\(.)", lambda found: known.get(found[1], found[1]), source[1:-1])


def test_both_engines_read_a_literal_as_its_value():
    choose, jinja = random.Random(0).choices, jinja2.Environment()
    for _ in range(200):
        text = "".join(choose("ax0 \\\"'\n\r\t\xa0\u2581😀{}%\x1b", k=12))
        assert read_as_minja(minja.literal(text)) == text
        value = {"a": [text, None, True, 1.5], "b": {"c": {}}}
        written = jinja.from_string(f"{{{{ {minja.literal(value)} | tojson }}}}").render()
        assert json.loads(written) == value
    assert read_as_minja(repr("\xa0")) == "xa0"


def test_a_templates_own_escapes_and_filters_are_adapted():
    original = r"{{ 'a\xa0\u2581\\x\n' | capitalize }}"
    text = minja.adapted(original)
    (string,) = [source for _, kind, source in jinja2.Environment().lex(text) if kind == "string"]
    assert read_as_minja(string) == "a\xa0\u2581\\x\n"
    assert "{% macro capitalize(" in text and not minja.unsupported(original)
    assert jinja2.Template(text).render() == jinja2.Template(original).render()
