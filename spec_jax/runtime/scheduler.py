"""Decides the next step: which requests join a batch, what is read, and how much is guessed.

`schedule` is a pure function. It reads no clock and touches no device, so a run repeats itself,
and every process of a job comes to the same plan.
"""

import heapq
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from spec_jax.drafters.guess_costs import LEAST_GAIN, Acceptance
from spec_jax.hardware import costs
from spec_jax.limits import MAX_PROMPT_TOKENS
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.prefix_cache import BLOCK, WORTH_COMPILING
from spec_jax.runtime.requests import Prompt, Request, TableSizes
from spec_jax.runtime.shapes import SMALL_BATCH, Shape

USUAL_LENGTH = 64  # What an answer is expected to have, until some have finished.
# An answer that has outlasted the others is expected to grow by this share of its length.
LATE_GROWTH = 1 / 3


class Entry(NamedTuple):
    """A request in a session, with its progress."""

    handle: int
    request: Request
    prompt: Prompt  # The request's, which is made only once.
    group: Hashable = None  # Groups share the rows fairly.
    generated: int = 0
    rounds: int = 0
    cached_tokens: int = 0  # Those of its prompt that came from the prefix cache.


Queue = Mapping[Hashable, Mapping[int, Entry]]  # For each group, its waiting entries by handle.


class BatchView(NamedTuple):
    """What the scheduler knows of a batch. With a shape alone, it is a new one."""

    shape: Shape
    running: Collection[Entry] = ()
    drafting: bool = False
    gamma: int | None = None  # As in its last plan.
    kept: Collection[Prompt] = ()  # Prompts whose reading is still there to be used again.
    half_read: tuple[Prompt, int] | None = None  # A prompt, and how many of its tokens are read.
    recent_load: float = 0  # The most rows that have been running lately.
    is_new: bool = True  # No request has joined it since its shape was chosen.


class History(NamedTuple):
    """What a session has seen so far."""

    acceptance: Acceptance = Acceptance()
    answers: int = 0  # Those that have finished.
    tokens: int = 0  # Theirs.


class Reading(NamedTuple):
    """One pass over prompts, and the requests that then take a row."""

    prompts: list[Prompt]  # Empty if `joining` use a reading that is kept.
    joining: list[Entry]  # Requests with the same prompt share its reading.
    rows: int = 0  # With `width`, the padded shape of the pass.
    width: int = 0
    fills: bool = False  # The pass is the whole batch's, so no row has to be copied.
    # Carry on with the one prompt from what is half read or in the prefix cache: to its end if
    # requests are joining, and otherwise for `costs.chunk_tokens()` tokens.
    resumes: bool = False


class BatchPlan(NamedTuple):
    """What one batch does in a step: its readings, and then some rounds."""

    shape: Shape
    drafting: bool
    readings: list[Reading]
    gamma: int | None  # The draft's steps in a round. 0 is no draft, and None the drafter's own.
    rounds: int  # The most to run.
    min_running: int  # They end sooner once fewer rows than this are unfinished.


