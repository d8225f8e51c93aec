"""Bring the turns and tools of a chat, however a data set spells them, into the form that
`transformers`' chat templates take.
"""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from qexport.text.chat import Message

# A turn with one of these roles has a call where its text would be, as in ShareGPT and ms-swift.
_CALLING_ROLES = ("function_call", "function_calls", "tool_call", "tool_calls", "tool_use")
_RESULT_ROLES = (
    *("observation", "function", "function_response", "function_result", "tool_response"),
    *("tool_result", "tool_output"),
)
_ROLES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(_RESULT_ROLES, "tool"),
}
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_CONTENT = ("content", "value", "parts", "text")
_CALLS = ("tool_calls", "function_call")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_KEPT = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")


def plain_name(name: object) -> str:
    """Spell a field's name in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower()).lstrip("_")


def is_turn(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    names = {str(name).strip().lower() for name in value}
    content_keys = names & {"content", "value", "parts", *_CALLS}
    return bool(content_keys and "role" in names) or {"from", "value"} <= names


def to_messages(turns: Sequence[Mapping[str, Any]], left_out: dict[str, Any]) -> list[Message]:
    """Read a chat. Calls that are turns of their own join the assistant's turn before them."""
    messages: list[Message] = []
    for turn in turns:
        message = to_message(turn, left_out)
        is_call = _role(turn) in _CALLING_ROLES and message.keys() == {
            "role",
            "content",
            "tool_calls",
        }
        if is_call and messages and messages[-1]["role"] == "assistant" and not message["content"]:
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _role(turn: Mapping[str, Any]) -> str:
    named = {plain_name(name): value for name, value in turn.items()}
    if not isinstance(role := named.get("role") or named.get("from"), str):
        raise ValueError("a message lacks a role or its content; give each both, as text")
    return plain_name(role) if plain_name(role) in _ROLES else role.strip().lower()


def to_message(turn: Mapping[str, Any], left_out: dict[str, Any]) -> Message:
    """Read one turn of a chat.

    What the turn holds that a template cannot take is added to `left_out`.
    """
    turn = {str(name).strip().lower(): value for name, value in turn.items()}
    role = _role(turn)
    content_key = next((name for name in _CONTENT if turn.get(name) is not None), "content")
    content, calls = turn.get(content_key), turn.get("tool_calls") or turn.get("function_call")
    if role in _CALLING_ROLES and not calls:
        content, calls = None, content
    message: Message = {"role": _ROLES.get(role, role), "content": _content(content, left_out)}
    if calls := _objects(calls, "tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    for name, value in turn.items():
        if name in _KEPT and value:
            message[name] = value
        elif name not in ("role", "from", content_key, *_CALLS) and value:
            left_out[name] = value
    return dict(cleaned(message))


def to_tools(value: Any) -> list[dict[str, Any]]:
    return [cleaned(tool) for tool in _objects(value, "tools")]


def cleaned(value: Any) -> Any:
    """Make a value of JSON's types alone, with text that a tokenizer takes."""
    if isinstance(value, str):  # JSON can spell half a surrogate pair
        return value.replace("\r\n", "\n").encode(errors="replace").decode()
    if isinstance(value, Mapping):
        return {cleaned(name): cleaned(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [cleaned(inner) for inner in value]
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, int | float | None) else str(value)


def as_json(value: Any) -> str:
    return json.dumps(cleaned(value), ensure_ascii=False)


def parse_cell(value: Any) -> Any:
    """Give the list or object that a string spells, in JSON or as pandas does; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy prints an array's items a line each, with no commas between.
    source = re.sub(r"\}\n\s*\{", "}, {", value.strip())
    if re.fullmatch(rf"\[(?:{_QUOTED}\s*)+\]", source):
        source = f"[{', '.join(re.findall(_QUOTED, source))}]"
    with (
        contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.literal_eval(_ArraysAsLists().visit(ast.parse(source, mode="eval")))
    return value


class _ArraysAsLists(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _content(content: Any, left_out: dict[str, Any]) -> str:
    if isinstance(content, Mapping) and content.get("type") == "text":
        content = [content]
    if not isinstance(content, list):
        return content or "" if isinstance(content, str | None) else as_json(content)
    texts = []
    for part in content:
        if not isinstance(part, Mapping):
            texts.append(str(part or ""))
        elif part.get("text") or part.get("type") == "text":
            texts.append(str(part.get("text") or part.get("content") or part.get("value") or ""))
        elif any(part.values()):
            left_out[f"content.{part.get('type', 'part')}"] = part
    return "".join(texts)


def _objects(value: Any, name: str) -> list[Mapping[str, Any]]:
    value = parse_cell(value) or []
    items = [parse_cell(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, Mapping) for item in items):
        raise ValueError(f"{name} is not a list of JSON objects; correct it or remove it")
    return items


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Read a tool call.

    OpenAI's has its arguments as a JSON string, which a template would quote again.
    """
    if not isinstance(call.get("function"), Mapping):
        function = {name: value for name, value in call.items() if name not in ("id", "type")}
        call = {"type": "function", "function": function} | {n: call[n] for n in call if n == "id"}
    function = dict(call["function"])
    key = next((key for key in _ARGUMENTS if function.get(key)), "arguments")
    arguments = parse_cell(function.pop(key, None)) or {}
    return {**call, "function": function | {"arguments": arguments}}
