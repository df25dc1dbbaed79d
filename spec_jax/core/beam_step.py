"""One step of beam search, from the logits at the live hypotheses. It needs no model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core.beam_rules import BeamRules, Candidates
from spec_jax.core.loop import Status
from spec_jax.core.protocols import Settings, Tokens
from spec_jax.core.sampling import top_tokens


class Hypotheses(NamedTuple):
    """Best first. Entries past a length are 0."""

    tokens: Int[Array, "*batch beams capacity"]
    logprobs: Float[Array, "*batch beams capacity"]
    lengths: Int[Array, "*batch beams"]
    scores: Float[Array, "*batch beams"]  # The sum while it is live. -inf where there is none.

    @property
    def present(self) -> Bool[Array, "*batch beams"]:
        return self.scores > -jnp.inf


class Search(NamedTuple):
    live: Hypotheses
    finished: Hypotheses
    steps: Int[Array, "*batch"]
    status: Int[Array, "*batch"]  # A `Status`. STOP is for a search that its rules have ended.


def new_search(batch: int, beams: int, capacity: int) -> Search:
    """With one live hypothesis, which is empty."""
    entries, counts = jnp.zeros((batch, beams, capacity), jnp.int32), jnp.zeros(batch, jnp.int32)
    scores = jnp.full((batch, beams), -jnp.inf, jnp.float32)
    none = Hypotheses(
        entries, entries.astype(jnp.float32), jnp.zeros((batch, beams), jnp.int32), scores
    )
    return Search(none._replace(scores=scores.at[:, 0].set(0)), none, counts, counts)


def log_probs_after(
    logits: Float[Array, "batch beams vocab"],
    outputs: Int[Array, "batch beams capacity"],
    lengths: Int[Array, " batch"],
    text: Tokens,
    settings: Settings,
) -> Array:
    """As in transformers, the logits processors come after the softmax, and nothing renormalises.

    `outputs` are the hypotheses' tokens, which follow `text`.
    """
    text = text._replace(ids=jnp.pad(text.ids, ((0, 0), (0, outputs.shape[2]))))

    def process(log_probs: Array, output: Array) -> Array:
        return settings.process_logits(log_probs, text.append(output, lengths), lengths)

    return jax.vmap(process, 1, 1)(jax.nn.log_softmax(logits.astype(jnp.float32)), outputs)


def beam_step(
    search: Search,
    log_probs: Array,
    rules: BeamRules,
    end_tokens: Array,
    limit: Array,
    reported: Array | None = None,
) -> tuple[Search, Candidates]:
    """Extends one row's live hypotheses, given their log-probabilities [beams, vocab].

    A hypothesis records its tokens' entries in `reported`, if that is given in their place.

    Returns:
        The new search, and the candidates that its live hypotheses are.
    """
    live, beams, length = search.live, rules.beams, search.steps + 1
    sums = jnp.where(live.present[:, None], live.scores[:, None] + log_probs, -jnp.inf)
    # Enough that `beams` go on even if every hypothesis's best tokens are the end tokens.
    count = (1 + max(end_tokens.size, 1)) * beams
    candidates = rules.force(best_candidates(sums, count, rules.worst_first), length)
    ends = jnp.isin(candidates.tokens, end_tokens)

    def extended(chosen: Candidates) -> Hypotheses:
        newest = jnp.arange(live.tokens.shape[1]) == search.steps
        own = (log_probs if reported is None else reported)[chosen.parents, chosen.tokens]
        return Hypotheses(
            tokens=jnp.where(newest, chosen.tokens[:, None], live.tokens[chosen.parents]),
            logprobs=jnp.where(newest, own[:, None], live.logprobs[chosen.parents]),
            lengths=jnp.full(len(own), length),
            scores=chosen.sums,
        )

    going_on = candidates._replace(sums=jnp.where(ends, -jnp.inf, candidates.sums))
    going_on = _take(going_on, lax.top_k(going_on.sums, beams)[1])
    scores = rules.final_scores(candidates.sums, ends, length, limit)
    earlier = (
        jax.tree.map(lambda x: x[::-1], search.finished) if rules.worst_first else search.finished
    )
    pool = jax.tree.map(
        lambda *both: jnp.concatenate(both), earlier, extended(candidates._replace(sums=scores))
    )
    finished = _take(pool, lax.top_k(pool.scores, beams)[1])

    none_live = going_on.sums[0] == -jnp.inf
    endings = {
        Status.NOT_FINITE: ~(sums < jnp.inf).all() | (none_live & ~finished.present[0]),
        Status.STOP: none_live | rules.is_over(going_on.sums[0], finished.scores, length, limit),
        Status.LENGTH: length >= limit,
        Status.NO_ROOM: length >= live.tokens.shape[1],
    }
    status = jnp.select(list(endings.values()), [jnp.int32(ending) for ending in endings])
    return Search(extended(going_on), finished, length, status), going_on


def best_candidates(
    sums: Float[Array, "beams vocab"], count: int, last_first: bool = False
) -> Candidates:
    """The largest `count` sums. A tie goes to the first beam, or the last, then the lower token."""
    tokens, own_best = top_tokens(sums[::-1] if last_first else sums, count)
    best, places = lax.top_k(own_best.ravel(), count)
    parents = len(sums) - 1 - places // count if last_first else places // count
    return Candidates(best, parents, tokens.ravel()[places])


def rules_for_rows(rules: BeamRules, batch: int) -> BeamRules:
    """With a batch axis on every field, for `jax.vmap`."""
    spread: BeamRules = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (batch, *jnp.shape(x)[1:])), rules
    )
    return spread


def results(search: Search) -> Hypotheses:
    """For each row, the finished hypotheses or, if there are none, the live ones."""
    chosen: Hypotheses = where_rows(search.finished.present[:, 0], search.finished, search.live)
    return chosen


def where_rows(flags: Bool[Array, " batch"], chosen: Any, others: Any) -> Any:
    """`jnp.where` on two pytrees whose arrays have the batch as their first axis."""
    return jax.tree.map(jax.vmap(jnp.where), jax.tree.map(lambda _: flags, chosen), chosen, others)


def _take(tree: Any, places: Array) -> Any:
    return jax.tree.map(lambda array: array[places], tree)
