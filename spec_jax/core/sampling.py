"""From logits to a token: temperature, top-k, top-p, and the noise that picks."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from spec_jax.core.gumbel import gumbel

Logits = Float[Array, "*rows vocab"]
Value = TypeVar("Value")

GROUP = 128  # Tokens that `argmax` takes one maximum of.
# The filters search a shortlist first: the groups of 16 tokens with the 128 largest maxima.
SHORTLIST_GROUP, SHORTLIST_GROUPS = 16, 128


@jax.custom_batching.custom_vmap
def in_any_row(flags: Array) -> Bool[Array, ""]:
    """`flags.any()`, which under `jax.vmap` takes in the mapped axis too.

    A `lax.cond` on one flag for each row would run both branches. On this, it runs one.
    """
    return flags.any()


@in_any_row.def_vmap
def _in_any_mapped_row(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_row(flags), False


class Stages(NamedTuple):
    """The parts of sampling that at least one row uses."""

    draw: bool
    top_k: bool
    top_p: bool


class Sampler(struct.PyTreeNode):
    """Temperature, then top-k, top-p and min-p. The filters keep ties, as T5X's do.

    All but `stages` are traced, and each is a scalar or has the shape [batch].

    Attributes:
        temperature: Divides the logits. 0 is greedy decoding.
        top_k: Keeps this many of the likeliest tokens. 0 keeps all.
        top_p: Keeps the fewest likeliest tokens that have this much probability.
        min_p: Keeps the tokens that have at least this share of the likeliest one's probability.
        stages: Set by `specialized`. With None, the program holds every stage behind a branch.
    """

    temperature: ArrayLike = 0.0
    top_k: ArrayLike = 0
    top_p: ArrayLike = 1.0
    stages: Stages | None = struct.field(pytree_node=False, default=None)
    min_p: ArrayLike = 0.0

    def specialized(self) -> "Sampler":
        """A copy that compiles only the stages that these values use, and no branch.

        Call it outside `jax.jit`, since it reads them.
        """
        samples, top_k, top_p = map(np.asarray, (self.temperature, self.top_k, self.top_p))
        used = (samples != 0, (samples != 0) & (top_k > 0), (samples != 0) & (top_p < 1))
        return self.replace(stages=Stages(*(bool(rows.any()) for rows in used)))

    def branch(self, if_any_samples: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """Calls one of the two. The first must also serve the rows that are greedy."""
        if self.stages is not None:
            return if_any_samples() if self.stages.draw else otherwise()
        chosen: Value = lax.cond(in_any_row(~self.greedy), if_any_samples, otherwise)
        return chosen

    @property
    def greedy(self) -> Bool[Array, "*batch"]:
        return jnp.asarray(self.temperature) == 0

    def log_probs(self, logits: Logits) -> Logits:
        """The distribution to sample from. Callers take the argmax themselves when greedy."""
        temperature, top_k, top_p, min_p = (
            jnp.expand_dims(value, range(jnp.ndim(value), logits.ndim))
            for value in (self.temperature, self.top_k, self.top_p, self.min_p)
        )
        # Shifted first, so that a tiny temperature cannot overflow.
        shifted = logits - logits.max(-1, keepdims=True)
        scaled = shifted / jnp.where(temperature == 0, 1.0, temperature)
        branching = self.stages is None
        if self.stages is None or self.stages.top_k:
            scaled = _filter(scaled, top_k > 0, jnp.ones_like, top_k, branching)
        if self.stages is None or self.stages.top_p:
            scaled = _filter(scaled, top_p < 1, jax.nn.softmax, top_p, branching)
        return jax.nn.log_softmax(jnp.where(scaled < jnp.log(min_p), -jnp.inf, scaled))


def _filter(
    logits: Logits, used: Array, weigh: Callable[[Array], Array], needed: Array, branching: bool
) -> Logits:
    """Where `used`, masks all but the fewest top logits whose weights add up to `needed`.

    The top logit must be 0. With `branching`, work that no row needs is skipped.
    """

    def apply() -> Logits:
        # Distances below the top, as integers: non-negative floats are ordered as their bits are.
        gaps = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)
        search = _find_cut if branching else _bisect
        cut = search(gaps, weigh(logits), jnp.where(used, needed, 0))
        return jnp.where(~used | (gaps <= cut), logits, -jnp.inf)

    return lax.cond(in_any_row(used), apply, lambda: logits) if branching else apply()


def _find_cut(gaps: Array, weights: Array, needed: Array) -> Int[Array, "*rows 1"]:
    """The least gap within which the weights add up to `needed`.

    It is nearly always among the likeliest tokens, so the whole vocabulary is the last resort.
    """
    *rows, size = gaps.shape
    if size < 2 * SHORTLIST_GROUP * SHORTLIST_GROUPS:
        return _bisect(gaps, weights, needed)

    def in_groups(values: Array, filler: int) -> Array:
        padding = [(0, 0)] * len(rows) + [(0, -size % SHORTLIST_GROUP)]
        return jnp.pad(values, padding, constant_values=filler).reshape(*rows, SHORTLIST_GROUP, -1)

    grouped = in_groups(gaps, jnp.iinfo(jnp.int32).max), in_groups(weights, 0)
    nearest = lax.bitcast_convert_type(grouped[0].min(-2), jnp.float32)
    best, chosen = lax.top_k(-nearest, SHORTLIST_GROUPS)
    # Every token whose gap is below this is in a chosen group.
    bound = lax.bitcast_convert_type(jnp.abs(best.min(-1, keepdims=True)), jnp.int32)
    short_gaps, short_weights = (
        jnp.take_along_axis(each, chosen[..., None, :], -1).reshape(*rows, -1) for each in grouped
    )
    cut = jnp.minimum(_bisect(short_gaps, short_weights, needed), bound)
    beyond = jnp.where(gaps <= bound, weights, 0).sum(-1, keepdims=True) < needed
    return lax.cond(
        in_any_row(beyond),
        lambda: jnp.where(beyond, _bisect(gaps, weights, needed), cut),
        lambda: cut,
    )


def _bisect(gaps: Array, weights: Array, needed: Array) -> Int[Array, "*rows 1"]:
    """Finds the cut one bit at a time, which is exact and far cheaper than sorting."""

    def refine(step: Array, cut: Array) -> Array:
        wider = cut | (1 << (30 - step)).astype(jnp.int32)
        enough = jnp.where(gaps < wider, weights, 0).sum(-1, keepdims=True) >= needed
        return jnp.where(enough, cut, wider)

    return lax.fori_loop(0, 31, refine, jnp.zeros((*gaps.shape[:-1], 1), jnp.int32))


def draw(key: PRNGKeyArray, log_probs: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Samples by the Gumbel maximum, so that similar distributions agree under one key."""
    return argmax(perturb(key, log_probs))


