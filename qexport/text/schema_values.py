"""Rewrites a JSON Schema's rules for numbers and strings into forms that XGrammar gets right."""

import math
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

Schema = dict[str, Any]

_LARGEST_INTEGER = 10**18 - 1  # XGrammar counts in 64 bits
_MAX_RANGES = 200
_LARGEST_NUMBER_BOUND = 100
# With an integer `maximum` such as 1, XGrammar also allows 1.5. It does not if the maximum is
# raised by this margin, which is too small to show in the six decimals that it writes.
_MARGIN = 1e-7

_PLAIN_CHARACTER = r'[^"\\\x00-\x1f]'  # one that JSON writes without an escape
_ESCAPED_CHARACTERS = '"\\' + "".join(map(chr, range(32)))
_PATTERN_PART = re.compile(
    r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\(?:x..|u....|.)|\(\?:|\{\d+(?:,\d*)?\}|.", re.S
)
_KNOWN_ESCAPES = "dDwWsSxutnrfv"

# XGrammar's own expressions for these allow such values as February 31, or broken JSON.
_DATE = (
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)|([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
    "-02-29)"
)
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_HOUR}:[0-5][0-9]([.][0-9]+)?(Z|[+-]{_HOUR})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_WORD, _LABEL = "[A-Za-z0-9_%+-]+", "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "ipv4": f"{_BYTE}([.]{_BYTE}){{3}}",
    "email": f"{_WORD}([.]{_WORD})*@{_LABEL}([.]{_LABEL})+",
}
_ENFORCED_FORMATS = ("uuid", "duration", "hostname", "uri", "uri-reference")


class Unenforced(Exception):
    """XGrammar would allow an answer that breaks this keyword."""

    def __init__(self, keyword: str, advice: str) -> None:
        self.keyword, self.advice = keyword, advice


def integer_ranges(rules: Schema) -> list[Schema]:
    """Split an integer's range. XGrammar gets many wrong: it allows 1 to 4 under `minimum: 5`."""
    if rules.keys() == {"type"}:
        return [rules]
    low, high = -_LARGEST_INTEGER, _LARGEST_INTEGER
    for keyword, bound in _bounds(rules):
        if keyword.endswith("inimum"):
            low = max(low, math.ceil(bound) if keyword == "minimum" else math.floor(bound) + 1)
        else:
            high = min(high, math.floor(bound) if keyword == "maximum" else math.ceil(bound) - 1)
    if low > high:
        raise Unenforced(list(rules)[-1], "No integer of up to 18 digits is in range. Correct it.")
    negative = ((-last, -first) for first, last in _exact_ranges(max(-high, 1), -low))
    ranges = sorted(islice(chain(negative, _exact_ranges(max(low, 0), high)), _MAX_RANGES + 1))
    if len(ranges) > _MAX_RANGES:
        raise Unenforced(list(rules)[-1], "Use rounder bounds, such as 200000 in place of 150000.")
    return [{"type": "integer", "minimum": first, "maximum": last} for first, last in ranges]


