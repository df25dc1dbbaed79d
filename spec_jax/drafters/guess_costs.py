"""How much to guess, given how many rows share each pass of the target.

One row leaves the arithmetic units idle while the weights are read, so its guesses are nearly
free. In a full batch they are busy, and a rejected guess costs as much as a token.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from spec_jax.core.protocols import Round
from spec_jax.hardware.costs import PassCost

LEAST_GAIN = 1.1  # The estimates are rough, so a draft is started only for this speed-up or more.
HIGHEST_MIN_CHANCE = 0.9  # A draft that is surer than this always goes on.
# The logits of each place in a block, padding or not, take as long as this many multiply-adds for
# each token of the vocabulary: to write them, and to choose greedily or by sampling.
GREEDY_WORK, SAMPLING_WORK = 600, 1500
# So the blocks of all rows together are held to this many tokens, unless γ would be below that.
BLOCK_TOKENS, SHORTEST_GAMMA = 16, 3
HIGHEST_LOAD = 64  # `min_chance` hardly changes beyond this.
SCAN_LENGTHS = (1, 3, 7, 15)  # Each is a program of its own.
PRIOR_GUESSES = 32  # The assumed acceptance rate counts as this many.
FADING = 0.997  # What a past guess weighs after each later token.
WORTH_COMPILING = 1.05  # The least gain for which a scan changes its length.


class Acceptance(NamedTuple):
    """A count of recent guesses, in which older ones have faded."""

    accepted: float = 0
    judged: float = 0  # Those, and the ones that the target corrected.

    def after(self, accepted: int, judged: int, tokens: int) -> "Acceptance":
        """It fades with every token, so that a draft which was turned off is tried again."""
        fading = FADING**tokens
        return Acceptance(self.accepted * fading + accepted, self.judged * fading + judged)


class Estimate(NamedTuple):
    gamma: int
    tokens_per_cost: float  # Of all the rows together.


@dataclasses.dataclass(frozen=True)
class GuessCosts:
    """The costs that decide whether a guess pays.

    Attributes:
        target: Of one pass of the target.
        guess: Of one more guess for every row.
        proposal: Of making any guesses at all, as a head's one pass is.
        gamma: The most guesses in a round.
        alpha: The acceptance rate that estimates assume. Each guess is then judged by its own.
        logits: The seconds for one multiply-add with each token of the vocabulary.
        reading: Of the draft's reading the prompts, or None if it reads none.
        fixed_gamma: The γ of a round of fixed length, where that may not depend on the machine.
    """

    target: PassCost
    guess: PassCost
    proposal: PassCost
    gamma: int
    alpha: float = 0.8
    logits: float = 0.0
    reading: PassCost | None = None
    fixed_gamma: int = 7

    def having_seen(self, seen: Acceptance) -> "GuessCosts":
        """With the acceptance rate that the guesses so far suggest."""
        alpha = (seen.accepted + self.alpha * PRIOR_GUESSES) / (seen.judged + PRIOR_GUESSES)
        return dataclasses.replace(self, alpha=alpha)

    def saving(
        self, load: int, rows: int, sampled: bool = False, margin: float = LEAST_GAIN
    ) -> float:
        """The seconds that drafting saves for each token. It is negative if drafting loses.

        Args:
            load: The rows that are running.
            rows: Those of the batch.
            sampled: Whether any of them samples.
            margin: Drafting is taken to be this many times slower than estimated.
        """
        computed, widest = self._computed(load, rows), min(self.widest(rows), self.gamma)
        place = self.logits * (SAMPLING_WORK if sampled else GREEDY_WORK)

        def seconds_per_token(gamma: int) -> float:
            places = rows * ((widest if gamma and self.target.skips_padding else gamma) + 1)
            estimate = self._estimate(computed, gamma, place * (places + rows * gamma))
            return computed / load / estimate.tokens_per_cost

        return seconds_per_token(0) - margin * min(map(seconds_per_token, range(1, widest + 1)))

    def widest(self, rows: int) -> int:
        """The γ to compile for a batch of this many rows."""
        if self.target.skips_padding:
            return max(max(BLOCK_TOKENS, self.target.free_tokens) // rows - 1, SHORTEST_GAMMA)
        return self.gamma if rows == 1 else self._best(rows).gamma

    def scan_length(self, rows: int, current: int | None = None) -> int:
        """The γ of a round whose every step is made, as on an accelerator.

        Args:
            rows: In the batch.
            current: The length in use, which is kept unless another is clearly better.
        """

        def merit(length: int) -> float:
            favour = WORTH_COMPILING if length == current else 1
            return favour * self._estimate(rows, length).tokens_per_cost

        return max((min(length, self.gamma) for length in SCAN_LENGTHS), key=merit)

    def min_chance(self, now: Round) -> Array:
        """For `draft_scan`, at this round's load."""
        rows = len(now.budget)
        loads = range(min(rows, HIGHEST_LOAD) + 1)
        table = jnp.array([self.min_chance_at(self._computed(load or 1, rows)) for load in loads])
        return table.at[(now.budget > 0).sum()].get(mode="clip")

    def min_chance_at(self, load: int) -> float:
        """One more guess yields `alpha` tokens if those before it are accepted. It pays if that is
        worth more than the tokens that its cost would have bought."""
        gamma, tokens_per_cost = self._best(load)
        cost, tokens = self.guess(load) / load, load * (gamma + 1)
        if self.target.skips_padding:  # The slope of the target's cost, for one token.
            cost += (self.target(tokens + load) - self.target(tokens - load)) / (2 * load)
        return min(cost * tokens_per_cost / self.alpha, HIGHEST_MIN_CHANCE)

    def _computed(self, load: int, rows: int) -> int:
        return load if self.target.skips_padding else rows

    def _best(self, load: int) -> Estimate:
        estimates = map(functools.partial(self._estimate, load), range(1, self.gamma + 1))
        return max(estimates, key=lambda estimate: estimate.tokens_per_cost)

    def _estimate(self, load: int, gamma: int, overhead: float = 0.0) -> Estimate:
        tokens = sum(self.alpha**accepted for accepted in range(gamma + 1))
        cost = self.target(load * (gamma + 1)) + overhead
        if gamma:
            cost += self.proposal(load) + gamma * self.guess(load)
        return Estimate(gamma, load * tokens / cost)


def with_scan_length(drafter: Any) -> Any:
    """For a whole generation of fixed-length rounds, in which nothing can change γ."""
    guess_costs = getattr(drafter, "guess_costs", None)
    return drafter if guess_costs is None else drafter.shortened(guess_costs.fixed_gamma)
