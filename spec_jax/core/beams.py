"""Speculative beam search: draft a forest, score it in one pass, replay the true steps.

A step of beam search needs only the target's logits at the live hypotheses. So a draft grows a
forest from them, and the target scores all of it at once. The steps are then made as they would
have been without a draft, for as long as every new live hypothesis is a node of the forest. The
draft decides only how many steps a pass yields. The idea is in appendix A.4 of Leviathan et al.

All the hypotheses of a prompt lie in one row of the cache. Each has a mask of the slots that hold
its tokens, so they share their common prefix and no cache is ever reordered.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from spec_jax.core.beam_rules import BeamRules
from spec_jax.core.beam_slots import BeamSlots
from spec_jax.core.beam_step import (
    Hypotheses,
    Search,
    beam_step,
    log_probs_after,
    new_search,
    results,
    rules_for_rows,
    where_rows,
)
from spec_jax.core.drafting import repeat, repeat_while
from spec_jax.core.loop import Source, Status, checked_prompts, prefill_target
from spec_jax.core.protocols import Block, Model, Precomputed, Prefill, Settings, Tokens
from spec_jax.core.trees import Forest, Nodes, gather


class BeamRound(NamedTuple):
    """What a forest's drafter is told."""

    text: Tokens  # What the hypotheses continue: T5's start token, or the prompt.
    search: Search
    roots: Block  # The last token of each live hypothesis.
    limit: Int[Array, " batch"]
    settings: Settings
    rules: BeamRules  # With a batch axis.
    vocab_size: int  # The target's.


class BeamOutcome(NamedTuple):
    """What a forest's drafter learns from the target's pass."""

    nodes: Nodes
    logits: Float[Array, "batch width vocab"]  # The target's, after each node.
    places: Int[Array, "batch beams"]  # The node that each live hypothesis is, or -1.
    kept: Block  # The nodes that the target's cache now holds.
    hidden: tuple[Array, ...]  # The target's states at those.
    parents: Int[Array, "batch beams"]  # The one of them that each live hypothesis follows.


class ForestDrafter(Protocol):
    """A source of forests. Nothing that it does can change the search's result."""

    @property
    def size(self) -> int:
        """The guesses in a forest."""

    @property
    def depth(self) -> int:
        """The most guesses that follow one another."""

    @property
    def supports_refill(self) -> bool:
        """Whether a running batch can take new prompts; `core.optional` says what that needs."""

    def spare_slots(self, beams: int) -> int:
        """The cache slots that it needs from the roots' on."""

    def init(self, prompts: Tokens, target: Prefill, room: int, beams: int, vocab_size: int) -> Any:
        """Its state, as for a `Drafter`."""

    def grow(self, state: Any, now: BeamRound) -> tuple[Forest, Any]:
        """Guesses for each row, and the new state."""

    def update(self, state: Any, outcome: BeamOutcome) -> Any:
        """Its state for the next round."""


class BeamParts(NamedTuple):
    """With no drafter, this is plain beam search."""

    target: Model
    rules: BeamRules
    drafter: ForestDrafter | None = None


class BeamOutput(NamedTuple):
    hypotheses: Hypotheses
    steps: Int[Array, " batch"]
    # A `Source` for each step: DRAFT if all that it kept alive had been guessed.
    sources: Int[Array, "batch capacity"]
    status: Int[Array, " batch"]  # Status
    rounds: Int[Array, " batch"]
    drafted: Int[Array, " batch"]


class BeamState(NamedTuple):
    text: Tokens
    cache: Any  # Valid for all of each live hypothesis but its last token.
    draft_state: Any
    slots: BeamSlots
    search: Search
    context_left: Int[Array, " batch"]
    sources: Int[Array, "batch capacity"]
    rounds: Int[Array, " batch"]
    drafted: Int[Array, " batch"]


def beam_search(parts: BeamParts, prompts: Tokens, settings: Settings, capacity: int) -> BeamOutput:
    """Searches to the end in one `lax.while_loop`.

    Args:
        parts: The target, the rules and the drafter.
        prompts: Ids [batch, width], padded at the end, and their lengths [batch].
        settings: The token limit, end tokens and logits processors. Its sampler is not used.
        capacity: The room for each hypothesis. It must be static under `jax.jit`.

    Returns:
        Each row's hypotheses, best first. Check `status`, since a jitted loop cannot raise.
    """
    return output_of(advance(parts, start(parts, prompts, capacity), settings, capacity))


def start(
    parts: BeamParts, prompts: Tokens, capacity: int, precomputed: Precomputed | None = None
) -> BeamState:
    """Prefills the prompts, and returns the state to `advance`."""
    prompts, (target, rules, drafter) = checked_prompts(prompts), parts
    batch, beams = len(prompts.lengths), rules.beams
    # A step leaves at most one node for each beam in the cache.
    room = beams * capacity + (beams if drafter is None else drafter.spare_slots(beams))
    prefill = prefill_target(target, prompts, room, precomputed)
    counts = jnp.zeros(batch, jnp.int32)
    return BeamState(
        text=prefill.text,
        cache=prefill.cache,
        draft_state=drafter and drafter.init(prompts, prefill, room, beams, target.vocab_size),
        slots=BeamSlots.after(prefill.text, room, beams),
        search=new_search(batch, beams, capacity),
        context_left=prefill.context_length - prefill.text.lengths,
        sources=jnp.zeros((batch, capacity), jnp.int32),
        rounds=counts,
        drafted=counts,
    )


