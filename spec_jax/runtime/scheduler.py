"""Decides the next step: which requests join a batch, what is prefilled, and how much is guessed.

`schedule` is a pure function. It reads no clock and touches no device, so a run repeats itself,
and every process of a job comes to the same plan.
"""

import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from spec_jax.drafters.records import Decision, Load, Reason
from spec_jax.limits import MAX_PROMPT_TOKENS
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import PartsVariant, is_bitwise
from spec_jax.runtime.plans import (
    BatchPlan,
    BatchView,
    Entry,
    History,
    PrefillPlan,
    Queue,
    ShapePolicy,
)
from spec_jax.runtime.prefiller import cached_as, chunk_size
from spec_jax.runtime.requests import Prompt
from spec_jax.runtime.shapes import SMALL_BATCH, Shape

USUAL_LENGTH = 64  # What an answer is expected to have, until some have finished.
# An answer that has outlasted the others is expected to grow by this share of its length.
LATE_GROWTH = 1 / 3


def schedule(
    engine: Engine,
    policy: ShapePolicy,
    waiting: Queue,
    batches: Mapping[Shape, BatchView],
    history: History,
) -> list[BatchPlan]:
    """Plans the next step.

    Args:
        engine: The models, with what their passes cost and what their prefix cache holds.
        policy: Chooses the shapes.
        waiting: The requests that have no row.
        batches: The batches that exist.
        history: What the session has seen so far.

    Returns:
        A plan for each batch that is to exist from now on.
    """
    running = [entry for batch in batches.values() for entry in batch.running]
    count, habits = sum(map(len, waiting.values())), policy.habits
    # While somebody is waiting for tokens, prompts are prefilled a little at a time.
    is_awaited = any(habits.chunks_prefill or entry.request.eager for entry in running)
    most_tokens = engine.traits.chunk_tokens if is_awaited else None
    plans = []
    for batch, line, preempting in policy.assign(in_line(waiting, running), batches):
        usable = min(policy.batch_size, batch.shape.rows)
        is_ready = len(line) <= usable - len(batch.running)
        joining = line if is_ready else []
        # Those who are left waiting count as load, or the draft would start whenever a row left.
        rows = len(batch.running) + len(joining) if is_ready else usable
        decision = _decide(engine, policy, batch, joining, rows, history)
        if not decision.shape.shares_state_with(batch.draft):
            batch = batch._replace(shareable=())  # That prefill has a state of another form.
        returning = [entry for entry in joining if entry.preempted_from]
        new = [entry for entry in joining if not entry.preempted_from]
        prefills = _prefills(engine, policy, batch, new, len(new) == count, most_tokens)
        admitted = [*returning, *(entry for each in prefills for entry in each.joining)]
        entries = [*batch.running, *admitted]
        min_running = _min_running(policy, batch.shape, len(entries), count - len(admitted))
        rounds = _rounds(engine, entries)
        plans.append(
            BatchPlan(batch.shape, preempting, decision, returning, prefills, rounds, min_running)
        )
    return plans


def in_line(waiting: Queue, running: Iterable[Entry]) -> Iterator[Entry]:
    """Next comes the group that would then hold the fewest rows, and within it the oldest."""
    held = dict.fromkeys(waiting, 0)
    for entry in running:
        held[entry.group] = held.get(entry.group, 0) + 1
    lines = (zip(itertools.count(held[group]), own.values()) for group, own in waiting.items())
    return (entry for _, entry in heapq.merge(*lines, key=lambda pair: (pair[0], pair[1].handle)))


def _decide(
    engine: Engine,
    policy: ShapePolicy,
    batch: BatchView,
    joining: Sequence[Entry],
    rows: int,
    history: History,
) -> Decision:
    """Describes the load of a batch with `rows` rows in use, and asks the draft's policy."""
    shape, entries = batch.shape, [*batch.running, *joining]
    if not entries:
        return Decision(batch.draft, Reason.NOTHING_TO_GUESS, Load(shape.rows, 0))
    options, is_drafting = [entry.request.options for entry in entries], batch.draft.steps > 0
    unseen = joining if is_drafting else entries
    to_prefill = sum(len(each.prompt) + each.generated + engine.audio_positions for each in unseen)
    if batch.running and not is_drafting:  # The draft then starts in every row of the batch.
        to_prefill += shape.rows * policy.prompt_width(shape, max(len(e.prompt) for e in entries))
    load = Load(
        shape.rows,
        max(rows, round(batch.recent_load)) if policy.habits.expects_recent_load else rows,
        beams=shape.beams.beams if shape.beams else 1,
        sampled=any(each.temperature for each in options),
        deterministic=all(map(engine.is_deterministic, options)),
        tokens_to_come=sum(_tokens_to_come(entry, history) for entry in entries),
        tokens_to_prefill=to_prefill,
        current=batch.draft,
        one_shape=policy.habits.compiled_ahead,
        one_beam=shape.beams is not None and shape.beams.beams == 1,
    )
    decision = engine.policy.choose(load, history.acceptance)
    if decision.shape.steps or policy.may_skip_draft(shape):
        return decision
    return decision._replace(shape=engine.policy.usual_shape(load), reason=Reason.GIVEN)


def _tokens_to_come(entry: Entry, history: History) -> float:
    options, generated = entry.request.options, entry.generated
    if entry.request.is_scored:  # A draft could do nothing for it.
        return 0
    usual = history.tokens / history.answers if history.answers else USUAL_LENGTH
    length = max(usual, (1 + LATE_GROWTH) * generated, options.min_new_tokens)
    return min(length, options.max_new_tokens) - generated


