"""The drafter that strings a guesser's tokens together, and decides how many."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int

from spec_jax.core import optional
from spec_jax.core.drafting import draft_scan
from spec_jax.core.protocols import Guesser, Outcome, Prefill, Proposal, Round, Tokens
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.limits import MAX_NEW_TOKENS, check_whole_number

MEMORY = 0.97  # What a past guess weighs after each later one.
PATIENCE = 4  # Fruitless rounds in a row before the draft starts to skip rounds.
LONGEST_REST = 16
HIGHEST_LOAD = 64  # `min_chance` hardly changes beyond this many rows.


class ChainState(NamedTuple):
    guesser: Any
    confidence: Float[Array, "batch gamma"]  # The guesser's, in each token of the latest proposal.
    # The guesses that were accepted, less the number that the guesser's confidence predicted.
    excess_accepted: Float[Array, " batch"]
    judged: Float[Array, " batch"]  # The guesses that were accepted or corrected.
    misses: Int[Array, " batch"]  # Rounds in a row whose first guess was rejected.
    rest: Int[Array, " batch"]  # Rounds still to skip.


class Chain(struct.PyTreeNode):
    """Proposes `gamma` tokens a round or, given a `min_chance`, as many of them as will pay.

    It then stops when its guesses are unlikely to be accepted, learns how far to believe the
    guesser's confidence, and skips ever more rounds while it keeps missing. All of that follows
    from the row's own past, so a seed still fixes the result.

    Attributes:
        guesser: Predicts each next token.
        gamma: The most tokens in a round.
        min_chance: See `draft_scan`. With 0, every round has `gamma` guesses.
        policy: With one, the chain adapts to the load, for rows whose text cannot depend on that.
    """

    guesser: Guesser
    gamma: int = struct.field(pytree_node=False)
    min_chance: float = 0.0
    policy: DraftPolicy | None = struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        check_whole_number("a chain's gamma", self.gamma, 1, MAX_NEW_TOKENS)

    @property
    def supports_refill(self) -> bool:
        return optional.supports_refill(self.guesser)

    def shortened(self, gamma: int) -> "Chain":
        """With at most `gamma` guesses a round. It can carry on from this chain's state."""
        return self.replace(gamma=min(gamma, self.gamma))

    def init(self, prompts: Tokens, target: Prefill, room: int) -> ChainState:
        batch = len(prompts.lengths)
        none, counts = jnp.zeros(batch, jnp.float32), jnp.zeros(batch, jnp.int32)
        confidence = jnp.zeros((batch, self.gamma), jnp.float32)
        guesser = self.guesser.init(prompts, target, room)
        return ChainState(guesser, confidence, none, none, counts, counts)

    def propose(self, state: ChainState, now: Round) -> tuple[Proposal, ChainState]:
        min_chance = self.min_chance_in(now, self.min_chance)
        if not now.settings.fixed_length:
            now = now.replace(budget=jnp.where(state.rest > 0, 0, now.budget))
        prior = optional.prior_guesses(self.guesser)
        confidence_bias = state.excess_accepted / (state.judged + prior)
        proposal, confidence, guesser = draft_scan(
            self.guesser, state.guesser, now, self.gamma, min_chance, confidence_bias
        )
        confidence = state.confidence.at[:, : self.gamma].set(confidence)
        return proposal, state._replace(guesser=guesser, confidence=confidence)

    def min_chance_in(self, now: Round, usual: float, copying: bool = False) -> ArrayLike:
        """For `draft_scan`: the policy's at this round's load, or `usual` for the other rows."""
        if now.settings.fixed_length:  # Every step is paid for, so no guess is worth leaving out.
            return 0.0
        if self.policy is None:
            return usual
        rows = len(now.budget)
        loads = range(min(rows, HIGHEST_LOAD) + 1)
        table = jnp.array([self.policy.min_chance(load or 1, rows, copying) for load in loads])
        return jnp.where(
            now.deterministic, table.at[(now.budget > 0).sum()].get(mode="clip"), usual
        )

    def propose_in_cache(
        self, state: ChainState, now: Round, cache: Any
    ) -> tuple[Proposal, ChainState, Any]:
        """`propose`, which lends the target's cache to a guesser that `shares_cache`."""
        if not optional.shares_cache(self.guesser):
            return *self.propose(state, now), cache
        proposal, state = self.propose(state._replace(guesser=cache), now)
        return proposal, state._replace(guesser=None), state.guesser

    def update(self, state: ChainState, outcome: Outcome) -> ChainState:
        count = outcome.proposal.lengths
        accepted = jnp.minimum(outcome.accepted, count)  # Copied tokens may have followed.
        judged = jnp.minimum(accepted + 1, count)
        slots = jnp.arange(state.confidence.shape[1])
        expected = (state.confidence * (slots < judged[:, None])).sum(1)
        fading = MEMORY ** judged.astype(jnp.float32)
        missed = (count > 0) & (accepted == 0) & (self.min_chance > 0)
        misses = jnp.where(accepted > 0, 0, state.misses + missed)
        rest = jnp.minimum(2 ** jnp.clip(misses - PATIENCE, 0, 8) - 1, LONGEST_REST)
        return state._replace(
            guesser=self.guesser.update(state.guesser, outcome),
            excess_accepted=state.excess_accepted * fading + accepted - expected,
            judged=state.judged * fading + judged,
            misses=misses,
            rest=jnp.where(missed, rest, jnp.maximum(state.rest - 1, 0)),
        )
