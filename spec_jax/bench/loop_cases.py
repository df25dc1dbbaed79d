"""Cases that time the decoding loop on ids: whole batches, or one part of a round."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from spec_jax.bench.timing import Contender, Key, interleave
from spec_jax.core import bitwise, loop, optional
from spec_jax.core.protocols import Block, Outcome, Settings
from spec_jax.core.sampling import argmax
from spec_jax.errors import DecodingError
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request, Update
from spec_jax.runtime.session import Session
from spec_jax.text.result import Stats

NO_END = [-1]  # No token ends an output.
PASSES = 4  # In one dispatch.
BEAM_STEPS = 32  # As in a sentence. Later steps attend to more.
BEAM_REPEATS = 7

Batches = list[list[Request]]


@dataclasses.dataclass(frozen=True)
class Timing:
    """A batch's outputs, and the seconds from its start to the end of each stage.

    Those of several batches can be added.
    """

    tokens: tuple[list[int], ...] = ()
    logprobs: tuple[list[float], ...] = ()
    stats: Stats = dataclasses.field(default_factory=Stats)
    prefill: float = 0.0
    first_token: float = 0.0
    total: float = 0.0
    batches: int = 0

    @property
    def decoding(self) -> float:
        return self.total - self.prefill

    @property
    def decoding_per_token(self) -> float:
        return self.decoding / self.stats.tokens

    @property
    def total_per_token(self) -> float:
        return self.total / self.stats.tokens

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(**{name: own + getattr(other, name) for name, own in vars(self).items()})


def time_batches(
    cases: Mapping[Key, tuple[Engine, Batches]],
    end_tokens: Sequence[int],
    repeats: int = 1,
    progress: bool = True,
) -> dict[Key, list[Timing]]:
    """Times engines in turns of one batch.

    Args:
        cases: Each engine with its batches, of which all have the same number.
        end_tokens: The ids that end an output.
        repeats: The passes over the batches.
        progress: Show a progress bar.

    Returns:
        For each case, the sum over the batches in each pass.
    """
    contenders = {
        key: functools.partial(map, functools.partial(time_requests, engine, end_tokens), batches)
        for key, (engine, batches) in cases.items()
    }
    turns = max(len(each) for _, each in cases.values()) if progress else 0
    timed = interleave(contenders, repeats, turns=turns)
    return {key: [sum(each.values, Timing()) for each in passes] for key, passes in timed.items()}


def time_requests(engine: Engine, end_tokens: Sequence[int], requests: Sequence[Request]) -> Timing:
    """Decodes `requests` as one batch on `engine`, each up to one of `end_tokens` or its limit.

    Its times include any compilation. Those of `time_batches` do not.
    """
    began = time.perf_counter()
    with _submitted(engine, end_tokens, requests) as session:
        _prefill(session)
        prefill = time.perf_counter() - began
        updates = session.step(rounds=1)
        first_token = time.perf_counter() - began
        while len(session):
            updates += session.step()
    total = time.perf_counter() - began
    rows = [[each for each in updates if each.handle == row] for row in range(len(requests))]
    if any(own[-1].status == loop.Status.NOT_FINITE for own in rows):
        raise DecodingError("the target gave NaN or infinite logits; check its weights")
    tokens = tuple([token for update in own for token in update.tokens] for own in rows)
    logprobs = tuple([value for update in own for value in update.logprobs] for own in rows)
    stats = sum(map(_stats, rows), Stats())
    return Timing(tokens, logprobs, stats, prefill, first_token, total, batches=1)


def scoring_case(
    engine: Engine, requests: Sequence[Request], count: int, width: int | None = None
) -> Contender[int]:
    """Passes of the target over one block. It yields how many it made.

    Args:
        engine: The models.
        requests: The batch whose prompts the block follows.
        count: The tokens of the block that are in use.
        width: The block's size. By default it holds all of the drafter's guesses.
    """
    score = functools.partial(_score, count=count, width=width or engine.parts.drafter.gamma + 1)
    return _repeating(score, _submitted(engine, NO_END, requests), len(requests))


def guessing_case(engine: Engine, requests: Sequence[Request]) -> Contender[int]:
    """Rounds of `engine`'s drafter alone, on a batch of `requests`. It yields the guesses made."""
    session = _submitted(engine, NO_END, requests)
    session.step(rounds=1)  # Each round takes a token back, so there must be one.
    return _repeating(_guess, session, len(requests))


