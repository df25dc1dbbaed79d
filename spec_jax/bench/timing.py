"""The harness that every benchmark runs in.

Contenders take turns, so that a machine whose speed drifts slows them all alike. A pass in
which any of them compiled is not a sample: it is dropped for all of them, and made again.
"""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax

from spec_jax.errors import InputError
from spec_jax.progress import progress_bar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

# Does one pass of the work. Its turn ends whenever it yields a value, such as a prompt's answer.
Contender = Callable[[], Iterable[Value]]

# Events of `jax.monitoring`. JAX reports a compilation even if it finds the result on disk.
TRACING = "/jax/core/compile/jaxpr_trace_duration"
COMPILING = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
    "/spec_jax/program_loaded",
)
MOST_TRIES = 6  # At one pass.

_events = collections.Counter[str]()  # In every thread, since a server decodes in its own.


def _count(event: str, duration_secs: float, **_: Any) -> None:
    _events[event] += 1


jax.monitoring.register_event_duration_secs_listener(_count)


@dataclasses.dataclass
class Pass(Generic[Value]):
    """What a contender yielded in one pass, and the time that its own turns took."""

    values: list[Value] = dataclasses.field(default_factory=list)
    seconds: float = 0.0


def interleave(
    contenders: Mapping[Key, Contender[Value]],
    repeats: int = 1,
    rest: float = 0.0,
    turns: int = 0,
) -> dict[Key, list[Pass[Value]]]:
    """Times the contenders in turns, with a different one going first each time.

    Args:
        contenders: The work, by name. Each is called once for every pass, kept or dropped.
        repeats: The passes to keep of each contender.
        rest: Seconds to wait before a turn, which are not counted.
        turns: The values in a pass. If it is given, a progress bar is shown.

    Returns:
        The passes of each contender. None of them includes a compilation.
    """
    kept: list[dict[Key, Pass[Value]]] = []
    tries, traced, size = 0, False, len(contenders) * turns
    with progress_bar(hidden=not turns, total=repeats * size, unit="turn") as bar:
        while len(kept) < repeats:
            before = _events.copy()
            passes = _one_pass(contenders, len(kept), rest, bar.update)
            events = _events.copy() - before
            # Some calls trace every time, as those with a `logits_fn` do. That is their real cost.
            newly_traced, traced = TRACING in events and not traced, TRACING in events
            if not (newly_traced or events.keys() & COMPILING):
                kept.append(passes)
                tries = 0
            elif (tries := tries + 1) < MOST_TRIES:
                bar.total += size
            else:
                raise InputError(
                    f"programs were still compiled in the last of {tries} passes over the same "
                    "work, so it cannot be timed; measure fewer settings at once"
                )
    return {key: [each[key] for each in kept] for key in contenders}


def _one_pass(
    contenders: Mapping[Key, Contender[Value]],
    first: int,
    rest: float,
    advance: Callable[[int], object],
) -> dict[Key, Pass[Value]]:
    passes = {key: Pass[Value]() for key in contenders}
    line = collections.deque((key, _lazily(each)) for key, each in contenders.items())
    line.rotate(-first)
    while line:
        for key, work in list(line):
            if rest:
                time.sleep(rest)
            began = time.perf_counter()
            try:
                passes[key].values.append(next(work))
            except StopIteration:
                line.remove((key, work))
            passes[key].seconds += time.perf_counter() - began
            advance((key, work) in line)
        line.rotate(-1)
    return passes


def median_seconds(contenders: Mapping[Key, Contender[int]], repeats: int = 7) -> dict[Key, float]:
    """The time of one unit of each contender's work.

    Args:
        contenders: Each yields how many units, such as steps or tokens, it has just done.
        repeats: The passes to take the median of.
    """
    return {
        key: statistics.median(each.seconds / max(sum(each.values), 1) for each in passes)
        for key, passes in interleave(contenders, repeats).items()
    }


def speedup(baseline: Sequence[float], own: Sequence[float]) -> dict[str, float]:
    """How many times as fast a contender is: overall, and in its worst and its best pass.

    Args:
        baseline: The time that a token took in each of the baseline's passes.
        own: The time that a token took in each of the contender's.
    """
    ratios = [theirs / ours for theirs, ours in zip(baseline, own, strict=True)]
    return {"overall": sum(baseline) / sum(own), "least": min(ratios), "most": max(ratios)}


def _lazily(contender: Contender[Value]) -> Iterator[Value]:
    """Puts off the call itself until the first turn, so that it is timed too."""
    yield from contender()