def _prefills(
    engine: Engine,
    policy: ShapePolicy,
    batch: BatchView,
    joining: list[Entry],
    are_all: bool,
    tokens: int | None,
) -> list[PrefillPlan]:
    """For as many of `joining` as about `tokens` tokens allow, or else for all.

    `are_all` says that no other request is waiting.
    """
    shape, cached = batch.shape, _cached_tokens(engine, policy, batch.shape, joining)
    if joining and not cached and _fills(engine, policy, batch, joining, are_all):
        prompts = [entry.prompt for entry in joining]
        return [PrefillPlan(prompts, joining, shape.rows, shape.prompt, fills=True)]
    partial, begun = batch.partial or (None, 0)
    sharing: dict[Prompt, list[Entry]] = {}
    for entry in sorted(joining, key=lambda entry: entry.prompt != partial):
        sharing.setdefault(entry.prompt, []).append(entry)
    plans = [PrefillPlan([], sharing.pop(p)) for p in list(sharing) if p in batch.shareable]
    # With `bitwise`, when rows finish must not change the shapes that a prompt meets.
    bitwise = is_bitwise(engine, shape.rows)
    most = 1 if bitwise or tokens is not None else policy.refill_rows(shape)
    unplanned = list(sharing)
    while unplanned and (tokens is None or tokens > 0):
        first, width = unplanned[0], policy.prompt_width(shape, len(unplanned[0]))
        left = len(first) - 1 - (begun if first == partial else cached.get(first, 0))
        in_chunks = chunk_size(engine, width) and (policy.habits.chunks_prefill or not bitwise)
        is_too_long = bool(in_chunks) and tokens is not None and left > engine.traits.chunk_tokens
        if is_too_long or first == partial or first in cached:
            ready = [] if is_too_long else sharing[first]
            plans.append(PrefillPlan([first], ready, engine.pad_rows(1), width, resumes=True))
            if tokens is not None:
                break
            unplanned = unplanned[1:]
            continue
        fresh = list(itertools.takewhile(lambda prompt: prompt not in cached, unplanned[:most]))
        width = policy.prompt_width(shape, max(map(len, fresh)))
        rows = engine.pad_rows(max(min(most, engine.traits.prefill_tokens // width), 1))
        count = min(rows, len(fresh))
        prompts, unplanned = unplanned[:count], unplanned[count:]
        width = policy.prompt_width(shape, max(map(len, prompts)))
        plans.append(PrefillPlan(prompts, [e for p in prompts for e in sharing[p]], rows, width))
        tokens = None if tokens is None else tokens - sum(map(len, prompts))
    return plans


def _cached_tokens(
    engine: Engine, policy: ShapePolicy, shape: Shape, joining: list[Entry]
) -> dict[Prompt, int]:
    """For the prompts that go by way of the prefix cache, how many tokens it has of each now."""
    cache, least = engine.prefix_cache, policy.habits.least_cached
    prompts = dict.fromkeys(entry.prompt for entry in joining)
    if not (prompts and engine.supports_refill):
        return {}
    cached = {}
    if not engine.traits.caches_whole_rows:
        # Only a prompt that is prefilled by itself meets the same shapes each time. It takes the
        # same passes whether the cache has it, lacks it or is turned off.
        is_alone = policy.habits.compiled_ahead or min(policy.batch_size, shape.rows) == 1
        parts = PartsVariant.of(engine, shape)
        for prompt in prompts if is_alone else ():
            width = policy.prompt_width(shape, len(prompt))
            if chunk_size(engine, width) or (cache and cache.has_encoder and len(prompt) >= least):
                cached[prompt] = (
                    cache.find(cached_as(engine, prompt, parts, width))[0] if cache else 0
                )
        return cached
    openings = set()  # A prompt that begins as an earlier one does will find that one's tokens.
    for prompt in prompts:
        if cache and (opening := cache.opening(prompt, least)):
            if (count := cache.find(prompt)[0]) >= least or opening in openings:
                cached[prompt] = count
            openings.add(opening)
    return cached


def _fills(
    engine: Engine, policy: ShapePolicy, batch: BatchView, joining: list[Entry], are_all: bool
) -> bool:
    """Whether to prefill the whole batch in one pass."""
    rows, prompt, *_ = batch.shape
    if not engine.supports_refill:
        return True
    if policy.habits.compiled_ahead:
        return False
    if rows == 1:  # Unless it has more room than the prompt needs.
        return policy.prompt_width(batch.shape, len(joining[0].prompt)) == prompt
    is_small = rows <= SMALL_BATCH and rows * prompt <= MAX_PROMPT_TOKENS
    shares_none = len({entry.prompt for entry in joining}) == len(joining)
    return batch.is_new and are_all and is_small and shares_none


def _rounds(engine: Engine, entries: Collection[Entry]) -> int:
    """An eager request's first tokens come at once, and few are wasted if it is cancelled."""
    rounds = [entry.rounds for entry in entries if entry.request.eager]
    return min(engine.eager_rounds, 1 + min(rounds) // 4) if rounds else engine.most_rounds


def _min_running(policy: ShapePolicy, shape: Shape, running: int, waiting: int) -> int:
    if policy.habits.reports_at_once:
        return running
    needed = min(waiting, policy.refill_rows(shape))
    return min(min(policy.batch_size, shape.rows) - needed + 1, running) if needed else 1
