"""The draft's half of a round: guess tokens one after another."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from spec_jax.core import optional
from spec_jax.core.protocols import Guess, Guesser, Proposal, Round, Tokens
from spec_jax.core.sampling import argmax, draw

Carry = TypeVar("Carry")


class Drafted(NamedTuple):
    proposal: Proposal
    confidence: Float[Array, "batch gamma"]  # The guesser's own belief in each token.
    state: Any


class _Scan(NamedTuple):
    slot: Int[Array, ""]
    text: Tokens
    going: Bool[Array, " batch"]
    chance: Float[Array, " batch"]  # That every guess so far will be accepted.
    q: Float[Array, "batch gamma vocab"]
    confidence: Float[Array, "batch gamma"]
    state: Any


def draft_scan(
    guesser: Guesser,
    state: Any,
    now: Round,
    gamma: int,
    min_chance: ArrayLike = 0.0,
    confidence_bias: ArrayLike = 0.0,
) -> Drafted:
    """Draws up to `gamma` tokens for each row, x_i ~ q_i. A row stops after an end token.

    The last two arguments are scalars, or have the shape [batch].

    Args:
        guesser: Predicts each next token.
        state: The guesser's.
        now: The committed text, the settings and this round's random keys.
        gamma: The most tokens to draw. It is static.
        min_chance: A row stops once the chance that all its guesses are accepted is below this.
            The guess that causes the stop is kept, because dropping a token for what it is would
            bias the output. Only one whose chance was known before it was drawn is left out.
        confidence_bias: Added to the guesser's confidence in a token, to give the chance that
            the token is accepted.

    Returns:
        The proposal, with tokens [batch, gamma] and q [batch, gamma, vocab]; the confidence in
        each token; and the guesser's new state.
    """

    next_guess, state = begin_guessing(guesser, state, now)

    def step(scan: _Scan) -> _Scan:
        guess, state = next_guess(scan.state, scan.text, scan.going)
        logits = fit_vocabulary(guess.logits, now.vocab_size)
        logits = now.settings.process_logits(logits, scan.text, now.noise.generated + scan.slot)
        token, q = _draw_guess(logits, now, scan.slot)
        belief = jnp.take_along_axis(q, token[:, None], 1)[:, 0]
        # A sampled guess need not be the target's favourite: half of even the rare ones pass.
        judged = jnp.where(now.settings.sampler.greedy, belief, (1 + belief) / 2)
        confidence = guess.trust * (judged if guess.chance is None else guess.chance)
        chance = scan.chance * jnp.clip(confidence + confidence_bias, 0.0, 1.0)
        # Broken logits make all of q NaN, whichever token was drawn; they count as no guess.
        drawn = scan.going & (guess.trust > 0) & jnp.isfinite(belief + confidence)
        if guess.chance is not None:
            drawn &= chance >= min_chance
        confidence = jnp.where(drawn, confidence, 0.0)
        ended = now.settings.ends(token[:, None])[:, 0]
        return _Scan(
            slot=scan.slot + 1,
            text=scan.text.append(token[:, None], drawn),
            going=drawn & ~ended & (scan.slot + 1 < now.budget) & (chance >= min_chance),
            chance=chance,
            q=scan.q.at[:, scan.slot].set(q),
            confidence=scan.confidence.at[:, scan.slot].set(confidence),
            state=state,
        )

    batch = len(now.budget)
    first = _Scan(
        slot=jnp.int32(0),
        text=now.text,
        going=now.budget > 0,
        chance=jnp.ones(batch, jnp.float32),
        q=jnp.zeros((batch, gamma, now.vocab_size), jnp.float32),
        confidence=jnp.zeros((batch, gamma), jnp.float32),
        state=state,
    )
    last = repeat(step, first, gamma, lambda scan: scan.going.any(), now.settings.fixed_length)
    tokens = last.text.window(now.text.lengths, gamma)
    proposal = Proposal(tokens, last.text.lengths - now.text.lengths, last.q)
    return Drafted(proposal, last.confidence, last.state)


def begin_guessing(
    guesser: Guesser, state: Any, now: Round
) -> tuple[Callable[[Any, Tokens, Array], tuple[Guess, Any]], Any]:
    """Returns the method that makes this round's guesses, and the state to give it first."""
    if not now.settings.fixed_length:
        return guesser.guess, state
    state = optional.begin_round(guesser, state, now.text, now.budget > 0)
    return functools.partial(optional.guess_once, guesser), state


@jax.named_scope("draft_steps")  # Profiles and `planning.hlo` find the loop by this name.
def repeat(
    step: Callable[[Carry], Carry],
    first: Carry,
    most: int,
    useful: Callable[[Carry], Array],
    fixed_length: bool,
) -> Carry:
    """Applies `step` `most` times. Unless `fixed_length`, it stops once that is not `useful`."""
    if not fixed_length:
        return repeat_while(step, first, most, useful)
    last: Carry = lax.fori_loop(0, most, lambda _, carry: step(carry), first)
    return last


def repeat_while(
    step: Callable[[Carry], Carry], first: Carry, most: ArrayLike, useful: Callable[[Carry], Array]
) -> Carry:
    """One `lax.while_loop` that applies `step` while that is `useful`, at most `most` times."""
    return lax.while_loop(
        lambda counted: (counted[0] < most) & useful(counted[1]),
        lambda counted: (counted[0] + 1, step(counted[1])),
        (jnp.int32(0), first),
    )[1]


def _draw_guess(logits: Array, now: Round, slot: Array) -> tuple[Array, Array]:
    sampler = now.settings.sampler

    def greedy() -> tuple[Array, Array]:
        return argmax(logits), jax.nn.softmax(logits)

    def sample() -> tuple[Array, Array]:
        log_q = sampler.log_probs(logits)
        token = jax.vmap(lambda noise, row: draw(noise.for_draft(slot), row))(now.noise, log_q)
        return token, jnp.exp(log_q)

    def sample_unless_greedy() -> tuple[Array, Array]:
        (best, beliefs), (token, q) = greedy(), sample()
        is_greedy = sampler.greedy
        return jnp.where(is_greedy, best, token), jnp.where(is_greedy[..., None], beliefs, q)

    return sampler.branch(sample_unless_greedy, greedy)


def fit_vocabulary(logits: Array, size: int) -> Array:
    """Models that share a tokenizer may still pad their vocabularies differently."""
    missing = max(size - logits.shape[1], 0)
    logits = logits[:, :size].astype(jnp.float32)
    return jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf)
