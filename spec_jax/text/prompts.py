"""From a prompt to ids that a model can take."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from spec_jax.errors import InputError
from spec_jax.limits import MAX_PROMPT_TOKENS
from spec_jax.text.prompt_files import Record
from spec_jax.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]  # Text, or the ids made of it.


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int

    def encode(self, prompt: Prompt, cut_to: int | None = None) -> list[int]:
        """`cut_to` drops the end of a longer prompt, except for its closing token."""
        ids = self._check_ids(self._tokenize(prompt) if isinstance(prompt, str) else prompt)
        if cut_to is not None and len(ids) > cut_to:
            ids = [*ids[: cut_to - 1], ids[-1]]
        if len(ids) > MAX_PROMPT_TOKENS:
            raise InputError(
                f"the prompt is too long: {len(ids)} tokens, where the limit is "
                f"{MAX_PROMPT_TOKENS}; shorten or split it"
            )
        return ids

    def encode_all(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        if isinstance(prompts, str | bytes | dict | set) or not hasattr(prompts, "__len__"):
            raise InputError(f"prompts must be a list of strings, not {type(prompts).__name__}")
        places = (
            f"prompts[{index}]: " if len(prompts) > 1 else "" for index in range(len(prompts))
        )
        return self._encode_each(prompts, places)

    def encode_records(self, records: Sequence[Record], file: str | None) -> list[list[int]]:
        places = (f"{file}, line {record.line}: " if file else "" for record in records)
        return self._encode_each([record.prompt for record in records], places)

    def _encode_each(self, prompts: Sequence[Prompt], places: Iterable[str]) -> list[list[int]]:
        encoded = []
        for prompt, place in zip(prompts, places, strict=True):
            try:
                encoded.append(self.encode(prompt))
            except InputError as error:
                raise InputError(f"{place}{error}") from None
        return encoded

    def _tokenize(self, prompt: str) -> list[int]:
        if not prompt.strip():
            raise InputError("the prompt is empty; give some text")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8"
            ) from None
        return self.tokenizer.encode(prompt)

    def _check_ids(self, prompt: Any) -> list[int]:
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple):
            raise InputError(f"a prompt is a string or a list of ids, not {type(prompt).__name__}")
        if not ids:
            raise InputError("the prompt is empty; give some ids")
        for id_ in ids:
            if not isinstance(id_, numbers.Integral) or not 0 <= int(id_) < self.vocab_size:
                raise InputError(
                    f"a prompt's ids must be whole numbers below {self.vocab_size}, "
                    f"but this one has {id_!r:.40}"
                )
        return list(ids)
