"""Every answer that a schema's grammar allows is valid, as the jsonschema library judges it."""

import datetime
import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import xgrammar

from qexport.errors import InputError
from qexport.text.grammar import Grammar, read_grammar

CHARACTERS = [*map(chr, range(32, 127)), "\t", "\n", "é"]
STOP = len(CHARACTERS)
COMPILER = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo([*CHARACTERS, "<stop>"], stop_token_ids=[STOP]), max_threads=1
)
INTEGER, STRING, NUMBER = ({"type": kind} for kind in ("integer", "string", "number"))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(gt=4, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    born: datetime.date | None = None
    puppies: list["Dog"] = []


class Home(pydantic.BaseModel):
    title: Annotated[str, pydantic.Field(min_length=1, max_length=3)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    sure: Annotated[float, pydantic.Field(ge=0, le=1)]
    place: tuple[int, bool]
    counts: dict[str, int]


def sampled_answers(text, count):
    """Walk through the grammar at random, a character at a time."""
    compiled, generator = COMPILER.compile_json_schema(text), random.Random(0)
    order = [*range(STOP + 1), *map(CHARACTERS.index, '"]},' * 8), *[STOP] * 8]
    for _ in range(count):
        matcher, answer = xgrammar.GrammarMatcher(compiled), ""
        while len(answer) < 2000:
            token = next(filter(matcher.accept_token, generator.sample(order, len(order))))
            if token == STOP:
                yield answer
                break
            answer += CHARACTERS[token]


def is_valid(answer, schema):
    validator = jsonschema.Draft202012Validator
    try:
        return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(
            json.loads(answer)
        )
    except ValueError:
        return False


def allows(compiled, answer):
    matcher = xgrammar.GrammarMatcher(compiled)
    return matcher.accept_string(answer) and matcher.accept_token(STOP)


# Each with a valid answer, which the grammar must allow too.
ENFORCED = [
    (
        Home.model_json_schema(),
        {
            "title": "é",
            "pet": {"kind": "dog", "born": "2024-02-29"},
            "sure": 0.25,
            "place": [3, True],
            "counts": {"a": 1},
        },
    ),
    ({"allOf": [{"$ref": "#/definitions/a"}], "definitions": {"a": record(b=STRING)}}, {"b": ""}),
    ({"type": "array", "minItems": 1, "maxItems": 2}, [1, "a"]),
    ({"type": ["integer", "string", "null"], "maximum": 12, "maxLength": 1}, -40),
    ({"oneOf": [record(a=INTEGER), record(b=INTEGER), STRING]}, {"b": 1}),
    ({"type": "string", "enum": ['a"b', "c\\d"]}, 'a"b'),
    (record(a=INTEGER) | {"additionalProperties": True}, {"a": 1}),
    (NUMBER | {"minimum": 0}, 0.5),
    (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, -(2**52)),
    (STRING | {"format": "date-time"}, "2000-02-29T23:59:00.5+01:00"),
    (STRING | {"format": "time"}, "09:05:00Z"),
    (STRING | {"format": "email"}, "a.b@example.org"),
    (STRING | {"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000"),
    (STRING | {"format": "duration"}, "P1DT2H"),
    (STRING | {"format": "hostname"}, "example.org"),
    (STRING | {"format": "uri"}, "https://example.org/a?b=1"),
    (STRING | {"format": "uri-reference"}, "/a/b"),
]
# XGrammar gets these wrong as they are written.
REWRITTEN = [
    (INTEGER | {"minimum": 5}, 5),
    (NUMBER | {"minimum": 0, "maximum": 1}, 0.75),
    (STRING | {"pattern": r"^yes$|^no\d{1,2}$"}, "no12"),
    (STRING | {"minLength": 9, "maxLength": 20}, "north pier"),
    (STRING | {"format": "date"}, "2025-12-31"),
    (STRING | {"format": "ipv4"}, "192.0.2.1"),
]


@pytest.mark.parametrize(("schema", "valid"), ENFORCED + REWRITTEN)
def test_every_answer_that_the_grammar_allows_is_valid(schema, valid):
    text = Grammar.of_schema(schema).text
    answers = list(sampled_answers(text, 40))
    assert len(answers) > 20
    assert [answer for answer in answers if not is_valid(answer, schema)] == []
    assert allows(COMPILER.compile_json_schema(text), json.dumps(valid, ensure_ascii=False))
    assert Grammar.of_schema(json.loads(text)).text == text  # as a bundle's is read again


@pytest.mark.parametrize(("schema", "valid"), REWRITTEN)
def test_the_sampling_finds_what_xgrammar_alone_lets_through(schema, valid):
    answers = sampled_answers(json.dumps(schema), 400)
    assert not all(is_valid(answer, schema) for answer in answers)


def test_a_range_allows_exactly_its_values():
    generator = random.Random(0)

    def integer():
        return generator.choice([1, 1, -1]) * generator.randrange(10 ** generator.randint(1, 4))

    for _ in range(40):
        low, high = sorted([integer(), integer()])
        bounds = generator.choice(
            [
                {"minimum": low, "maximum": high},
                {"exclusiveMinimum": low - 1, "exclusiveMaximum": high + 0.5},
                {"minimum": low},
                {"maximum": high},
            ]
        )
        compiled = COMPILER.compile_json_schema(Grammar.of_schema(INTEGER | bounds).text)
        steps = [sign * 10**power for sign in (1, -1) for power in range(5)]
        near = [end + step for end in (low, high) for step in (0, *steps)]
        for value in [*near, *(integer() for _ in range(20))]:
            assert allows(compiled, str(value)) == is_valid(str(value), bounds), (bounds, value)
    for _ in range(20):
        low, high = sorted(generator.sample(range(101), 2))
        schema = NUMBER | {"minimum": low, "maximum": high}
        compiled = COMPILER.compile_json_schema(Grammar.of_schema(schema).text)
        for value in (n / 2 for n in range(-2, 205)):
            assert allows(compiled, f"{value:g}") == (low <= value <= high), (schema, value)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"allOf": [record(part=STRING), record(bin=STRING)]}, "allOf"),
        (INTEGER | {"multipleOf": 5}, "multipleOf"),
        (INTEGER | {"not": {"const": 0}}, "not"),
        (INTEGER | {"minimum": 0, "maximum": 150_000}, "maximum"),
        (NUMBER | {"minimum": -1.5, "maximum": 2.5}, "maximum"),
        (NUMBER | {"exclusiveMinimum": 0}, "exclusiveMinimum"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": INTEGER}, "contains"),
        (record(a=STRING) | {"if": record(a={"const": ""}), "then": record(b=STRING)}, "if"),
        (record(a=STRING) | {"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        (record(a=STRING) | {"patternProperties": {"^x": STRING}}, "patternProperties"),
        (record(a=STRING) | {"additionalProperties": INTEGER}, "additionalProperties"),
        (record(a=STRING) | {"required": ["a", "b"]}, "required"),
        (record(a=STRING) | {"requried": ["a"]}, "requried"),
        (record(a=STRING) | {"anyOf": [{"type": "object"}]}, "properties"),
        (record(**{'a"': STRING}), "properties"),
        ({"oneOf": [INTEGER, NUMBER]}, "oneOf"),
        ({"oneOf": [record(a=STRING), record(a=STRING, b=STRING)]}, "oneOf"),
        ({"$ref": "#/$defs/a", "$defs": {"a": INTEGER}, "minimum": 3}, "minimum"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"maxLength": 3}, "maxLength"),
        (STRING | {"enum": ["a", 1]}, "type"),
        (STRING | {"anyOf": [{}]}, "type"),
        (STRING | {"pattern": "^a+$", "maxLength": 2}, "maxLength"),
        (STRING | {"pattern": "^.+$"}, "pattern"),
        (STRING | {"pattern": r"\Aa\Z"}, "pattern"),
        (STRING | {"format": "phone"}, "format"),
        ({"const": {"title": 1}}, "const"),
    ],
)
def test_what_is_not_enforced_is_refused_by_keyword_at_any_depth(tmp_path, schema, keyword):
    with pytest.raises(InputError, match=f"`{keyword}` at # "):
        Grammar.of_schema(schema)
    nested = record(list={"items": {"anyOf": [schema]}}) | {"$defs": schema.get("$defs", {})}
    (file := tmp_path / "answer.json").write_text(json.dumps(nested))
    with pytest.raises(InputError, match=f"json_schema: .*`{keyword}` at #/properties/list/items/"):
        read_grammar(str(file), None)


def test_a_reference_to_itself_is_refused():
    with pytest.raises(InputError, match="refers only to itself"):
        Grammar.of_schema({"$ref": "#"})
