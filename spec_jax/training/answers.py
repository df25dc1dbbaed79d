"""The target's answers to the prompts, generated once and kept."""

import itertools
import logging
import time
from collections.abc import Sequence

from spec_jax.jobs.journal import Journal
from spec_jax.progress import progress_bar
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.training.batches import Pair

log = logging.getLogger(__name__)


def gather_answers(
    journal: Journal,
    decoder: Decoder,
    prompts: Sequence[list[int]],
    options: Options,
    least: int,
    deadline: float,
) -> list[Pair]:
    """For the prompts in order, and once `least` have answers, only until the deadline."""
    if not journal.is_finished:
        # Prompts are drawn as their window begins, so each one that is drawn gets its answer.
        least, count = max(least, journal.end), len(prompts)
        wanted = itertools.takewhile(
            lambda index: index < least or time.monotonic() <= deadline, range(count)
        )
        drawn = (prompts[index] for index in wanted)
        results = decoder.as_finished(drawn, options, is_done=journal.__contains__)
        answers = ((index, {"text": each.text, "tokens": each.tokens}) for index, each in results)
        with progress_bar(desc="answers", total=count, initial=len(journal)) as progress:
            for _ in journal.store(answers):
                progress.update()
        journal.finish()
    records = list(journal.records())
    if len(records) < len(prompts):
        log.warning(
            "Only %d of the %d prompts are used: there was no time to answer more.",
            *(len(records), len(prompts)),
        )
    return [Pair(prompt, each["tokens"]) for prompt, each in zip(prompts, records, strict=False)]
