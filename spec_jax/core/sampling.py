"""From logits to a token: temperature, top-k, top-p, and the noise that picks."""

import dataclasses
import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

Logits = Float[Array, "*rows vocab"]

GROUP = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p, all traced. Both filters keep ties, as T5X's do."""

    temperature: ArrayLike = 0.0  # 0 is greedy.
    top_k: ArrayLike = 0  # 0 keeps every token.
    top_p: ArrayLike = 1.0

    @property
    def greedy(self) -> Bool[Array, ""]:
        return jnp.asarray(self.temperature) == 0

    def log_probs(self, logits: Logits) -> Logits:
        """The distribution to sample from. Callers take the argmax themselves when greedy."""
        # Shifted first, so that a tiny temperature cannot overflow.
        shifted = logits - logits.max(-1, keepdims=True)
        scaled = shifted / jnp.where(self.greedy, 1.0, self.temperature)
        scaled = lax.cond(jnp.asarray(self.top_k) > 0, self._keep_top_k, lambda x: x, scaled)
        scaled = lax.cond(jnp.asarray(self.top_p) < 1, self._keep_top_p, lambda x: x, scaled)
        return jax.nn.log_softmax(scaled)

    def _keep_top_k(self, logits: Logits) -> Logits:
        return _keep_likeliest(logits, lambda kept: kept.sum(-1) >= self.top_k)

    def _keep_top_p(self, logits: Logits) -> Logits:
        probs = jax.nn.softmax(logits)
        return _keep_likeliest(logits, lambda kept: (probs * kept).sum(-1) >= self.top_p)


def _keep_likeliest(logits: Logits, enough: Callable[[Array], Array]) -> Logits:
    """Masks all but the smallest set of top logits that is `enough`. The top logit must be 0.

    The cut is found one bit at a time, which is exact and far cheaper than sorting a vocabulary.
    """
    # Non-negative floats are ordered as their bit patterns are.
    gaps = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(step: Array, cut: Array) -> Array:
        wider = cut | (1 << (30 - step)).astype(jnp.int32)
        return jnp.where(enough(gaps < wider[..., None]), cut, wider)

    cut = lax.fori_loop(0, 31, refine, jnp.zeros(logits.shape[:-1], jnp.int32))
    return jnp.where(gaps <= cut[..., None], logits, -jnp.inf)


def draw(key: PRNGKeyArray, log_probs: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Samples by the Gumbel maximum, so that similar distributions agree under one key."""
    return argmax(perturb(key, log_probs))


def perturb(key: PRNGKeyArray, log_probs: Float[Array, " vocab"]) -> Float[Array, " vocab"]:
    return log_probs + jax.random.gumbel(key, log_probs.shape, jnp.float32)


def argmax(logits: Logits) -> Int[Array, "*rows"]:
    """`jnp.argmax` in two levels, which a CPU does six times faster: most of it is a plain max."""
    *rows, size = logits.shape
    padding = [(0, 0)] * len(rows) + [(0, -size % GROUP)]
    groups = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*rows, -1, GROUP)
    best = jnp.argmax(groups.max(-1), -1)
    members = jnp.take_along_axis(groups, best[..., None, None], -2)[..., 0, :]
    return (best * GROUP + jnp.argmax(members, -1)).astype(jnp.int32)


class Role(enum.IntEnum):
    DRAFT = 0
    ACCEPT = 1
    RESIDUAL = 2
    POSITION = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """The random keys of one round. Its methods take a single row: call them under `jax.vmap`."""

    key: PRNGKeyArray  # Made from the seed and the sample id.
    round: Int[Array, "*batch"]
    generated: Int[Array, "*batch"]
    coupled: bool = dataclasses.field(metadata={"static": True})

    def fresh(self, role: Role, slot: ArrayLike = 0) -> PRNGKeyArray:
        """Keyed by round: noise that a rejection has revealed must never be used again."""
        return _fold(self.key, role, self.round, slot)

    def at_position(self, slot: ArrayLike) -> PRNGKeyArray:
        """Keyed by place in the output, so the same whichever round gets there."""
        return _fold(self.key, Role.POSITION, self.generated + slot)

    def for_draft(self, slot: ArrayLike) -> PRNGKeyArray:
        return self.at_position(slot) if self.coupled else self.fresh(Role.DRAFT, slot)


def _fold(key: PRNGKeyArray, *values: ArrayLike) -> PRNGKeyArray:
    for value in values:
        key = jax.random.fold_in(key, value)
    return key
