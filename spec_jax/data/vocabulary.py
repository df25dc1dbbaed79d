"""A seqio vocabulary as a tokenizer."""

from collections.abc import Sequence
from typing import Any


class SeqioTokenizer:
    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        self.name = str(getattr(vocabulary, "sentencepiece_model_file", type(vocabulary).__name__))
        self.size = int(vocabulary.vocab_size)
        self.end_token = vocabulary.eos_id

    def encode(self, text: str, bare: bool = False) -> list[int]:
        return [*self._vocabulary.encode(text), *([] if bare else [self._vocabulary.eos_id])]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._vocabulary.decode(list(ids)))

    def vocabulary(self) -> dict[int, str]:
        pieces = getattr(self._vocabulary, "tokenizer", None)  # Only SentencePiece has them.
        return dict(enumerate(map(pieces.id_to_piece, range(len(pieces))))) if pieces else {}
