"""What a batch runs on the device. Each function here is compiled by `programs.program`."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from spec_jax.core import beams, loop, optional
from spec_jax.core.protocols import Block, Prefill, Settings, Tokens
from spec_jax.core.trees import gather
from spec_jax.drafters.known_text import KnownTextState, WithKnownText
from spec_jax.hardware.backend import UninitializedKeyValues
from spec_jax.hardware.kernel.calls import allocate
from spec_jax.runtime import audio
from spec_jax.runtime.requests import Update

log = logging.getLogger(__name__)

SLOTS_AT_ONCE = 128
RANDOM_BITS = "threefry2x32"  # Named, so that a seed's text does not depend on JAX's settings.


class _WithCache(struct.PyTreeNode):
    """A model that has read the prompts already. The compiler drops the reading that it skips."""

    model: Any
    cache: Any

    @property
    def vocab_size(self) -> int:
        return int(self.model.vocab_size)

    @property
    def block_width(self) -> Any:
        return optional.block_width(self.model)

    def prefill(self, prompts: Tokens, room: int) -> Any:
        return self.model.prefill(prompts, room)._replace(cache=self.cache)


def prefill(
    parts: Any,
    prompts: Tokens,
    capacity: int,
    with_draft: bool,
    cache: Any = None,
    heard: Sequence[audio.Memories] = (),
) -> Any:
    """`loop.start` or `beams.start`.

    Args:
        parts: `Parts` or `BeamParts`.
        prompts: Their ids.
        capacity: The room for each row's output.
        with_draft: Without the draft's state, the compiler drops the draft's reading too.
        cache: The target's, if `read_chunk` has filled it with these prompts.
        heard: Each row's audio, for models that take it.
    """
    parts = audio.hearing(parts, heard)
    if cache is not None:
        parts = parts._replace(target=_WithCache(parts.target, cache))
    if isinstance(parts, beams.BeamParts):
        return beams.start(parts, prompts, capacity)
    # The limits, the end tokens and the seeds play no part until `advance`.
    key = jax.random.key(0, impl=RANDOM_BITS)
    state = loop.start(parts, prompts, Settings(1, end_tokens=-1, key=key), capacity)
    return state if with_draft else state._replace(draft_state=None)


def read_chunk(model: Any, cache: Any, prompts: Tokens, start: Array, size: int) -> Any:
    """Adds `size` tokens of each prompt to a decoder-only model's cache, short of the last one."""
    starts, slots = jnp.full_like(prompts.lengths, start), jax.tree.leaves(cache)[0].shape[2]
    block = Block.chain(prompts.window(starts, size), starts, prompts.lengths - 1 - start, slots)
    return model.score(cache, block).cache


def restore(cache: Any, run: Array, start: Array) -> Any:
    """Writes one of `prefix_cache.in_runs` to a decoder-only model's cache of one row."""
    arrays, structure = jax.tree.flatten(cache.own)
    pairs = zip(arrays, run[:, None], strict=True)
    written = (lax.dynamic_update_slice_in_dim(whole, part, start, 2) for whole, part in pairs)
    return cache._replace(own=jax.tree.unflatten(structure, written))


def blank(leaves: tuple[jax.ShapeDtypeStruct, ...], structure: Any) -> loop.State:
    """A state with these shapes, whose rows hold nothing yet."""

    def make(like: Any) -> Any:
        if _is_uninitialized(like):
            return like._make(allocate([part.shape for part in like]))
        return jnp.zeros(like.shape, like.dtype)

    state: loop.State = jax.tree.map(make, structure.unflatten(leaves), is_leaf=_is_uninitialized)
    # Even a row that is not running writes a block at its last token, so it must have one.
    return state._replace(text=state.text._replace(lengths=jnp.ones_like(state.text.lengths)))


