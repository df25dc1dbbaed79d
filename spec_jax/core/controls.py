"""Edits to the logits that decoding can be asked to make."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from spec_jax.core.protocols import Tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForcedTokens:
    tokens: Int[Array, "batch length"]  # For each place in the output; negative where it is free.

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        forced = jnp.take_along_axis(self.tokens, generated[:, None], 1, mode="fill", fill_value=-1)
        certain = jnp.where(jnp.arange(logits.shape[1]) == forced, 0.0, -jnp.inf)
        return jnp.where(forced >= 0, certain, logits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MinimumLength:
    tokens: ArrayLike  # That must come before an end token.
    end_tokens: Int[ArrayLike, " count"]

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        ends = jnp.isin(jnp.arange(logits.shape[1]), jnp.asarray(self.end_tokens))
        return jnp.where(ends & (generated < self.tokens)[:, None], -jnp.inf, logits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RepetitionPenalty:
    """Keskar et al. (arXiv 1909.05858), in the form that transformers gives it."""

    penalty: ArrayLike

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        lowered = jnp.where(logits < 0, logits * self.penalty, logits / self.penalty)
        return jnp.where(_among(text.ids, text.mask, logits.shape[1]), lowered, logits)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoRepeatedNgrams:
    size: int

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        repeats = text.mask & (text.echoes(text, self.size - 1) == self.size - 1)
        return jnp.where(_among(text.ids, repeats, logits.shape[1]), -jnp.inf, logits)


def _among(ids: Array, chosen: Array, vocab_size: int) -> Bool[Array, "batch vocab"]:
    def mark(row: Array) -> Array:
        return jnp.zeros(vocab_size, bool).at[row].set(True, mode="drop")

    return jax.vmap(mark)(jnp.where(chosen, ids, vocab_size))
