"""A row of a data file, whatever its format, as a text or a chat."""

import json
from collections.abc import Mapping
from typing import Any

Chat = list[dict[str, str]]
Document = str | Chat

_TEXT_FIELDS = ("messages", "conversations", "text")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def to_document(record: Any, column: str | None) -> Document:
    """Raises ValueError with what is wrong. An empty document is one to skip."""
    if not isinstance(record, Mapping):
        return _value(record)
    fields = _by_plain_name(record)
    if column is not None:
        if column.lower() not in fields:
            raise ValueError(f"there is no column {column!r}; set column to one of {list(record)}")
        return _value(record[column] if column in record else fields[column.lower()])
    for name in _TEXT_FIELDS:
        if fields.get(name):
            return _value(fields[name])
    for asked, answered in _PAIRS:
        if asked in fields and answered in fields:
            question = _value(fields[asked])
            if isinstance(question, str) and isinstance(fields.get("input"), str):
                question = f"{question}\n\n{fields['input']}".strip()
            return _turns("user", question) + _turns("assistant", _value(fields[answered]))
    if "prompt" in fields:
        return _value(fields["prompt"])
    if len(fields) == 1 and "id" not in fields:
        return _value(*fields.values())
    if not fields or any(name in fields for name in _TEXT_FIELDS):
        return ""
    raise ValueError(
        f"there is no text, messages, or prompt and completion; set column to one of {list(record)}"
    )


def is_known_field(name: str, column: str | None) -> bool:
    known = [column.lower()] if column else [*_TEXT_FIELDS, *(asked for asked, _ in _PAIRS)]
    return name.strip().lower() in known


def _by_plain_name(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in record.items()}


def _turns(role: str, said: Document) -> Chat:
    if isinstance(said, list):
        return said
    return [{"role": role, "content": said}] if said else []


def _value(value: Any) -> Document:
    if value is None:
        return ""
    if isinstance(value, str):
        if value.startswith("[{"):  # a chat in a spreadsheet's cell
            try:
                return _value(json.loads(value))
            except ValueError:
                pass
        return _text(value)
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        return [_message(_by_plain_name(turn)) for turn in value]
    raise ValueError(f"{str(value)[:40]!r} is neither text nor a chat; set column to the text's")


def _message(turn: Mapping[str, Any]) -> dict[str, str]:
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if isinstance(content, list):  # typed parts
        content = "".join(str(p.get("text") or "") for p in content if isinstance(p, Mapping))
    if not isinstance(role, str) or not isinstance(content, str | None):
        raise ValueError("a message lacks a role or its content; give each both, as text")
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": _text(content or "")}


def _text(text: str) -> str:
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return text.replace("\r\n", "\n").encode(errors="replace").decode()
