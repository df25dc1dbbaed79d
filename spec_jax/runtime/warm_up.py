"""Compiles every program that a session with fixed shapes can reach, by running each once."""

import dataclasses
import secrets
from collections.abc import Iterator, Sequence

from spec_jax.runtime.batch import Batch
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.policies import FixedShapes
from spec_jax.runtime.prefix_cache import BLOCK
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
    if not shape.beams:
        kinds += [dataclasses.replace(greedy, temperature=1.0), RowOptions(1, top_logprobs=1)]
        if not engine.may_steer(kinds[-2]):  # Such rows have a γ of their own.
            kinds.append(dataclasses.replace(kinds[-2], top_logprobs=1))
    can_stop = engine.guess_costs is not None and not shape.beams and engine.may_steer(greedy)

    def decode(options: RowOptions, drafting: bool, width: int, resumes: bool = False) -> None:
        options = dataclasses.replace(options, prompt_cache_key=own_key)
        request = Request([0] * min(BLOCK + 2, width), options)
        entry = Entry(0, request, request.prompt)
        batch.set_drafting(drafting, gamma_for(engine, batch.view(), [entry], drafting, None))
        if not batch.entries:
            batch.read(Reading([entry.prompt], [entry], engine.pad_rows(1), width, resumes=resumes))
        batch.advance(rounds=1, min_running=1)

    batch, widths = Batch(engine, shape, end_tokens, policy.table_sizes), policy.prompt_widths()
    own_key = secrets.token_hex()  # No client is told that its prompt was cached when it was not.
    for drafting in (True, False) if can_stop else (True,):
        for options in (each for each in kinds if drafting or engine.may_steer(each)):
            batch.free(0)
            decode(options, drafting, widths[0])
            yield
        for width in widths:
            # A short prompt will do at any width. It is read again, to start from the cache.
            has_parts = engine.prefix_cache or engine.chunk_size(width)
            for resumes in (False, True) if has_parts else (False,):
                batch.free(0)
                decode(greedy, drafting, width, resumes)
                yield
    if can_stop:  # The draft may then start while a row is running.
        decode(greedy, True, widths[0])
