"""Guesses with no model: what followed the latest tokens where they occurred before."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool

from spec_jax.core.protocols import Guess, Outcome, Prefill, Tokens

# How often a match of each length goes on as it did before, when its occurrences all agree.
# Counted on summaries of news; a chain corrects them by each row's own record.
TRUST = (0.0, 0.5, 0.64, 0.72, 0.8, 0.8, 0.8, 0.8, 0.88)


class LookupGuesser(struct.PyTreeNode):
    """Searches the prompt, which for T5 is the encoder's input, and the output so far."""

    vocab_size: int = struct.field(pytree_node=False)
    supports_refill = True

    def init(self, prompts: Tokens, target: Prefill, room: int) -> Tokens:
        return prompts

    def guess(
        self, prompts: Tokens, text: Tokens, wanted: Bool[Array, " batch"]
    ) -> tuple[Guess, Tokens]:
        sources = (prompts, text)
        ids = jnp.concatenate([source.ids for source in sources], 1)
        longest_match = len(TRUST) - 1
        matches = jnp.concatenate(
            [s.match_lengths(text, longest_match) * s.mask for s in sources], 1
        )
        length = matches.max(1)
        longest = matches == length[:, None]

        # Where there are several longest matches, they vote.
        def count(row: Array, votes: Array) -> Array:
            return jnp.zeros(self.vocab_size, jnp.float32).at[row].add(votes, mode="drop")

        votes = jnp.take_along_axis(jax.vmap(count)(ids, longest), ids, 1, mode="clip") * longest
        token = jnp.take_along_axis(ids, votes.argmax(1, keepdims=True), 1)
        trust = jnp.array(TRUST)[length] * votes.max(1) / longest.sum(1)
        logits = jnp.where(jnp.arange(self.vocab_size) == token, 0.0, -jnp.inf)
        return Guess(logits, trust), prompts

    def update(self, prompts: Tokens, outcome: Outcome) -> Tokens:
        return prompts