def _exact_ranges(low: int, high: int) -> Iterator[tuple[int, int]]:
    """Cover a range of natural numbers with the kinds of range that XGrammar gets right.

    They are whole lengths (10 to 999), bounds of one length whose first digits differ (15 to 37),
    whole hundreds (1200 to 1299), and bounds that differ only in the last digit.
    """
    while low <= high:
        nines = 10 ** (len(str(high + 1)) - 1) - 1
        same_length = min(high, 10 ** len(str(low)) - 1)
        if (low < 2 or str(low).rstrip("0") == "1") and low < nines:
            last = nines
        elif str(low)[0] != str(same_length)[0]:
            last = same_length
        elif low % 100 == 0 and low + 99 <= high:
            last = low + 99
        else:
            last = min(high, low // 10 * 10 + 9)
        yield low, last
        low = last + 1


def number_ranges(rules: Schema) -> list[Schema]:
    """Give a number's range. XGrammar gets only a few right, even when they are rewritten."""
    bounds = dict(_bounds(rules))
    if not bounds:
        return [rules]
    low, high = bounds.get("minimum", -1), bounds.get("maximum")
    if bounds == {"minimum": 1}:
        return [rules]
    if bounds == {"minimum": 0}:  # by itself, that leaves out the numbers between 0 and 1
        return [rules | {"maximum": 1 + _MARGIN}, rules | {"minimum": 1}]
    if high is not None and len(bounds) == 2 and low == int(low):
        is_whole = high in (int(high), int(high) + _MARGIN)
        if is_whole and 0 <= low < int(high) <= _LARGEST_NUMBER_BOUND:
            return [rules | {"maximum": int(high) + _MARGIN}]
    raise Unenforced(
        min(bounds),
        "A number may have a `minimum` of 0 or 1, or a whole `minimum` and `maximum` from 0 to "
        f"{_LARGEST_NUMBER_BOUND}. Use one of those, the type integer or an `enum`, or no bounds.",
    )


def _bounds(rules: Schema) -> Iterator[tuple[str, float]]:
    for keyword, bound in rules.items():
        if keyword != "type":
            if type(bound) not in (int, float) or not abs(bound) < 1e300:
                raise Unenforced(keyword, "Give it a number.")
            yield keyword, bound


def string_schema(rules: Schema) -> Schema:
    """Give a string's one rule. XGrammar reads only the first of format, pattern and length."""
    given = [keyword for keyword in rules if keyword != "type"]
    if not given:
        return rules
    if given[0] in ("pattern", "format") and len(given) > 1:
        raise Unenforced(given[1], f"It cannot be combined with `{given[0]}`. Use one `pattern`.")
    if "pattern" in rules:
        return rules | {"pattern": _checked_pattern(rules["pattern"])}
    if "format" in rules:
        if (name := str(rules["format"])) in _FORMAT_PATTERNS:
            return {"type": "string", "pattern": f"^{_FORMAT_PATTERNS[name]}$"}
        if name in _ENFORCED_FORMATS:
            return rules
        known = ", ".join([*_FORMAT_PATTERNS, *_ENFORCED_FORMATS])
        raise Unenforced("format", f"Use a `pattern`, or one of {known}.")
    least = 0
    for keyword in given:
        if type(rules[keyword]) is not int or rules[keyword] < least:
            raise Unenforced(keyword, "Give whole numbers, with 0 <= minLength <= maxLength.")
        least = rules[keyword]
    # Under a length, XGrammar allows tabs and other control characters, which break the JSON.
    count = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
    return {"type": "string", "pattern": f"^{_PLAIN_CHARACTER}{{{count}}}$"}


def _checked_pattern(pattern: Any) -> str:
    """XGrammar puts the pattern between two quotes as it is, and takes no notice of anchors."""
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, TypeError, OverflowError) as error:
        raise Unenforced("pattern", f"It is not a regular expression ({error}).") from None
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += part.startswith("(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    bodies = []
    for parts in branches:
        parts = parts[parts[:1] == ["^"] : len(parts) - (parts[-1:] == ["$"])]
        for part in parts:
            _check_pattern_part(part)
        bodies.append("".join(parts))
    return str(pattern) if len(bodies) == 1 else f"^({'|'.join(bodies)})$"


def _check_pattern_part(part: str) -> None:
    escapes = [letter for letter in re.findall(r"\\(.)", part) if letter.isalnum()]
    if part in ("^", "$") or any(letter not in _KNOWN_ESCAPES for letter in escapes):
        raise Unenforced("pattern", f"Write it without {part[:40]} in that place.")
    if part[0] in "()|*+?{":
        return
    if re.search(part, _ESCAPED_CHARACTERS):
        raise Unenforced(
            "pattern",
            f"Its {part[:40]} matches a quote, a backslash or a control character, which would "
            f"break the JSON. List the characters, or write {_PLAIN_CHARACTER} for any other.",
        )