def perturb(key: PRNGKeyArray, log_probs: Float[Array, " vocab"]) -> Float[Array, " vocab"]:
    return log_probs + gumbel(key, len(log_probs))


def argmax(logits: Logits) -> Int[Array, "*rows"]:
    """`jnp.argmax` in two levels, which a CPU does six times faster: most of it is a plain max."""
    groups = _Groups.of(logits)
    best = jnp.argmax(groups.maxima(), -1)
    members = groups.members(best[..., None])[..., 0, :]
    return (best * GROUP + jnp.argmax(members, -1)).astype(jnp.int32)


def top_tokens(logits: Logits, count: int, ordered_ties: bool = True) -> tuple[Array, Array]:
    """The `count` largest logits' tokens, and those logits. A tie goes to the lower token.

    Without `ordered_ties` that holds only for the first place, which saves a sort.

    `lax.top_k` may sort all that it is given. So it is given only the groups of tokens with the
    largest maxima, which hold them all. Places beyond the vocabulary have minus infinity.
    """
    *rows, size = logits.shape
    groups = _Groups.of(logits, count)
    best = lax.top_k(groups.maxima(), count)[1]
    best = jnp.sort(best) if ordered_ties else best
    members = groups.members(best).reshape(*rows, -1)
    values, places = lax.top_k(members, count)
    tokens = jnp.take_along_axis(best, places // GROUP, -1) * GROUP + places % GROUP
    return tokens.clip(max=size - 1), values


class _Groups(NamedTuple):
    """Logits in groups of GROUP tokens, padded with minus infinity.

    A last, shorter group is padded by itself. A CPU would pad a whole vocabulary, and run any
    logits processors that are fused with that, an element at a time.
    """

    whole: Float[Array, "*rows groups members"]
    last: Float[Array, "*rows 1 members"] | None

    @classmethod
    def of(cls, logits: Logits, fewest: int = 1) -> "_Groups":
        def grouped(values: Array, count: int) -> Array:
            padding = [(0, 0)] * len(rows) + [(0, count * GROUP - values.shape[-1])]
            return jnp.pad(values, padding, constant_values=-jnp.inf).reshape(*rows, count, GROUP)

        *rows, size = logits.shape
        count, rest = divmod(size, GROUP)
        if count < fewest or not rest:
            return cls(grouped(logits, max(count, fewest)), None)
        return cls(grouped(logits[..., :-rest], count), grouped(logits[..., -rest:], 1))

    def maxima(self) -> Float[Array, "*rows groups"]:
        return jnp.concatenate([part.max(-1) for part in self if part is not None], -1)

    def members(self, chosen: Int[Array, "*rows count"]) -> Float[Array, "*rows count members"]:
        if self.last is None:
            return jnp.take_along_axis(self.whole, chosen[..., None], -2)
        found = jnp.take_along_axis(self.whole, chosen[..., None], -2, mode="clip")
        return jnp.where(chosen[..., None] == self.whole.shape[-2], self.last, found)


class Role(enum.IntEnum):
    DRAFT = 0
    ACCEPT = 1
    RESIDUAL = 2
    POSITION = 3


class Noise(struct.PyTreeNode):
    """The random keys of one round. Its methods take a single row: call them under `jax.vmap`."""

    key: PRNGKeyArray  # Made from the seed and the sample id.
    round: Int[Array, "*batch"]
    generated: Int[Array, "*batch"]
    coupled: bool = struct.field(pytree_node=False)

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