@jax.named_scope("rounds")
def advance(
    parts: BeamParts,
    state: BeamState,
    settings: Settings,
    rounds: ArrayLike,
    min_running: ArrayLike = 1,
) -> BeamState:
    """Runs some rounds, as `loop.advance` does."""
    limit = jnp.minimum(jnp.asarray(settings.max_new_tokens, jnp.int32), state.context_left)
    settings = settings.replace(max_new_tokens=limit)
    status = jnp.where(limit > 0, state.search.status, Status.LENGTH.value)
    state = state._replace(search=state.search._replace(status=status))

    def unfinished(state: BeamState) -> Array:
        return (state.search.status == Status.RUNNING).sum() >= min_running

    return repeat_while(lambda s: beam_round(parts, s, settings), state, rounds, unfinished)


def output_of(state: BeamState) -> BeamOutput:
    search = state.search
    counts = state.rounds, state.drafted
    return BeamOutput(results(search), search.steps, state.sources, search.status, *counts)


def beam_round(parts: BeamParts, state: BeamState, settings: Settings) -> BeamState:
    """One pass of the target, and as many steps as it serves."""
    (target, _, drafter), slots, draft_state = parts, state.slots, state.draft_state
    now, running = _describe_round(parts, state, settings), state.search.status == Status.RUNNING
    nodes = Nodes.of_roots(now.roots)
    if drafter is not None:
        forest, draft_state = drafter.grow(draft_state, now)
        nodes = Nodes.of_forest(now.roots, forest)
    block = nodes.block(now.roots)
    logits, cache, hidden = target.score(state.cache, block)
    replay = _replay(now, nodes, logits, state.sources, 0 if drafter is None else drafter.depth)

    kept, parents = block, replay.parents
    if drafter is not None:  # Only the ancestors of the live hypotheses stay in the cache.
        live = replay.search.live.present & running[:, None]
        path, kept, parents = nodes.ancestors(block, parents, live)
        cache = target.keep_path(cache, block.start, path)
        hidden = tuple(gather(each, path) for each in hidden)
        outcome = BeamOutcome(nodes, logits, replay.nodes, kept, hidden, parents)
        draft_state = drafter.update(draft_state, outcome)
    return state._replace(
        cache=cache,
        draft_state=draft_state,
        slots=slots.adding(kept, parents),
        search=replay.search,
        sources=replay.sources,
        rounds=state.rounds + running,
        drafted=state.drafted + (nodes.valid & (nodes.depths > 0)).sum(1, dtype=jnp.int32),
    )


def _describe_round(parts: BeamParts, state: BeamState, settings: Settings) -> BeamRound:
    search, text = state.search, state.text
    latest = jax.vmap(lambda tokens, steps: tokens[:, steps - 1])(search.live.tokens, search.steps)
    tokens = jnp.where(search.steps[:, None] > 0, latest, text.window(text.lengths - 1, 1))
    valid = search.live.present & (search.status == Status.RUNNING)[:, None]
    roots = state.slots.roots(tokens, valid, text.lengths - 1 + search.steps)
    limit, rules = jnp.asarray(settings.max_new_tokens), rules_for_rows(parts.rules, len(tokens))
    return BeamRound(text, search, roots, limit, settings, rules, parts.target.vocab_size)


class _Replay(NamedTuple):
    search: Search
    going: Bool[Array, " batch"]
    nodes: Int[Array, "batch beams"]  # Where each live hypothesis is in the block, or -1.
    parents: Int[Array, "batch beams"]  # The node that each one's last token follows.
    sources: Int[Array, "batch capacity"]


def _replay(now: BeamRound, nodes: Nodes, logits: Array, sources: Array, depth: int) -> _Replay:
    """Makes true steps until a live hypothesis is no node. The first needs only the roots."""
    end_tokens = jnp.ravel(jnp.asarray(now.settings.end_tokens))

    def step(replay: _Replay) -> _Replay:
        before, own = replay.search, gather(logits, replay.nodes)
        log_probs = log_probs_after(own, before.live.tokens, before.steps, now.text, now.settings)
        reported = now.settings.reported(jax.nn.log_softmax(own), log_probs)
        each_row = jax.vmap(beam_step, (0, 0, 0, None, 0, 0))
        search, chosen = each_row(before, log_probs, now.rules, end_tokens, now.limit, reported)
        parents = gather(replay.nodes, chosen.parents)
        places = nodes.find(parents, chosen.tokens)
        running = search.status == Status.RUNNING
        going = running & ((places >= 0) | ~search.live.present).all(1)
        reached = (search.steps - now.search.steps)[:, None]
        guessed = (nodes.valid & (nodes.depths == reached)).any(1)
        source = jnp.select(
            [going, running & guessed], [Source.DRAFT.value, Source.CORRECTED.value]
        )
        newest = jnp.arange(sources.shape[1]) == before.steps[:, None]
        after = _Replay(
            search, going, places, parents, jnp.where(newest, source[:, None], replay.sources)
        )
        stepped: _Replay = where_rows(replay.going, after, replay)
        return stepped

    # The live hypotheses come first among the roots, and the roots first in the block.
    roots = jnp.broadcast_to(jnp.arange(now.rules.beams), now.roots.valid.shape)
    first = _Replay(now.search, now.search.status == Status.RUNNING, roots, roots, sources)
    if depth == 0:
        return step(first)
    return repeat(
        step, first, depth + 1, lambda replay: replay.going.any(), now.settings.fixed_length
    )
