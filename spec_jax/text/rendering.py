"""How the tokens of an answer become its text."""

import copy
import re
from collections.abc import Sequence
from typing import Any, cast

from spec_jax.errors import InputError
from spec_jax.text.tokenizer import Tokenizer

BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
# transformers' clean_up_tokenization_spaces takes the spaces out of each of these in turn.
UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
COULD_BE_TIDIED = re.compile(r" [ 'nvr]*\Z")  # An ending that may grow into one of `UNTIDY`.


class Renderer:
    """Decodes without special tokens, and as the start of a text, unless it is told otherwise."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.context: list[int] = []  # Tokens that stand for the text before the answer.
        self._pieces = tokenizer.vocabulary()
        words = (id_ for id_, piece in self._pieces.items() if piece.isascii() and piece.isalpha())
        self._word = sorted(words)[:1]
        self._skips_special, self._tidies = True, False
        self._skipped: dict[tuple[int, bool], bool] = {}

    def with_special_tokens(self) -> "Renderer":
        if not hasattr(self.tokenizer, "special_pieces"):
            raise InputError(
                f"the tokenizer {self.tokenizer.name} cannot show special tokens; leave "
                "skip_special_tokens out, or give a tokenizer's folder or file"
            )
        changed = copy.copy(self)
        changed._skips_special = False
        return changed

    def tidying(self) -> "Renderer":
        changed = copy.copy(self)
        changed._tidies = True
        return changed

    def after(self, prompt: Sequence[int] | None = None) -> "Renderer":
        """For a text that continues a prompt, and so keeps its first space."""
        changed = copy.copy(self)
        # Any word will do, and the prompt's own last tokens could be half a character.
        is_blank = prompt is not None and all(map(self.is_skipped, reversed(prompt)))
        changed.context = [] if is_blank else self._word
        return changed

    def decode(self, ids: Sequence[int]) -> str:
        """Those tokens alone, and not tidied."""
        if self._skips_special:
            return self.tokenizer.decode(ids)
        return str(cast(Any, self.tokenizer).decode(ids, skip_special_tokens=False))

    def text(self, tokens: list[int]) -> str:
        """A whole answer, not tidied."""
        return self.decode(self.context + tokens)[len(self.decode(self.context)) :]

    def tidy(self, text: str) -> str:
        """Removes spaces before punctuation, if it was made `tidying`."""
        for untidy in UNTIDY if self._tidies else ():
            text = text.replace(untidy, untidy.strip())
        return text

    def settled(self, text: str) -> int:
        """How much of an unfinished text can be tidied without knowing what follows."""
        ending = self._tidies and COULD_BE_TIDIED.search(text)
        return ending.start() if ending else len(text)

    def is_byte(self, token: int) -> bool:
        """Whether it is one of byte fallback's tokens."""
        return BYTE_PIECE.fullmatch(self._pieces.get(token, "")) is not None

    def is_skipped(self, token: int) -> bool:
        """Whether decoding leaves it out, as it does padding ids."""
        key = token, self._skips_special
        if key not in self._skipped:
            # A lone space decodes to nothing too, but only at the start of a text.
            may_be_space = self.is_byte(token) or not self._pieces.get(token, "?").strip("▁ ")
            known = bool(self._pieces) and not may_be_space
            self._skipped[key] = known and not self.decode([token])
        return self._skipped[key]