def insert(state: Any, new: Any, copies: Int[Array, "rows 3"], count: Array) -> Any:
    """Makes the first `count` of the `copies`. The arrays of `new` may be narrower.

    Each copy is a row of `new`, a row of `state`, and how many slots of its caches are in use.
    """

    def insert_row(index: Array, state: Any) -> Any:
        source, row, used = copies[index]

        def write_padded(whole: Any, part: Any) -> Any:
            if _is_uninitialized(whole):
                return whole
            own = lax.dynamic_slice_in_dim(part, source, 1)
            if own.shape[1:] != whole.shape[1:]:  # Clears what the last request left.
                sizes = zip(whole.shape[1:], own.shape[1:], strict=True)
                own = jnp.pad(own, [(0, 0), *((0, size - taken) for size, taken in sizes)])
            return lax.dynamic_update_slice_in_dim(whole, own, row, 0)

        def write_slots(step: Array, state: Any) -> Any:
            def write(whole: Array, part: Array) -> Array:
                _, heads, slots, size = part.shape
                width, zero = min(slots, SLOTS_AT_ONCE), jnp.zeros_like(row)
                start = jnp.minimum(step * SLOTS_AT_ONCE, slots - width).astype(row.dtype)
                own = lax.dynamic_slice(part, (source, zero, start, zero), (1, heads, width, size))
                return lax.dynamic_update_slice(whole, own, (row, zero, start, zero))

            def in_caches(whole: Any, part: Any) -> Any:
                return jax.tree.map(write, whole, part) if _is_uninitialized(whole) else whole

            return jax.tree.map(in_caches, state, new, is_leaf=_is_uninitialized)

        state = jax.tree.map(write_padded, state, new, is_leaf=_is_uninitialized)
        # A slot of the kernel's caches takes no memory until it is written, so few are copied.
        return lax.fori_loop(0, -(-used // SLOTS_AT_ONCE), write_slots, state)

    return lax.fori_loop(0, count, insert_row, state)


def start_draft(
    parts: loop.Parts,
    state: loop.State,
    prompts: Tokens,
    running: Bool[Array, " batch"],
    heard: Sequence[audio.Memories],
) -> Any:
    """The drafter's state for rows that have been decoding without it."""
    text = state.text._replace(lengths=jnp.where(running, state.text.lengths, 1))
    room = loop.room_for(parts, state.output.tokens.shape[1])
    return audio.hearing(parts, heard).drafter.init(prompts, Prefill(text, state.cache), room)


class UpdateSizes(NamedTuple):
    rounds: int  # The most that one call of `advance` runs.
    top_logprobs: int = 0
    rejected: bool = False  # Whether the rejected guesses are recorded.


def advance(
    parts: loop.Parts,
    state: loop.State,
    settings: Settings,
    seeds: UInt32[Array, "batch 2"],
    sample_ids: UInt32[Array, " batch"],
    running: Bool[Array, " batch"],
    sizes: UpdateSizes,
    rounds: Array,
    min_running: Array,
) -> tuple[loop.State, loop.Output]:
    """`loop.advance` on the `running` rows. The second result holds only their new tokens."""
    before = state.output
    log.info("Compiling for a batch of %d, with γ = %d", len(running), parts.drafter.gamma)
    status = jnp.where(running, before.status, loop.Status.LENGTH.value)
    # The keys are made here and not by `prefill`, so that samples can share a prompt's reading.
    keys = jax.random.wrap_key_data(seeds, impl=RANDOM_BITS)
    keys = jax.vmap(jax.random.fold_in)(keys, sample_ids)
    state = state._replace(keys=keys, output=before._replace(status=status))
    # These last only for this call, so that any batch can take them up and drop them again.
    if sizes.top_logprobs:
        entries = jnp.zeros((*before.tokens.shape, sizes.top_logprobs), jnp.int32)
        likeliest = loop.Likeliest(entries, entries.astype(jnp.float32))
        state = state._replace(output=state.output._replace(likeliest=likeliest))
    if sizes.rejected:
        state = state._replace(output=state.output._replace(rejected=jnp.zeros_like(before.tokens)))
    if isinstance(parts.drafter, WithKnownText):
        state = state._replace(draft_state=KnownTextState(state.draft_state, before.lengths))
    state = loop.advance(parts, state, settings, rounds, min_running)
    if isinstance(parts.drafter, WithKnownText):
        state = state._replace(draft_state=state.draft_state.drafter)

    after = state.output
    most_tokens = min(sizes.rounds * (parts.drafter.gamma + 1), after.tokens.shape[1])
    places = (before.lengths[:, None] + jnp.arange(most_tokens)).clip(max=after.tokens.shape[1] - 1)
    gained = jax.tree.map(lambda each: gather(each, places) if each.ndim > 1 else each, after)
    state = state._replace(output=after._replace(likeliest=None, rejected=None))
    return state, gained._replace(lengths=after.lengths - before.lengths)


def update_of(handle: int, output: loop.Output, row: int, top_logprobs: int) -> Update:
    """From the second result of `advance`, on the host."""
    new, status = slice(output.lengths[row]), loop.Status(int(output.status[row]))
    lists = (each[row, new].tolist() for each in (output.tokens, output.logprobs, output.sources))
    tokens, logprobs, sources = lists
    counts = int(output.rounds[row]), int(output.drafted[row])
    top = []
    if top_logprobs and output.likeliest:
        places = (each[row, new, :top_logprobs].tolist() for each in output.likeliest)
        top = [
            {token: value for token, value in zip(*place, strict=True) if value > -math.inf}
            for place in zip(*places, strict=True)
        ]
    rejected = () if output.rejected is None else output.rejected[row, new].tolist()
    return Update(handle, tokens, logprobs, sources, status, *counts, None, top, rejected)


def _is_uninitialized(node: object) -> bool:
    return isinstance(node, UninitializedKeyValues)
