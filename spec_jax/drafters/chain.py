"""The drafter that strings a guesser's tokens together, and decides how many."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from spec_jax.core.drafting import Guesser, draft_scan
from spec_jax.core.protocols import Outcome, Prefill, Proposal, Round, Tokens

PRIOR_GUESSES = 12.0  # A row starts as if this many guesses had stood as often as they claimed to.
MEMORY = 0.97  # What a past guess weighs after each later one.
PATIENCE = 4  # Fruitless rounds in a row before the draft starts to sit rounds out.
LONGEST_REST = 16


class ChainState(NamedTuple):
    guesser: Any
    confidence: Float[Array, "batch gamma"]  # In the latest proposal.
    surprise: Float[Array, " batch"]  # Guesses that stood, less the number expected to.
    judged: Float[Array, " batch"]
    misses: Int[Array, " batch"]  # Rounds in a row whose first guess fell.
    rest: Int[Array, " batch"]  # Rounds still to sit out.


class Chain(struct.PyTreeNode):
    """Proposes `gamma` tokens a round or, given a `min_chance`, as many of them as will pay.

    It then stops when its guesses are unlikely to stand, learns how far to believe the guesser's
    confidence, and sits out ever more rounds while it keeps missing. All of that follows from the
    row's own past, so a seed still fixes the result.
    """

    guesser: Guesser
    gamma: int = struct.field(pytree_node=False)
    min_chance: float = 0.0

    def init(self, prompts: Tokens, target: Prefill, room: int) -> ChainState:
        batch = len(prompts.lengths)
        none, counts = jnp.zeros(batch, jnp.float32), jnp.zeros(batch, jnp.int32)
        confidence = jnp.zeros((batch, self.gamma), jnp.float32)
        guesser = self.guesser.init(prompts, target, room)
        return ChainState(guesser, confidence, none, none, counts, counts)

    def propose(self, state: ChainState, now: Round) -> tuple[Proposal, ChainState]:
        now = dataclasses.replace(now, budget=jnp.where(state.rest > 0, 0, now.budget))
        optimism = state.surprise / (state.judged + PRIOR_GUESSES)
        drafted = draft_scan(
            self.guesser, state.guesser, now, self.gamma, self.min_chance, optimism
        )
        return drafted.proposal, state._replace(
            guesser=drafted.state, confidence=drafted.confidence
        )

    def update(self, state: ChainState, outcome: Outcome) -> ChainState:
        count = outcome.proposal.lengths
        accepted = jnp.minimum(outcome.accepted, count)  # Another's guesses may have followed.
        judged = jnp.minimum(accepted + 1, count)
        expected = (state.confidence * (jnp.arange(self.gamma) < judged[:, None])).sum(1)
        fading = MEMORY ** judged.astype(jnp.float32)
        missed = (count > 0) & (accepted == 0) & (self.min_chance > 0)
        misses = jnp.where(accepted > 0, 0, state.misses + missed)
        rest = jnp.minimum(2 ** jnp.clip(misses - PATIENCE, 0, 8) - 1, LONGEST_REST)
        return state._replace(
            guesser=self.guesser.update(state.guesser, outcome),
            surprise=state.surprise * fading + accepted - expected,
            judged=state.judged * fading + judged,
            misses=misses,
            rest=jnp.where(missed, rest, jnp.maximum(state.rest - 1, 0)),
        )
