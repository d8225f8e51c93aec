"""Scans the values in a tool call: JSON, Python literals, and strings in a template's own quotes.

Whatever does not parse raises ValueError, so a value is never read in part.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = rf"(?:{'|'.join(_WORDS)})\b"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_STRING = r'''(?:""".*?"""|\'\'\'.*?\'\'\'|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')'''


class Scanner:
    """A position in a text. `quote` is the template's mark around a string that has no escapes."""

    def __init__(self, text: str, position: int = 0, quote: str = "") -> None:
        self.text, self.position, self._quote = text, position, quote

    @property
    def rest(self) -> str:
        return self.text[self.position :]

    def peek(self, pattern: str) -> re.Match[str] | None:
        """Match a regular expression here, after any white space."""
        return re.compile(rf"\s*(?:{pattern})", re.S).match(self.text, self.position)

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self.position = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if not (found := self.take(pattern)):
            raise ValueError(f"expected {pattern} at character {self.position}")
        return found

    def items(self, read_item: Callable[[], Any], closing: str) -> Iterator[Any]:
        """Read items that commas separate, and then the closing bracket."""
        while not self.take(re.escape(closing)):
            yield read_item()
            if not self.peek(re.escape(closing)):
                self.expect(",")

    def value(self) -> Any:
        quote = re.escape(self._quote)
        if quote and (found := self.take(f"{quote}(.*?){quote}")):
            return found[1]
        if found := self.take(f"({_STRING})"):
            return _unescape(found[1])
        if self.take(r"\{"):
            return without_duplicates(self.items(self._member, "}"))
        if found := self.take(r"([\[(])"):
            return list(self.items(self.value, "]" if found[1] == "[" else ")"))
        if found := self.take(f"({_WORD})"):
            return _WORDS[found[1]]
        digits = self.expect(f"({_NUMBER})")[1]
        if re.match(r"[-+]?0\d", digits) or not math.isfinite(float(digits)):
            raise ValueError(f"{digits} is not a JSON number")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)

    def _member(self) -> tuple[str, Any]:
        quote = re.escape(self._quote)
        if quote and not self.peek(rf"""{quote}|["']"""):  # such a template leaves its keys bare
            value_start = rf"""{quote}|["\[{{]|(?:{_WORD}|{_NUMBER})\s*[,}}]"""
            key = self.expect(rf"([^{{}},<]+?)\s*:(?=\s*(?:{value_start}))")[1]
        else:
            key = self.value()
            self.expect(":")
        if isinstance(key, dict | list):
            raise ValueError("a key is text")
        return key if isinstance(key, str) else json.dumps(key), self.value()


def parse_literal(text: str) -> Any:
    """Read a text that holds one value and nothing else."""
    scanner = Scanner(text)
    value = scanner.value()
    scanner.expect(r"\Z")
    return value


def without_duplicates(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    pairs = list(members)
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a key is given twice")
    return dict(pairs)


def _unescape(quoted: str) -> str:
    try:
        return str(json.loads(quoted, strict=False))
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape stays as it is written
            return str(ast.literal_eval(quoted.replace("\n", "\\n").replace("\r", "\\r")))
    except SyntaxError:
        raise ValueError(f"{quoted} is not a string") from None
