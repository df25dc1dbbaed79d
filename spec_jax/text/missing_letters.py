"""Fills in a letter that a model wanted to write and has no token for, as T5 has none for Ä."""

import functools
from collections.abc import Sequence

import regex

from spec_jax.text.rendering import Renderer
from spec_jax.text.spelling import UNKNOWN_PIECES, Spelling
from spec_jax.text.tokenizer import Tokenizer

UNKNOWN = regex.compile("|".join(map(regex.escape, UNKNOWN_PIECES)))
IN_WORD = regex.compile(r"(\p{L}*)\ufffd(\p{L}+)")
LEAST_EVIDENCE = 3  # The letters of a word's start that the vocabulary must have seen.


class MissingLetters:
    """Decoding drops the unknown token, so "Änderung" would become "nderung"."""

    def __init__(self, tokenizer: Tokenizer, spelling: Spelling) -> None:
        self._tokenizer, self._spelling, self._pieces = tokenizer, spelling, tokenizer.vocabulary()

    def text(self, tokens: Sequence[int]) -> str | None:
        """The text with a letter or U+FFFD for each unknown token. None if it has none."""
        pieces = [self._pieces.get(token) for token in tokens]
        special = set(getattr(self._tokenizer, "special_pieces", ()))
        if not (special and set(pieces).intersection(UNKNOWN_PIECES)):
            return None
        special -= set(UNKNOWN_PIECES)
        spoken = [
            token for token, piece in zip(tokens, pieces, strict=True) if piece not in special
        ]
        text = Renderer(self._tokenizer).with_special_tokens().decode(spoken)
        return str(IN_WORD.sub(self._filled, UNKNOWN.sub("\ufffd", text)))

    def _filled(self, found: regex.Match) -> str:
        """A letter is known by a piece that spells its word with oe, or in lower case."""
        before, rest = found.groups()
        if len(word := f"{before.lower()}oe{rest[:4]}") > 4 and word in self._words:
            return f"{before}œ{rest}"
        for length in reversed(range(LEAST_EVIDENCE - 1, len(rest) + 1)) if not before else ():
            fitting = [c for c in self._capitals if f"▁{c.lower()}{rest[:length]}" in self._words]
            if len(fitting) == 1:
                return str(fitting[0] + rest)
        return str(found[0])

    @functools.cached_property
    def _words(self) -> str:
        return " ".join(self._pieces.values())

    @functools.cached_property
    def _capitals(self) -> str:
        """Those that the tokenizer lacks, though it has them in lower case."""
        capitals = {each.upper() for each in set(self._words) if each.islower()}
        return self._spelling.unknown_characters("".join(c for c in capitals if len(c) == 1), ())