class ShapePolicy(Protocol):
    """Which shapes the batches have, and so which programs are compiled."""

    batch_size: int  # The most requests in one batch.
    # For a server, the room in every program for the logits processors. Otherwise None, and each
    # program is compiled for the requests at hand.
    table_sizes: TableSizes | None

    def check(self, request: Request) -> None:
        """Refuses a request that no batch could take."""

    def assign(
        self, line: Iterator[Entry], batches: Mapping[Shape, BatchView]
    ) -> list[tuple[BatchView, list[Entry]]]:
        """The batches of the next step, each with the first entries in `line` that may join it.

        They are as many as it has free rows, or a refill's worth if that is more.
        """

    def prompt_width(self, shape: Shape, tokens: int) -> int:
        """The padded width at which a prompt is read for a batch of this shape."""

    def refill_rows(self, shape: Shape) -> int:
        """How many prompts are read together. They wait until there are rows for them all."""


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
        waiting: The requests that have no row yet.
        batches: The batches that exist.
        history: What the session has seen so far.

    Returns:
        A plan for each batch that is to exist from now on.
    """
    running = [entry for batch in batches.values() for entry in batch.running]
    count = sum(map(len, waiting.values()))
    serves = policy.table_sizes is not None
    # While somebody is waiting for tokens, prompts are read a little at a time.
    is_awaited = any(serves or entry.request.eager for entry in running)
    tokens_to_read = costs.chunk_tokens() if is_awaited else None
    plans = []
    for batch, line in policy.assign(in_line(waiting, running), batches):
        shape = batch.shape
        usable = min(policy.batch_size, shape.rows)
        free = usable - len(batch.running)
        joining = line if len(line) <= free else []
        entries = [*batch.running, *joining]
        # Those who are left waiting count as load, or the draft would start whenever a row left.
        load = usable if len(line) > free else len(entries)
        if serves:  # Its clients come back, and each start of the draft reads all the prompts.
            load = max(load, round(batch.recent_load))
        drafting = _drafts(engine, batch, joining, load, history) if entries else batch.drafting
        kept = batch.kept if drafting == batch.drafting else ()
        cached = _cached_tokens(engine, joining, serves)
        may_fill = joining and not serves and not cached
        if may_fill and _fills(engine, batch, joining, len(joining) == count):
            prompts = [entry.prompt for entry in joining]
            readings = [Reading(prompts, joining, shape.rows, shape.prompt, fills=True)]
        else:
            readings = _readings(engine, policy, batch, joining, kept, cached, tokens_to_read)
        entries = [*batch.running, *(entry for each in readings for entry in each.joining)]
        left = count - (len(entries) - len(batch.running))
        plans.append(
            BatchPlan(
                shape,
                drafting,
                readings,
                gamma=gamma_for(engine, batch, entries, drafting, None if serves else history),
                rounds=_rounds(engine, entries),
                min_running=_min_running(policy, shape, len(entries), left),
            )
        )
    return plans


def in_line(waiting: Queue, running: Iterable[Entry]) -> Iterator[Entry]:
    """Next comes the group that would then hold the fewest rows, and within it the oldest."""
    held = dict.fromkeys(waiting, 0)
    for entry in running:
        held[entry.group] = held.get(entry.group, 0) + 1
    lines = (zip(itertools.count(held[group]), own.values()) for group, own in waiting.items())
    return (entry for _, entry in heapq.merge(*lines, key=lambda pair: (pair[0], pair[1].handle)))


def gamma_for(
    engine: Engine, batch: BatchView, entries: list[Entry], drafting: bool, history: History | None
) -> int | None:
    """`BatchPlan.gamma`. With no `history` it is one of few, as a server's must be."""
    if not drafting:
        return 0
    if (guess_costs := engine.guess_costs_of(batch.shape)) is None:
        return None
    if not all(engine.may_steer(entry.request.options) for entry in entries):
        return guess_costs.fixed_gamma if engine.fixed_rounds else None
    if not engine.fixed_rounds:
        return guess_costs.widest(batch.shape.rows)
    if history is None:
        return guess_costs.scan_length(batch.shape.rows)
    return guess_costs.having_seen(history.acceptance).scan_length(batch.shape.rows, batch.gamma)


def _drafts(
    engine: Engine, batch: BatchView, joining: list[Entry], load: int, history: History
) -> bool:
    """Whether the time that the draft saves on these answers is more than its reading takes."""
    entries, guess_costs = [*batch.running, *joining], engine.guess_costs
    options = [entry.request.options for entry in entries]
    if guess_costs is None or batch.shape.beams or not all(map(engine.may_steer, options)):
        return True
    # A row that drafts by itself already guesses less when it misses, so it needs no margin.
    margin = 1 if batch.drafting and load == 1 else LEAST_GAIN
    sampled = any(each.temperature for each in options)
    saving = guess_costs.having_seen(history.acceptance).saving(
        load, batch.shape.rows, sampled, margin
    )
    unread = joining if batch.drafting else entries
    tokens = sum(len(entry.prompt) + entry.generated + engine.audio_positions for entry in unread)
    if batch.running and not batch.drafting:  # The draft then starts in every row of the batch.
        tokens += batch.shape.rows * batch.shape.prompt
    reading = guess_costs.reading(tokens) if guess_costs.reading and tokens else 0
    return saving * sum(_tokens_to_come(entry, history) for entry in entries) > reading


def _tokens_to_come(entry: Entry, history: History) -> float:
    options, generated = entry.request.options, entry.generated
    if entry.request.is_scored:  # A draft could do nothing for it.
        return 0
    usual = history.tokens / history.answers if history.answers else USUAL_LENGTH
    length = max(usual, (1 + LATE_GROWTH) * generated, options.min_new_tokens)
    return min(length, options.max_new_tokens) - generated


