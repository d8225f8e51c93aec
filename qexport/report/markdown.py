"""Markdown in which the user's text stays text."""

import re

from qexport.report.tables import Table


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def escaped(text: object) -> str:
    marks = r"([\\`*\[\]<>|&~#$@!]|(?<![^\W_])_|_(?![^\W_]))"  # inside a word, _ is no emphasis
    return re.sub(marks, r"\\\1", printable(str(text))).replace("\n", "<br>")


def table(rows: Table) -> str:
    header, *body = ([escaped(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
