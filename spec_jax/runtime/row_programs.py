"""The programs that bring rows into a batch: they prefill prompts, and make and copy states."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from spec_jax.core import beams, loop
from spec_jax.core.protocols import Block, Precomputed, Prefill, Settings, Tokens
from spec_jax.hardware.backend import RowCopies
from spec_jax.hardware.mesh import put
from spec_jax.runtime import audio
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import PartsVariant
from spec_jax.runtime.programs import Program, laid_out, result_shapes
from spec_jax.runtime.requests import Prompt

State = loop.State | beams.BeamState


class StateShape(NamedTuple):
    """All that the arrays of a batch's state depend on."""

    parts: PartsVariant
    rows: int
    prompt: int  # The room for each row's prompt.
    capacity: int  # And for its output.
    drafting: bool  # Whether it has the drafter's state.

    def abstract(self, engine: Engine) -> Any:
        """The state, with a ShapeDtypeStruct for each array."""
        if not engine.supports_refill:
            return result_shapes(engine, PrefillPrompts(self))
        # Every array has the rows as its first axis, so one trace serves all batch sizes.
        row = result_shapes(engine, PrefillPrompts(self._replace(rows=engine.data_shares)))
        sized = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.rows, *x.shape[1:]), x.dtype), row
        )
        return laid_out(sized, engine)

    def padded(self, engine: Engine, prompts: Sequence[Prompt] = ()) -> Tokens:
        """The prompts as arrays of this shape. Any other row gets one token."""
        ids, lengths = np.zeros((self.rows, self.prompt), np.int32), np.ones(self.rows, np.int32)
        for row, prompt in enumerate(prompts):
            ids[row, : len(prompt)], lengths[row] = prompt.ids, len(prompt)
        return Tokens(by_row(ids, engine), by_row(lengths, engine))

    def __str__(self) -> str:
        beams = f" of {self.parts.beams} beams" * (self.parts.beams > 1)
        return f"{self.rows} row{'s' * (self.rows > 1)}{beams}"


def by_row(array: np.ndarray, engine: Engine) -> Array:
    """Puts an array whose first axis is the batch on the devices."""
    return put(array, engine.mesh, "data")


@dataclasses.dataclass(frozen=True)
class PrefillPrompts(Program):
    """`loop.start` or `beams.start`. It takes a list of `Precomputed`, and the padded prompts.

    For a model that takes audio, the list has each row's encoder outputs. For another it is empty,
    unless this `resumes`: it then has one entry, from the prefix cache or from `PrefillChunk`.
    """

    state: StateShape
    resumes: bool = False

    def function(self, engine: Engine) -> Callable[..., State]:
        def prefill(parts: Any, precomputed: list[Precomputed], prompts: Tokens) -> State:
            parts, capacity = self.state.parts.apply(parts), self.state.capacity
            if isinstance(parts, beams.BeamParts):
                return beams.start(parts, prompts, capacity, _joined(precomputed))
            if not self.state.drafting:
                parts = loop.Parts(parts.target)
            # The limits, the end tokens and the seeds play no part until the loop runs.
            settings, most = Settings(1, -1), self.state.parts.most_guesses
            state = loop.start(parts, prompts, settings, capacity, _joined(precomputed), most)
            return state._replace(keys=None)

        return prefill

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        precomputed = _encoder_outputs(engine, self.state)
        if self.resumes:
            cache = self.state.abstract(engine).cache
            precomputed = [Precomputed(getattr(cache, "cross_attention", cache))]
        return precomputed, self.state.padded(engine)

    def donates(self, engine: Engine) -> bool:
        # An encoder's outputs may be the prefix cache's own arrays.
        return self.resumes and not (engine.config and engine.config.has_encoder)

    def __str__(self) -> str:
        return f"prompts of up to {self.state.prompt} tokens"


@dataclasses.dataclass(frozen=True)
class PrefillChunk(Program):
    """Adds `size` tokens of each prompt to a decoder-only target's cache, short of the last one.

    It takes the cache, the padded prompts and the first of those tokens' places.
    """

    state: StateShape
    size: int

    def function(self, engine: Engine) -> Callable[..., Any]:
        def prefill_chunk(parts: loop.Parts, cache: Any, prompts: Tokens, start: Array) -> Any:
            starts = jnp.full_like(prompts.lengths, start)
            tokens, slots = prompts.window(starts, self.size), jax.tree.leaves(cache)[0].shape[2]
            block = Block.chain(tokens, starts, prompts.lengths - 1 - start, slots)
            return parts.target.score(cache, block).cache

        return prefill_chunk

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        return self.state.abstract(engine).cache, self.state.padded(engine), np.int32(0)

    def donates(self, engine: Engine) -> bool:
        return True

    def __str__(self) -> str:
        return f"a chunk of a prompt of up to {self.state.prompt} tokens"


