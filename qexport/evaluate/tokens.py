"""Splits an answer into words, numbers and punctuation, for comparison with the expected text."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

import regex

from qexport.data.numbers import NUMBER, idiom_spans, value_of

UNSPACED = "\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af"  # scripts that put no spaces between words
_LETTERS = rf"(?:[^\W_{UNSPACED}]|\p{{M}})+"
_TOKEN = regex.compile(
    rf"(?i)0[0-9]+(?![.,:/][0-9])|{NUMBER}|[0-9]+(?:[.:/][0-9]+)+"
    rf"|{_LETTERS}(?:_{_LETTERS})*(?:'t\b)?|\S"
)
_AS_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | {0x2019: ord("'")}  # full width
_DOTTED = re.compile(r"[0-9]+\.([0-9]+)")
_LAST_WORD = re.compile(r"([^\W\d_]+)(?:\.|:| is| was)? ?[#(*`]*\Z|(§) ?\Z")
_NUMBERED_THINGS = re.compile(
    r"(?i)(version|ver|v|firmware|software|release|build|revision|rev|update|patch|kernel|driver"
    r"|api|sdk|section|sec|chapter|clause|article|paragraph|rule|figure|fig|table|step|verse)s?|§"
)
_BEFORE_A_QUANTITY = re.compile(
    r"(?i)is|are|was|were|be|of|to|at|by|for|about|around|approximately|roughly|exactly|only|over"
    r"|under|than|and|or|costs?|pays?|paid|price|total|sum|amount|answer|result|usd|eur|gbp|rs"
)
_UNIT = re.compile(
    r"(?i) ?(?:[%°$€£]|(?:[kcm]?[mglswv]|[kmgt]b|[kmg]?hz|h|lbs?|oz|ft|mph|kwh|usd|eur|gbp|percent"
    r"|(?:dollar|euro|pound|cent|met(?:re|er)|lit(?:re|er)|mile|degree|second|minute|hour)s?)\b)"
)


@dataclass(frozen=True)
class Token:
    text: str  # in lower case
    value: Fraction | None = None  # if it is a number
    is_version: bool = False  # its dot separates two counters, so 2.10 is not 2.1

    def matches(self, other: "Token") -> bool:
        if self.value is None or other.value is None:
            return self.text == other.text
        if self.is_version or other.is_version:
            minors = [_DOTTED.fullmatch(token.text) for token in (self, other)]
            if minors[0] and minors[1] and int(minors[0][1]) != int(minors[1][1]):
                return False
        return self.value == other.value


def tokenize(text: str, is_expected: bool = False) -> list[Token]:
    """Cut a text into whole words, whole numbers and marks, without case or white space."""
    text = unicodedata.normalize("NFC", text).translate(_AS_ASCII)
    idioms, tokens = {start for start, _ in idiom_spans(text)}, []
    for match in _TOKEN.finditer(text):
        word = match[0].casefold()
        is_code = re.match("0[0-9]", word)  # 007 is not 7
        value = None if is_code or match.start() in idioms else value_of(word)
        is_version = bool(_DOTTED.fullmatch(word)) and _is_version(
            text, match.start(), match.end(), is_expected
        )
        tokens.append(Token(word, value, is_version))
    return tokens


def _is_version(text: str, start: int, end: int, is_expected: bool) -> bool:
    """Distinguish a version or section number from a decimal, by the words around it.

    An expected answer has few words, so any word before the number is assumed to name a version. In
    a model's answer, that word must be one like "version", or a proper name in mid-sentence.
    """
    if _UNIT.match(text, end) or not (before := _LAST_WORD.search(text, max(start - 40, 0), start)):
        return False
    word = before[1] or before[2]
    if _NUMBERED_THINGS.fullmatch(word):
        return True
    if _BEFORE_A_QUANTITY.fullmatch(word) or before[0] != f"{word} ":
        return False
    is_within_sentence = re.search(r"\w,? \Z", text[max(before.start() - 3, 0) : before.start()])
    return is_expected or (bool(is_within_sentence) and not word.islower())
