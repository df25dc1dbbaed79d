"""Tokenizers, read from a tokenizer.json or a SentencePiece model."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import sentencepiece
import tokenizers

from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.store import Store, is_remote
from spec_jax.errors import InputError

SPECIAL = ("<pad>", "</s>", "<unk>")
SENTINELS = 100


@runtime_checkable
class Tokenizer(Protocol):
    name: str
    size: int  # The ids that a model must have.

    def encode(self, text: str, bare: bool = False) -> list[int]:
        """Unless `bare`, with the special tokens that the model expects around a prompt."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens, or the ids that only pad a model's vocabulary."""

    def vocabulary(self) -> dict[int, str]: ...


class JsonTokenizer:
    def __init__(self, name: str, content: bytes) -> None:
        description = json.loads(content)
        description |= {"truncation": None, "padding": None}  # Some files would cut prompts.
        if description["model"].get("unk_id") == 2 and "</s>" in str(description["post_processor"]):
            _split_like_t5(description)
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
        # tokenizers 1.0 moved encoding and decoding to a compiled object.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self._vocabulary = {id_: piece for piece, id_ in self._tokenizer.get_vocab().items()}
        self.name, self.size = name, max(self._vocabulary) + 1

    def encode(self, text: str, bare: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=not bare).ids)

    def decode(self, ids: Sequence[int]) -> str:
        known = [id_ for id_ in ids if id_ in self._vocabulary]
        return str(self._tokenizer.decode(known, skip_special_tokens=True))

    def vocabulary(self) -> dict[int, str]:
        return self._vocabulary


def _split_like_t5(description: dict[str, Any]) -> None:
    """Flan-T5's file makes tokens of stray spaces; SentencePiece and transformers drop them."""
    if description["pre_tokenizer"]["type"] == "Metaspace":
        steps = [{"type": "WhitespaceSplit"}, description["pre_tokenizer"]]
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


class SentencePieceTokenizer:
    """T5's use of a SentencePiece model: sentinels after its pieces, and a closing end token."""

    def __init__(self, name: str, content: bytes) -> None:
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.name, self.size = name, len(model)  # A model may do without the sentinels.
        self._vocabulary = dict(enumerate(model.id_to_piece(list(range(len(model))))))
        ids = {piece.lstrip("▁"): id_ for id_, piece in self._vocabulary.items()}
        self._special: dict[str, int] = {word: ids[word] for word in SPECIAL if word in ids}
        for index in range(SENTINELS):
            word = f"<extra_id_{index}>"  # mT5's model holds them itself.
            self._special[word] = ids.get(word, len(model) + SENTINELS - 1 - index)
            self._vocabulary[self._special[word]] = word
        self._splitter = re.compile(f"({'|'.join(self._special)})")
        self._silent = set(self._special.values())

    def encode(self, text: str, bare: bool = False) -> list[int]:
        ids: list[int] = []
        for part in self._splitter.split(text):
            ids += [self._special[part]] if part in self._special else self._model.encode(part)
        return ids if bare else [*ids, self._model.eos_id()]

    def decode(self, ids: Sequence[int]) -> str:
        spoken = [id_ for id_ in ids if id_ < len(self._model) and id_ not in self._silent]
        return str(self._model.decode(spoken))

    def vocabulary(self) -> dict[int, str]:
        return self._vocabulary


def find_tokenizer(name: str | os.PathLike[str]) -> Tokenizer | None:
    """From a hub name, a folder, or the file itself. None if a model has no tokenizer with it."""
    if is_remote(name):
        return _parse(str(name), Store(str(name).rpartition("/")[0]).require(Path(name).name))
    path: Path | None = Path(name).expanduser() if isinstance(name, str | os.PathLike) else None
    if path is None or not path.is_file():
        repository = Repository(name)
        path = repository.find("tokenizer.json") or repository.find("spiece.model")
    return None if path is None else _parse(str(path), path.read_bytes())


def _parse(name: str, content: bytes) -> Tokenizer:
    try:
        return (JsonTokenizer if name.endswith(".json") else SentencePieceTokenizer)(name, content)
    except Exception as error:  # tokenizers raises nothing more precise.
        raise InputError(f"{name} is not a readable tokenizer: {error}") from error


def first_difference(theirs: Mapping[int, str], tokenizer: Tokenizer) -> str | None:
    """How a vocabulary and a tokenizer disagree about an id that both know, if they do."""
    ours = tokenizer.vocabulary()
    for id_ in sorted(ours.keys() & theirs.keys()):
        # Files differ on whether a sentinel's piece includes the space before it.
        if ours[id_].replace("▁<extra_id", "<extra_id") != theirs[id_].replace(
            "▁<extra_id", "<extra_id"
        ):
            return f"id {id_} is {ours[id_]!r} in one and {theirs[id_]!r} in the other"
    return None
