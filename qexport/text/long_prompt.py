"""Writes the acceptance test's second question, whose answer is at the start of a long text.

A short prompt fits one prefill step, so it cannot show that the KV cache carries a prompt's earlier
steps to its later ones.
"""

from collections.abc import Callable

_OPENING = "The password for the garden gate is marigold. Remember it."
_QUESTION = "What is the password for the garden gate?"
_COLOURS = ("red", "green", "blue", "white", "black")
_THINGS = ("cups", "maps", "ropes", "lamps", "books", "nails", "socks")


def long_question(count_tokens: Callable[[str], int], step: int, limit: int) -> str | None:
    """Write a question whose ends are over two steps apart, or as far as `limit` tokens allow.

    `count_tokens` counts a whole prompt. Return None if no prompt of several steps fits.
    """
    sentences, question = [_OPENING], f"{_OPENING} {_QUESTION}"
    wanted = count_tokens("") + 2 * step + 1
    while count_tokens(question) < wanted:
        n = len(sentences)
        sentences.append(f"Box {n} holds {_COLOURS[n % 5]} {_THINGS[n % 7]}.")
        if count_tokens(longer := " ".join([*sentences, _QUESTION])) > limit:
            break
        question = longer
    return question if step < count_tokens(question) <= limit else None
