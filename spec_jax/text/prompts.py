"""From a prompt to ids that a model can take."""

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_LINE_CHARACTERS, MAX_PROMPT_TOKENS
from spec_jax.runtime.requests import check_prefix
from spec_jax.spool import Spool
from spec_jax.text.chat import ChatTemplate, Conversation, is_conversation
from spec_jax.text.options import Options
from spec_jax.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Conversation  # Text, the ids made of it, or a chat's messages.


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int | None = None  # For prompt and output together, in a decoder-only model.
    template_source: str | None = None  # The model whose chat template goes with the tokenizer.
    template: ChatTemplate | None = None

    def for_chat(self, chat: bool) -> "PromptEncoder":
        return self._chat_encoder if chat else self

    @functools.cached_property
    def _chat_encoder(self) -> "PromptEncoder":
        if self.template_source is None:
            raise InputError(
                "chat needs a template, which comes with a Hugging Face model's folder"
            )
        return dataclasses.replace(self, template=ChatTemplate(self.template_source))

    def encode(self, prompt: Prompt, cut_to: int | None = None) -> list[int]:
        """`cut_to` drops the end of a longer prompt, except for T5's closing token."""
        is_text = isinstance(prompt, str) or is_conversation(prompt)
        ids = self._check_ids(self._tokenize(prompt) if is_text else prompt)
        if cut_to is not None and len(ids) > cut_to:
            if self.template:
                raise InputError(f"a chat of {len(ids)} tokens cannot be cut; shorten its messages")
            ids = ids[:cut_to] if self.context_length else [*ids[: cut_to - 1], ids[-1]]
        if self.context_length and len(ids) >= self.context_length:
            raise InputError(
                f"the prompt is too long: its {len(ids)} tokens leave no room in the model's "
                f"context of {self.context_length}; shorten it"
            )
        if len(ids) > MAX_PROMPT_TOKENS:
            raise InputError(
                f"the prompt is too long: {len(ids)} tokens, where the limit is "
                f"{MAX_PROMPT_TOKENS}; shorten or split it"
            )
        return ids

    def encode_answer(self, text: str | Sequence[int], whole: bool = False) -> list[int]:
        """Text that follows a prompt. A `whole` answer of T5's has its end token."""
        if not isinstance(text, str):
            return self._check_ids(text)
        _check_text(text)
        return self.tokenizer.encode(text, bare=bool(self.context_length) or not whole)

    def encode_prefix(self, options: Options) -> list[int]:
        """The ids that the output must begin with."""
        prefix = options.prefix
        if prefix is None or (hasattr(prefix, "__len__") and len(prefix) == 0):
            return []
        with locating("prefix"):
            ids = self.encode_answer(prefix)
        check_prefix(ids, options)
        return ids

    def encode_all(self, prompts: Sequence[Prompt]) -> Spool[list[int]]:
        if isinstance(prompts, str | bytes | dict | set) or not hasattr(prompts, "__len__"):
            raise InputError(f"prompts must be a list of strings, not {type(prompts).__name__}")
        return self.encode_each(
            (prompt, f"prompts[{index}]" if len(prompts) > 1 else None)
            for index, prompt in enumerate(prompts)
        )

    def encode_each(self, prompts: Iterable[tuple[Prompt, str | None]]) -> Spool[list[int]]:
        """Each prompt comes with its place, for an error's message."""

        def encode(prompt: Prompt, place: str | None) -> list[int]:
            with locating(place):
                return self.encode(prompt)

        return Spool(itertools.starmap(encode, prompts))

    def _tokenize(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str) and not prompt.strip():
            raise InputError("the prompt is empty; give some text")
        if self.template is not None:
            prompt = self.template.render(prompt)
        elif not isinstance(prompt, str):
            raise InputError("a list of messages needs chat=True")
        _check_text(prompt)
        # A template writes the special tokens itself.
        return self.tokenizer.encode(prompt, bare=self.template is not None)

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


def _check_text(text: str) -> None:
    if len(text) > MAX_LINE_CHARACTERS:  # Refused before the wait of tokenizing it.
        raise InputError(
            f"the prompt is too long: {len(text):,} characters, where the limit is "
            f"{MAX_LINE_CHARACTERS:,}; shorten or split it"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode at character {error.start}; save it as UTF-8"
        ) from None
