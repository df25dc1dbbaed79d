"""Tokenizers: the tokenizers library's, and a bare SentencePiece model as T5X uses it."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import sentencepiece
import tokenizers

SPECIAL = ("<pad>", "</s>", "<unk>")
SENTINELS = 100


@runtime_checkable
class Tokenizer(Protocol):
    """All that a caller's own tokenizer needs."""

    name: str
    size: int  # The ids that a model must have.

    def encode(self, text: str, bare: bool = False) -> list[int]:
        """Unless `bare`, with the special tokens that the model expects around a prompt."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens, or the ids that only pad a model's vocabulary."""

    def vocabulary(self) -> dict[int, str]: ...


class JsonTokenizer:
    """A tokenizer of the tokenizers library.

    Args:
        name: What messages call the tokenizer.
        content: Its tokenizer.json, which is taken as it is.
        settings: What transformers keeps beside that file: the text of each named special token,
            such as `eos_token`, and `chat_template`, `split_special_tokens` and `truncation_side`.
    """

    def __init__(
        self, name: str, content: str | bytes, settings: Mapping[str, Any] | None = None
    ) -> None:
        self.settings = settings or {}
        # Some files would cut or pad prompts.
        self._description = json.loads(content) | {"truncation": None, "padding": None}
        self._tokenizer = self._build(self._description)
        self._vocabulary = {id_: piece for piece, id_ in self._tokenizer.get_vocab().items()}
        added = self._description["added_tokens"]
        self.name = name
        self.special_pieces = [token["content"] for token in added if token["special"]]
        self.added_pieces = {token["content"] for token in added}
        self.is_byte_level = '"ByteLevel"' in json.dumps(self._description.get("decoder"))
        # People add tokens, such as one for padding, that their model has no row for.
        own = (id_ for id_, piece in self._vocabulary.items() if piece not in self.added_pieces)
        self.size_without_added = max(own, default=-1) + 1
        self.size = max(self._vocabulary) + 1
        self.has_merges = "merges" in self._description["model"]  # BPE has them; Unigram does not.

    def encode(self, text: str, bare: bool = False) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile.
        return list(self._tokenizer.encode_batch([text], add_special_tokens=not bare)[0].ids)

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that some tokenizers put before a text."""
        return list(self._continuing.encode_batch([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        known = [id_ for id_ in ids if id_ in self._vocabulary]
        return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def vocabulary(self) -> dict[int, str]:
        return self._vocabulary

    @functools.cached_property
    def _continuing(self) -> Any:
        stages = {key: self._description[key] for key in ("normalizer", "pre_tokenizer")}
        changed = json.loads(json.dumps(stages), object_hook=_without_first_space)
        return self._tokenizer if changed == stages else self._build(self._description | changed)

    def _build(self, description: dict[str, Any]) -> Any:
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
        if self.settings.get("split_special_tokens"):
            tokenizer.encode_special_tokens = True
        # tokenizers 1.0 moved encoding and decoding to a compiled object.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _without_first_space(step: dict[str, Any]) -> dict[str, Any]:
    at_the_start = step.get("type") == "Replace" and step["pattern"].get("Regex") == r"\A▁"
    if step.get("type") == "Prepend" or at_the_start:
        return {"type": "Sequence", "normalizers": []}
    if step.get("type") == "Metaspace":
        return step | {"prepend_scheme": "never"}
    return step | {"add_prefix_space": False} if step.get("add_prefix_space") else step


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
        self.special_pieces = list(self._special)

    def encode(self, text: str, bare: bool = False) -> list[int]:
        ids: list[int] = []
        for part in self._splitter.split(text):
            ids += [self._special[part]] if part in self._special else self._model.encode(part)
        return ids if bare else [*ids, self._model.eos_id()]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if skip_special_tokens:
            spoken = [id_ for id_ in ids if id_ < len(self._model) and id_ not in self._silent]
            return str(self._model.decode(spoken))
        # SentencePiece copies a piece that it does not know, so a mark keeps it from the others.
        pieces = ["\0" * (id_ in self._silent) + self._vocabulary.get(id_, "") for id_ in ids]
        return str(self._model.decode_pieces(list(filter(None, pieces)))).replace("\0", "")

    def vocabulary(self) -> dict[int, str]:
        return self._vocabulary


class PythonTokenizer:
    """One of the tokenizers that transformers has only in Python, as Marian's and M2M100's are."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = {id_: piece for piece, id_ in tokenizer.get_vocab().items()}
        self._languages = getattr(tokenizer, "id_to_lang_token", {})  # M2M100's may be only here.
        self._vocabulary |= self._languages
        self.name, self.size = name, max(self._vocabulary) + 1
        self.size_without_added = tokenizer.vocab_size
        self.special_pieces = [*tokenizer.all_special_tokens, *self._languages.values()]
        self.settings = tokenizer.special_tokens_map | {
            "truncation_side": tokenizer.truncation_side
        }
        if hasattr(tokenizer, "target_lang"):  # Marian's.
            self.settings |= {
                key: getattr(tokenizer, key) for key in ("source_lang", "target_lang")
            }

    def encode(self, text: str, bare: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=not bare, verbose=False))

    def encode_output(self, text: str) -> list[int]:
        """With no special tokens. Marian splits its two languages by different rules."""
        split = getattr(self._tokenizer, "spm_target", None)
        pieces = split.encode(text, out_type=str) if split else self._tokenizer.tokenize(text)
        return list(self._tokenizer.convert_tokens_to_ids(pieces))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        skipped = self._languages if skip_special_tokens else ()
        known = [id_ for id_ in ids if id_ in self._vocabulary and id_ not in skipped]
        options = {
            "skip_special_tokens": skip_special_tokens,
            "clean_up_tokenization_spaces": False,
        }
        return str(self._tokenizer.decode(known, **options))

    def vocabulary(self) -> dict[int, str]:
        return self._vocabulary


def settings_of(tokenizer: Tokenizer) -> Mapping[str, Any]:
    """Returns the settings that transformers keeps with it. Other tokenizers have none."""
    return tokenizer.settings if isinstance(tokenizer, JsonTokenizer | PythonTokenizer) else {}


def fingerprint(tokenizer: Tokenizer) -> str:
    """Returns a hash of a tokenizer's pieces and their decoded text. Stored runs hold it."""
    pieces = sorted(tokenizer.vocabulary().items())
    content = json.dumps([pieces, tokenizer.decode([id_ for id_, _ in pieces])])
    return hashlib.sha256(content.encode()).hexdigest()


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
