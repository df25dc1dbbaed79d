"""Where the hypotheses of a beam search lie in the one cache row that they share."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from spec_jax.core.protocols import Block, Tokens, write_rows
from spec_jax.core.trees import gather


class BeamSlots(NamedTuple):
    """What the cache holds. Hypotheses share it, so a slot's index is not its position."""

    used: Int[Array, " batch"]
    positions: Int[Array, "batch slots"]
    sees: Bool[Array, "batch beams slots"]  # Each live hypothesis's slots.

    @classmethod
    def after(cls, text: Tokens, room: int, beams: int) -> "BeamSlots":
        """For a cache that holds all of the text but its last token."""
        slots, used = jnp.arange(text.ids.shape[1] + room), text.lengths - 1
        sees = jnp.broadcast_to(slots < used[:, None, None], (len(used), beams, len(slots)))
        return cls(used, jnp.broadcast_to(slots, (len(used), len(slots))), sees)

    def roots(self, tokens: Array, valid: Array, position: Int[Array, " batch"]) -> Block:
        """The block of each live hypothesis's last token."""
        own = (
            jnp.arange(self.sees.shape[2])
            == (self.used[:, None] + jnp.arange(tokens.shape[1]))[..., None]
        )
        positions = write_rows(
            self.positions, jnp.broadcast_to(position[:, None], tokens.shape), self.used
        )
        return Block(tokens, self.used, positions, (self.sees | own) & valid[..., None], valid)

    def adding(self, block: Block, parents: Int[Array, "batch beams"]) -> "BeamSlots":
        """Once the block is stored, for hypotheses that follow these tokens of it."""
        used = self.used + block.valid.sum(1, dtype=jnp.int32)
        return BeamSlots(used, block.slot_positions, gather(block.mask, parents))
