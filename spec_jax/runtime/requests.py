"""What a session is given for each prompt, and what it gives back."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spec_jax.core import controls
from spec_jax.core.loop import Status
from spec_jax.core.protocols import LogitsProcessor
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


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt to decode. It keeps its own copy of the ids that it is given.

    Attributes:
        ids: The prompt.
        options: Its token limit, sampling and logits processors. No seed means seed 0.
        sample_id: With the seed, all that its random draws depend on.
        prefix: Ids that the output must begin with.
        eager: Report tokens as soon as is cheap, for a caller who shows them or may cancel.
        end_tokens: In place of the session's. Only a `FixedSession` takes them.
    """

    ids: Sequence[int]
    options: RowOptions = dataclasses.field(default_factory=RowOptions)
    sample_id: int = 0
    prefix: Sequence[int] = ()
    eager: bool = False
    end_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.options, RowOptions):
            raise InputError(f"a request's options must be a RowOptions, not {self.options!r:.60}")
        checked_ids("the prompt", self.ids, MAX_PROMPT_TOKENS)
        # `copy` keeps what the tokenizer's own list records of the prompt.
        object.__setattr__(self, "ids", copy.copy(as_list(self.ids)))
        for name, most in ("prefix", MAX_NEW_TOKENS), ("end_tokens", MAX_END_TOKENS):
            ids = as_list(getattr(self, name))
            object.__setattr__(self, name, () if ids == [] else checked_ids(name, ids, most))
        check_whole_number("a sample id", self.sample_id, 0, MAX_SAMPLE_ID)
        check_prefix(self.prefix, self.options)

    @property
    def has_builtin_processors(self) -> bool:
        options = self.options
        used = len(self.prefix), options.min_new_tokens, options.no_repeat_ngram_size
        has_rules = any(getattr(options, name) for name in TOKEN_RULES)
        return any(used) or options.repetition_penalty != 1 or has_rules


class TableSizes(NamedTuple):
    """The room that the built-in processors have in each row. With 0, one is left out."""

    bad_words: int = 0
    bad_word_length: int = 0
    listed_tokens: int = 0  # In each of `TOKEN_LISTS`.

    @classmethod
    def needed_by(cls, rows: Sequence[RowOptions]) -> "TableSizes":
        words = [row.bad_words_ids or () for row in rows]
        return cls(
            max(map(len, words)),
            max((len(word) for each in words for word in each), default=0),
            max(len(row.token_list(name)) for row in rows for name in TOKEN_LISTS),
        )

    def rounded_up(self) -> "TableSizes":
        """To powers of two, so that there are few programs."""
        pairs = zip(self, (16, 4, 16), strict=True)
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


def check_prefix(prefix: Sequence[int], options: RowOptions) -> None:
    if len(prefix) > options.max_new_tokens:
        raise InputError(f"the prefix has {len(prefix)} tokens; raise max_new_tokens above that")


def logits_processors(
    rows: Sequence[Request],
    end_tokens: np.ndarray,
    capacity: int,
    own: LogitsProcessor | None,
    fixed_length: bool = False,
) -> tuple[LogitsProcessor, ...]:
    """Either all the built-in processors or none, so that there are few programs.

    At a row's defaults they leave its logits as they are. `own` is the caller's `logits_fn`.
    """
    custom = () if own is None else (own,)
    if not any(row.has_builtin_processors for row in rows):
        return custom
    bound = bucket(max(row.options.no_repeat_ngram_size for row in rows), 4)
    *first, forced = builtin_processors(rows, end_tokens, capacity, bound if fixed_length else None)
    return (*first, *custom, forced)


def builtin_processors(
    rows: Sequence[Request],
    end_tokens: np.ndarray,
    capacity: int,
    ngram_bound: int | None,
    sizes: TableSizes | None = None,
) -> tuple[LogitsProcessor, ...]:
    """In transformers' order. By default, `sizes` are what these rows need."""
    options = [row.options for row in rows]
    sizes = sizes or TableSizes.needed_by(options).rounded_up()
    forced = np.full((len(rows), capacity), -1, np.int32)
    for tokens, row in zip(forced, rows, strict=True):
        tokens[: len(row.prefix)] = row.prefix
    ngrams = np.array([o.no_repeat_ngram_size for o in options], np.int32)
    return (
        controls.RepetitionPenalty(np.array([o.repetition_penalty for o in options], np.float32)),
        controls.NoRepeatedNgrams(ngrams, ngram_bound),
        *([_bad_words(options, end_tokens, sizes)] if sizes.bad_words else []),
        controls.MinimumLength(np.array([o.min_new_tokens for o in options], np.int32), end_tokens),
        *([_token_lists(rows, sizes.listed_tokens)] if sizes.listed_tokens else []),
        controls.ForcedTokens(forced),
    )


def _bad_words(
    rows: Sequence[RowOptions], end_tokens: np.ndarray, sizes: TableSizes
) -> LogitsProcessor:
    table = np.full((len(rows), sizes.bad_words, sizes.bad_word_length), -1, np.int32)
    for own, row in zip(table, rows, strict=True):
        for entry, word in zip(own, row.bad_words_ids or (), strict=False):
            # As in transformers, an end token by itself is no bad word.
            if len(word) > 1 or word[0] not in end_tokens:
                entry[-len(word) :] = word
    return controls.BadWords(table)


def _token_lists(rows: Sequence[Request], size: int) -> LogitsProcessor:
    tables: Any = np.full((len(TOKEN_LISTS), len(rows), size), -1, np.int32)
    for table, name in zip(tables, TOKEN_LISTS, strict=True):
        for own, row in zip(table, rows, strict=True):
            ids = row.options.token_list(name)
            own[: len(ids)] = ids
    counts: Any = np.array([(len(r.prefix), r.options.max_new_tokens) for r in rows], np.int32)
    return controls.TokenLists(*tables, *counts.T)
