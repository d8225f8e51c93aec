"""Finds numbers as people write them: 1,234.50, 18.0, -3, 1/2, 2e3, 1.5 million, twenty-one."""

import re
from fractions import Fraction

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_FACTORS = {"hundred": 100, "dozen": 12}  # these multiply only what stands directly before them
_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fifth": 5, "eighth": 8, "tenth": 10}
_WORDS = {word: n for n, word in enumerate(_SMALL)} | {w: 20 + 10 * n for n, w in enumerate(_TENS)}

_SCALE = rf"(?:[ -](?:{'|'.join(_SCALES | _FACTORS)})\b)"
_UNDER_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_SMALL[1:10])}))?|{'|'.join(_SMALL)})\b"
_FRACTION = rf"(?:(?:{'|'.join(_SMALL[1:10])})[ -](?:{'|'.join(_DENOMINATORS)})s?\b(?!-))"
_DECIMALS = rf"(?: point(?: (?:{'|'.join(_SMALL[:10])})\b)+| and a half\b)".replace(" ", "[ ]")
_DIGITS = r"""(?:
    [1-9][0-9]{0,2}(?:,[0-9]{2}(?=,))*  # 1,234.5, and India's 1,00,000
    (?:(?:,(?:\\!)?|\{,\}|[ \u00a0\u202f'])[0-9]{3})+(?![0-9])(?:\.[0-9]+)?
  | 0,[0-9]+(?!,?[0-9]) | [0-9]+\ [0-9]+/[1-9][0-9]*
  | [0-9]{1,3}(?:\.[0-9]{3})+,[0-9]+ | (?<![0-9],)[0-9]+,[0-9]{1,2}(?!,?[0-9])  # 1.234,5 and 1,5
  | [0-9]+/[1-9][0-9]* | \\[dt]?frac\{[0-9]+\}\{[1-9][0-9]*\}
  | (?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?
)"""
_MINUS = r"(?:[-\u2212\u2013]|(?<![0-9]\ )minus\ |negative\ )"
# Neither a part of a word or a power, nor of a time, a date or a version.
NUMBER = rf"""(?x:
    (?<![a-z0-9_^])(?<![0-9][.:/])(?<!\^\{{) (?:(?<![)%]){_MINUS}[$€£]?)?
    (?>{_DIGITS}) (?![.:/][0-9]) (?:k\b|{_SCALE}*)
  | \b(?:minus\ |negative\ )?
    (?:{_FRACTION} | {_UNDER_100} {_DECIMALS}? (?:{_SCALE}+ (?:(?:\ and)?\ {_UNDER_100})?)*)
)"""
_LONGEST = 200

# Number words that count nothing: "one" as a pronoun or in a set phrase, and a word such as
# "zero-shot". The one group that takes part in a match is the number word.
_DETERMINER = r"no|any|some|every|each|which|whichever|this|that|the|another|either|neither"
_IDIOM = re.compile(
    rf"""(?ix)
    \b(?:only|just|exactly|least|most)\ one\b (?!-)
  | \b(?:{_DETERMINER})[ -](one)\b
  | \b(?:an?|the|this|that|my|your|his|her|our|their|which)
    (?:\ (?!(?:is|was|are|be|has|had|have|equals|needs?|takes|plus|minus|by|to|of|and|or)\b)[a-z]+)
    {{1,2}}\ (one)\b (?=[^\w\ ]|\Z|\ (?:to|for|that|is|was|and|but|because)\b)
  | \b(one)\b (?='s|\ (?:of|another|by\ one|who|can|cannot|could|may|might|must|should|would|will
      |never|knows|needs|moment|way\ to|thing|hand,|day,)(?!\w))
  | (?<=one\ by\ )(one)\b
  | \b(?:at|for)\ (one)(?=\ point\b(?!\ (?:{"|".join(_SMALL[:10])})\b)|,)
  | \b(?!{_FRACTION})({"|".join(_SMALL[:4])})(?=-(?:way|off|shot|sided|time|sum|liner|on-one)\b)
    """
)
# Numbers with no space after their commas, or groups of three digits between spaces.
_COMMA_RUN = re.compile(r"(?<![0-9.,])[0-9]+(?:,[0-9]+)+(?![0-9]|\.[0-9])")
_SPACE_RUN = re.compile(r"(?<![0-9.,])(?<![0-9] )[0-9]{3}(?: [0-9]{3})+(?![0-9]|[.,][0-9])")
_AMOUNT_BEFORE = re.compile(r"(?i)(?:\b(?:is|was|of|about|over|equals|costs)|=)[ *]*\Z")
_NOUN_AFTER = re.compile(r"(?i) (?!(?:and|or|are|were|in|on)\b)[a-z]")


