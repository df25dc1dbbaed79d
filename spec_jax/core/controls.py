"""Edits to the logits that decoding can be asked to make."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from spec_jax.core.protocols import Tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForcedTokens:
    tokens: Int[Array, "batch length"]  # For each place in the output; negative where it is free.

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        forced = jnp.take_along_axis(self.tokens, generated[:, None], 1, mode="fill", fill_value=-1)
        certain = jnp.where(jnp.arange(logits.shape[1]) == forced, 0.0, -jnp.inf)
        return jnp.where(forced >= 0, certain, logits)
