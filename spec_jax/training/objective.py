"""How far a draft's predictions are from the target's: the loss, and α."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core.sampling import Sampler, argmax

SLOT_DECAY = 4.0  # Slot k of a block weighs exp(−k / 4), as in DSpark.


def _kl(log_p: Array, log_q: Array) -> Array:
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def _jensen_shannon(log_p: Array, log_q: Array) -> Array:
    middle = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
    return (_kl(log_p, middle) + _kl(log_q, middle)) / 2


DIVERGENCES: dict[str, Callable[[Array, Array], Array]] = {
    "forward_kl": _kl,
    "reverse_kl": lambda log_p, log_q: _kl(log_q, log_p),
    "jensen_shannon": _jensen_shannon,
    # Doubled, to the L1 distance that DSpark's weights are meant for.
    "total_variation": lambda log_p, log_q: jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)).sum(-1),
}


class Prediction(NamedTuple):
    """A draft's blocks, each begun at some place of an answer. A model's are one slot long."""

    logits: Float[Array, "batch anchors slots choices"]
    places: Int[Array, "batch anchors slots"]  # Which token of the answer each is for.
    valid: Bool[Array, "batch anchors slots"]
    tokens: Int[Array, " choices"] | None = None  # What the logits stand for, unless every token.
    odds: Float[Array, "batch anchors slots"] | None = None  # Its own log-odds of standing.


class Tally(NamedTuple):
    """Sums, which add up over batches."""

    loss: Array
    weight: Array
    accepted: Array  # Guesses expected to be accepted,
    judged: Array  # out of those expected to be judged.


@dataclasses.dataclass(frozen=True)
class Objective:
    divergence: str
    label_weight: float  # The share of cross-entropy with the answer itself.
    sampler: Sampler  # That the answers were drawn with, and α is for.

    def __call__(self, draft: Prediction, target_logits: Array, answers: Array) -> Tally:
        pick = jax.vmap(lambda row, places: row[places.clip(max=len(row) - 1)])

        def aligned(values: Array) -> Array:
            return pick(values if draft.tokens is None else values[..., draft.tokens], draft.places)

        log_p = jax.nn.log_softmax(aligned(target_logits))
        log_q, labels = jax.nn.log_softmax(draft.logits), pick(answers, draft.places)
        tokens = jnp.arange(log_q.shape[-1]) if draft.tokens is None else draft.tokens
        cross_entropy = -jnp.where(tokens == labels[..., None], log_q, 0).sum(-1)
        loss = (1 - self.label_weight) * DIVERGENCES[self.divergence](log_p, log_q)
        loss += self.label_weight * cross_entropy

        logits = jax.lax.stop_gradient(draft.logits)
        if self.sampler.temperature == 0:
            acceptance = (tokens[argmax(logits)] == labels).astype(jnp.float32)
        else:
            drawn_from = aligned(self.sampler.log_probs(target_logits))
            acceptance = jnp.exp(jnp.minimum(drawn_from, self.sampler.log_probs(logits))).sum(-1)
        if draft.odds is not None:
            loss += optax.sigmoid_binary_cross_entropy(draft.odds, acceptance)

        weights = draft.valid * jnp.exp(-jnp.arange(draft.valid.shape[-1]) / SLOT_DECAY)
        accepted = jnp.cumprod(jnp.where(draft.valid, acceptance, 0), -1)
        judged = jnp.insert(accepted[..., :-1], 0, 1, axis=-1) * draft.valid
        return Tally((loss * weights).sum(), weights.sum(), accepted.sum(), judged.sum())
