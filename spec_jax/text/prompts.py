"""From a prompt to ids that a model can take."""

import dataclasses
import functools
import itertools
import logging
import math
import numbers
from collections.abc import Iterable, Sequence, Sized
from typing import Any

from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_LINE_CHARACTERS, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS
from spec_jax.models.config import Config
from spec_jax.runtime.options import as_list
from spec_jax.runtime.requests import check_prefix
from spec_jax.spool import Spool
from spec_jax.text.chat import ChatTemplate, Conversation, is_conversation
from spec_jax.text.grammars import Grammars
from spec_jax.text.languages import Languages
from spec_jax.text.options import Options
from spec_jax.text.rendering import Renderer
from spec_jax.text.spelling import Spelling
from spec_jax.text.token_bytes import TokenBytes
from spec_jax.text.tokenizer import PythonTokenizer, Tokenizer, settings_of
from spec_jax.text.tools import QWEN, CallFormat
from spec_jax.text.truncation import truncate, wrapping

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | Conversation  # Text, the ids made of it, or a chat's messages.
MOST_NAMED_CHARACTERS = 40


@dataclasses.dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's ids, and all else that belongs to this one prompt.

    Attributes:
        ids: What the model is given.
        truncated: How many tokens were cut.
        unknown_characters: Those that the tokenizer cannot spell.
        prediction: Ids that its answer will probably resemble, in place of the options' own.
        target: If there is one, it is scored, and nothing is generated.
    """

    ids: tuple[int, ...]
    truncated: int = 0
    unknown_characters: str = ""
    prediction: tuple[int, ...] = ()
    target: tuple[int, ...] = ()

    @classmethod
    def of(cls, prompt: "EncodedPrompt | Sequence[int]") -> "EncodedPrompt":
        """Returns the record for bare ids, and a record as it is."""
        return prompt if isinstance(prompt, EncodedPrompt) else cls(tuple(as_list(prompt)))


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
    """Turns prompts into ids, and refuses those that the model cannot read.

    The fields from `context_length` to `takes_audio` are as in `models.config.Config`.
    """

    tokenizer: Tokenizer
    vocab_size: int
    context_length: int | None = None
    has_encoder: bool = False
    encoder_length: int | None = None
    start_token: int | None = None
    takes_audio: bool = False
    template: ChatTemplate | None = None
    options: Options = dataclasses.field(default_factory=Options)

    @classmethod
    def of(cls, tokenizer: Tokenizer, config: Config) -> "PromptEncoder":
        """The one for a model with this tokenizer and this config."""
        limits = config.context_length, config.has_encoder, config.encoder_length
        start = getattr(config, "start_token", None)
        return cls(tokenizer, config.vocab_size, *limits, start, config.takes_audio)

    def for_options(self, options: Options) -> "PromptEncoder":
        """One that obeys their `chat`, `prompt_prefix` and `truncate_to`."""
        template = self._template if options.chat else None
        changed = dataclasses.replace(self, template=template, options=options)
        # These are shared, with what they have learned.
        for name in ("spelling", "token_bytes", "grammars", "languages", "_renderer"):
            vars(changed)[name] = getattr(self, name)
        return changed

    @property
    def prompt_positions(self) -> int | None:
        """The length of the encoder, or of the context, that reads a prompt. None for no limit."""
        reads_text = self.has_encoder and not self.takes_audio
        return self.encoder_length if reads_text else self.context_length

    @property
    def has_chat_template(self) -> bool:
        return bool(settings_of(self.tokenizer).get("chat_template"))

    @functools.cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.tokenizer)

    @functools.cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self.tokenizer, self.vocab_size)

    @property
    def call_format(self) -> CallFormat:
        return self._template.call_format if self.has_chat_template else QWEN

    def renderer(self, options: Options, prompt: Sequence[int] | None = None) -> Renderer:
        """What makes the text of an answer to this prompt, or to any prompt that has words."""
        renderer = self._renderer.after(prompt) if self.continues(options.chat) else self._renderer
        if not options.skip_special_tokens:
            renderer = renderer.with_special_tokens()
        return renderer.tidying() if options.clean_up_tokenization_spaces else renderer

    @functools.cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.tokenizer)

    @functools.cached_property
    def languages(self) -> Languages:
        return Languages(self.tokenizer, self.start_token)

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.token_bytes)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer.name, settings_of(self.tokenizer))

    def encode(self, prompt: Prompt, cut_to: int | None = None) -> EncodedPrompt:
        """`cut_to` acts as `truncate_to` does."""
        if self.takes_audio:
            raise InputError("this model takes audio and no prompt; use transcribe")
        self.languages.first_token(self.options)
        is_text = isinstance(prompt, str) or is_conversation(prompt)
        if self.options.prompt_prefix and not isinstance(prompt, str):
            raise InputError("prompt_prefix, or a task's prefix, goes only before a string")
        text = self._text_of(prompt) if is_text else ""
        # A template writes the special tokens itself.
        bare = self.template is not None
        whole = self.tokenizer.encode(text, bare=bare) if is_text else self._check_ids(prompt)
        whole = self.languages.prompt(whole, self.options) if is_text else whole
        limit = min(filter(None, (cut_to, self.options.truncate_to)), default=len(whole))
        ids = self._truncate(whole, limit, is_text) if len(whole) > limit else whole
        if not self._check_known(ids):
            raise InputError("the prompt is empty: it gives no tokens; give some text")
        if self.encoder_length and len(ids) > self.encoder_length:
            raise InputError(
                f"the prompt is too long: {len(ids)} tokens, where the model's encoder reads at "
                f"most {self.encoder_length}; shorten it, or set truncate_to"
            )
        if self.context_length and self.text_before_answer(ids) >= self.context_length:
            raise InputError(
                f"the prompt is too long: its {len(ids)} tokens leave no room in the model's "
                f"context of {self.context_length}; shorten it, or set truncate_to"
            )
        if len(ids) > MAX_PROMPT_TOKENS:
            raise InputError(
                f"the prompt is too long: {len(ids)} tokens, where the limit is "
                f"{MAX_PROMPT_TOKENS}; shorten or split it, or set truncate_to"
            )
        self.options.after(self.text_before_answer(ids))
        unknown = self.spelling.unknown_characters(text, whole) + self._unknown_in_prefix
        return EncodedPrompt(tuple(ids), len(whole) - len(ids), "".join(dict.fromkeys(unknown)))

    def encode_prediction(self, text: str | None) -> list[int]:
        if not isinstance(text, str | None):
            raise InputError(f"a prediction must be a string, not {text!r:.60}")
        with locating("prediction"):
            ids = self.encode_answer(text, whole=True, chat=self.options.chat) if text else []
        if len(ids) > MAX_NEW_TOKENS:
            raise InputError(f"the prediction has {len(ids)} tokens; the limit is {MAX_NEW_TOKENS}")
        return ids

    def with_predictions(
        self, prompts: Spool[EncodedPrompt], texts: Sequence[str | None]
    ) -> Spool[EncodedPrompt]:
        """Each prompt with a prediction of its own."""
        if len(texts) != len(prompts):
            raise InputError(f"there are {len(texts)} predictions for {len(prompts)} prompts")

        def join(prompt: EncodedPrompt, text: str | None) -> EncodedPrompt:
            return dataclasses.replace(prompt, prediction=tuple(self.encode_prediction(text)))

        return Spool(map(join, prompts, texts))

    def with_target(
        self, prompt: EncodedPrompt, target: str | Sequence[int] | None, most: int = MAX_NEW_TOKENS
    ) -> EncodedPrompt:
        """The prompt, which is then not answered, but has this target of `most` tokens scored."""
        ids = []
        if target is not None and not (isinstance(target, Sized) and len(target) == 0):
            ids = self.encode_answer(target, whole=True, chat=self.options.chat)
        if not ids:
            raise InputError("there is no target to score")
        if len(ids) > most:
            raise InputError(f"the target has {len(ids)} tokens, where the limit is {most}")
        self.check_room(prompt.ids, len(ids))
        unknown = self.spelling.unknown_characters(target, ids) if isinstance(target, str) else ""
        unknown = "".join(dict.fromkeys(prompt.unknown_characters + unknown))
        return dataclasses.replace(prompt, unknown_characters=unknown, target=tuple(ids))

    def check_room(self, ids: Sequence[int], target_length: int) -> None:
        """Raises an InputError unless the context holds a prompt's ids and a target after them."""
        if self.text_before_answer(ids) + target_length > (self.context_length or math.inf):
            raise InputError(
                f"the prompt and the target exceed the model's context of {self.context_length}"
            )

    def with_targets(
        self,
        prompts: Iterable[EncodedPrompt],
        targets: Iterable[tuple[Any, str | None]],
        most: int = MAX_NEW_TOKENS,
    ) -> Spool[EncodedPrompt]:
        """`with_target` for each. A target comes with its place, for an error's message."""
        unknown = []

        def join(prompt: EncodedPrompt, target: Any, place: str | None) -> EncodedPrompt:
            with locating(place):
                joined = self.with_target(prompt, target, most)
            unknown.append(joined.unknown_characters.removeprefix(prompt.unknown_characters))
            return joined

        pairs = Spool(join(prompt, *own) for prompt, own in zip(prompts, targets, strict=True))
        warn_of_unknown_characters("targets", unknown)
        return pairs

    def text_before_answer(self, ids: Sequence[int]) -> int:
        """How many tokens the decoder begins with: a start token, or else the prompt's `ids`."""
        return 1 if self.has_encoder else len(ids)

    def continues(self, chat: bool) -> bool:
        """Whether an answer carries on the prompt's text, and is not a text of its own."""
        return not (self.has_encoder or chat)

    def encode_answer(
        self, text: str | Sequence[int], whole: bool = False, chat: bool = False
    ) -> list[int]:
        """Text that follows a prompt. After an encoder, a `whole` answer has its special tokens."""
        if not isinstance(text, str):
            return self._check_ids(text)
        check_text(text)
        continuing = getattr(self.tokenizer, "encode_continuation", None)
        if continuing and self.continues(chat):
            return self._check_known(continuing(text))
        own = self.tokenizer.encode_output if isinstance(self.tokenizer, PythonTokenizer) else None
        ids = own(text) if own else self.tokenizer.encode(text, bare=True)
        if self.has_encoder and whole:
            around, before = self.tokenizer.encode(""), wrapping(self.tokenizer)[0]
            ids = self.languages.target([*around[:before], *ids, *around[before:]], self.options)
        return self._check_known(ids)

    def encode_prefix(self, options: Options) -> list[int]:
        """The ids that the output must begin with."""
        prefix = options.prefix
        if prefix is None or (hasattr(prefix, "__len__") and len(prefix) == 0):
            return []
        with locating("prefix"):
            ids = self.encode_answer(prefix, chat=options.chat)
        if self.has_encoder and (isinstance(prefix, str) or options.target_language):
            first = self.languages.first_tokens(options)  # The prefix must not take their place.
            ids = ids if ids[: len(first)] == first else [*first, *ids]
        check_prefix(ids, options)
        return ids

    def encode_all(self, prompts: Sequence[Prompt]) -> Spool[EncodedPrompt]:
        if isinstance(prompts, str | bytes | dict | set) or not hasattr(prompts, "__len__"):
            raise InputError(f"prompts must be a list of strings, not {type(prompts).__name__}")
        return self.encode_each(
            (prompt, f"prompts[{index}]" if len(prompts) > 1 else None)
            for index, prompt in enumerate(prompts)
        )

    def encode_each(self, prompts: Iterable[tuple[Prompt, str | None]]) -> Spool[EncodedPrompt]:
        """Each prompt comes with its place, for an error's message."""

        def encode(prompt: Prompt, place: str | None) -> EncodedPrompt:
            with locating(place):
                return self.encode(prompt)

        encoded = Spool(itertools.starmap(encode, prompts))
        if (limit := self.options.truncate_to) and (count := sum(i.truncated > 0 for i in encoded)):
            log.warning("%d of %d prompts were cut to %d tokens", count, len(encoded), limit)
        warn_of_unknown_characters("prompts", (each.unknown_characters for each in encoded))
        return encoded

    @functools.cached_property
    def _unknown_in_prefix(self) -> str:
        """The model reads a forced prefix too, and these would be missing from the answer."""
        if not isinstance(prefix := self.options.prefix, str) or not prefix:
            return ""
        return self.spelling.unknown_characters(prefix, self.encode_prefix(self.options))

    def _text_of(self, prompt: Any) -> str:
        if isinstance(prompt, str):
            prompt = self.options.prompt_prefix + prompt
        if self.template is not None:
            tools = self.options.offered_tools
            prompt = self.template.render(prompt, tools, self.options.chat_template_kwargs)
        elif not isinstance(prompt, str):
            raise InputError("a list of messages needs chat=True")
        check_text(prompt)
        return str(prompt)

    def _truncate(self, ids: list[int], limit: int, is_text: bool) -> list[int]:
        if self.template:
            raise InputError(f"a chat of {len(ids)} tokens cannot be cut; shorten its messages")
        if not is_text:  # Only the last token of an encoder's input is known to be special.
            return truncate(ids, limit, 0, int(self.has_encoder), from_left=False)
        from_left = settings_of(self.tokenizer).get("truncation_side") == "left"
        return truncate(ids, limit, *wrapping(self.tokenizer), from_left)

    def _check_known(self, ids: list[int]) -> list[int]:
        """A tokenizer may have been given tokens that its model never got."""
        if (highest := max(ids, default=0)) >= self.vocab_size:
            raise InputError(
                f"the text has the token {self.tokenizer.vocabulary().get(highest)!r}, whose id "
                f"{highest} is past the model's vocabulary of {self.vocab_size}; leave it out"
            )
        return ids

    def _check_ids(self, prompt: Any) -> list[int]:
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple):
            raise InputError(f"a prompt is a string or a list of ids, not {type(prompt).__name__}")
        if not ids:
            raise InputError("the prompt is empty; give some ids")
        for id_ in ids:
            is_whole = isinstance(id_, numbers.Integral) and not isinstance(id_, bool)
            if not is_whole or not 0 <= id_ < self.vocab_size:
                raise InputError(
                    f"a prompt's ids must be whole numbers below {self.vocab_size}, "
                    f"but this one has {id_!r:.40}"
                )
        return list(map(int, ids))


def warn_of_unknown_characters(texts: str, unknown: Iterable[str]) -> None:
    """One warning for all. `unknown` has each text's characters, and `texts` says what they are."""
    characters: dict[str, None] = {}
    count = 0
    for own in filter(None, unknown):
        characters |= dict.fromkeys(own)
        count += 1
    if count:
        log.warning(
            "The model cannot read some characters in %d of the %s: %s",
            *(count, texts, _listed("".join(characters))),
        )


def _listed(characters: str) -> str:
    more = len(characters) - MOST_NAMED_CHARACTERS
    named = " ".join(map(repr, characters[:MOST_NAMED_CHARACTERS]))
    return f"{named} and {more} more" if more > 0 else named


def check_text(text: str) -> None:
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
