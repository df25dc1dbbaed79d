"""Prefills prompts for a batch, and holds what a later prefill can start from.

A prompt's work is reused in three ways. Requests with the same prompt share the last pass. A long
prompt is prefilled a chunk at a time, between rounds. And the prefix cache outlasts the session.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spec_jax.core.protocols import Precomputed
from spec_jax.runtime import prefix_cache
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import PartsVariant
from spec_jax.runtime.programs import Program
from spec_jax.runtime.requests import Prompt
from spec_jax.runtime.row_programs import (
    BlankState,
    PrefillChunk,
    PrefillPrompts,
    RestoreChunk,
    SaveChunk,
    StateShape,
)


class Prefilled(NamedTuple):
    """The result of one pass over prompts."""

    shape: StateShape
    state: Any
    rows: dict[Prompt, int]
    cached_tokens: int = 0  # Those of its one prompt that came from the prefix cache.


class _Partial(NamedTuple):
    prompt: Prompt
    tokens: int  # Those that `precomputed` holds.
    precomputed: Any  # For the target's `prefill`. None if it must start from nothing.
    cached_tokens: int = 0


def chunk_size(engine: Engine, width: int) -> int | None:
    """The tokens of a pass, if prompts of this padded width can be prefilled in chunks.

    An encoder's cannot.
    """
    chunk = engine.traits.chunk_tokens
    if engine.config is None or engine.config.has_encoder or not engine.supports_refill:
        return None
    if engine.prefix_cache and engine.traits.caches_whole_rows:
        # A pass must end within the width, so the last may repeat some tokens.
        chunk = min(chunk, max(width // 4, prefix_cache.BLOCK))
    return chunk if width > chunk and width % chunk == 0 else None


def cached_as(engine: Engine, prompt: Prompt, parts: PartsVariant, width: int) -> Prompt:
    """What the prefix cache knows a prompt by, when it is prefilled at this width."""
    if engine.traits.caches_whole_rows:
        return prompt
    # These decide the shapes of the pass, and so its bits.
    return Prompt(prompt.ids, ascii((prompt.cache_key, width, parts[1:])))


def prefill_programs(engine: Engine, shape: StateShape) -> list[Program]:
    """All that a `Prefiller` may run for a pass of this shape."""
    programs: list[Program] = [PrefillPrompts(shape)]
    store, bare = engine.prefix_cache, shape._replace(drafting=False)
    if size := chunk_size(engine, shape.prompt):
        programs += [BlankState(bare), PrefillChunk(bare, size), PrefillPrompts(shape, True)]
        programs += [RestoreChunk(bare, size)] if store else []
        programs += [SaveChunk(bare, size)] if store and not engine.traits.caches_whole_rows else []
    elif store and store.has_encoder:
        programs.append(PrefillPrompts(shape, True))
    return programs


def encoder_outputs(prompts: Sequence[Prompt], shape: StateShape) -> list[Precomputed]:
    """Each row's, for a model that takes audio. A row that is only padding is given another's."""
    if (spare := next((each.audio for each in prompts if each.audio), None)) is None:
        return []
    windows = [each.audio or spare for each in prompts] + [spare] * (shape.rows - len(prompts))
    return [window.outputs(shape.drafting) for window in windows]


class Prefiller:
    """For one batch.

    Attributes:
        last: The latest pass, for as long as a waiting request could share it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.last: Prefilled | None = None
        self._partial: _Partial | None = None

    @property
    def shareable(self) -> Collection[Prompt]:
        return self.last.rows.keys() if self.last else ()

    @property
    def partial(self) -> tuple[Prompt, int] | None:
        """The prompt that is partly prefilled, and how many of its tokens are."""
        return self._partial and self._partial[:2]

    def prefill(self, prompts: Sequence[Prompt], shape: StateShape) -> Prefilled:
        """One pass over whole prompts."""
        inputs = encoder_outputs(prompts, shape), shape.padded(self._engine, prompts)
        state = PrefillPrompts(shape).run(self._engine, *inputs)
        return Prefilled(shape, state, {prompt: row for row, prompt in enumerate(prompts)})

    def resume(self, prompt: Prompt, shape: StateShape, to_end: bool) -> Prefilled | None:
        """Carries on from where this prompt was left, or from the prefix cache.

        Unless `to_end`, it stops after about `Traits.chunk_tokens` tokens, and returns None.
        """
        engine, size = self._engine, chunk_size(self._engine, shape.prompt)
        partial, self._partial = self._partial, None
        if partial is None or partial.prompt != prompt:
            partial = self._from_prefix_cache(prompt, shape, size)
        padded = shape.padded(engine, [prompt])
        end = len(prompt) - 1
        if not to_end:  # The prefix cache may have gained most of it since the plan was made.
            end = min(partial.tokens + engine.traits.chunk_tokens, end)
        while size and partial.tokens < end:
            start = min(partial.tokens, shape.prompt - size)
            program = PrefillChunk(shape._replace(drafting=False), size)
            cache = program.run(engine, partial.precomputed, padded, np.int32(start))
            partial = _Partial(prompt, start + size, cache, min(partial.cached_tokens, start))
        if not to_end:
            self._partial = partial
            return None
        if partial.precomputed is None:
            done = self.prefill([prompt], shape)
        else:
            inputs = [Precomputed(partial.precomputed)], padded
            state = PrefillPrompts(shape, resumes=True).run(engine, *inputs)
            done = Prefilled(shape, state, {prompt: 0}, partial.cached_tokens)
        self._keep_on_device(prompt, done)
        return done

    def keep_only_for(self, prompts: Iterable[Prompt]) -> None:
        """Lets go of what none of these prompts could use."""
        if self.last or self._partial:
            wanted = set(prompts)
            if wanted.isdisjoint(self.shareable):
                self.last = None
            if self._partial and self._partial.prompt not in wanted:
                self._partial = None

    def _keep_on_device(self, prompt: Prompt, done: Prefilled) -> None:
        """Adds it to the prefix cache, unless `Batch` does so with `Traits.caches_whole_rows`."""
        engine, store, shape = self._engine, self._engine.prefix_cache, done.shape
        if store is None or engine.traits.caches_whole_rows:
            return
        text, cache = cached_as(engine, prompt, shape.parts, shape.prompt), done.state.cache
        if store.has_encoder:  # Nothing writes to a prefill's state, so it needs no copy.
            store.add(text, lambda _: cache.cross_attention)
        elif size := chunk_size(engine, shape.prompt):
            save = SaveChunk(shape._replace(drafting=False), size)
            store.add(text, lambda index: save.run(engine, cache, np.int32(index * size)))

    def _from_prefix_cache(self, prompt: Prompt, shape: StateShape, size: int | None) -> _Partial:
        engine, store = self._engine, self._engine.prefix_cache
        count, found = (
            store.find(cached_as(engine, prompt, shape.parts, shape.prompt)) if store else (0, [])
        )
        if size is None:
            if not (store and store.has_encoder and found):
                return _Partial(prompt, 0, None)
            (cross_attention,) = found
            if engine.traits.caches_whole_rows:
                cross_attention = prefix_cache.padded_encoding(cross_attention, shape.prompt)
            return _Partial(prompt, count, cross_attention, count)
        bare = shape._replace(drafting=False)
        cache = BlankState(bare).run(engine).cache
        for start, run in prefix_cache.in_runs(found, size) if found else ():
            cache = RestoreChunk(bare, size).run(engine, cache, run, np.int32(start))
        return _Partial(prompt, count, cache, count)
