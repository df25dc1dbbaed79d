"""From the options of a batch's requests to the arrays that its loop takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from spec_jax.core import controls
from spec_jax.core.protocols import LogitsProcessor, Settings, Tokens
from spec_jax.core.sampling import Sampler, Stages
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.logits_functions import LogitsFunction
from spec_jax.runtime.options import TOKEN_LISTS, RowOptions
from spec_jax.runtime.requests import FIXED_END_TOKENS, FIXED_NGRAM, Request, TableSizes
from spec_jax.runtime.shapes import Shape, bucket


def settings_for(
    engine: Engine,
    rows: Sequence[Request],
    first: Request,
    end_tokens: Sequence[int],
    shape: Shape,
    fixed_sizes: TableSizes | None,
    text: Tokens,
) -> Settings:
    """The types are fixed, so that 1 and 1.0 share a program.

    Args:
        engine: The models.
        rows: The request in each row, padding included.
        first: A running request, for the options that all the rows share.
        end_tokens: The session's.
        shape: The batch's.
        fixed_sizes: If they are given, the settings have one form whatever the rows ask for. On an
            accelerator they have two, of which one is for plain greedy rows.
        text: The batch's, for its shape.
    """
    options, fixed_length = [row.options for row in rows], engine.fixed_rounds
    columns: Any = first.options.sampling
    if engine.supports_refill:  # Otherwise all the rows share one sampler.
        columns = zip(*(each.sampling for each in options), strict=True)
    temperature, top_k, top_p = map(np.array, columns, (np.float32, np.int32, np.float32))
    sampler = Sampler(temperature, top_k, top_p)
    sampler = sampler.specialized() if fixed_length else sampler
    ends = np.array(first.end_tokens or end_tokens, np.int32)
    if fixed_sizes and not shape.beams:  # A search's candidates go by the number of end tokens.
        room = max(FIXED_END_TOKENS, len(end_tokens))
        ends = np.pad(ends, (0, room - len(ends)), constant_values=-1)

    own: list[LogitsProcessor] = []
    if first.options.logits_fn is not None:
        own = [LogitsFunction.of(first.options.logits_fn, text, engine.parts.target.vocab_size)]
    used = any(row.has_builtin_processors for row in rows)
    processors = tuple(own)
    if used or (fixed_sizes and (not fixed_length or temperature.any())):
        longest = max(each.no_repeat_ngram_size for each in options)
        bound = (FIXED_NGRAM if fixed_sizes else bucket(longest, 4)) if fixed_length else None
        sizes = fixed_sizes or TableSizes.needed_by(options).rounded_up()
        # A forced prefix has the last word, even over the caller's own function.
        processors = (*_builtin(rows, ends, bound, sizes), *own, _prefixes(rows, shape.capacity))
        if fixed_sizes and fixed_length:
            sampler = dataclasses.replace(sampler, stages=Stages(True, True, True))
        elif fixed_sizes:
            processors = (controls.WhenUsed(np.bool_(used), processors),)
    limits = np.array([each.max_new_tokens for each in options], np.int32)
    return Settings(limits, ends, sampler, controls=processors, fixed_length=fixed_length)


def _builtin(
    rows: Sequence[Request], end_tokens: np.ndarray, ngram_bound: int | None, sizes: TableSizes
) -> list[LogitsProcessor]:
    """In transformers' order. At a row's defaults they leave its logits as they are."""
    options = [row.options for row in rows]
    ngrams = np.array([o.no_repeat_ngram_size for o in options], np.int32)
    return [
        controls.RepetitionPenalty(np.array([o.repetition_penalty for o in options], np.float32)),
        controls.NoRepeatedNgrams(ngrams, ngram_bound),
        *([_bad_words(options, end_tokens, sizes)] if sizes.bad_words else []),
        controls.MinimumLength(np.array([o.min_new_tokens for o in options], np.int32), end_tokens),
        *([_token_lists(rows, sizes.listed_tokens)] if sizes.listed_tokens else []),
    ]


def _prefixes(rows: Sequence[Request], capacity: int) -> LogitsProcessor:
    forced = np.full((len(rows), capacity), -1, np.int32)
    for tokens, row in zip(forced, rows, strict=True):
        tokens[: len(row.prefix)] = row.prefix
    return controls.ForcedTokens(forced)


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
