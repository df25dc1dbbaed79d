"""Rules that decide how much of a proposal is accepted. Each sees one row of the batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core.protocols import Proposal, Verdict
from spec_jax.core.sampling import Noise, Role, Sampler, argmax, draw
from spec_jax.core.trees import Nodes
from spec_jax.errors import InputError

Distributions = Float[Array, "width vocab"]


class _ExactRule:
    """When greedy, every exact rule keeps the guesses that equal the target's argmax."""

    coupled = False
    lossy = False

    def verify(
        self, logits: Distributions, proposal: Proposal, sampler: Sampler, noise: Noise
    ) -> Verdict:
        if proposal.parents is not None and not self.coupled:
            raise InputError('a tree needs verifier="coupled"; the other rules are for chains')
        chosen = self.choose(logits, proposal)

        def sample_unless_greedy() -> Verdict:
            sampled = self.sample(sampler.log_probs(logits), proposal, noise)
            return jax.tree.map(functools.partial(jnp.where, sampler.greedy), chosen, sampled)

        return sampler.branch(sample_unless_greedy, lambda: chosen)

    def choose(self, logits: Distributions, proposal: Proposal) -> Verdict:
        return follow(argmax(logits), proposal)

    def sample(self, log_p: Distributions, proposal: Proposal, noise: Noise) -> Verdict:
        raise NotImplementedError


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TokenVerifier(_ExactRule):
    """Leviathan et al.: keep x with probability p(x) / q(x), else draw from max(p - q, 0)."""

    def sample(self, log_p: Distributions, proposal: Proposal, noise: Noise) -> Verdict:
        p = jnp.exp(log_p)
        u = jax.random.uniform(noise.fresh(Role.ACCEPT), proposal.tokens.shape, jnp.float32)
        # Strictly less, so that a token with p = 0 is rejected even at u = 0.
        accepted = _leading(u < self.chances(p, proposal))
        replacement = self.replacement(p, proposal, accepted)
        return Verdict(accepted, draw(noise.fresh(Role.RESIDUAL), jnp.log(replacement)))

    def chances(self, p: Distributions, proposal: Proposal) -> Float[Array, " gamma"]:
        """That each guess is accepted, if those before it are."""
        ratio = _of_guesses(p, proposal) / _of_guesses(proposal.q, proposal)
        return jnp.where(_valid(proposal), jnp.minimum(ratio, 1), 0)

    def replacement(self, p: Distributions, proposal: Proposal, accepted: Array) -> Array:
        """What the token after the accepted guesses is drawn from."""
        return residual(p[accepted], _q_after(accepted, proposal))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BlockVerifier(_ExactRule):
    """Sun et al.: judges the block as a whole, so a likely guess can save an unlikely one before
    it. On average it never accepts fewer than the token rule."""

    def sample(self, log_p: Distributions, proposal: Proposal, noise: Noise) -> Verdict:
        chances, replacements = self.prefixes(jnp.exp(log_p), proposal)
        u = jax.random.uniform(noise.fresh(Role.ACCEPT), chances.shape, jnp.float32)
        accepted = jnp.where(u < chances, jnp.arange(len(chances)), 0).max()
        return Verdict(accepted, draw(noise.fresh(Role.RESIDUAL), jnp.log(replacements[accepted])))

    def prefixes(self, p: Distributions, proposal: Proposal) -> tuple[Array, Distributions]:
        """For each number of guesses, the chance that it passes and what would be drawn next.
        The largest number that passes is accepted."""
        ratios = _of_guesses(p, proposal) / _of_guesses(proposal.q, proposal)
        weights = [jnp.float32(1)]
        for ratio in jnp.where(_valid(proposal), ratios, 0):
            weights.append(jnp.minimum(weights[-1] * ratio, 1))
        w = jnp.stack(weights)
        q = jnp.pad(jnp.where(_valid(proposal)[:, None], proposal.q, 0), ((0, 1), (0, 0)))
        excess = jnp.maximum(w[:, None] * p - q, 0).sum(1)
        chances = jnp.where(w == 1, 1.0, excess / (excess + (1 - w)))
        return chances, jax.vmap(residual)(w[:, None] * p, q)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CoupledVerifier(_ExactRule):
    """Daliri et al.: the target samples as it would alone, and accepts the guesses that agree.

    The draft shares its noise, so they often do. A seed gives one text with any draft, or none.
    """

    coupled = True

    def sample(self, log_p: Distributions, proposal: Proposal, noise: Noise) -> Verdict:
        keys = jax.vmap(noise.at_position)(Nodes.of_proposal(proposal).depths)
        return follow(jax.vmap(draw)(keys, log_p), proposal)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossyVerifier(TokenVerifier):
    """The paper's lenience l, which CHANGES THE OUTPUT. When sampling, no token becomes likelier
    than p / l. When greedy, it accepts a guess at least l times as likely as the best."""

    lenience: float
    lossy = True

    def choose(self, logits: Distributions, proposal: Proposal) -> Verdict:
        shortfall = _of_guesses(logits, proposal) - logits[:-1].max(1)
        accepted = _leading((shortfall >= jnp.log(self.lenience)) & _valid(proposal))
        return Verdict(accepted, argmax(logits[accepted]))

    def chances(self, p: Distributions, proposal: Proposal) -> Float[Array, " gamma"]:
        return super().chances(p, proposal._replace(q=self.lenience * proposal.q))

    def replacement(self, p: Distributions, proposal: Proposal, accepted: Array) -> Array:
        return super().replacement(p, proposal._replace(q=self.lenience * proposal.q), accepted)


def follow(choices: Int[Array, " width"], proposal: Proposal) -> Verdict:
    """Keeps guesses for as long as they are what the target chose."""
    if proposal.parents is None:
        accepted = _leading((proposal.tokens == choices[:-1]) & _valid(proposal))
        return Verdict(accepted, choices[accepted])
    nodes = Nodes.of_proposal(proposal)
    wrong = (proposal.tokens != choices[proposal.parents]) | ~_valid(proposal)
    rejected = (nodes.sees[:, 1:] & wrong).any(1)
    last = jnp.argmax(jnp.where(rejected, -1, nodes.depths))
    return Verdict(nodes.depths[last], choices[last], nodes.paths[last])


def residual(p: Float[Array, " vocab"], q: Float[Array, " vocab"]) -> Float[Array, " vocab"]:
    """max(p - q, 0), not normalised."""
    excess = jnp.maximum(p - q, 0)
    # Rounding can reject a guess although p is nowhere above q; then p is all that is left.
    return jnp.where(excess.sum() > 0, excess, p)


def _valid(proposal: Proposal) -> Bool[Array, " gamma"]:
    return jnp.arange(len(proposal.tokens)) < proposal.lengths


def _leading(flags: Bool[Array, " gamma"]) -> Int[Array, ""]:
    """How many flags are set before the first that is not."""
    return jnp.argmin(jnp.append(flags, False)).astype(jnp.int32)


def _of_guesses(distributions: Distributions, proposal: Proposal) -> Float[Array, " gamma"]:
    return distributions[jnp.arange(len(proposal.tokens)), proposal.tokens]


def _q_after(accepted: Array, proposal: Proposal) -> Float[Array, " vocab"]:
    """Padding is not a rejection: past the last guess q is 0, which leaves p itself."""
    q = proposal.q.at[accepted].get(mode="clip") if len(proposal.q) else proposal.q.sum(0)
    return jnp.where(accepted < proposal.lengths, q, 0.0)
