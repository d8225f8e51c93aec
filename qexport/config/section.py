"""Holds what every section of the YAML shares: how keys default, and how a wrong value is named."""

import difflib
from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


def nearest(value: object, legal: Iterable[object]) -> str | None:
    """Find the legal value that a mistyped one meant, or None if none is near enough to tell."""
    typed = str(value).strip().lower()[:80]
    by_case = {str(option).lower(): str(option) for option in legal}
    if typed.isdecimal():
        near = [word for word in by_case if word.isdecimal() and abs(int(word) - int(typed)) == 1]
    else:
        near = difflib.get_close_matches(typed, by_case, n=1, cutoff=0.7)
    return by_case[near[0]] if near else None


def not_one_of(value: object, legal: Collection[object]) -> str:
    """Say that a value is wrong, with the legal ones and the likely one if there is one."""
    fault = f"{repr(value)[:80]} is not one of {', '.join(map(str, legal))}"
    return f"{fault}; did you mean {meant}?" if (meant := nearest(value, legal)) else fault


def one_of(*legal: object) -> BeforeValidator:
    def choose(value: object) -> object:
        for option in legal:
            if str(option).lower() == str(value).strip().lower():
                return option
        raise ValueError(not_one_of(value, legal))

    return BeforeValidator(choose)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, given: Any) -> Any:
        """An empty key or section means its default. Only `block_size: null` says something."""
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value is not None or key == "block_size" or key not in cls.model_fields
        }

    def default_to(self, **values: object) -> None:
        """Fill in the keys that the YAML left out. They still count as left out."""
        for key, value in values.items():
            if key not in self.model_fields_set:
                setattr(self, key, value)
                self.model_fields_set.discard(key)
