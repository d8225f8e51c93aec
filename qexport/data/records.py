"""Turn a record of a data file, whatever its format, into a text or a chat."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from qexport.data.cells import cleaned, parse_cell
from qexport.data.messages import holds_turns, is_turn, to_calls, to_messages, to_text, to_tools
from qexport.data.written_calls import with_written_calls_read
from qexport.text.chat import Chat, Message
from qexport.text.quoting import listed, quoted

Document = str | Chat


@dataclass
class Fields:
    """Notes the fields of the records as they are read, spelled as the file has them."""

    used: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    unused_text: set[str] = field(default_factory=set)  # the ignored ones worth a warning
    takes_pictures: bool = False  # whether the model does, and so those fields are used
    takes_tools: bool = True  # whether the model's template writes tools and calls
    picture_folder: Path | None = None  # takes the pictures that records hold as bytes
    dropped: dict[str, str] = field(default_factory=dict)  # from a prompt; with the first's place


# Each list is in order of preference.
_WHOLE = ("messages", "conversations", "text")
_ASKING = ("prompt", "instruction", "question", "query", "problem")
_QUESTIONS = (*_ASKING, "input", "inputs", "user")  # the last three only beside an answer
_ANSWERS = (
    *("completion", "response", "output", "chosen", "chosen_response", "solution", "answer"),
    *("answers", "target", "targets", "assistant"),
)
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))
_SYSTEM = (
    "system",
    "system_prompt",
    "system_message",
    "system_instruction",
    "systeminstruction",
    "instructions",
)
_TOOLS = ("tools", "functions", "function", "available_tools")

_CHAT_CELL = re.compile(r"\s*(\[\s*){1,2}\{")
_NOT_PROSE = re.compile(r"rejected.*|.*_rejected|(.*[_ .-])?(u?u?id|url|date|timestamp)")
_PROSE = re.compile(r"[^\W\d_]{2}[,.:;!?]?\s+\S|\S\s+[^\W\d_]{2}|[\u0e00-\u0eff\u3040-\u9fff]{4}")


def to_document(
    record: Any, column: str | None, fields: Fields, unread: dict[str, Any] | None = None
) -> Document:
    """Read a record, or raise ValueError with what is wrong. An empty document is one to skip.

    The fields that are no part of the document are added to `unread`.
    """
    unread = {} if unread is None else unread
    row = _Row(record if isinstance(record, Mapping) else {}, fields.takes_tools)
    document: Document
    if isinstance(record, Mapping):
        content = _body(row) if column is None else _column(row, column)
        document = _with_preamble(row, content, column) if content else ""
        row.report(fields, document)
    else:
        left_out: dict[str, Any] = {}
        content = _to_content(record, left_out)
        unread |= {f"messages.{name}": value for name, value in left_out.items()}
        document = content if isinstance(content, str) else Chat(content) if content else ""
    unread |= row.unread()
    return (
        document
        if isinstance(document, str)
        else with_written_calls_read(document, fields.takes_tools)
    )


def is_known_field(name: str, column: str | None) -> bool:
    """Tell whether an object that has a field of this name is a record."""
    known = [column.lower()] if column else [*_WHOLE, "prompt", "instruction"]
    return name.strip().lower() in known


def is_record(value: Mapping[str, Any], column: str | None) -> bool:
    """Tell whether an object is a record itself, whatever lists it holds."""
    return any(
        is_known_field(name, column) or (is_likely_field(name) and isinstance(inner, str))
        for name, inner in value.items()
    )


def is_likely_field(name: str) -> bool:
    """Tell whether data sets often keep text under this name."""
    others = ("conversation", "chosen", "content", "body", "sentence", "document")
    return name.strip().lower() in _WHOLE + _QUESTIONS + others


def is_prose(text: str) -> bool:
    """Tell text of several words from a label."""
    return bool(_PROSE.search(text))


def strings(value: Any) -> Iterator[str]:
    """Yield every string in a value, however deep."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from strings(inner)


