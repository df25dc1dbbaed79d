"""The target's answers to the prompts, generated once and kept."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence

from spec_jax.jobs.journal import Journal, Record
from spec_jax.jobs.resumable import ResumableRun
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.training.batches import Pair

log = logging.getLogger(__name__)


def gather_answers(
    run: ResumableRun,
    journal: Journal,
    prompts: Sequence[list[int]],
    options: Options,
    least: int,
    deadline: float,
) -> list[Pair]:
    """For the prompts in order, and once `least` have answers, only until the deadline."""
    least = max(least, journal.end)

    def decode(decoder: Decoder) -> Iterator[tuple[int, Record]]:
        # Prompts are drawn as their window begins, so each one that is drawn gets its answer.
        wanted = itertools.takewhile(
            lambda index: index < least or time.monotonic() <= deadline, range(len(prompts))
        )
        drawn = (prompts[index] for index in wanted)
        results = decoder.as_finished(drawn, options, is_done=journal.__contains__)
        return ((index, {"text": each.text, "tokens": each.tokens}) for index, each in results)

    if journal.is_finished:
        run.confirm(journal.manifest)
    else:
        for _ in run.carry_on(journal, len(prompts), decode, "answers"):
            pass
        journal.finish()
    records = list(journal.records())
    if len(records) < len(prompts):
        log.warning(
            "Only %d of the %d prompts are used: there was no time to answer more.",
            *(len(records), len(prompts)),
        )
    return [Pair(prompt, each["tokens"]) for prompt, each in zip(prompts, records, strict=False)]
