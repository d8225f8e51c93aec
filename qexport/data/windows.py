"""Documents to windows of tokens."""

from collections.abc import Sequence

from qexport.config.schema import BUILTIN, Calibration, Data
from qexport.data.readers import read_documents
from qexport.data.tokenizer import Tokenizer
from qexport.errors import InputError

Window = list[int]

_CHARS_PER_TOKEN = 12  # well above any tokenizer's mean, so that one read of a text is enough
# Calibration takes evenly spaced windows from this many times the text it needs, as the first few
# pages of a file are seldom a fair sample of it.
_POOL = 8
_MAX_POOL = 1 << 20
_CHAT_EVERY = 8
_OVERLAP_RUN = 24


def read_tokens(data: Data, key: str, count: int, tokenizer: Tokenizer) -> list[int]:
    """The first `count` tokens of the documents laid end to end, or as many as there are."""
    tokens: list[int] = []
    gap = tokenizer.encode("\n\n")
    limit = count * _CHARS_PER_TOKEN
    for document in read_documents(data, key, limit):
        tokens += gap if tokens else []
        ids = tokenizer.encode(document[:limit] if isinstance(document, str) else document)
        # A template's own opening token would otherwise stand in the middle of a window.
        tokens += ids[1:] if ids[:1] == tokenizer.opening else ids
        if len(tokens) >= count:
            break
    if len(tokens) < 2:
        raise InputError(f"{key}: {data.data} has no text. Add some, or set {key}: {BUILTIN}.")
    return tokens[:count]


def cut(tokens: Sequence[int], length: int, opening: Window, total: int) -> list[Window]:
    """Consecutive windows that each begin with `opening`, with `total` tokens in all at most."""
    step = length - len(opening)
    windows = [opening + list(tokens[at : at + step]) for at in range(0, len(tokens), step)]
    return _trimmed(windows, total)


def _trimmed(windows: list[Window], total: int) -> list[Window]:
    kept = []
    for window in windows:
        if len(window := window[:total]) < 2:
            break
        kept.append(window)
        total -= len(window)
    return kept


def calibration_windows(data: Calibration, tokenizer: Tokenizer, chat: Window) -> list[Window]:
    """`chat` is a prompt in the model's template. Some windows begin with it, because the first
    token has the largest activations of all, and on the device the first token is the template's.
    """
    length = min(data.sequence_length, data.tokens)
    pool_size = max(min(data.tokens * _POOL, _MAX_POOL), data.tokens)
    tokens = read_tokens(data, "calibration.data", pool_size, tokenizer)
    pool = cut(tokens, length, tokenizer.opening, 2 * pool_size)
    wanted = min(-(-data.tokens // length), len(pool))
    windows = [pool[number * len(pool) // wanted] for number in range(wanted)]
    if tokenizer.has_template:
        for number in range(0, wanted, _CHAT_EVERY):
            body = windows[number][len(tokenizer.opening) :]
            windows[number] = (chat[: length // 2] + body)[:length]
    return _trimmed(windows, data.tokens)


def overlap(seen: Sequence[Window], scored: Sequence[Window]) -> float:
    """The share of the scored text that repeats long runs of the seen text."""

    def runs(windows: Sequence[Window], step: int) -> list[int]:
        return [
            hash(tuple(window[at : at + _OVERLAP_RUN]))
            for window in windows
            for at in range(0, len(window) - _OVERLAP_RUN + 1, step)
        ]

    samples = runs(scored, _OVERLAP_RUN)
    found = set(samples).intersection(run for window in seen for run in runs([window], 1))
    return sum(run in found for run in samples) / max(len(samples), 1)
