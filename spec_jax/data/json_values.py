"""JSON values with their line numbers: one on a line, or the items of an array of any size."""

import json
import re
from collections.abc import Generator, Iterator
from typing import IO, Any

from spec_jax.errors import InputError


class _Number:
    """Remembers how the file spells it. As text, 4.50 is not 4.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class _Float(_Number, float):
    pass


class _Int(_Number, int):
    pass


# Objects stay lists of pairs, so that a repeated name is seen.
JSON = json.JSONDecoder(object_pairs_hook=tuple, parse_float=_Float, parse_int=_Int)
SPACE = re.compile(r"\s*")
PIECE_CHARACTERS = 1 << 16


def as_text(value: Any) -> str:
    """A string as it is, a number as its file spells it, and any other value as JSON."""
    if isinstance(value, _Number):
        return value.spelling
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_line(text: str, name: str, line: int) -> Any:
    try:
        return JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(name, line, getattr(error, "msg", error)) from None


class ValueReader:
    """Holds only the part of the file that it has reached."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    def begins_array(self) -> bool:
        return self._take("[")

    def items(self) -> Iterator[tuple[int, Any]]:
        """After `begins_array`: the line on which each item begins, and its value."""
        ended = self._take("]")
        while not ended:
            self._peek()
            yield self._line, self._value()
            ended = self._take("]")
            if not (ended or self._take(",")):
                raise _invalid(self._name, self._line, "Expecting ',' delimiter")
        if self._peek():
            raise _invalid(self._name, self._line, "Extra data")

    def values(self) -> Generator[tuple[int, Any], None, None]:
        """As `items`, for values that simply follow one another."""
        while self._peek():
            yield self._line, self._value()

    def _value(self) -> Any:
        while True:
            try:
                value, end = JSON.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if self._read_more():  # It may only be cut off.
                    continue
                self._move_to(getattr(error, "pos", self._at))
                raise _invalid(self._name, self._line, getattr(error, "msg", error)) from None
            self._move_to(end)
            return value

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the file's end."""
        while True:
            self._move_to(SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        unread = self._text[self._at :]
        if more := self._file.read(max(PIECE_CHARACTERS, len(unread))):
            self._text, self._at = unread + more, 0
        return bool(more)


def _invalid(name: str, line: int, cause: object) -> InputError:
    return InputError(
        f"{name}, line {line}: not valid JSON ({cause}); give one array, or one object on each line"
    )
