"""A small model, or a head, as the source of a forest's guesses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core.protocols import Block, Prefill, Tokens, write_rows
from spec_jax.core.trees import block_of_nodes, gather
from spec_jax.drafters.head import logits_in_block
from spec_jax.drafters.model import READ_WIDTH, ModelGuesser
from spec_jax.models.head import Head


class ModelState(NamedTuple):
    """The nodes that the target kept are read again with the next roots, which saves both a pass
    over the deepest guesses and a rearrangement of the draft's cache."""

    cache: Any
    tokens: Int[Array, "batch kept"]
    mask: Bool[Array, "batch kept slots"]
    length: Int[Array, " batch"]


class ModelForestGuesser(struct.PyTreeNode):
    source: ModelGuesser

    @property
    def supports_refill(self) -> bool:
        return self.source.supports_refill

    def spare_slots(self, beams: int, depth: int) -> int:
        return beams * (depth + 2)

    def init(
        self, prompts: Tokens, target: Prefill, room: int, beams: int, depth: int
    ) -> ModelState:
        cache = self.source.replace(read_width=READ_WIDTH).init(prompts, target, room).cache
        batch, width = target.text.ids.shape
        tokens = jnp.zeros((batch, beams * (depth + 1)), jnp.int32)
        mask = jnp.zeros((*tokens.shape, width + room), bool)
        return ModelState(cache, tokens, mask, jnp.zeros(batch, jnp.int32))

    def read_roots(self, state: ModelState, roots: Block) -> tuple[Array, ModelState]:
        def after_kept(kept: Array, own: Array) -> Array:
            return write_rows(jnp.concatenate([kept, jnp.zeros_like(own)], 1), own, state.length)

        tokens, mask = after_kept(state.tokens, roots.tokens), after_kept(state.mask, roots.mask)
        valid = Tokens(tokens, state.length + roots.valid.sum(1)).mask
        block = Block(tokens, roots.start - state.length, roots.slot_positions, mask, valid)
        logits, state = self._score(state, block)
        return gather(logits, state.length[:, None] + jnp.arange(roots.tokens.shape[1])), state

    def read(
        self, state: ModelState, block: Block, roots: Array, depth: Array
    ) -> tuple[Array, ModelState]:
        return self._score(state, block)

    def update(
        self, state: ModelState, kept: Block, hidden: tuple[Array, ...], parents: Array
    ) -> ModelState:
        most = min(state.tokens.shape[1], kept.tokens.shape[1])
        return state._replace(
            tokens=state.tokens.at[:, :most].set(kept.tokens[:, :most]),
            mask=state.mask.at[:, :most].set(kept.mask[:, :most]),
            length=kept.valid.sum(1, dtype=jnp.int32),
        )

    def _score(self, state: ModelState, block: Block) -> tuple[Array, ModelState]:
        model = self.source.model
        # The target's padding ids may lie past the draft's vocabulary.
        scores = model.score(
            state.cache, block._replace(tokens=block.tokens.clip(max=model.vocab_size - 1))
        )
        return scores.logits, state._replace(cache=scores.cache)


class HeadState(NamedTuple):
    cache: Any
    latest: Float[Array, "batch beams features"]  # The context just before each root.
    rows: Float[Array, "batch slots features"]  # Each root's block, one after another.
    logits: Float[Array, "batch slots choices"]


class HeadForestGuesser(struct.PyTreeNode):
    """Makes one pass, with each live hypothesis as an anchor."""

    head: Head
    supports_refill = True

    def spare_slots(self, beams: int, depth: int) -> int:
        return beams * self.head.config.block

    def init(
        self, prompts: Tokens, target: Prefill, room: int, beams: int, depth: int
    ) -> HeadState:
        config, batch = self.head.config, len(prompts.lengths)
        return HeadState(
            cache=self.head.new_cache(target, 0),
            latest=jnp.zeros((batch, beams, config.target.width), jnp.float32),
            rows=jnp.zeros((batch, beams * config.block, config.target.width), jnp.float32),
            logits=jnp.zeros((batch, beams * config.block, config.choices), jnp.float32),
        )

    def read_roots(self, state: HeadState, roots: Block) -> tuple[Array, HeadState]:
        size, slots = self.head.config.block, jnp.arange(state.rows.shape[1])
        owners = jnp.broadcast_to(slots // size, state.rows.shape[:2])
        sees = owners[:, :, None] == owners[:, None, :]  # Within a block, all see all.
        valid, positions = gather(roots.valid, owners), roots.positions[:, :1] + slots % size
        block = block_of_nodes(roots, jnp.zeros_like(owners), valid, owners, sees, positions)
        rows, cache = self.head.read(state.cache, roots.tokens, state.latest, block)
        state = state._replace(cache=cache, rows=rows, logits=self.head.logits(rows, valid))
        return self.read(state, roots, owners[:, ::size], jnp.int32(0))

    def read(
        self, state: HeadState, block: Block, roots: Array, depth: Array
    ) -> tuple[Array, HeadState]:
        places = roots * self.head.config.block + depth
        rows, logits = gather(state.rows, places), gather(state.logits, places)
        slots = jnp.full_like(places, depth)
        return logits_in_block(self.head, rows, logits, block.tokens, slots, block.valid)[0], state

    def update(
        self, state: HeadState, kept: Block, hidden: tuple[Array, ...], parents: Array
    ) -> HeadState:
        context = self.head.context(hidden, kept.valid)
        cache = self.head.store_context(state.cache, context, kept)
        return state._replace(cache=cache, latest=gather(context, parents))