def beam_step_cost(engine: Engine, request: Request) -> float:
    """A step of beam search for `request`, over a greedy step for as many prompts as it has beams.

    Args:
        engine: The target, with no drafter.
        request: One with several beams.
    """

    def steps(requests: Sequence[Request]) -> Iterator[float]:
        with _submitted(engine, NO_END, requests) as session:
            _prefill(session)
            began, rounds = time.perf_counter(), 0
            while len(session) and rounds < BEAM_STEPS:
                rounds = session.step()[0].rounds
            yield (time.perf_counter() - began) / rounds

    greedy = dataclasses.replace(request, options=RowOptions(request.options.max_new_tokens))
    copies = [greedy] * request.options.num_beams
    cases = {"beams": lambda: steps([request]), "prompts": lambda: steps(copies)}
    beams, prompts = (
        statistics.median(each.values[0] for each in passes)
        for passes in interleave(cases, BEAM_REPEATS).values()
    )
    return beams / prompts


def _submitted(engine: Engine, end_tokens: Sequence[int], requests: Sequence[Request]) -> Session:
    session = Session(engine, end_tokens, len(requests))
    for request in requests:
        session.submit(request)
    return session


def _prefill(session: Session) -> tuple[loop.Parts, loop.State, Settings]:
    """Waits until the prompts are prefilled, and returns what the session would run its loop on."""
    session.admit()
    batch = session.batch
    assert batch is not None
    return batch.parts, jax.block_until_ready(batch.rows.state), batch.settings


def _stats(updates: list[Update]) -> Stats:
    if (last := updates[-1]).beams is not None:
        return Stats.of_beams(last.beams, last.drafted)
    return Stats.of_sources(
        [source for each in updates for source in each.sources], last.drafted, last.alternatives
    )


def _repeating(work: Callable[..., Any], session: Session, rows: int) -> Contender[int]:
    """Runs `work` on the session's state, of whose rows only the first `rows` hold a request."""
    parts, state, settings = _prefill(session)
    status = state.output.status
    status = jnp.where(jnp.arange(len(status)) < rows, status, loop.Status.LENGTH.value)
    keys = jax.random.split(jax.random.key(0), len(status))
    state = state._replace(keys=keys, output=state.output._replace(status=status))

    def run() -> Iterator[int]:
        nonlocal state
        state, units = jax.block_until_ready(work(parts, state, settings))
        yield int(units)

    return run


@functools.partial(jax.jit, donate_argnames="state", static_argnames="width")
def _score(
    parts: loop.Parts, state: loop.State, settings: Settings, count: int, width: int
) -> tuple[loop.State, int]:
    start, slots = state.text.lengths - 1, state.text.ids.shape[1]
    counts = jnp.where(state.output.status == loop.Status.RUNNING, count, 0)

    def one_pass(_: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        # Each pass feeds the next, so that none can be optimised away.
        scores = bitwise.score(parts.target, carry[0], Block.chain(carry[1], start, counts, slots))
        return scores.cache, argmax(scores.logits)

    tokens = state.text.window(start, width)
    cache, _ = lax.fori_loop(0, PASSES, one_pass, (state.cache, tokens))
    return state._replace(cache=cache), PASSES


@functools.partial(jax.jit, donate_argnames="state")
def _guess(parts: loop.Parts, state: loop.State, settings: Settings) -> tuple[loop.State, Array]:
    now = loop.describe_round(parts, state, settings)
    start, width = now.text.lengths - 1, parts.drafter.gamma + 1
    block = Block.chain(now.text.window(start, width), start, start, now.text.ids.shape[1])
    shapes = jax.eval_shape(parts.target.score, state.cache, block).hidden
    hidden = jax.tree.map(jnp.ones_like, shapes)

    def one_round(_: Array, carry: tuple[loop.State, Array]) -> tuple[loop.State, Array]:
        proposal, drafted, cache = optional.propose_in_cache(
            parts.drafter, carry[0].draft_state, now, carry[0].cache
        )
        # Starting one slot early takes back even the committed token, so the round repeats.
        outcome = Outcome(start - 1, proposal, jnp.zeros_like(start), hidden)
        after = carry[0]._replace(cache=cache, draft_state=parts.drafter.update(drafted, outcome))
        return after, carry[1] + proposal.lengths.max()

    state, guesses = lax.fori_loop(0, PASSES, one_round, (state, jnp.int32(0)))
    return state, guesses
