"""Reads the queries and passages on which an embedding model is calibrated and scored."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, zip_longest
from typing import Any

from qexport.config.schema import BUILTIN, Config, Data
from qexport.data.readers import data_records, read_record
from qexport.data.records import Fields, strings
from qexport.data.speculation_prompts import BUILTIN_FILE
from qexport.errors import InputError
from qexport.text.embedder import Kind, TextReader, Tokenized

_QUERIES = ("query", "queries", "question", "anchor", "prompt", "sentence1")
_PASSAGES = (
    *("passage", "passages", "positive", "pos", "negative", "neg", "context", "contexts"),
    *("document", "documents", "answer", "sentence2", "text"),
)
_MOST_QUERIES = 128
_LEAST_PASSAGES = 50  # with fewer, nearly any ten are the top ten
_LEAST_WORDS = 12  # of a built-in paragraph
_MOST_CHARACTERS = 1 << 22  # of a plain text file

Text = tuple[str, Kind]


@dataclass(frozen=True)
class RetrievalTexts:
    calibration: list[Tokenized]
    queries: list[Tokenized]
    passages: list[Tokenized]
    warnings: list[str]


def read_retrieval_texts(config: Config, reader: TextReader) -> RetrievalTexts:
    settings, warnings = config.evaluation, []
    prompts = BUILTIN_FILE.read_text(encoding="utf-8").splitlines()
    given: list[Text] = []
    if settings.prompts:
        data = Data(data=settings.prompts, column=settings.prompt_column)
        given = list(dict.fromkeys(_texts(data, "evaluation.prompts", "query")))
    queries = [text for text in given if text[1] == "query"]
    if len(queries) > _MOST_QUERIES:
        warnings.append(f"Only the first {_MOST_QUERIES} queries of evaluation.prompts are scored.")
    if settings.prompts and not queries:
        raise InputError(
            f"evaluation.prompts has no query. Name the field {' or '.join(_QUERIES[:3])}, or set "
            "evaluation.prompt_column."
        )
    queries = queries[:_MOST_QUERIES] or [(prompt, "query") for prompt in prompts[::2]]

    is_own = settings.data != BUILTIN
    own = chain(given, _texts(settings, "evaluation.data", "passage") if is_own else ())
    passages = _taken(reader, (text for text in own if text[1] == "passage"), settings.tokens)
    if len(passages) < _LEAST_PASSAGES and settings.tokens:
        if passages:
            warnings.append(
                f"The evaluation has only {len(passages)} of your passages, so built-in ones are "
                "ranked among them. Give more in evaluation.data, or raise evaluation.tokens."
            )
        passages += _taken(reader, _builtin("evaluation.data"), settings.tokens)
    scored = _taken(reader, queries, _MOST_CHARACTERS * bool(passages))

    held_out = {text.text for text in (*scored, *passages)}
    pool: Iterable[Text] = _texts(config.calibration, "calibration.data", "passage")
    if config.calibration.data == BUILTIN:
        asked: list[Text] = [(prompt, "query") for prompt in prompts[1::2]]
        paragraphs = list(_builtin("calibration.data"))
        mixed = [text for start in range(7) for text in paragraphs[start::7]]
        pool = filter(None, chain.from_iterable(zip_longest(mixed, asked)))
    calibration = _taken(reader, pool, config.calibration.tokens, held_out)
    if not calibration:
        raise InputError("calibration.data has no text that is not also scored. Give it others.")
    return RetrievalTexts([_longest(reader, calibration), *calibration], scored, passages, warnings)


def _longest(reader: TextReader, texts: Sequence[Tokenized]) -> Tokenized:
    """Join texts into one that fills the graph, so that the ranges cover every position."""
    parts = zip(range(reader.format.length), cycle(texts))
    return reader.tokenize(" ".join(part.text for _, part in parts))


def _taken(
    reader: TextReader, texts: Iterable[Text], tokens: int, without: Iterable[str] = ()
) -> list[Tokenized]:
    """Tokenize distinct texts until they have so many tokens."""
    found, seen = [], set(without)
    for text, kind in texts if tokens else ():
        if (tokenized := reader.tokenize(text, kind)).text not in seen:
            found.append(tokenized)
            seen.add(tokenized.text)
            if (tokens := tokens - len(tokenized.ids)) <= 0:
                break
    return found


def _builtin(key: str) -> Iterator[Text]:
    for _, record, _ in data_records(Data(), key, _MOST_CHARACTERS):
        for paragraph in (part for text in strings(record) for part in text.split("\n\n")):
            if len(paragraph.split()) >= _LEAST_WORDS:
                yield paragraph, "passage"


def _texts(data: Data, key: str, kind: Kind) -> Iterator[Text]:
    """Yield a file's texts. Those that no field's name describes are of this `kind`.

    In plain text, a query is a line and a passage is a paragraph.
    """
    for where, record, folders in data_records(data, key, _MOST_CHARACTERS):
        found = list(_named(record, data.column, kind)) if isinstance(record, Mapping) else []
        if not found and (
            document := read_record(record, data.column, f"{key}: {where}", Fields())
        ):
            turns = [document] if isinstance(document, str) else document.messages
            parts = [turn if isinstance(turn, str) else turn["content"] or "" for turn in turns]
            if isinstance(record, str) and not folders:
                parts = re.split(r"\n" if kind == "query" else r"\n\s*\n", record)
            found = [(part, kind) for part in parts]
        yield from (text for text in found if text[0].strip())


def _named(record: Mapping[str, Any], column: str | None, kind: Kind) -> Iterator[Text]:
    kinds: dict[str, Kind] = dict.fromkeys(_PASSAGES, "passage")
    kinds |= dict.fromkeys(_QUERIES, "query")
    names = {str(name).strip().lower(): name for name in record}
    if column:  # which then is the only field of its kind
        kinds = {name: other for name, other in kinds.items() if other != kind}
        kinds = kinds | {column.lower(): kind} if column.lower() in names else {}
    elif kind == "query" and not names.keys() & set(_QUERIES):
        kinds["text"] = kind
    for name in sorted(names.keys() & kinds.keys()):
        yield from ((text, kinds[name]) for text in strings(record[names[name]]))
