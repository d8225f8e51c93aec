"""Reads the prompts that `evaluation.prompts` names, with the answers that they expect."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from string import Formatter
from typing import Any

from qexport.config.loader import RECORD_SUFFIXES
from qexport.config.schema import Evaluation
from qexport.data.bfcl import bfcl_answer
from qexport.data.cells import as_json, cleaned, parse_cell, plain_name
from qexport.data.choices import AnswerOptions, find_options, right_options
from qexport.data.dropped import dropped_fields, without_field
from qexport.data.expected import Expected, to_expected
from qexport.data.formats import read_lines, refuse_binary
from qexport.data.messages import holds_turns, is_turn, to_calls
from qexport.data.picture_fields import Folders, holds_picture
from qexport.data.pictures import PLACEHOLDER
from qexport.data.readers import (
    file_records,
    folders_of,
    join_pictures,
    open_data,
    read_record,
    reading,
    split_record,
)
from qexport.data.records import Fields, strings
from qexport.data.sources import file_format, record_files
from qexport.errors import InputError
from qexport.text.chat import Chat
from qexport.text.pictures import MARK
from qexport.text.quoting import listed, quoted, shortened
from qexport.text.tool_calls import calls_in

MAX_PROMPTS = 10_000
_KEY = "evaluation.prompts"

# The fields of the right answer, by rank. Two of one rank that differ are ambiguous.
_EXPECTED = (
    ("expected", "expected_answer", "expected_output", "expected_response", "expected_result"),
    (
        "final_answer",
        "correct_answers",
        "correct_answer",
        "answerkey",
        "answer_key",
        "answer_idx",
        "cop",
    ),
    (
        *("answer", "answers", "ideal", "ground_truth", "reference", "references", "gold"),
        *("gold_answer", "target", "targets", "label", "output", "completion", "response"),
        *("assistant", "chosen", "chosen_response", "tool_calls", "reward_model"),
    ),
    ("solution",),
)
_CHATS = ("messages", "conversations", "conversation")
_ASKING = ("prompt", "instruction", "question", "query", "problem")
_ASKING_OTHERWISE = ("input", "inputs", "user", "text", "question_stem", "ctx", "goal", "sentence")
_NO_QUESTION = {"history", *itertools.chain(*_EXPECTED)}
_CONTEXTS = ("context", "passage", "article", "story", "premise", "body", "hint")
_LABELS = {
    "id": ("id", "uid", "idx", "question_id", "task_id", "index", "pid", "questionid"),
    "category": ("category", "subject"),
}
_NO_ANSWER = re.compile(r".*(^|_)(id|url|date|timestamp|source|split|type|tags?|level|lang(uage)?)")


@dataclass(frozen=True)
class Prompt:
    chat: Chat  # what is asked, without the assistant's closing turns
    expected: Expected | None
    id: str | None = None
    category: str | None = None

    @property
    def last_question(self) -> str:
        turns = [turn for turn in self.chat.messages if turn["role"] == "user"]
        return str((turns or self.chat.messages)[-1]["content"]).replace(MARK, "")


def read_prompts(settings: Evaluation, fields: Fields) -> list[Prompt]:
    """Read a prompt from each record of a structured file, and from each line of a plain one."""
    read = (_read(*row, settings, fields) for row in _records(settings))
    found = list(itertools.islice(filter(None, read), MAX_PROMPTS + 1))
    if not 0 < len(found) <= MAX_PROMPTS:
        raise InputError(f"{_KEY}: {settings.prompts} must hold from 1 to {MAX_PROMPTS:,} prompts.")
    prompts = _with_right_options(found)
    unread = sorted(name for name in fields.ignored if not _NO_ANSWER.fullmatch(plain_name(name)))
    unread += sorted(name for name in fields.used if plain_name(name) == "category")
    if unread and not settings.expected_column and not any(prompt.expected for prompt in prompts):
        raise InputError(
            f"{_KEY}: no expected answer was found, so nothing would be scored, yet the records "
            f"also have {listed(unread)}. Set evaluation.expected_column to the one "
            "that has the right answer, or to none if there is none."
        )
    return prompts


def _read(
    where: str, record: Any, folders: Folders, settings: Evaluation, fields: Fields
) -> tuple[Prompt, AnswerOptions | None] | None:
    try:
        return _Record(where, record, folders, settings, fields).read()
    except ValueError as error:
        raise InputError(f"{_KEY}: {where}: {error}.") from None


def _records(settings: Evaluation) -> Iterator[tuple[str, Any, Folders]]:
    for path in record_files(str(Path(settings.prompts or "").absolute()), _KEY):
        structured = file_format(path) in RECORD_SUFFIXES
        rows = file_records(path, settings.prompt_column, _KEY) if structured else _lines(path)
        folders = folders_of(path, settings.prompts or "", settings.images)
        yield from ((where, record, folders) for where, record in rows)


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    with reading(file, _KEY), open_data(file) as stream:
        for number, line in enumerate(read_lines(stream), 1):
            refuse_binary(line)
            yield f"{file}:{number}", line.strip()


def _with_right_options(found: Sequence[tuple[Prompt, AnswerOptions | None]]) -> list[Prompt]:
    """Turn each multiple-choice answer into a letter. Only the whole file tells how to read one."""
    prompts = [prompt for prompt, _ in found]
    rows = {
        n: (options, p.expected.texts[0])
        for n, (p, options) in enumerate(found)
        if options and p.expected
    }
    try:
        positions = right_options(list(rows.values()))
    except ValueError as error:
        raise InputError(f"{_KEY}: {error}. Give each answer as its choice's letter.") from None
    for (number, (options, _)), position in zip(rows.items(), positions, strict=True):
        right = Expected([list(options.lettered)[position]], choices=options.lettered)
        prompts[number] = replace(prompts[number], expected=right)
    return prompts


class _Record:
    """Takes a record's answer, options and labels out of it. What is left is the question."""

    def __init__(
        self, where: str, record: Any, folders: Folders, settings: Evaluation, fields: Fields
    ) -> None:
        self._where, self._settings, self._fields = f"{_KEY}: {where}", settings, fields
        self._place, self._folders = where, folders
        self._unread: dict[str, Any] = {}
        record = reduce(without_field, settings.ignore_columns, record)
        answers = [plain_name(settings.expected_column or ""), *itertools.chain(*_EXPECTED)]
        record, self._pictures = split_record(record, folders, self._where, fields, answers)
        self._record, named = record, record if isinstance(record, Mapping) else {}
        if not fields.takes_pictures:  # it would be shown a picture's name, or nothing
            others = {str(name): named[name] for name in named if plain_name(name) not in answers}
            self._unread = {
                name: value for name, value in others.items() if holds_picture(value, folders)
            }
        self._rest = {plain_name(name): value for name, value in named.items()}
        self._spelling = {plain_name(name): str(name) for name in named}

    def read(self) -> tuple[Prompt, AnswerOptions | None] | None:
        """Give the prompt, or None if the record is empty."""
        asked_by = self._column("prompt_column")
        question = self._take(asked_by) if asked_by else None
        (expected, is_sure), options = self._expected(), self._options()
        labels = {kind: self._label(names) for kind, names in _LABELS.items()}
        source = self._question(question, asked_by) if self._spelling else self._record
        if self._settings.prompt_template and not self._spelling and source:
            raise ValueError("it has no fields for evaluation.prompt_template. Remove that key")
        document = read_record(source, None, self._where, self._fields, self._unread)
        chat = Chat.asking(document) if isinstance(document, str) else document
        if not chat or all(turn["role"] == "assistant" for turn in chat.messages):
            if expected or self._pictures or any(text.strip() for text in strings(self._record)):
                raise InputError(
                    f"{self._where} has no question, so the score would leave it out. Give it one, "
                    "or remove it."
                )
            return None
        chat, closing = self._without_closing_turns(chat)
        expected = expected if is_sure else closing or expected
        if options and expected and expected.calls:
            options = None
        if (
            options
            and expected
            and len({text.casefold() for text in expected.texts} - {"yes", "no"}) > 1
        ):
            raise ValueError("it has several right choices, and one letter is asked for. Give one")
        if options:
            last = chat.messages[-1] | {"content": options.added_to(chat.messages[-1]["content"])}
            chat = Chat([*chat.messages[:-1], last], chat.tools)
        chat = join_pictures(chat, self._pictures, self._where, self._record)
        self._check_whole(chat)
        return Prompt(chat, expected, **labels), options

    def _check_whole(self, chat: Chat) -> None:
        """Note each field that the prompt lacks, and refuse a prompt that has an empty place."""
        placeholder = PLACEHOLDER.search("".join(strings(chat.messages)))
        if self._fields.takes_pictures and placeholder and not self._pictures:
            raise ValueError(
                f"its text has {placeholder[0]}, and the record has no picture. Give the picture's "
                "file in a field called image"
            )
        if "category" in self._spelling:  # then `task` is a finer one, as in Hermes and ScienceQA
            self._unread.pop(self._spelling.get("task", ""), None)
        for name in dropped_fields(self._unread, chat, self._folders):
            self._fields.dropped.setdefault(name, self._place)

    def _take(self, name: str) -> Any:
        self._fields.used.add(self._spelling[name])
        return self._rest.pop(name)

    def _column(self, key: str) -> str | None:
        name = getattr(self._settings, key)
        if name is None or (plain_name(name) == "none" and "none" not in self._rest):
            return None
        if plain_name(name) not in self._rest:
            raise InputError(
                f"{self._where} has no column {name!r}. Set evaluation.{key} to one of "
                f"[{listed(self._spelling.values())}]."
            )
        return plain_name(name)

    def _label(self, names: Sequence[str]) -> str | None:
        # Beside a body, a subject is that of an email, and not a category.
        is_email = bool(self._spelling.keys() & {"body", "message", "content", "description"})
        present = (name for name in names if name in self._rest)
        name = next((name for name in present if not (is_email and name == "subject")), None)
        value = self._take(name) if name else None
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return None if value in (None, "") or value != value else str(cleaned(value)).strip()

    def _answer_in(self, name: str) -> Expected | None:
        value = self._take(name)
        if parse_cell(value) == [] and self._rest.keys() & {"tools", "functions"}:
            return Expected()
        if name == "correct_answers" and isinstance(parse_cell(value), str):
            value = value.split("; ")  # TruthfulQA's table
        is_plural = name.endswith("s") and not name.endswith(("ss", "us", "is"))  # class, status
        is_cell = is_plural or bool(re.search(r"\.[ct]sv(\.\w+)?:\d+$", self._where, re.I))
        return to_expected(value, self._settings.match, is_cell)

    def _expected(self) -> tuple[Expected | None, bool]:
        """Find the right answer, and tell whether its field outranks a chat's closing turn."""
        column = self._settings.expected_column
        if column in (None, "ground_truth") and (of_bfcl := bfcl_answer(self._rest)):
            if "ground_truth" in self._rest:
                self._take("ground_truth")
            return of_bfcl, True
        if column:
            name = self._column("expected_column")
            return self._answer_in(name) if name else None, True
        for rank, names in enumerate(_EXPECTED):
            present = [n for n in names if n in self._rest and not _is_chat(self._rest[n])]
            if (
                rank and len(self._spelling) == 1 and not self._pictures
            ):  # a lone column is the question
                break
            found = {n: answer for n in present if (answer := self._answer_in(n))}
            # An empty list of calls may stand beside the text of the answer.
            found = {n: answer for n, answer in found.items() if answer != Expected()} or found
            if len(set(map(str, found.values()))) > 1:
                raise InputError(
                    f"{self._where}: the right answer may be in "
                    f"{' or in '.join(repr(self._spelling[name]) for name in found)}. Set "
                    "evaluation.expected_column to the one that has it."
                )
            if found:
                # A field of a lower rank, such as a worked solution, is not a closing turn.
                for name in itertools.chain(*_EXPECTED):
                    if name in self._rest and not _is_chat(self._rest[name]):
                        self._fields.ignored.add(self._spelling[name])
                        del self._rest[name]
                return next(iter(found.values())), not rank
        return None, False

    def _options(self) -> AnswerOptions | None:
        as_spelled = {self._spelling[name]: value for name, value in self._rest.items()}
        options, names = find_options(as_spelled) or (None, [])
        for name in names:
            self._take(plain_name(name))
        return options

    def _question(self, question: Any, asked_by: str | None) -> dict[str, Any]:
        """Put the question where `read_record` looks first. The other fields keep their names."""
        if template := self._settings.prompt_template:
            question = self._filled(template, question, asked_by)
            return {"question": question} | {self._spelling[n]: v for n, v in self._rest.items()}
        short, whole = self._rest.get("question"), self._rest.get("query")
        if not asked_by and isinstance(short, str) and isinstance(whole, str) and short in whole:
            asked_by, question = "query", self._take("query")  # MathVista's adds the instructions
        has_chat = any(holds_turns(self._rest[name]) for name in self._rest.keys() - _NO_QUESTION)
        if not (asked_by or has_chat or self._rest.keys() & {*_CHATS, *_ASKING}):
            asked_by = next((name for name in _ASKING_OTHERWISE if name in self._rest), None)
            if not asked_by and len(self._rest) > 1:
                raise InputError(
                    f"{self._where}: it is not clear which field is the question. Set "
                    f"evaluation.prompt_column to one of "
                    f"[{listed(map(self._spelling.get, self._rest))}]."
                )
            question = self._take(asked_by) if asked_by else None
        elif asked_by:
            unused = [name for name in self._rest if name in (*_CHATS, *_ASKING, "text")]
            self._fields.ignored |= {self._spelling[name] for name in unused}
            # A text that does not repeat the question is more likely the passage that it is about.
            if "text" in unused and str(question) not in str(self._rest["text"]):
                self._unread[self._spelling["text"]] = self._rest["text"]
            self._rest = {name: value for name, value in self._rest.items() if name not in unused}
        # A field called prompt holds its context already, and so does a chat.
        has_context = not asked_by and (has_chat or self._rest.keys() & {"prompt", *_CHATS})
        contexts = [name for name in _CONTEXTS if name in self._rest and not has_context]
        context = "\n".join(filter(None, (_as_text(self._take(name)) for name in contexts)))
        rest = {"context": context} if context else {}
        rest |= {self._spelling[name]: value for name, value in self._rest.items()}
        return {"question": question} | rest if asked_by else rest

    def _filled(self, template: str, question: Any, asked_by: str | None) -> str:
        """Put the record's fields in the template. None of its answers may go there."""
        labels = self._spelling.keys() & set(itertools.chain(*_LABELS.values()))
        values = {name: self._record[self._spelling[name]] for name in labels} | self._rest
        values |= {asked_by: question} if asked_by else {}
        stand_ins = {
            "question": (asked_by or "", "question", *_ASKING, *_ASKING_OTHERWISE),
            "context": _CONTEXTS,
        }
        parts, used = [], set()
        for literal, field, _, _ in Formatter().parse(template):
            parts.append(literal)
            if field is not None:
                names = stand_ins.get(plain_name(field), [plain_name(field)])
                if not (name := next((each for each in names if each in values), None)):
                    raise ValueError(
                        f"evaluation.prompt_template has {{{shortened(field)}}}, and its fields "
                        f"for the prompt are [{listed(map(self._spelling.get, values))}]. Use those"
                    )
                parts.append(_as_text(values[name]))
                used.add(name)
        for name in self._rest.keys() & used:
            self._take(name)
        # What the template leaves out is not put in behind its back.
        for name in self._rest.keys() & {*_CHATS, *_ASKING, *_ASKING_OTHERWISE, *_CONTEXTS}:
            self._unread[self._spelling[name]] = self._rest.pop(name)
        if asked_by and _as_text(question) not in parts:
            self._unread[self._spelling[asked_by]] = question
        return "".join(parts)

    def _without_closing_turns(self, chat: Chat) -> tuple[Chat, Expected | None]:
        asked = list(chat.messages)
        while len(asked) > 1 and asked[-1]["role"] == "assistant":
            asked.pop()
        closing = chat.messages[len(asked) :]
        if (role := asked[-1]["role"]) not in ("user", "system", "tool", "ipython"):
            raise ValueError(
                f"a turn with the role {quoted(role)} ends the question, and it may be a part of "
                "that or the expected answer. Give it the role user, tool or assistant"
            )
        try:
            calls = calls_in([call for turn in closing for call in turn.get("tool_calls", ())])
        except (ValueError, KeyError):
            raise InputError(
                f"{self._where}: a tool call lacks its name, or its arguments are not a JSON "
                "object. Correct it."
            ) from None
        in_words = to_expected(closing[-1]["content"], self._settings.match) if closing else None
        return Chat(asked, chat.tools), Expected(calls=calls) if calls else in_words


def _is_chat(value: Any) -> bool:
    return to_calls(value) is None and (is_turn(parse_cell(value)) or holds_turns(value))


def _as_text(value: Any) -> str:
    """Write out a context. Any but text becomes JSON, which keeps its keys and numbers."""
    items = value if isinstance(value, list) else [value]
    items = [item for item in items if item is not None and item == item]  # NaN is pandas' null
    return "\n".join(items) if all(isinstance(item, str) for item in items) else as_json(value)
