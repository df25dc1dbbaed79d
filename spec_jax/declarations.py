"""Lets an option be declared once, as a dataclass's field, for Python, flags and gin alike."""

import dataclasses
from typing import Literal, NamedTuple

FlagKind = Literal["string", "integer", "float", "bool", "multi_string", "json"]


class OptionDoc(NamedTuple):
    """An option's kind of flag and its help. It goes in the field's `Annotated[type, ...]`."""

    flag: FlagKind | None  # How the shell gives it. None if it cannot.
    help: str


def descriptions(options: type) -> dict[str, OptionDoc]:
    """The `OptionDoc` of each field of the dataclass `options`, by the field's name."""
    return {field.name: field.type.__metadata__[0] for field in dataclasses.fields(options)}  # type: ignore[union-attr]
