"""Compiles every program that a session with fixed shapes can reach, by running each once."""

import dataclasses
from collections.abc import Iterator, Sequence

from spec_jax.hardware import costs
from spec_jax.runtime.batch import Batch
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.policies import FixedShapes
from spec_jax.runtime.requests import Request
from spec_jax.runtime.scheduler import Entry, Reading, gamma_for
from spec_jax.runtime.shapes import Shape


def warm_up(
    engine: Engine, end_tokens: Sequence[int], policy: FixedShapes, shape: Shape
) -> Iterator[None]:
    """For the batch of one of the policy's shapes. It pauses between programs."""
    greedy = RowOptions(shape.capacity)
    if shape.beams:
        greedy = RowOptions(
            shape.capacity, num_beams=shape.beams.beams, beam_rules=shape.beams.rules
        )
    kinds = [greedy, dataclasses.replace(greedy, min_new_tokens=1)]
    kinds += [] if shape.beams else [dataclasses.replace(greedy, temperature=1.0)]
    can_stop = engine.guess_costs is not None and not shape.beams and engine.may_steer(greedy)

    def decode(batch: Batch, options: RowOptions, drafting: bool, tokens: int, chunks: int) -> None:
        entry = Entry(0, Request([0] * tokens, options), (0,) * tokens)
        batch.set_drafting(drafting, gamma_for(engine, batch.view(), [entry], drafting, None))
        if not batch.entries:
            sizes = engine.pad_rows(1), policy.prompt_width(shape, tokens)
            batch.read(Reading([entry.prompt], [entry], *sizes, chunks=chunks))
        batch.advance(rounds=1, min_running=1)

    batch = Batch(engine, shape, end_tokens, policy.table_sizes)
    widths, chunk = policy.prompt_widths(), costs.chunk_tokens()
    for drafting in (True, False) if can_stop else (True,):
        passes = [(each, 1, 0) for each in kinds if drafting or engine.may_steer(each)]
        for narrower, width in zip([0, *widths], widths, strict=False):
            passes.append((greedy, narrower + 1, 0))
            if engine.reads_in_chunks(width):
                passes.append((greedy, max(narrower, chunk) + 1, 2))
        for options, tokens, chunks in passes:
            batch.free(0)
            decode(batch, options, drafting, tokens, chunks)
            yield
    if can_stop:  # The draft may then start while a row is running.
        decode(batch, greedy, True, 1, 0)
