"""The bytes that each token stands for, which may be only a part of a character."""

import functools
from collections.abc import Callable

import numpy as np

from spec_jax.text.rendering import BYTE_PIECE
from spec_jax.text.tokenizer import JsonTokenizer, Tokenizer

# A byte-level vocabulary writes a byte as its own character if that is printable. The others take
# the characters from 256 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF = {chr(n): n for n in _PRINTABLE} | {chr(256 + i): n for i, n in enumerate(_OTHERS)}


class TokenBytes:
    """Everything is worked out when it is first asked for.

    Args:
        tokenizer: The model's.
        vocab_size: The model's, which may be padded beyond the tokenizer's.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size

    @functools.cached_property
    def table(self) -> list[bytes]:
        """By id. A special token and an unused id have no bytes."""
        pieces, tokenizer = self.tokenizer.vocabulary(), self.tokenizer
        special = set(getattr(tokenizer, "special_pieces", ()))
        is_byte_level = isinstance(tokenizer, JsonTokenizer) and tokenizer.is_byte_level
        added = tokenizer.added_pieces if isinstance(tokenizer, JsonTokenizer) else set()

        def spell(piece: str) -> bytes:
            if piece in special:
                return b""
            if is_byte_level and piece not in added:
                return bytes(BYTE_OF[each] for each in piece if each in BYTE_OF)
            if BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(piece[3:5])
            return piece.replace("▁", " ").encode()

        return [spell(pieces.get(id_, "")) for id_ in range(self.vocab_size)]

    @functools.cached_property
    def word_starts(self) -> np.ndarray:
        """For each token, whether it begins a word or is a mark between words."""
        return np.array(
            [not own or (own[:1].isascii() and not own[:1].isalnum()) for own in self.table]
        )

    @functools.cached_property
    def drops_first_space(self) -> bool:
        """Whether decoding takes a space off the start of a text, as SentencePiece does."""
        words = (id_ for id_, own in enumerate(self.table) if own[:1] == b" " and own[1:].isalpha())
        word = next(words, None)
        return word is not None and not self.tokenizer.decode([word]).startswith(" ")

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {own: id_ for id_, own in enumerate(self.table) if own}

    def shown(self, token: int) -> bytes:
        """Its bytes or, for a special token, those of its name."""
        return self.table[token] or self.tokenizer.vocabulary().get(token, "").encode()

    def can_spell(self, character: str) -> bool:
        own = character.encode()
        return own in self._ids or all(bytes([byte]) in self._ids for byte in own)

    @functools.cached_property
    def alphabet(self) -> str | None:
        """The characters that have a token, or None if any other can be spelled in bytes."""
        if b"\x80" in self._ids:
            return None
        texts = (own.decode(errors="ignore") for own in self._ids)
        return "".join(sorted(text for text in texts if len(text) == 1))

    @functools.cached_property
    def spellable_pattern(self) -> str:
        """A regular expression for the texts that are written in `alphabet`, if there is one."""
        return "[" + "".join(f"\\x{{{ord(each):x}}}" for each in self.alphabet or "") + "]*"

    def tokens_of(self, text: bytes) -> list[int]:
        """Tokens with exactly these bytes: the tokenizer's own, unless it would alter the text."""
        bare: Callable[[str], list[int]] = functools.partial(self.tokenizer.encode, bare=True)
        ids = getattr(self.tokenizer, "encode_continuation", bare)(text.decode(errors="ignore"))
        if max(ids, default=0) < self.vocab_size and b"".join(self.table[i] for i in ids) == text:
            return list(ids)
        ids, start = [], 0
        while start < len(text):  # The longest token that fits, again and again.
            ends = range(min(start + 32, len(text)), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._ids), None)) is None:
                break
            ids.append(self._ids[text[start:end]])
            start = end
        return ids
