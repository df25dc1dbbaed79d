"""What a session is given for each prompt, and what it gives back."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from spec_jax.core.grammar_mask import Matcher
from spec_jax.core.loop import Status
from spec_jax.core.protocols import Precomputed
from spec_jax.errors import InputError
from spec_jax.limits import (
    MAX_END_TOKENS,
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
    MAX_SAMPLE_ID,
    check_whole_number,
)
from spec_jax.runtime.options import TOKEN_LISTS, TOKEN_RULES, RowOptions, as_list, checked_ids
from spec_jax.runtime.shapes import bucket

PROCESSOR_OPTIONS = (
    *("min_new_tokens", "no_repeat_ngram_size", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "renormalize_logits"),
)


class Prediction(NamedTuple):
    """What an answer will probably resemble."""

    ids: Sequence[int]
    word_starts: np.ndarray  # For each token of the vocabulary, whether it begins a word.


class TimestampIds(NamedTuple):
    """As in `logits_processors.Timestamps`."""

    first: int
    end_token: int
    latest_start: int


class EncoderOutputs(Protocol):
    """What the models' encoders made of an input that is not text, as in `audio.EncodedAudio`."""

    def outputs(self, with_draft: bool) -> Precomputed: ...


@dataclasses.dataclass(frozen=True)
class Prompt:
    """What is prefilled for a request. Requests whose prompts are equal can share the prefill."""

    ids: tuple[int, ...]
    cache_key: str | None = None
    audio: EncoderOutputs | None = None

    def __len__(self) -> int:
        return len(self.ids)


def check_prefix(prefix: Sequence[int], options: RowOptions) -> None:
    if len(prefix) > options.max_new_tokens:
        raise InputError(f"the prefix has {len(prefix)} tokens; raise max_new_tokens above that")


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt to decode. It keeps its own copy of the ids that it is given.

    Attributes:
        ids: The prompt.
        options: Its token limit, sampling and logits processors. No seed means seed 0.
        sample_id: With the seed, all that its random draws depend on.
        prefix: Ids that the output must begin with.
        eager: Report tokens as soon as is cheap, for a caller who shows them or may cancel.
        end_tokens: In place of the session's. Only a server's session takes them.
        prediction: A source of guesses.
        matcher: The grammar that the output must keep to.
        audio: For a model that takes it. `ids` are then the decoder's prompt.
        timestamps: If these are given, the output keeps to Whisper's rules for them.
        start_token: After an encoder, the decoder's first token, in place of the model's own.
    """

    ids: Sequence[int]
    options: RowOptions = dataclasses.field(default_factory=RowOptions)
    sample_id: int = 0
    prefix: Sequence[int] = ()
    eager: bool = False
    end_tokens: tuple[int, ...] = ()
    prediction: Prediction | None = None
    matcher: Matcher | None = None
    audio: EncoderOutputs | None = None
    timestamps: TimestampIds | Literal[False] = False
    start_token: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.options, RowOptions):
            raise InputError(f"a request's options must be a RowOptions, not {self.options!r:.60}")
        checked_ids("the prompt", self.ids, MAX_PROMPT_TOKENS)
        object.__setattr__(self, "ids", list(as_list(self.ids)))
        for name, most in ("prefix", MAX_NEW_TOKENS), ("end_tokens", MAX_END_TOKENS):
            ids = as_list(getattr(self, name))
            object.__setattr__(self, name, () if ids == [] else checked_ids(name, ids, most))
        check_whole_number("a sample id", self.sample_id, 0, MAX_SAMPLE_ID)
        check_prefix(self.prefix, self.options)
        if self.prediction and self.options.beams:
            raise InputError("beam search takes no prediction; leave one of the two out")

    @property
    def prompt(self) -> Prompt:
        return Prompt(tuple(self.ids), self.options.prompt_cache_key, self.audio)

    @property
    def has_builtin_processors(self) -> bool:
        """Apart from a forced prefix and a grammar."""
        used = (getattr(self.options, name) for name in (*PROCESSOR_OPTIONS, *TOKEN_RULES))
        return any(used) or self.options.repetition_penalty != 1 or bool(self.timestamps)

    @property
    def is_scored(self) -> bool:
        """Whether all of its output is forced, so that only the log-probabilities are news."""
        return len(self.prefix) == self.options.max_new_tokens

    @property
    def has_known_text(self) -> bool:
        """Whether it brings guesses of its own; see `drafters.known_text`."""
        return self.is_scored or self.prediction is not None or self.matcher is not None


PADDING = Request([0])  # What a free row is given.


class TableSizes(NamedTuple):
    """The room that the built-in processors have in each row. With 0, one is left out."""

    bad_words: int = 0
    bad_word_length: int = 0
    listed_tokens: int = 0  # In each of `TOKEN_LISTS`.
    biased_tokens: int = 0

    @classmethod
    def needed_by(cls, rows: Sequence[RowOptions]) -> "TableSizes":
        words = [row.bad_words_ids or () for row in rows]
        return cls(
            max(map(len, words)),
            max((len(word) for each in words for word in each), default=0),
            max(len(row.token_list(name)) for row in rows for name in TOKEN_LISTS),
            max(len(row.logit_bias or ()) for row in rows),
        )

    def rounded_up(self) -> "TableSizes":
        """To powers of two, so that there are few programs."""
        pairs = zip(self, (16, 4, 16, 16), strict=True)
        return TableSizes(*(size and bucket(size, least) for size, least in pairs))


class Hypothesis(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    score: float  # With the length penalty.


class Beams(NamedTuple):
    """The result of a beam search."""

    hypotheses: list[Hypothesis]  # Best first. There may be fewer than `num_beams`.
    sources: list[int]  # A `Source` for each step, of which there may be more than tokens.


class Update(NamedTuple):
    """What a request has gained since its last update."""

    handle: int  # As `Session.submit` returned it.
    tokens: list[int]
    logprobs: list[float]
    sources: list[int]  # Each is a `Source`.
    status: Status  # Any but RUNNING makes this the request's last update.
    rounds: int  # These two count from the request's start.
    drafted: int
    # In a beam search's last update, which has the best hypothesis's tokens. Others have none.
    beams: Beams | None = None
    # For each token, the likeliest ones with their log-probabilities, if `top_logprobs` asks.
    top_logprobs: Sequence[dict[int, float]] = ()
    rejected: Sequence[int] = ()  # With `record_rounds`: for each corrected token, the guess.
    cached_tokens: int = 0  # Those of the prompt that the target did not have to prefill.
    alternatives: int = (
        0  # From its start: a tree's accepted guesses that were not its first choice.
    )
