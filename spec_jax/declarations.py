"""Lets an option be declared once, as a dataclass's field, for Python, flags and gin alike.

A field is `Annotated[type, help]` or `Annotated[type, help, check]`. Its type decides its kind of
flag, unless the help is an `OptionDoc`. A `bool` or a `str` is checked without being given a check.
A field that is not `Annotated` has neither a flag nor a check.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, Union, get_args, get_origin

from spec_jax.errors import InputError

FlagKind = Literal["string", "integer", "float", "bool", "list", "multi_string", "json"]
# Given an option's name and value, it returns the value to keep or raises an InputError.
Check = Callable[[str, Any], Any]


class OptionDoc(NamedTuple):
    """An option's kind of flag and its help."""

    flag: FlagKind | None  # How the shell gives it. None if it cannot.
    help: str


class Declared:
    """The base of a frozen dataclass of options, which checks each field when it is made."""

    # What to say of other libraries' options that go by another name here.
    FOREIGN: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        for name, each in _declarations(type(self)).items():  # type: ignore[arg-type]
            value = getattr(self, name)
            if each.check and not (value is None and each.is_optional):
                object.__setattr__(self, name, each.check(name, value))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], *positional: Any) -> Self:
        """As the constructor, but an unknown name is an InputError."""
        known = descriptions(cls)
        if unknown := sorted(keywords.keys() - known.keys()):
            hint = cls.FOREIGN.get(unknown[0], f"the options are {', '.join(known)}")
            raise InputError(f"unknown option {unknown[0]!r}; {hint}")
        return cls(*positional, **keywords)


def descriptions(options: type) -> dict[str, OptionDoc]:
    """The `OptionDoc` of each field of the dataclass `options`, by the field's name."""
    return {name: each.doc for name, each in _declarations(options).items()}


def one_of(*allowed: str | bool) -> Check:
    """Takes only these values. 1 and 0 do not pass for True and False."""

    def check(name: str, value: Any) -> Any:
        if not any(isinstance(value, type(each)) and value == each for each in allowed):
            *others, last = (
                f'"{each}"' if isinstance(each, str) else str(each) for each in allowed
            )
            raise InputError(f"{name} must be {', '.join(others)} or {last}, not {value!r:.60}")
        return value

    return check


def _check_string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {value!r:.60}")
    return value


_FLAGS: dict[type, FlagKind] = {bool: "bool", int: "integer", float: "float"}
_CHECKS: dict[type, Check] = {bool: one_of(True, False), str: _check_string}


class _Declaration(NamedTuple):
    doc: OptionDoc
    check: Check | None
    is_optional: bool  # Whether its type allows None, which is then not checked.


@functools.cache
def _declarations(options: type) -> dict[str, _Declaration]:
    annotated = (
        field for field in dataclasses.fields(options) if get_origin(field.type) is Annotated
    )
    return {field.name: _read(*get_args(field.type)) for field in annotated}


def _read(annotation: Any, doc: str | OptionDoc, check: Check | None = None) -> _Declaration:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    kinds = {get_origin(each) or each for each in members} - {NoneType}
    only = next(iter(kinds)) if len(kinds) == 1 else object
    if isinstance(doc, str):
        is_json = kinds & {Sequence, Mapping} and str not in kinds
        doc = OptionDoc("json" if is_json else _FLAGS.get(only, "string"), doc)
    return _Declaration(doc, check or _CHECKS.get(only), NoneType in members)
