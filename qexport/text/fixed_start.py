"""Finds the prefix that every first turn shares, whose KV cache an app can save and restore."""

from qexport.text.chat import Wrapping
from qexport.text.tokenizer import Tokenizer

_QUESTIONS = ("Hello", " hello", "\nHello", "1", "日本", "...")
_MAX_TRIMMED = 100  # characters


def fixed_start(tokenizer: Tokenizer, turn: Wrapping) -> str:
    """Return the longest prefix at which a prompt can be split without changing its tokens."""

    def is_clean(cut: int) -> bool:
        start = tokenizer.encode(turn.before[:cut])
        rests = (turn.before[cut:] + question + turn.after for question in _QUESTIONS)
        return all(
            start + tokenizer.encode(rest) == tokenizer.encode(turn.before[:cut] + rest)
            for rest in rests
        )

    cuts = range(len(turn.before), max(len(turn.before) - _MAX_TRIMMED, 0), -1)
    return turn.before[: next(filter(is_clean, cuts), 0)]
