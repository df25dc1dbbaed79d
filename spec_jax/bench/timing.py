"""Stopwatches. Contenders take turns on each prompt, so that a noisy machine slows them alike."""

import dataclasses
import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
from tqdm import tqdm

from spec_jax.core.loop import Status
from spec_jax.core.protocols import Settings
from spec_jax.errors import DecodingError
from spec_jax.hardware.mesh import fetch
from spec_jax.limits import MAX_NEW_TOKENS
from spec_jax.runtime.engine import Engine
from spec_jax.text.result import Stats

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Timing:
    """Of one batch, in seconds."""

    tokens: list[list[int]]
    stats: Stats
    prefill: float
    first_token: float
    total: float

    @property
    def decoding(self) -> float:
        return self.total - self.prefill


def time_engine(
    engine: Engine, prompts: Sequence[Sequence[int]], sample_ids: Sequence[int], settings: Settings
) -> Timing:
    began = time.perf_counter()
    state, settings = engine.start(prompts, sample_ids, settings)
    marks = []
    for rounds in (1, MAX_NEW_TOKENS):
        jax.block_until_ready(state.output)
        marks.append(time.perf_counter() - began)
        state = engine.advance(state, settings, rounds)
    output = fetch(state.output)
    total = time.perf_counter() - began
    if (output.status == Status.NOT_FINITE).any():
        raise DecodingError("the target gave NaN or infinite logits; check its weights")
    rows = range(len(prompts))
    tokens = [output.tokens[row, : output.lengths[row]].tolist() for row in rows]
    stats = sum((Stats.of_row(output, row) for row in rows), Stats())
    return Timing(tokens, stats, marks[0], marks[1], total)


def interleave(
    contenders: Mapping[Key, Callable[[Item], Value]], items: Sequence[Item], repeats: int
) -> dict[Key, list[list[Value]]]:
    """results[contender][repeat][item]. Who goes first rotates."""
    results: dict[Key, list[list[Value]]] = {
        key: [[] for _ in range(repeats)] for key in contenders
    }
    order = list(contenders)
    turns = [(repeat, item) for repeat in range(repeats) for item in items]
    for repeat, item in tqdm(turns, unit="turn", disable=not log.isEnabledFor(logging.INFO)):
        for key in order:
            results[key][repeat].append(contenders[key](item))
        order.append(order.pop(0))
    return results
