"""A trained head as the source of guesses, for a chain or a tree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core.protocols import Block, Guess, Outcome, Prefill, Tokens
from spec_jax.models.head import Head


class HeadState(NamedTuple):
    cache: Any
    anchor: Int[Array, " batch"]  # The slot of the last committed token.
    latest: Float[Array, "batch 1 features"]  # The context just before it.
    rows: Float[Array, "batch block features"]
    logits: Float[Array, "batch block choices"]
    stale: Bool[Array, " batch"]  # `rows` and `logits` were computed in an earlier round.


class HeadGuesser(struct.PyTreeNode):
    """The first guess of a round makes the head's one pass. The others only add a bias."""

    head: Head
    spare_slots = 0
    supports_refill = True

    def init(self, prompts: Tokens, target: Prefill, room: int) -> HeadState:
        config, batch = self.head.config, len(prompts.lengths)
        return HeadState(
            cache=self.head.new_cache(target, config.block),
            anchor=target.text.lengths - 1,
            latest=jnp.zeros((batch, 1, config.target.width), jnp.float32),
            rows=jnp.zeros((batch, config.block, config.target.width), jnp.float32),
            logits=jnp.zeros((batch, config.block, config.choices), jnp.float32),
            stale=jnp.ones(batch, bool),
        )

    def guess(
        self, state: HeadState, text: Tokens, wanted: Bool[Array, " batch"]
    ) -> tuple[Guess, HeadState]:
        # A loop of one turn at most, because a conditional would copy the cache.
        state = lax.while_loop(
            lambda s: s.stale.any(), lambda s: self.begin_round(s, text, wanted), state
        )
        return self.guess_once(state, text, wanted)

    def guess_once(self, state: HeadState, text: Tokens, wanted: Array) -> tuple[Guess, HeadState]:
        slot, previous = text.lengths - 1 - state.anchor, text.window(text.lengths - 1, 1)
        logits, odds = self._follow(state, previous, slot[:, None], wanted[:, None])
        trust = (slot < self.head.config.block).astype(jnp.float32)
        return Guess(logits[:, 0], trust, jax.nn.sigmoid(odds[:, 0])), state

    def branch(self, state: HeadState, block: Block) -> tuple[Array, HeadState]:
        slots = block.positions - state.anchor[:, None]
        return self._follow(state, block.tokens, slots, block.valid)[0], state

    def update(self, state: HeadState, outcome: Outcome) -> HeadState:
        count, width = outcome.accepted + 1, outcome.hidden[0].shape[1]
        block = _block(state, outcome.start, count, width)
        context = self.head.context(outcome.hidden, block.valid)
        return state._replace(
            cache=self.head.store_context(state.cache, context, block),
            anchor=outcome.start + count,
            latest=jnp.take_along_axis(context, outcome.accepted[:, None, None], 1),
            stale=jnp.ones_like(state.stale),
        )

    def begin_round(self, state: HeadState, text: Tokens, wanted: Array) -> HeadState:
        """The head's one pass."""
        size = self.head.config.block
        block = _block(state, state.anchor, wanted * size, size)
        block = block._replace(mask=jnp.repeat(block.mask[:, -1:], size, 1))  # All see all.
        rows, cache = self.head.read(state.cache, text.window(state.anchor, 1), state.latest, block)
        logits = self.head.logits(rows, block.valid)
        return state._replace(
            cache=cache, rows=rows, logits=logits, stale=jnp.zeros_like(state.stale)
        )

    def _follow(
        self, state: HeadState, previous: Array, slots: Array, live: Array
    ) -> tuple[Array, Array]:
        head, slots = self.head, slots.clip(0, self.head.config.block - 1)
        pick = jax.vmap(lambda row, places: row[places])
        rows, logits = pick(state.rows, slots), pick(state.logits, slots)
        return logits_in_block(head, rows, logits, previous, slots, live)


def logits_in_block(
    head: Head, rows: Array, logits: Array, previous: Array, slots: Array, live: Array
) -> tuple[Array, Array]:
    """`Head.follow`, with logits for the whole vocabulary."""
    logits, odds = head.follow(rows, logits, previous, slots, live)
    if head.shortlist is None:
        return logits, odds
    never = jnp.full((*slots.shape, head.config.target.vocab_size), -jnp.inf, jnp.float32)
    return never.at[..., head.shortlist].set(logits, unique_indices=True), odds


def _block(state: HeadState, start: Array, count: Array, width: int) -> Block:
    layers = state.cache.self_attention
    slots = layers[0].keys.shape[2] if layers else 1
    return Block.chain(jnp.zeros((len(start), width), jnp.int32), start, count, slots)
