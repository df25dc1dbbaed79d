"""Runs the loop on batches of ids: pads them to a few shapes, and compiles each shape once."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from spec_jax.core import loop
from spec_jax.core.protocols import Settings, Tokens
from spec_jax.hardware.mesh import fetch, put

log = logging.getLogger(__name__)

SHORTEST_BUCKET = 64
DEFAULT_CAPACITY = 512  # Any token limit up to this shares one compilation.


def bucket(size: int, least: int = 1) -> int:
    """`least`, doubled until it holds `size`."""
    while least < size:
        least *= 2
    return least


class Engine:
    """The text layer's access to the loop. A call's state is its own, so threads may share one."""

    def __init__(
        self,
        parts: loop.Parts,
        mesh: Mesh | None = None,
        shortest_bucket: int = SHORTEST_BUCKET,
        capacity: int = DEFAULT_CAPACITY,
    ) -> None:
        self.parts = parts
        self.mesh = mesh
        self.shortest_bucket = shortest_bucket
        self.capacity = capacity

    def run(
        self,
        prompts: Sequence[Sequence[int]],
        sample_ids: Sequence[int],
        settings: Settings,
        rounds: int,
    ) -> Iterator[loop.Output]:
        """Yields the output so far, on the host, after every `rounds` rounds until all finish."""
        state, settings = self.start(prompts, sample_ids, settings)
        while True:
            state = self.advance(state, settings, rounds)
            # Copied, since the next dispatch reuses the state's memory.
            output = jax.tree.map(lambda part: part[: len(prompts)], fetch(state.output))
            yield output
            if (output.status != loop.Status.RUNNING).all():
                return

    def start(
        self, prompts: Sequence[Sequence[int]], sample_ids: Sequence[int], settings: Settings
    ) -> tuple[loop.State, Settings]:
        """The state after the prefill, and the settings that go with it."""
        shares = 1 if self.mesh is None else self.mesh.shape["data"]
        rows = shares * bucket(math.ceil(len(prompts) / shares))
        width = bucket(max(map(len, prompts)), self.shortest_bucket)
        ids, lengths = np.zeros((rows, width), np.int32), np.ones(rows, np.int32)
        limits, samples = np.zeros(rows, np.int32), np.zeros(rows, np.uint32)
        for row, prompt in enumerate(prompts):
            ids[row, : len(prompt)], lengths[row] = prompt, len(prompt)
        limits[: len(prompts)] = settings.max_new_tokens  # Rows that only pad have a limit of 0.
        samples[: len(prompts)] = sample_ids
        settings = dataclasses.replace(settings, max_new_tokens=limits, sample_ids=samples)
        capacity = bucket(int(limits.max()), self.capacity)
        batch = Tokens(put(ids, self.mesh, "data"), put(lengths, self.mesh, "data"))
        return _start(self.parts, batch, settings, capacity), settings

    def with_parts(self, parts: loop.Parts) -> "Engine":
        return Engine(parts, self.mesh, self.shortest_bucket, self.capacity)

    def advance(self, state: loop.State, settings: Settings, rounds: int) -> loop.State:
        """Consumes `state`."""
        advanced: loop.State = _advance(self.parts, state, settings, np.int32(rounds))
        return advanced


@functools.partial(jax.jit, static_argnames="capacity")
def _start(parts: loop.Parts, prompts: Tokens, settings: Settings, capacity: int) -> loop.State:
    log.info("Compiling for a batch of %d and prompts of up to %d tokens", *prompts.ids.shape)
    return loop.start(parts, prompts, settings, capacity)


_advance = jax.jit(loop.advance, donate_argnames="state")
