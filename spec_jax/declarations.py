"""Lets an option be declared once, as a dataclass's field, for Python, flags and gin alike."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from spec_jax.errors import InputError

Declared = TypeVar("Declared")
FlagKind = Literal["string", "integer", "float", "bool", "multi_string", "json"]


class OptionDoc(NamedTuple):
    """An option's kind of flag and its help. It goes in the field's `Annotated[type, ...]`."""

    flag: FlagKind | None  # How the shell gives it. None if it cannot.
    help: str


def descriptions(options: type) -> dict[str, OptionDoc]:
    """The `OptionDoc` of each field of the dataclass `options`, by the field's name."""
    return {field.name: field.type.__metadata__[0] for field in dataclasses.fields(options)}  # type: ignore[union-attr]


def from_keywords(
    options: type[Declared], keywords: Mapping[str, Any], hints: Mapping[str, str]
) -> Declared:
    """Makes the dataclass. An unknown keyword is an InputError, with any entry in `hints`."""
    known = descriptions(options)
    if unknown := sorted(keywords.keys() - known.keys()):
        hint = hints.get(unknown[0], f"the options are {', '.join(known)}")
        raise InputError(f"unknown option {unknown[0]!r}; {hint}")
    return options(**keywords)