def value_of(text: str) -> Fraction | None:
    """Give the value of a text in lower case that is one number, and nothing else."""
    if len(text) > _LONGEST or not re.fullmatch(NUMBER, text):
        return None
    digits = re.search(f"(?x:{_DIGITS})", text)
    total, part = Fraction(0), _from_digits(digits[0]) if digits else Fraction(0)
    decimal_place = None  # the value of the next digit after "point"
    for word in re.findall("[a-z]+", text.replace("and a half", "point five")):
        if word in _FACTORS:
            part, decimal_place = part * _FACTORS[word], None
        elif word in _SCALES or word == "k":
            total, part, decimal_place = total + part * _SCALES.get(word, 1000), Fraction(0), None
        elif word.removesuffix("s") in _DENOMINATORS:
            part /= _DENOMINATORS[word.removesuffix("s")]
        elif word == "point":
            decimal_place = Fraction(1, 10)
        elif decimal_place:
            part, decimal_place = part + _WORDS[word] * decimal_place, decimal_place / 10
        else:
            part += _WORDS.get(word, 0)
    return (total + part) * (-1 if re.match(_MINUS, text) else 1)


def _from_digits(text: str) -> Fraction:
    if "frac" in text:
        return Fraction("/".join(re.findall("[0-9]+", text)))
    if " " in text and "/" in text:  # 2 1/2
        return sum(map(Fraction, text.split()), Fraction(0))
    if re.fullmatch(r".*\..*,.*|[0-9]+,[0-9]{1,2}|0,.*", text):  # a decimal comma
        return Fraction(text.replace(".", "").replace(",", "."))
    return Fraction(re.sub(r"[^0-9./e+-]", "", text))


def idiom_spans(text: str) -> list[tuple[int, int]]:
    """Locate the number words that are used as idioms, such as the "one" of "no one knows"."""
    return [match.span(match.lastindex) for match in _IDIOM.finditer(text) if match.lastindex]


def without_idioms(text: str) -> str:
    """Replace each number word that is used as an idiom by another word."""
    for start, end in reversed(idiom_spans(text)):
        text = f"{text[:start]}it{text[end:]}"
    return text


def with_lists_spaced(text: str, also_ambiguous: bool = False) -> str:
    """Put ", " between the items of each list of numbers that is written as 5,10,1000.

    Some runs, such as 101,102,103, can be a list or one number. `also_ambiguous` spaces those too,
    if their items are close together, or if there are several and nothing suggests an amount.
    """

    def spaced(run: re.Match[str]) -> str:
        items, start = re.split("[, ]", run[0]), run.start()
        before, after = run.string[max(start - 20, 0) : start], run.string[run.end() :][:20]
        goes_on = len(items[-1]) < 3 and re.match(",? (and|or) [0-9]+(?![0-9]|,[0-9])", after)
        is_list = value_of(run[0]) is None or bool(goes_on)
        is_price = before.rstrip().endswith(tuple("$€£¥₹"))
        if not is_list and also_ambiguous and not is_price:
            values = list(map(int, items))
            are_close = 0 < max(values) - min(values) <= max(values) / 10
            is_amount = _AMOUNT_BEFORE.search(before) or _NOUN_AFTER.match(after)
            are_alike = len(items) > 2 and min(values) >= 100
            is_list = are_close or (are_alike and not is_amount)
        return ", ".join(items) if is_list else run[0]

    return _SPACE_RUN.sub(spaced, _COMMA_RUN.sub(spaced, text))


def numbers_in(text: str) -> list[Fraction]:
    """List the numbers in a text. Those in words count only if there is none in digits."""
    found = re.findall(NUMBER, text.casefold())
    values = map(value_of, [number for number in found if re.search("[0-9]", number)] or found)
    return [value for value in values if value is not None]


def last_boxed(text: str) -> str | None:
    """Give what the last of LaTeX's boxes holds, where a worked solution puts its result."""
    boxes = re.findall(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}", text)
    return boxes[-1] if boxes else None
