"""The paper's unigram and bigram tables."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool

from spec_jax.core.protocols import Guess, Outcome, Prefill, Tokens


class NgramGuesser(struct.PyTreeNode):
    """Token t was followed by followers[firsts[t]:firsts[t + 1]]. If by none, unigrams serve."""

    unigrams: Any  # [vocab] counts
    firsts: Any  # [vocab + 1]
    followers: Any  # [pairs]
    counts: Any  # [pairs]
    most_followers: int = struct.field(pytree_node=False)
    supports_refill = True

    @classmethod
    def count(cls, texts: Sequence[Sequence[int]], order: int, vocab_size: int) -> "NgramGuesser":
        """`order` is 1 or 2. Each text's first token is only its context."""
        pairs = np.array([pair for text in texts for pair in itertools.pairwise(text)], np.int32)
        unigrams = np.bincount(pairs[:, 1], minlength=vocab_size)
        distinct, counts = np.unique(pairs, axis=0, return_counts=True)
        firsts = np.searchsorted(distinct[:, 0], np.arange(vocab_size + 1)) * (order - 1)
        table = cls(unigrams, firsts, distinct[:, 1], counts, int(np.diff(firsts).max()))
        narrowed: NgramGuesser = jax.tree.map(np.int32, table)
        return narrowed

    def init(self, prompts: Tokens, target: Prefill, room: int) -> None:
        return None

    def guess(self, state: None, text: Tokens, wanted: Bool[Array, " batch"]) -> tuple[Guess, None]:
        def after(token: Array) -> Array:
            first, end = (jnp.take(self.firsts, token + step, mode="clip") for step in (0, 1))
            places = first + jnp.arange(self.most_followers)
            followers = jnp.take(self.followers, places, mode="clip")
            counts = jnp.take(self.counts, places, mode="clip") * (places < end)
            bigrams = jnp.zeros_like(self.unigrams).at[followers].add(counts)
            return jnp.log(jnp.where(first < end, bigrams, self.unigrams))

        logits = jax.vmap(after)(text.window(text.lengths - 1, 1)[:, 0])
        return Guess(logits, jnp.ones(len(wanted), jnp.float32)), None

    def update(self, state: None, outcome: Outcome) -> None:
        return None
