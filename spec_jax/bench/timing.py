"""The harness that every benchmark runs in.

Contenders take turns, so that a machine whose speed drifts slows them all alike.
"""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from spec_jax.progress import progress_bar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

# Does one pass of the work. Its turn ends whenever it yields a value, such as a prompt's answer.
Contender = Callable[[], Iterable[Value]]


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
        contenders: The work, by name. It should have been compiled, or its first pass be dropped.
        repeats: The passes of each contender.
        rest: Seconds to wait before a turn, which are not counted.
        turns: The values in a pass. If it is given, a progress bar is shown.

    Returns:
        The passes of each contender.
    """
    passes = {key: [Pass[Value]() for _ in range(repeats)] for key in contenders}
    total = repeats * len(contenders) * turns
    with progress_bar(hidden=not turns, total=total, unit="turn") as bar:
        for repeat in range(repeats):
            line = collections.deque((key, _lazily(each)) for key, each in contenders.items())
            line.rotate(-repeat)
            while line:
                for key, work in list(line):
                    if rest:
                        time.sleep(rest)
                    began = time.perf_counter()
                    try:
                        passes[key][repeat].values.append(next(work))
                    except StopIteration:
                        line.remove((key, work))
                    passes[key][repeat].seconds += time.perf_counter() - began
                    bar.update((key, work) in line)
                line.rotate(-1)
    return passes


def median_seconds(contenders: Mapping[Key, Contender[int]], repeats: int = 7) -> dict[Key, float]:
    """The time of one unit of each contender's work, after a pass that compiles it.

    Args:
        contenders: Each yields how many units, such as steps or tokens, it has just done.
        repeats: The passes to take the median of.
    """
    return {
        key: statistics.median(each.seconds / max(sum(each.values), 1) for each in passes[1:])
        for key, passes in interleave(contenders, repeats + 1).items()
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
