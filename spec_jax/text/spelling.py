"""Finds the characters of a text that its tokens do not spell."""

import unicodedata
from collections.abc import Sequence

from spec_jax.text.tokenizer import Tokenizer

UNKNOWN_PIECES = ("<unk>", "[UNK]")
MOST_REMEMBERED = 100_000  # Characters. A server may be sent all of Unicode.


class Spelling:
    """Asks a tokenizer about each character once, and remembers the answers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._pieces = tokenizer, tokenizer.vocabulary()
        self._is_known: dict[str, bool] = {}

    def unknown_characters(self, text: str, ids: Sequence[int]) -> str:
        """Those that became the unknown token or were dropped, each once, in the text's order.

        Args:
            text: What was encoded.
            ids: What it was encoded as.
        """
        # A letter may be known with its accent, where the accent by itself is not.
        text = unicodedata.normalize("NFC", text)
        if not (unknown := {each for each in set(text) if not self._knows(each)}):
            return ""
        # A character may be known within a longer token: T5 lacks "<", but has "<extra_id_0>".
        for piece in (self._pieces.get(id_, "").lstrip("▁") for id_ in set(ids)):
            text = text.replace(piece, "") if unknown.intersection(piece) else text
        return "".join(each for each in dict.fromkeys(text) if each in unknown)

    def _knows(self, character: str) -> bool:
        if (known := self._is_known.get(character)) is None:
            ids = self._tokenizer.encode(character, bare=True)
            has_unknown = any(self._pieces.get(id_) in UNKNOWN_PIECES for id_ in ids)
            # A byte-level tokenizer that lacks a byte drops it, and leaves a broken character.
            spelled = self._tokenizer.decode(ids).strip()
            is_whole = spelled == character or (bool(spelled) and "\ufffd" not in spelled)
            known = not has_unknown and (is_whole or character.isspace())
            if len(self._is_known) < MOST_REMEMBERED:
                self._is_known[character] = known
        return known
