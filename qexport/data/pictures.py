"""Lists the pictures of a folder, and puts pictures into chats."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from qexport.config.schema import BUILTIN
from qexport.errors import InputError
from qexport.text.chat import Chat, Message
from qexport.text.pictures import MARK, OTHER_SUFFIXES, SUFFIXES, Source

_BUILTIN = Path(__file__).with_name("corpus")
WRITTEN_MARK = "<image>"  # as LLaVA's and LLaMA-Factory's data have it
# The model-written questions for pictures that come with none.
QUESTIONS = (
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
    if unread := [file for file in found if file.suffix.lower() in OTHER_SUFFIXES]:
        raise InputError(f"{key}: {unread[0]} is not a PNG, a JPEG or a WebP. Save it as one.")
    if not (pictures := [file for file in found if file.suffix.lower() in SUFFIXES]):
        raise InputError(f"{key}: {name} is not a folder with pictures. Give one, or {BUILTIN}.")
    return pictures


def asked_about(files: Sequence[Path]) -> Iterator[Chat]:
    for file, question in zip(files, cycle(QUESTIONS)):
        yield Chat([{"role": "user", "content": MARK + question, "pictures": [file]}])


def with_marks_for_images(text: str) -> str:
    """Replace each place that a text has for a picture by a `MARK`."""
    return text.replace(f"{WRITTEN_MARK}\n", MARK).replace(WRITTEN_MARK, MARK)


def with_pictures(chat: Chat, sources: Sequence[Source]) -> Chat:
    """Give each turn its pictures. Those with no place in the text open the first question."""
    if not sources:
        return chat
    messages: list[Message] = [
        turn | {"content": with_marks_for_images(turn["content"])} for turn in chat.messages
    ]
    marks = sum(turn["content"].count(MARK) for turn in messages)
    if not marks:
        first = next((turn for turn in messages if turn["role"] == "user"), messages[0])
        first["content"] = MARK * len(sources) + first["content"]
    elif marks != len(sources):
        raise InputError(
            f"The text has places for {marks} pictures, and {len(sources)} are given. Give it one "
            f"{WRITTEN_MARK} or image part for each, or none."
        )
    left = iter(sources)
    for turn in messages:
        if pictures := [next(left) for _ in range(turn["content"].count(MARK))]:
            turn["pictures"] = pictures
    return replace(chat, messages=messages)
