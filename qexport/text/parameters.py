"""Reads a tool's JSON Schema, to give a type to an argument that is written as plain text."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from qexport.text.literals import parse_literal

Tools = Sequence[Mapping[str, Any]]

# Data sets also spell types as Python does, as in "List[int]" or "str, optional".
_TYPE_NAMES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("string", "str", "text"), (str,)),
    **dict.fromkeys(("number", "integer", "int", "float", "double"), (int, float)),
    **dict.fromkeys(("boolean", "bool"), (bool,)),
    **dict.fromkeys(("array", "list", "tuple", "set"), (list,)),
    **dict.fromkeys(("object", "dict"), (dict,)),
    **dict.fromkeys(("null", "none", "optional"), (type(None),)),
}
_STRING_KEYWORDS = {"pattern", "minLength", "maxLength", "format"}


@dataclass(frozen=True)
class Parameters:
    schema: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, tools: Tools) -> "Parameters":
        """Find the parameters of the tool with this name. An unknown tool declares none."""
        functions = (tool.get("function", tool) for tool in tools)
        function: Mapping[str, Any] = next((f for f in functions if f.get("name") == name), {})
        schema = _mapping(function.get("parameters") or function.get("input_schema"))
        is_bare_list = not schema.keys() & {"properties", "$ref", "$defs"} and all(
            isinstance(value, Mapping) for value in schema.values()
        )
        return cls({"properties": schema} if is_bare_list else schema)

    @property
    def names(self) -> set[str]:
        parts = self._parts(self.schema, set())
        return {name for part in parts for name in _mapping(part.get("properties"))}

    def typed(self, name: str, text: str) -> Any:
        """Give the value that `text` spells for this parameter."""
        try:
            value = parse_literal(text)
        except (ValueError, RecursionError):
            return text
        parts = [part for schema in self._schemas(name) for part in self._parts(schema, set())]
        listed = [value for part in parts for value in _listed_values(part)]
        if isinstance(value, str) or text in listed:
            return text
        types = {kind for part in parts for kind in _types(part)} | set(map(type, listed))
        if types and str not in types:
            return value
        if types and type(value) not in types:
            return text
        # Either could be meant. It is text unless a template would write the value just so.
        is_exact = text in (str(value), json.dumps(value))
        is_container = isinstance(value, list | dict) and text.lstrip()[0] != "("
        return value if is_exact or is_container else text

    def _schemas(self, name: str) -> list[Any]:
        parts = list(self._parts(self.schema, set()))
        declared = [_mapping(part.get("properties")).get(name) for part in parts]
        others = [part.get("additionalProperties") for part in parts]
        return declared if any(declared) else others

    def _parts(self, schema: Any, followed: set[str]) -> Iterator[Mapping[str, Any]]:
        """Yield a schema, and those that it refers to or combines."""
        if not isinstance(schema, Mapping):
            return
        yield schema
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            path = reference.split("/")[1:]
            target: Any = reduce(lambda at, key: _mapping(at).get(key, {}), path, self.schema)
            yield from self._parts(target, followed)
        for keyword in ("anyOf", "oneOf", "allOf"):
            for branch in _list(schema.get(keyword)):
                yield from self._parts(branch, followed)


def _types(schema: Mapping[str, Any]) -> Iterator[type]:
    spelled = schema.get("type") or ("string" if schema.keys() & _STRING_KEYWORDS else "")
    for name in _list(spelled) or [spelled]:
        without_items = re.sub(r"(list|tuple|set|dict)\[.*\]", r"\1", str(name).lower())
        for word in re.findall("[a-z]+", without_items):
            yield from _TYPE_NAMES.get(word, ())
    if schema.get("nullable"):
        yield type(None)


def _listed_values(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
