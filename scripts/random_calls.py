"""Renders random tool calls through a chat template, and checks that they are read back."""

import json
import random
from typing import Any

from qexport.text.chat import Chat, ChatFormat
from qexport.text.template import Refused
from qexport.text.thinking import after_thinking
from qexport.text.tool_calls import Call, shared_start

_NAMES = ["tides", "get_weather", "get-time", "maps.route", "import", "2fa_check"]
_KEYS = [
    "from",
    "class",
    "zip",
    "first-name",
    "user.id",
    "größe",
    "name",
    "arguments",
    "2nd",
    "a b",
]
_WHOLE_TEXTS = [
    *("", " ", "90210", "007", "1.10", "-3", "1e5", "true", "False", "[1, 2]", '{"a": 1}', '"hi"'),
    *("print('hi')", "f(a='x', b='y')", "SELECT * FROM t WHERE a = 'b'", "C:\\new\\table\\"),
]
_FRAGMENTS = [
    *("north pier", " ", "\n", "\n\n", "\t", "'", '"', "\\", "\\n", "é", "日本", "🙂", ", ", ": "),
    *("{", "}", "[", "]", "(", ")", "&amp;", "<b>", "```", "<think>", "</think>", "<channel|>"),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|tool_call_start|>", "</function>"),
]
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_QUESTION = {"role": "user", "content": "When does the ferry leave?"}


def _text(generator: random.Random) -> str:
    if generator.random() < 0.4:
        return generator.choice(_WHOLE_TEXTS)
    return "".join(generator.choices(_FRAGMENTS, k=generator.randint(1, 5)))


def _value(generator: random.Random, depth: int = 0) -> Any:
    kind, size = generator.randrange(8 if depth < 2 else 6), generator.randint(0, 3)
    if kind == 7:
        return {key: _value(generator, depth + 1) for key in generator.sample(_KEYS, size)}
    if kind == 6:
        return [_value(generator, depth + 1) for _ in range(size)]
    if kind >= 4:
        return generator.choice([True, False, None, 0, -17, 10**20, 2.5, -1e-7, 3.0, 1e22])
    return _text(generator)


def _schema(generator: random.Random, value: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    """Describe a value's type in one of the ways in which schemas do."""
    if value is None:
        return {"anyOf": [{"type": "string"}, {"type": "null"}]}
    kind, name = _TYPES.get(type(value), "string"), f"Type{len(definitions)}"
    definitions[name] = plain = {"type": kind}
    reference = {"$ref": f"#/$defs/{name}"}
    optional = [{"type": [kind, "null"]}, {"anyOf": [plain, {"type": "null"}]}]
    listed = [{"enum": [value]}, {"const": value}]
    return generator.choice([plain, reference, {"allOf": [reference]}, *optional, *listed])


def random_calls(generator: random.Random) -> tuple[list[Call], list[dict[str, Any]]]:
    """Draw a few calls, and the tools that describe them."""
    calls, tools = [], []
    for name in generator.sample(_NAMES, generator.choice([1, 1, 2, 3])):
        keys = generator.sample(_KEYS, generator.randint(0, 4))
        arguments, definitions = {key: _value(generator) for key in keys}, {}
        properties = {key: _schema(generator, arguments[key], definitions) for key in keys}
        parameters = {"type": "object", "properties": properties, "$defs": definitions}
        calls.append(Call(name, arguments))
        tools.append({"type": "function", "function": {"name": name, "parameters": parameters}})
    return calls, tools


def rendered(chat_format: ChatFormat, calls: list[Call]) -> str:
    """Give the answer in which the template writes these calls."""
    listed = [
        {"id": f"call0000{number}", "type": "function", "function": vars(call)}
        for number, call in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": listed}
    prompt = chat_format.prompt(Chat([_QUESTION])).partition("<think>")[0]
    whole = chat_format.render(Chat([_QUESTION, turn]))
    answer = whole.removeprefix(shared_start(prompt, whole))
    return answer.partition(chat_format.closing)[0]


def check_round_trips(chat_format: ChatFormat, count: int) -> int:
    """Raise ValueError at the first answer that is misread. Give how many were rendered."""
    generator, checked = random.Random(0), 0
    for _ in range(count):
        calls, tools = random_calls(generator)
        try:
            answer = rendered(chat_format, calls)
        except Refused:  # some templates take one call at a time
            continue
        if calls[0].name not in answer:  # the template renders no calls
            continue
        found = chat_format.call_format.read(after_thinking(answer) or "", tools)
        if _as_json(found or []) != _as_json(calls):
            raise ValueError(f"{answer!r} is read as {found}, not {calls}")
        checked += 1
    return checked


def _as_json(calls: list[Call]) -> str:
    """Spell calls so that 1, 1.0 and true all differ."""
    return json.dumps([vars(call) for call in calls], sort_keys=True)