class _Row:
    """A record with case-insensitive field names, which tracks the fields that were read."""

    def __init__(self, record: Mapping[Any, Any], takes_tools: bool) -> None:
        self.record, self.takes_tools = record, takes_tools
        self.spelling = {str(name).strip().lower(): name for name in record}
        self.taken: set[str] = set()
        self.left_out: dict[str, Any] = {}  # from inside the messages

    def __contains__(self, name: str) -> bool:
        return name in self.spelling

    def get(self, name: str) -> Any:
        value = self.record[self.spelling[name]] if name in self else None
        return None if isinstance(value, float) and math.isnan(value) else value  # pandas' null

    def first(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if self.get(name)), None)

    def take(self, name: str) -> Any:
        self.taken.add(self.spelling[name])
        return self.get(name)

    def content(self, name: str) -> str | list[Message]:
        left_out: dict[str, Any] = {}
        content = _to_content(self.take(name), left_out)
        self.left_out |= {f"{self.spelling[name]}.{key}": value for key, value in left_out.items()}
        return content

    def unread(self) -> dict[str, Any]:
        rest = {str(name): value for name, value in self.record.items() if name not in self.taken}
        return rest | self.left_out

    def report(self, fields: Fields, document: Document) -> None:
        fields.used |= set(map(str, self.taken))
        used = document if isinstance(document, str) else "\n".join(strings(document.messages))
        for name, value in self.unread().items():
            fields.ignored.add(name)
            plain = name.strip().lower()
            if name in fields.unused_text or _NOT_PROSE.fullmatch(plain):
                continue
            meant_as_text = isinstance(value, str) and plain in _WHOLE + _QUESTIONS + _ANSWERS
            texts = (text for text in strings(value) if meant_as_text or is_prose(text))
            if any(cleaned(text).strip() not in used for text in texts):
                fields.unused_text.add(name)
        fields.ignored -= fields.used - fields.unused_text  # empty in one record, used in another


def _column(row: _Row, column: str) -> str | list[Message]:
    if column in row.record:
        row.spelling[column.lower()] = column
    if column.lower() not in row:
        raise ValueError(
            f"there is no column {quoted(column)}; set column to one of [{listed(row.record)}]"
        )
    return row.content(column.lower())


def _body(row: _Row) -> str | list[Message]:
    if name := row.first(_WHOLE):
        content = row.content(name)
        if isinstance(content, list) and content and content[-1]["role"] != "assistant":
            return _joined(content, _answer(row, ("chosen",)))
        return content
    for asked, answered in _PAIRS:
        if asked in row and answered in row and (row.get(asked) or row.get(answered)):
            answer = _answer(row, (answered, *_ANSWERS))
            return _joined(_turns("user", _question(row, asked)), answer)
    if name := row.first(_QUESTIONS):
        if answer := _answer(row, _ANSWERS):
            return _joined(_turns("user", _question(row, name)), answer)
        if name == "prompt":
            return row.content(name)
        if name in _ASKING or row.first(_SYSTEM + _TOOLS):
            return _question(row, name)
    if name := row.first(("conversation", "chosen")):  # the prompt is part of `chosen`
        return row.content(name)
    if len(chats := [name for name in row.spelling if holds_turns(row.get(name))]) == 1:
        return row.content(*chats)
    if len(row.spelling) == 1 and "id" not in row:
        return row.content(*row.spelling)
    if not row.spelling or any(known in row for known in _WHOLE + _ASKING):
        return ""
    raise ValueError(
        "there is no text, messages, or prompt and completion; "
        f"set column to one of [{listed(row.record)}]"
    )


def _question(row: _Row, name: str) -> str | list[Message]:
    question = row.content(name)
    # A field called prompt is taken to hold its context already.
    for extra in ("input",) if name == "prompt" else ("input", "context"):
        if extra != name and isinstance(question, str) and isinstance(row.get(extra), str):
            parts = question, cleaned(row.take(extra))
            question = "\n\n".join(parts[::-1] if extra == "context" else parts).strip()
    return question


