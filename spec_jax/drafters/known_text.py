"""Guesses that need no model: a forced prefix, a prediction, and the text that a grammar forces."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Int

from spec_jax.core import optional
from spec_jax.core.bitwise import LEAST_SPARE_SLOTS
from spec_jax.core.grammar_mask import GrammarMask
from spec_jax.core.protocols import Drafter, Outcome, Proposal, Round, Tokens, write_rows
from spec_jax.drafters.prediction import Place, Predictions

# With this much evidence for its place, half a block is taken from a prediction, or a whole one.
SOME_EVIDENCE, GOOD_EVIDENCE = 2.5, 4.0


def most_guesses(rows: int) -> int:
    """In a full batch the arithmetic units are busy anyway, so a wider block would gain little."""
    return (LEAST_SPARE_SLOTS if rows <= 2 else LEAST_SPARE_SLOTS // 2) - 1


class KnownTextState(NamedTuple):
    drafter: Any
    drawn: Int[Array, " batch"]  # How much of the latest proposal was that drafter's.


class WithKnownText(struct.PyTreeNode):
    """Follows another drafter's guesses with known text. It can take over in a running batch.

    Only rows in `Round.deterministic` get such guesses, so they need no q. Where the known text is
    likely to be right, the other drafter skips the round.

    Attributes:
        drafter: Any drafter, or `NoDraft`.
        prefixes: For each place of each row's output, the token that is forced there, or -1.
        predictions: If any row has one.
        grammar: Likewise.
    """

    drafter: Drafter
    prefixes: Int[Array, "batch capacity"]
    predictions: Predictions | None = None
    grammar: GrammarMask | None = None

    @property
    def gamma(self) -> int:
        return max(self.drafter.gamma, most_guesses(len(self.prefixes)))

    def propose_in_cache(
        self, state: KnownTextState, now: Round, cache: Any
    ) -> tuple[Proposal, KnownTextState, Any]:
        generated = now.noise.generated
        is_known = _window(self.prefixes, generated, 1)[:, 0] >= 0
        if self.predictions is not None and self.drafter.gamma:
            place = self._place(now, now.text, generated)
            is_known |= place.in_step & (place.evidence >= GOOD_EVIDENCE)
        budget = jnp.where(is_known & now.deterministic, 0, now.budget)
        first, inner, cache = optional.propose_in_cache(
            self.drafter, state.drafter, now.replace(budget=budget), cache
        )

        text = now.text.append(first.tokens, first.lengths)
        known = self._following(now, text, generated + first.lengths)
        room = jnp.minimum(self.gamma, now.budget - 1) - first.lengths
        count = jnp.where(now.deterministic, (known >= 0).sum(1).clip(max=room).clip(0), 0)
        extra, parents, q = self.gamma - first.tokens.shape[1], first.parents, first.q
        if parents is not None:  # A tree has no one end to carry on from.
            count *= first.lengths == 0
            parents = jnp.pad(parents, ((0, 0), (0, extra)))
            parents = jnp.where(count[:, None] > 0, jnp.arange(self.gamma), parents)
        if not now.noise.coupled:  # The coupled rule never reads q.
            q = jnp.pad(q, ((0, 0), (0, extra), (0, 0)))
        spacious = jnp.pad(first.tokens, ((0, 0), (0, extra + self.gamma)))
        tokens = write_rows(spacious, known.clip(0), first.lengths)[:, : self.gamma]
        proposal = Proposal(tokens, (first.lengths + count).astype(jnp.int32), q, parents)
        return proposal, KnownTextState(inner, first.lengths), cache

    def update(self, state: KnownTextState, outcome: Outcome) -> KnownTextState:
        own = outcome._replace(proposal=outcome.proposal._replace(lengths=state.drawn))
        return state._replace(drafter=self.drafter.update(state.drafter, own))

    def _following(self, now: Round, text: Tokens, generated: Array) -> Int[Array, "batch gamma"]:
        """From the surest source that has any tokens, and -1 after them."""
        sources = [_window(self.prefixes, generated, self.gamma)]
        if self.grammar is not None:
            sources.append(self.grammar.forced(text, generated, self.gamma))
        if self.predictions is not None:
            index, evidence, _ = self._place(now, text, generated)
            half = jnp.where(evidence >= SOME_EVIDENCE, most_guesses(1) // 2, 0)
            count = jnp.where(evidence >= GOOD_EVIDENCE, self.gamma, half)
            tokens = _window(self.predictions.texts, index, self.gamma)
            sources.append(jnp.where(jnp.arange(self.gamma) < count[:, None], tokens, -1))
        return jnp.select([tokens[:, :1] >= 0 for tokens in sources], sources, -1)

    def _place(self, now: Round, text: Tokens, generated: Array) -> Place:
        predictions = self.predictions
        assert predictions is not None
        if now.settings.fixed_length:
            return predictions.place(text, generated)
        # A server's program has room for predictions even when no row has one.
        nowhere = Place(0 * generated, jnp.zeros(len(generated), jnp.float32), generated < 0)
        place: Place = lax.cond(
            (predictions.texts[:, 0] >= 0).any(),
            lambda: predictions.place(text, generated),
            lambda: nowhere,
        )
        return place


def _window(table: Array, start: Array, width: int) -> Array:
    places = start[:, None] + jnp.arange(width)
    return jnp.take_along_axis(table, places, 1, mode="fill", fill_value=-1)