def least_cached(engine: Engine, serves: bool) -> int:
    """The fewest tokens for which the prefix cache is used."""
    if not serves:
        return WORTH_COMPILING
    return 1 if engine.prefix_cache and engine.prefix_cache.has_encoder else BLOCK


def _cached_tokens(engine: Engine, joining: list[Entry], serves: bool) -> dict[Prompt, int]:
    """For the prompts that will start from the prefix cache, how many tokens it has of each now.

    One that begins as an earlier one in the list does will find that one's tokens there.
    """
    if (cache := engine.prefix_cache) is None or not engine.supports_refill:
        return {}
    least, openings, cached = least_cached(engine, serves), set(), {}
    for prompt in dict.fromkeys(entry.prompt for entry in joining):
        if opening := cache.opening(prompt, least):
            if (count := cache.find(prompt)[0]) >= least or opening in openings:
                cached[prompt] = count
            openings.add(opening)
    return cached


def _fills(engine: Engine, batch: BatchView, joining: list[Entry], are_all: bool) -> bool:
    """Whether to read the whole batch in one pass. `are_all` says that no other request waits."""
    rows, prompt, *_ = batch.shape
    if not engine.supports_refill or rows == 1:
        return True
    is_small = rows <= SMALL_BATCH and rows * prompt <= MAX_PROMPT_TOKENS
    shares_none = len({entry.prompt for entry in joining}) == len(joining)
    return batch.is_new and are_all and is_small and shares_none


def _readings(
    engine: Engine,
    policy: ShapePolicy,
    batch: BatchView,
    joining: list[Entry],
    kept: Collection[Prompt],
    cached: Mapping[Prompt, int],
    tokens: int | None,
) -> list[Reading]:
    """For as many of `joining` as about `tokens` tokens allow, or else for all."""
    shape, serves = batch.shape, policy.table_sizes is not None
    half_read, begun = batch.half_read or (None, 0)
    sharing: dict[Prompt, list[Entry]] = {}
    for entry in sorted(joining, key=lambda entry: entry.prompt != half_read):
        sharing.setdefault(entry.prompt, []).append(entry)
    readings = [Reading([], sharing.pop(prompt)) for prompt in list(sharing) if prompt in kept]
    # With `bitwise`, when rows finish must not change the shapes that a prompt meets.
    is_bitwise, chunk = engine.is_bitwise(shape.rows), costs.chunk_tokens()
    most = 1 if is_bitwise or tokens is not None else policy.refill_rows(shape)
    unread = list(sharing)
    while unread and (tokens is None or tokens > 0):
        first, width = unread[0], policy.prompt_width(shape, len(unread[0]))
        left = len(first) - 1 - (begun if first == half_read else cached.get(first, 0))
        in_chunks = engine.chunk_size(width) and (serves or not is_bitwise)
        is_too_long = bool(in_chunks) and tokens is not None and left > chunk
        if is_too_long or first == half_read or first in cached:
            ready = [] if is_too_long else sharing[first]
            readings.append(Reading([first], ready, engine.pad_rows(1), width, resumes=True))
            if tokens is not None:
                break
            unread = unread[1:]
            continue
        fresh = list(itertools.takewhile(lambda prompt: prompt not in cached, unread[:most]))
        width = policy.prompt_width(shape, max(map(len, fresh)))
        rows = engine.pad_rows(max(min(most, costs.prefill_tokens() // width), 1))
        count = min(rows, len(fresh))
        prompts, unread = unread[:count], unread[count:]
        width = policy.prompt_width(shape, max(map(len, prompts)))
        readings.append(Reading(prompts, [e for p in prompts for e in sharing[p]], rows, width))
        tokens = None if tokens is None else tokens - sum(map(len, prompts))
    return readings


def _rounds(engine: Engine, entries: list[Entry]) -> int:
    """An eager request's first tokens come at once, and few are wasted if it is cancelled."""
    usual, eager = costs.dispatch_rounds(engine.target_bytes)
    rounds = [entry.rounds for entry in entries if entry.request.eager]
    return min(eager, 1 + min(rounds) // 4) if rounds else usual


def _min_running(policy: ShapePolicy, shape: Shape, running: int, waiting: int) -> int:
    """A server reports an answer at once. Otherwise rounds go on until a refill has its rows."""
    if policy.table_sizes is not None:
        return running
    needed = min(waiting, policy.refill_rows(shape))
    return min(min(policy.batch_size, shape.rows) - needed + 1, running) if needed else 1