def _answer(row: _Row, names: tuple[str, ...]) -> list[Message]:
    for name in names:
        value = row.get(name)
        if row.takes_tools and row.first(_TOOLS) and (calls := to_calls(value)) is not None:
            row.take(name)
            return [{"role": "assistant", "content": "", "tool_calls": calls}] if calls else []
        if isinstance(value, Mapping) and isinstance(value.get("text"), list):  # SQuAD
            value = value["text"]
        if value and isinstance(value, list) and isinstance(value[0], str) and name == "answers":
            row.take(name)
            return _turns("assistant", cleaned(value[0]))
        if isinstance(value, int | float | Decimal) and name != "target":  # that one is a label
            return _turns("assistant", str(row.take(name)))
        is_chat = is_turn(value) or (isinstance(value, list) and all(map(_is_object, value)))
        if value and (isinstance(value, str) or is_chat):
            return _turns("assistant", row.content(name))
    return []


def _joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Join a prompt and its answer.

    Many preference sets repeat the prompt at the start of each answer.
    """
    repeated = len(answer) > 1 and all(turn in answer[:-1] for turn in prompt)
    return answer if repeated else prompt + answer


def _with_preamble(row: _Row, content: str | list[Message], column: str | None) -> Document:
    """Add the system prompt, the earlier turns and the tools that stand in fields of their own."""
    system = next((name for name in _SYSTEM if _system_text(row.get(name))), None)
    tools = None
    with contextlib.suppress(ValueError):  # a field of that name that is something else
        tools = to_tools(row.get(row.first(_TOOLS) or "")) or None
    if isinstance(content, str):
        is_question = column is None and any(row.spelling.get(q) in row.taken for q in _QUESTIONS)
        if not (is_question and (system or tools)):
            return content
    messages = _turns("user", content)
    history = row.get("history")
    if column is None and isinstance(history, list) and all(map(_is_exchange, history)):
        earlier = (_turns("user", q) + _turns("assistant", a) for q, a in row.take("history"))
        messages = [cleaned(turn) for exchange in earlier for turn in exchange] + messages
    if system and messages[0]["role"] != "system":
        messages = _turns("system", _system_text(row.take(system))) + messages
    if tools:
        row.take(row.first(_TOOLS) or "")
    return Chat(messages, tools)


def _system_text(value: Any) -> str:
    """Read a system prompt, which Anthropic and Gemini give as parts. Anything else gives none."""
    parts = parse_cell(value)
    parts = parts.get("parts") if isinstance(parts, Mapping) else parts
    if isinstance(parts, list) and all(isinstance(p, Mapping) and "text" in p for p in parts):
        value = to_text(parts, {})
    return cleaned(value) if isinstance(value, str) else ""


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list) and [type(text) for text in value] == [str, str]


def _is_object(value: Any) -> bool:
    return isinstance(parse_cell(value), Mapping)


def _turns(role: str, content: str | list[Message]) -> list[Message]:
    if isinstance(content, list):
        return content
    return [{"role": role, "content": content}] if content else []


def _to_content(value: Any, left_out: dict[str, Any]) -> str | list[Message]:
    """Read a field's value as text, or as the turns of a chat."""
    if value is None:
        return ""
    if isinstance(value, str):
        if _CHAT_CELL.match(value) and isinstance(turns := parse_cell(value), list) and turns:
            with contextlib.suppress(ValueError):  # or it is text that happens to be JSON
                return _to_content(turns, left_out)
        return str(cleaned(value))
    if is_turn(value):
        if all(isinstance(inner, list) for inner in value.values()):  # a list for each field
            turns = zip(*value.values(), strict=True)
            return _to_content([dict(zip(value, turn, strict=True)) for turn in turns], left_out)
        value = [value]
    if isinstance(value, list) and all(isinstance(turns, list) for turns in value):
        value = [turn for turns in value for turn in turns]  # BFCL has a list for each round
    if isinstance(value, list) and all(map(_is_object, value)):
        return to_messages([parse_cell(turn) for turn in value], left_out)
    raise ValueError(f"{quoted(value)} is neither text nor a chat; set column to the text's")