@dataclasses.dataclass(frozen=True)
class SaveChunk(Program):
    """Copies `size` slots of a decoder-only target's first row, as a block for the prefix cache.

    It takes the cache and the first of those slots.
    """

    state: StateShape
    size: int

    def function(self, engine: Engine) -> Callable[..., Array]:
        def save(parts: loop.Parts, cache: Any, start: Array) -> Array:
            rows = (whole[0] for whole in jax.tree.leaves(cache))
            return jnp.stack([lax.dynamic_slice_in_dim(row, start, self.size, 1) for row in rows])

        return save

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        return self.state.abstract(engine).cache, np.int32(0)

    def __str__(self) -> str:
        return "adding a prompt to the prefix cache"


@dataclasses.dataclass(frozen=True)
class RestoreChunk(Program):
    """Writes one of `prefix_cache.in_runs` to a decoder-only target's cache of one row.

    It takes the cache, the run of `size` tokens and its first slot.
    """

    state: StateShape
    size: int

    def function(self, engine: Engine) -> Callable[..., Any]:
        def restore(parts: loop.Parts, cache: Any, run: Array, start: Array) -> Any:
            arrays, structure = jax.tree.flatten(cache)
            pairs = zip(arrays, run[:, None], strict=True)
            return jax.tree.unflatten(
                structure,
                [lax.dynamic_update_slice_in_dim(whole, part, start, 2) for whole, part in pairs],
            )

        return restore

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        arrays = jax.tree.leaves(cache := self.state.abstract(engine).cache)
        _, heads, _, size = arrays[0].shape
        run = jax.ShapeDtypeStruct((len(arrays), heads, self.size, size), arrays[0].dtype)
        return cache, laid_out(run, engine), np.int32(0)

    def donates(self, engine: Engine) -> bool:
        return True

    def __str__(self) -> str:
        return "a prompt from the prefix cache"


@dataclasses.dataclass(frozen=True)
class BlankState(Program):
    """Makes a state whose rows hold nothing yet."""

    state: StateShape

    def function(self, engine: Engine) -> Callable[..., State]:
        shapes, backend = self.state.abstract(engine), engine.backend

        def blank(parts: loop.Parts) -> Any:
            state = backend.blank_rows(shapes)
            # Even a row that is not running writes a block at its last token, so it must have one.
            return state._replace(text=state.text._replace(lengths=state.text.lengths + 1))

        return blank

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        return ()

    def __str__(self) -> str:
        return f"an empty batch of {self.state}"


@dataclasses.dataclass(frozen=True)
class CopyRows(Program):
    """It takes the state to write to, the state to read from, and `RowCopies`."""

    state: StateShape
    source: StateShape

    def function(self, engine: Engine) -> Callable[..., State]:
        backend = engine.backend
        return lambda parts, *arguments: backend.copy_rows(*arguments)

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        return self.state.abstract(engine), self.source.abstract(engine), self.copies([])

    def copies(self, entries: Sequence[tuple[int, int, int]]) -> RowCopies:
        """From a source, a destination and a number of slots for each row."""
        table: Any = np.zeros((self.state.rows, 3), np.int32)
        table[: len(entries)] = np.reshape(entries, (-1, 3))
        return RowCopies._make([*table.T.copy(), np.int32(len(entries))])

    def donates(self, engine: Engine) -> bool:
        return True

    def __str__(self) -> str:
        return f"moving rows into a batch of {self.state}"


@dataclasses.dataclass(frozen=True)
class StartDraft(Program):
    """Gives the drafter a state, for rows that have been decoding without it.

    It takes the batch's state, the list that `PrefillPrompts` takes, the padded prompts, and which
    rows are running.
    """

    state: StateShape  # As it will be, with the drafter's.

    def function(self, engine: Engine) -> Callable[..., State]:
        def start_draft(
            parts: Any,
            state: loop.State,
            precomputed: list[Precomputed],
            prompts: Tokens,
            running: Array,
        ) -> State:
            parts = self.state.parts.apply(parts)
            text = state.text._replace(lengths=jnp.where(running, state.text.lengths, 1))
            so_far = Prefill(text, state.cache, draft_precomputed=_joined(precomputed).draft)
            room = loop.room_for(parts, self.state.capacity, self.state.parts.most_guesses)
            return state._replace(draft_state=parts.drafter.init(prompts, so_far, room))

        return start_draft

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        before = self.state._replace(drafting=False).abstract(engine)
        running = by_row(np.zeros(self.state.rows, bool), engine)
        return before, _encoder_outputs(engine, self.state), self.state.padded(engine), running

    def donates(self, engine: Engine) -> bool:
        return True

    def __str__(self) -> str:
        return f"starting the draft in a batch of {self.state}"


def _encoder_outputs(engine: Engine, state: StateShape) -> list[Precomputed]:
    if not engine.audio_positions:
        return []
    return [audio.abstract_outputs(engine, state.drafting)] * state.rows


def _joined(pieces: list[Precomputed]) -> Precomputed:
    if len(pieces) <= 1:
        return pieces[0] if pieces else Precomputed()
    joined: Precomputed = jax.tree.map(lambda *rows: jnp.concatenate(rows), *pieces)
    return joined
