"""Lookup and a model together, in the manner of Ouroboros (arXiv 2402.13720)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool

from spec_jax.core.drafting import Guess, Guesser, fit_vocabulary
from spec_jax.core.protocols import Outcome, Prefill, Tokens

BEYOND_DOUBT = 0.93  # A copy that is trusted this much spares the model its step.


class MixedGuesser(struct.PyTreeNode):
    """Each slot goes to the surer source. That is settled before the draw, which sets q."""

    lookup: Guesser
    model: Guesser

    def init(self, prompts: Tokens, target: Prefill, room: int) -> tuple[Any, Any]:
        return self.lookup.init(prompts, target, room), self.model.init(prompts, target, room)

    def guess(
        self, state: tuple[Any, Any], text: Tokens, wanted: Bool[Array, " batch"]
    ) -> tuple[Guess, tuple[Any, Any]]:
        copy, lookup_state = self.lookup.guess(state[0], text, wanted)
        sure = copy.trust >= BEYOND_DOUBT
        own, model_state = self.model.guess(state[1], text, wanted & ~sure)
        logits = fit_vocabulary(own.logits, copy.logits.shape[1])
        copied = sure | (copy.trust > own.trust * jax.nn.softmax(logits).max(1))
        logits = jnp.where(copied[:, None], copy.logits, logits)
        return Guess(logits, jnp.where(copied, copy.trust, own.trust)), (lookup_state, model_state)

    def update(self, state: tuple[Any, Any], outcome: Outcome) -> tuple[Any, Any]:
        return self.lookup.update(state[0], outcome), self.model.update(state[1], outcome)
