"""From the options of a batch's requests to the arrays that its loop takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spec_jax.core import logits_processors
from spec_jax.core.grammar_mask import GrammarMask
from spec_jax.core.loop import NoDraft
from spec_jax.core.protocols import LogitsProcessor, Settings
from spec_jax.core.sampling import Sampler
from spec_jax.drafters.known_text import WithKnownText
from spec_jax.drafters.prediction import Predictions
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.features import Features
from spec_jax.runtime.options import TOKEN_LISTS, RowOptions
from spec_jax.runtime.requests import PADDING, Request, TableSizes
from spec_jax.runtime.row_programs import StateShape


def settings_for(
    engine: Engine,
    features: Features,
    shape: StateShape,
    rows: Sequence[Request],
    end_tokens: Sequence[int],
    logits_fn: LogitsProcessor | None,
) -> Settings:
    """The form of the result follows from the features and the shape alone.

    Args:
        engine: The models.
        features: Those of the loop. They must cover what the rows ask for.
        shape: The batch's.
        rows: The request in each row, padding included.
        end_tokens: The ids that end a row.
        logits_fn: The rows' own processor, if the features have one.
    """
    options = [row.options for row in rows]
    columns: Any = zip(*(each.sampling for each in options), strict=True)
    if not engine.supports_refill:  # Its rows share one sampler, and a free row has the default.
        columns = next((row for row in rows if row is not PADDING), PADDING).options.sampling
    kinds = np.float32, np.int32, np.float32, np.float32
    temperature, top_k, top_p, min_p = map(np.array, columns, kinds)
    ends = _table([end_tokens], features.end_tokens)[0]

    processors: list[LogitsProcessor] = []
    if features.tables:
        processors += _builtin(rows, ends, features.longest_ngram, features.tables)
    if features.timestamps:
        timed: Any = np.array([bool(row.timestamps) for row in rows])
        processors.append(logits_processors.Timestamps(timed, *features.timestamps))
    if features.tables and shape.parts.searches:
        again: Any = np.array([each.renormalize_logits for each in options])
        processors.append(logits_processors.Renormalize(again))
    if logits_fn:
        processors.append(logits_fn)
    if features.prefix:  # It has the last word, even over the caller's own function.
        processors.append(logits_processors.ForcedTokens(_prefixes(rows, shape)))
    if features.skippable:
        used = np.bool_(any(row.has_builtin_processors or row.prefix for row in rows))
        processors = [logits_processors.WhenUsed(used, tuple(processors))]
    if grammar := _grammar(features, shape, rows):
        processors.append(grammar)
    return Settings(
        np.array([each.max_new_tokens for each in options], np.int32),
        ends,
        Sampler(temperature, top_k, top_p, features.stages, min_p),
        controls=tuple(processors),
        ignore_end=np.array([each.ignore_eos for each in options]),
        score_forced=True,
        fixed_length=engine.traits.static_loops,
    )


def known_text_for(
    engine: Engine, features: Features, shape: StateShape, rows: Sequence[Request]
) -> WithKnownText | None:
    """The loop puts its own drafter inside the result. The arguments are as for `settings_for`."""
    if not features.known_text:
        return None
    predictions = None
    if features.prediction:
        texts = [row.prediction.ids if row.prediction else () for row in rows]
        no_starts = np.zeros(engine.parts.target.vocab_size, bool)
        starts = next((row.prediction.word_starts for row in rows if row.prediction), no_starts)
        predictions = Predictions(_table(texts, features.prediction), starts)
    grammar = _grammar(features, shape, rows)
    return WithKnownText(NoDraft(), _prefixes(rows, shape), predictions, grammar)


def _grammar(features: Features, shape: StateShape, rows: Sequence[Request]) -> GrammarMask | None:
    matchers = [row.matcher for row in rows]
    return GrammarMask.of(matchers, shape.capacity) if features.grammar else None


def _builtin(
    rows: Sequence[Request], end_tokens: np.ndarray, ngram_bound: int | None, sizes: TableSizes
) -> list[LogitsProcessor]:
    """In transformers' order. At a row's defaults they leave its logits as they are."""
    options = [row.options for row in rows]

    def column(name: str, dtype: type = np.float32) -> Any:
        return np.array([getattr(each, name) for each in options], dtype)

    return [
        *([_logit_bias(options, sizes.biased_tokens)] if sizes.biased_tokens else []),
        logits_processors.RepetitionPenalty(column("repetition_penalty")),
        logits_processors.CountPenalties(column("frequency_penalty"), column("presence_penalty")),
        logits_processors.NoRepeatedNgrams(column("no_repeat_ngram_size", np.int32), ngram_bound),
        *([_bad_words(options, end_tokens, sizes)] if sizes.bad_words else []),
        logits_processors.MinimumLength(column("min_new_tokens", np.int32), end_tokens),
        *([_token_lists(rows, sizes.listed_tokens)] if sizes.listed_tokens else []),
    ]


def _table(rows: Sequence[Sequence[float]], size: int, dtype: type = np.int32) -> Any:
    """Padded at the end: ids with -1, and floats with 0."""
    table: Any = np.full((len(rows), size), -1 if dtype is np.int32 else 0, dtype)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table


def _prefixes(rows: Sequence[Request], shape: StateShape) -> Any:
    return _table([row.prefix for row in rows], shape.capacity)


def _logit_bias(rows: Sequence[RowOptions], size: int) -> LogitsProcessor:
    biases = [row.logit_bias or {} for row in rows]
    values = _table([list(each.values()) for each in biases], size, np.float32)
    return logits_processors.LogitBias(_table(list(map(list, biases)), size), values)


def _bad_words(
    rows: Sequence[RowOptions], end_tokens: np.ndarray, sizes: TableSizes
) -> LogitsProcessor:
    table = np.full((len(rows), sizes.bad_words, sizes.bad_word_length), -1, np.int32)
    for own, row in zip(table, rows, strict=True):
        for entry, word in zip(own, row.bad_words_ids or (), strict=False):
            # As in transformers, an end token by itself is no bad word.
            if len(word) > 1 or word[0] not in end_tokens:
                entry[-len(word) :] = word
    return logits_processors.BadWords(table)


def _token_lists(rows: Sequence[Request], size: int) -> LogitsProcessor:
    tables = [_table([row.options.token_list(name) for row in rows], size) for name in TOKEN_LISTS]
    counts: Any = np.array([(len(r.prefix), r.options.max_new_tokens) for r in rows], np.int32)
    return logits_processors.TokenLists(*tables, *counts.T)
