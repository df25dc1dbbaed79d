"""From the options of a batch's requests to the arrays that its loop takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spec_jax.core import logits_processors as controls
from spec_jax.core.grammar_mask import GrammarMask
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import LogitsProcessor, Settings, Tokens
from spec_jax.core.sampling import Sampler, Stages
from spec_jax.drafters.known_text import WithKnownText
from spec_jax.drafters.prediction import Predictions
from spec_jax.limits import MAX_TOP_LOGPROBS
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
        fixed_sizes: If they are given, the settings have two forms whatever the rows ask for: with
            and without what `extras_for` adds. An accelerator has a third, for plain greedy rows.
        text: The batch's, for its shape.
    """
    options, fixed_length = [row.options for row in rows], engine.fixed_rounds
    columns: Any = first.options.sampling
    if engine.supports_refill:  # Otherwise all the rows share one sampler.
        columns = zip(*(each.sampling for each in options), strict=True)
    kinds = np.float32, np.int32, np.float32, np.float32
    temperature, top_k, top_p, min_p = map(np.array, columns, kinds)
    sampler = Sampler(temperature, top_k, top_p, min_p=min_p)
    samples = any(each.temperature for each in options)
    # A CPU could skip the sampling at run time, but tracing it takes longer than a short answer.
    if fixed_length or not (samples or fixed_sizes):
        sampler = sampler.specialized()
    ends = np.array(first.end_tokens or end_tokens, np.int32)
    if fixed_sizes and not shape.beams:  # A search's candidates go by the number of end tokens.
        room = max(FIXED_END_TOKENS, len(end_tokens))
        ends = np.pad(ends, (0, room - len(ends)), constant_values=-1)

    own: list[LogitsProcessor] = []
    if first.options.logits_fn is not None:
        own = [LogitsFunction.of(first.options.logits_fn, text, engine.parts.target.vocab_size)]
    builtin = any(row.has_builtin_processors for row in rows)
    forced, grammar = any(row.prefix for row in rows), _grammar(rows, shape, fixed_sizes)
    used = np.bool_(builtin or forced)
    if fixed_sizes and (used or grammar or samples or not fixed_length):
        builtin = forced = True
        if fixed_length:
            sampler = sampler.replace(stages=Stages(True, True, True))
    processors: list[LogitsProcessor] = []
    if builtin:
        longest = max(each.no_repeat_ngram_size for each in options)
        bound = (FIXED_NGRAM if fixed_sizes else bucket(longest, 4)) if fixed_length else None
        sizes = fixed_sizes or TableSizes.needed_by(options).rounded_up()
        processors += _builtin(rows, ends, bound, sizes)
        if engine.timestamp_ids:
            timed: Any = np.array([row.timestamps for row in rows])
            processors.append(controls.Timestamps(timed, *engine.timestamp_ids))
        if shape.beams:
            again: Any = np.array([each.renormalize_logits for each in options])
            processors.append(controls.Renormalize(again))
    # A forced prefix has the last word, even over the caller's own function.
    processors += [*own, *[controls.ForcedTokens(_prefixes(rows, shape))] * forced]
    if fixed_sizes and not fixed_length:
        processors = [controls.WhenUsed(used, tuple(processors))]
    return Settings(
        np.array([each.max_new_tokens for each in options], np.int32),
        ends,
        sampler,
        controls=(*processors, grammar) if grammar else tuple(processors),
        ignore_end=np.array([each.ignore_eos for each in options]),
        score_forced=True,
        fixed_length=fixed_length,
    )


class Extras(NamedTuple):
    """What only some programs have, since it costs time in every round."""

    drafter: WithKnownText | None
    top_logprobs: int  # How many of the likeliest tokens are recorded.


def extras_for(
    parts: Parts, rows: Sequence[Request], shape: Shape, fixed_sizes: TableSizes | None
) -> Extras:
    """The arguments are as for `settings_for`. A server's program has all the extras, or none."""
    has_all = _has_all_extras(rows, shape, fixed_sizes)
    top = MAX_TOP_LOGPROBS * (has_all or any(row.options.top_logprobs for row in rows))
    if not (has_all or any(row.has_known_text for row in rows)):
        return Extras(None, top)
    given = [row.prediction for row in rows if row.prediction]
    predictions = None
    if given or has_all:
        size = bucket(max((len(each.ids) for each in given), default=0), shape.capacity)
        texts = _table([row.prediction.ids if row.prediction else () for row in rows], size)
        starts = given[0].word_starts if given else np.zeros(parts.target.vocab_size, bool)
        predictions = Predictions(texts, starts)
    grammar = _grammar(rows, shape, fixed_sizes)
    return Extras(WithKnownText(parts.drafter, _prefixes(rows, shape), predictions, grammar), top)


def _has_all_extras(rows: Sequence[Request], shape: Shape, fixed_sizes: TableSizes | None) -> bool:
    needs_any = any(row.has_known_text or row.options.top_logprobs for row in rows)
    return needs_any and fixed_sizes is not None and not shape.beams


def _grammar(
    rows: Sequence[Request], shape: Shape, fixed_sizes: TableSizes | None
) -> GrammarMask | None:
    matchers = [row.matcher for row in rows]
    is_wanted = any(matchers) or _has_all_extras(rows, shape, fixed_sizes)
    return GrammarMask.of(matchers, shape.capacity) if is_wanted else None


def _builtin(
    rows: Sequence[Request], end_tokens: np.ndarray, ngram_bound: int | None, sizes: TableSizes
) -> list[LogitsProcessor]:
    """In transformers' order. At a row's defaults they leave its logits as they are."""
    options = [row.options for row in rows]

    def column(name: str, dtype: type = np.float32) -> Any:
        return np.array([getattr(each, name) for each in options], dtype)

    return [
        *([_logit_bias(options, sizes.biased_tokens)] if sizes.biased_tokens else []),
        controls.RepetitionPenalty(column("repetition_penalty")),
        controls.CountPenalties(column("frequency_penalty"), column("presence_penalty")),
        controls.NoRepeatedNgrams(column("no_repeat_ngram_size", np.int32), ngram_bound),
        *([_bad_words(options, end_tokens, sizes)] if sizes.bad_words else []),
        controls.MinimumLength(column("min_new_tokens", np.int32), end_tokens),
        *([_token_lists(rows, sizes.listed_tokens)] if sizes.listed_tokens else []),
    ]


def _table(rows: Sequence[Sequence[float]], size: int, dtype: type = np.int32) -> Any:
    """Padded at the end: ids with -1, and floats with 0."""
    table: Any = np.full((len(rows), size), -1 if dtype is np.int32 else 0, dtype)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table


def _prefixes(rows: Sequence[Request], shape: Shape) -> Any:
    return _table([row.prefix for row in rows], shape.capacity)


def _logit_bias(rows: Sequence[RowOptions], size: int) -> LogitsProcessor:
    biases = [row.logit_bias or {} for row in rows]
    values = _table([list(each.values()) for each in biases], size, np.float32)
    return controls.LogitBias(_table(list(map(list, biases)), size), values)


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
    tables = [_table([row.options.token_list(name) for row in rows], size) for name in TOKEN_LISTS]
    counts: Any = np.array([(len(r.prefix), r.options.max_new_tokens) for r in rows], np.int32)
    return controls.TokenLists(*tables, *counts.T)
