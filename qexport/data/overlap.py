"""Keeps the evaluation apart from the text that was calibrated on.

Two texts overlap where they share a run of 24 tokens. What the chat template and a system prompt
add does not count, and neither does boilerplate: a run that three different calibration documents
have, such as an instruction that opens every record.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from qexport.data.windows import TEMPLATE, Asked, Corpus, Window

_RUN_TOKENS = 24
_BOILERPLATE_DOCUMENTS = 3
_MAX_SHARED_PER_CHAT = 0.25  # of its runs; a chat that shares more is left out whole
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)

Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class _Document:
    span: slice  # of its corpus's tokens
    positions: NDArray[np.intp]  # of the tokens that are not the template's
    digest: int  # of those tokens
    runs: Hashes  # of the run that starts at each of them
    is_chat: bool


def _documents(corpus: Corpus) -> Iterator[_Document]:
    tokens, authors = np.array(corpus.tokens, np.uint64), np.array(corpus.authors)
    for start, stop in pairwise([*corpus.starts, len(tokens)]):
        positions = start + np.flatnonzero(authors[start:stop] != TEMPLATE)
        text = tokens[positions]
        runs = np.zeros(max(len(text) - _RUN_TOKENS + 1, 0), np.uint64)
        for offset in range(_RUN_TOKENS):
            runs = runs * _HASH_FACTOR + text[offset : offset + len(runs)]
        if len(text):
            digest = hash(text.tobytes())
            yield _Document(slice(start, stop), positions, digest, runs, corpus.starts[start])


class CalibratedText:
    """The part of a calibration corpus that its windows hold."""

    def __init__(self, corpus: Corpus, positions: Sequence[Window]) -> None:
        """`positions` has, for each window, where its tokens are in the corpus."""
        is_used = np.zeros(len(corpus.tokens), bool)
        for window in positions:
            is_used[[at for at in window if at >= 0]] = True
        self._digests: set[int] = set()
        self.questions: set[Asked] = set()  # of the documents that are mostly in the windows
        used, by_digest = [np.zeros(0, np.uint64)], {}
        for document in _documents(corpus):
            in_windows, count = is_used[document.positions], len(document.runs)
            by_digest[document.digest] = np.unique(document.runs)
            used.append(document.runs[in_windows[:count] & in_windows[len(in_windows) - count :]])
            if in_windows.mean() >= 0.5:
                self._digests.add(document.digest)
                self.questions.add(corpus.questions[document.span.start])
        runs, counts = np.unique(np.concatenate([used[0], *by_digest.values()]), return_counts=True)
        self._boilerplate = runs[counts >= _BOILERPLATE_DOCUMENTS]
        self._runs = np.setdiff1d(np.concatenate(used), self._boilerplate)

    def share_of(self, corpus: Corpus, count: int) -> float:
        """Measure how much of a corpus's first `count` tokens was calibrated on."""
        is_text = np.array(corpus.authors[:count]) != TEMPLATE
        return float((self._mask(corpus)[:count] & is_text).sum() / max(is_text.sum(), 1))

    def remove_from(self, corpus: Corpus) -> None:
        """Take the chats and the passages that were calibrated on out of a corpus's tokens."""
        kept = np.flatnonzero(~self._mask(corpus))
        corpus.starts = {
            int(np.searchsorted(kept, at)): asked for at, asked in corpus.starts.items()
        }
        corpus.tokens, corpus.authors = (
            np.array(column)[kept].tolist() for column in (corpus.tokens, corpus.authors)
        )

    def _mask(self, corpus: Corpus) -> NDArray[np.bool_]:
        """Tell of each token whether it is in a chat or a passage that was calibrated on."""
        mask = np.zeros(len(corpus.tokens), bool)
        for document in _documents(corpus):
            is_shared = _is_among(document.runs, self._runs)
            distinct_runs = (~_is_among(document.runs, self._boilerplate)).sum()
            is_same = document.digest in self._digests
            if document.is_chat:
                mask[document.span] = (
                    is_same or is_shared.sum() > _MAX_SHARED_PER_CHAT * distinct_runs
                )
            elif is_shared.any():
                is_covered = np.convolve(is_shared, np.ones(_RUN_TOKENS)) > 0
                mask[document.span if is_covered.all() else document.positions[is_covered]] = True
            else:  # it may be too short to have a run
                mask[document.span] = is_same
        return mask


def _is_among(runs: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(ordered, runs) < np.searchsorted(ordered, runs, "right"))
