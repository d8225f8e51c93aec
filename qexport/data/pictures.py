"""Finds the pictures that a config names: in a folder, or in the records of a data set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from qexport.config.schema import BUILTIN
from qexport.data.messages import is_turn, parse_cell
from qexport.errors import InputError
from qexport.text.chat import Chat, Message
from qexport.text.pictures import MARK, SUFFIXES, Source, from_data_url

_BUILTIN = Path(__file__).with_name("corpus")
_FIELDS = ("image", "images", "image_path", "image_url")
_PART_TYPES = ("image", "image_url", "input_image")
_WRITTEN_MARK = "<image>"  # as LLaVA's and LLaMA-Factory's data have it
# The model-written questions for pictures that come with none.
_QUESTIONS = (
    "Describe this picture in detail.",
    "What is in the picture?",
    "What does this image show? Mention any text in it.",
    "Write a short caption for this image, and name its main colours.",
)


def picture_files(name: str, key: str) -> list[Path]:
    """List a folder's pictures. `key` is calibration.images or evaluation.images."""
    if name == BUILTIN:
        return sorted(_BUILTIN.glob(f"{key.partition('.')[0]}-*"))
    folder = Path(name)
    found = sorted(file for file in folder.rglob("*") if file.is_file())
    found = [f for f in found if not any(p.startswith(".") for p in f.relative_to(folder).parts)]
    others = (".heic", ".heif", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".jxl")
    if unread := [file for file in found if file.suffix.lower() in others]:
        raise InputError(f"{key}: {unread[0]} is not a PNG, a JPEG or a WebP. Save it as one.")
    if not (pictures := [file for file in found if file.suffix.lower() in SUFFIXES]):
        raise InputError(f"{key}: {name} is not a folder with pictures. Give one, or {BUILTIN}.")
    return pictures


def asked_about(files: Sequence[Path]) -> Iterator[Chat]:
    for file, question in zip(files, cycle(_QUESTIONS)):
        yield Chat([{"role": "user", "content": MARK + question, "pictures": [file]}])


def take_pictures(record: Any, folder: Path | None) -> tuple[Any, list[Source]]:
    """Take a record's pictures out of it. Each that was a typed part leaves a `MARK` in the text.

    Their paths start from `folder`. With none, a path is refused, as any address is.
    """
    if not isinstance(record, Mapping):
        return record, []
    listed: list[Any] = []
    in_parts: list[Any] = []

    def marked(part: Any) -> Any:
        if not (isinstance(part, Mapping) and part.get("type") in _PART_TYPES):
            return part
        in_parts.append(next(filter(None, map(part.get, (*_FIELDS, "url", "path"))), None))
        return {"type": "text", "text": MARK}

    def with_marks(turn: Any) -> Any:
        has_parts = is_turn(turn) and isinstance(turn.get("content"), list)
        return {**turn, "content": list(map(marked, turn["content"]))} if has_parts else turn

    rest = {}
    for name, value in record.items():
        parsed = parse_cell(value)
        if str(name).strip().lower() in _FIELDS:
            listed += filter(None, parsed if isinstance(parsed, list) else [parsed])
        elif isinstance(parsed, list) and any(map(is_turn, parsed)):
            rest[name] = list(map(with_marks, parsed))
        else:
            rest[name] = value
    # A part that names no picture stands for the next one of the list.
    named = [own or (listed.pop(0) if listed else None) for own in in_parts] + listed
    return rest, [_source(own, folder) for own in named]


def _source(named: Any, folder: Path | None) -> Source:
    if isinstance(named, Mapping):  # as Hugging Face's data sets and OpenAI's parts have it
        named = named.get("bytes") or named.get("path") or named.get("url")
    if isinstance(named, bytes):
        return named
    if not isinstance(named, str):
        raise InputError("A picture is not a file's name, nor its bytes. Give one of the two.")
    if folder is None or named.startswith(("data:", "http:", "https:")):
        return from_data_url(named)
    return folder / named.removeprefix("file://")


def with_pictures(chat: Chat, sources: Sequence[Source]) -> Chat:
    """Give each turn its pictures. Those with no place in the text open the first question."""
    if not sources:
        return chat
    messages: list[Message] = [
        turn
        | {
            "content": turn["content"]
            .replace(f"{_WRITTEN_MARK}\n", MARK)
            .replace(_WRITTEN_MARK, MARK)
        }
        for turn in chat.messages
    ]
    marks = sum(turn["content"].count(MARK) for turn in messages)
    if not marks:
        first = next((turn for turn in messages if turn["role"] == "user"), messages[0])
        first["content"] = MARK * len(sources) + first["content"]
    elif marks != len(sources):
        raise InputError(
            f"The text has places for {marks} pictures, and {len(sources)} are given. Give it one "
            f"{_WRITTEN_MARK} or image part for each, or none."
        )
    left = iter(sources)
    for turn in messages:
        if own := [next(left) for _ in range(turn["content"].count(MARK))]:
            turn["pictures"] = own
    return replace(chat, messages=messages)
