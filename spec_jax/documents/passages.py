"""What every kind of document gives to a translator, and takes back."""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from spec_jax.documents.scripts import space_between

LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r*\n|\r|\Z)")


class Passage(NamedTuple):
    """Running text that no sentence reaches beyond: a paragraph, a cell, or a speaker's turn."""

    text: str
    lines: Sequence[tuple[int, int]]  # Where in `text` each of its lines begins, and its number.

    def line_at(self, offset: int) -> int:
        return self.lines[bisect.bisect(self.lines, offset, key=lambda line: line[0]) - 1][1]


class Piece(NamedTuple):
    """The translation of `passage.text[start:end]`."""

    start: int
    end: int
    text: str


class Document(Protocol):
    passages: list[Passage]

    def render(self, translations: Iterable[Sequence[Piece]]) -> str:
        """The whole document, given the pieces of each of its passages."""


def split_lines(text: str) -> list[tuple[str, str]]:
    """Each line and its end. Unlike `str.splitlines`, it counts lines as an editor does."""
    return LINE.findall(text)


def whole_text(passage: Passage, pieces: Sequence[Piece]) -> str:
    """A passage's translation. Between sentences goes the space that the new script needs."""

    def parts() -> Iterator[str]:
        for before, piece in zip([None, *pieces], pieces, strict=False):
            if before and (space := space_between(before.text, piece.text)):
                yield passage.text[before.end : piece.start] or space
            yield piece.text

    return "".join(parts())
