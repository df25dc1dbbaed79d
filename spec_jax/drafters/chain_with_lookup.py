"""A model's draft, followed by copied tokens, in the manner of Ouroboros (arXiv 2402.13720)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from spec_jax.core import optional
from spec_jax.core.drafting import draft_scan
from spec_jax.core.protocols import Guesser, Outcome, Prefill, Proposal, Round, Tokens, write_rows
from spec_jax.drafters.chain import Chain, ChainState


class ChainWithLookupState(NamedTuple):
    chain: ChainState
    copier: Any
    drawn: Int[Array, " batch"]  # How much of the latest proposal was the model's.


class ChainWithLookup(struct.PyTreeNode):
    """Proposes a chain's guesses, and after them tokens that are copied from earlier text.

    The chain goes first, since its model is the better guesser. A copy needs no pass of a model, so
    it may pay where another step of the chain would not. Each slot keeps the q of its own source.

    Attributes:
        chain: Makes the first guesses.
        copier: Predicts the tokens that follow them.
        copies: The most tokens that the copier adds in a round.
        min_chance: Copying stops once the chance that every guess is accepted is below this.
    """

    chain: Chain
    copier: Guesser
    copies: int = struct.field(pytree_node=False)
    min_chance: float = 0.0

    @property
    def gamma(self) -> int:
        return self.chain.gamma + self.copies

    @property
    def supports_refill(self) -> bool:
        return self.chain.supports_refill and optional.supports_refill(self.copier)

    def shortened(self, gamma: int) -> "ChainWithLookup":
        """With each of its two sources held to `gamma` guesses."""
        return self.replace(chain=self.chain.shortened(gamma), copies=min(gamma, self.copies))

    def init(self, prompts: Tokens, target: Prefill, room: int) -> ChainWithLookupState:
        chain = self.chain.init(prompts, target, room)
        copier = self.copier.init(prompts, target, room)
        return ChainWithLookupState(chain, copier, jnp.zeros_like(prompts.lengths))

    def propose(
        self, state: ChainWithLookupState, now: Round
    ) -> tuple[Proposal, ChainWithLookupState]:
        first, chain = self.chain.propose(state.chain, now)
        valid = Tokens(first.tokens, first.lengths).mask
        chance = jnp.where(valid, chain.confidence[:, : self.chain.gamma], 1).prod(1)
        ended = (valid & now.settings.ends(first.tokens)).any(1)
        noise = now.noise.replace(generated=now.noise.generated + first.lengths)
        if not noise.coupled:
            # Noise is keyed by round and slot, and the copies count their slots from 0 again. So
            # that they share no key with the model's guesses, rounds 0, 1, ... become -1, -2, ...
            noise = noise.replace(round=-(noise.round + 1))
        min_chance = self.chain.min_chance_in(now, self.min_chance, copying=True)
        later = now.replace(
            text=now.text.append(first.tokens, first.lengths),
            budget=jnp.where(ended | (chance < min_chance), 0, now.budget - first.lengths),
            noise=noise,
        )
        least = min_chance / jnp.maximum(chance, jnp.finfo(jnp.float32).tiny)
        copied = draft_scan(self.copier, state.copier, later, self.copies, least)

        def join(before: Array, after: Array) -> Array:
            return write_rows(jnp.concatenate([before, after], 1), after, first.lengths)

        second = copied.proposal
        tokens, q = join(first.tokens, second.tokens), join(first.q, second.q)
        proposal = Proposal(tokens, first.lengths + second.lengths, q)
        return proposal, ChainWithLookupState(chain, copied.state, first.lengths)

    def update(self, state: ChainWithLookupState, outcome: Outcome) -> ChainWithLookupState:
        own = outcome._replace(proposal=outcome.proposal._replace(lengths=state.drawn))
        chain = self.chain.update(state.chain, own)
        return state._replace(chain=chain, copier=self.copier.update(state.copier, outcome))
