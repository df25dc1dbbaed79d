"""The target's answers to the prompts, generated once and kept."""

import logging
import time
from collections.abc import Sequence

from tqdm import tqdm

from spec_jax.jobs.journal import Journal
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.training.batches import Pair

log = logging.getLogger(__name__)

BATCH_SIZE = 32


def gather_answers(
    journal: Journal,
    decoder: Decoder,
    prompts: Sequence[list[int]],
    options: Options,
    least: int,
    deadline: float,
) -> list[Pair]:
    """For the prompts in order, and once `least` have answers, only until the deadline."""
    records = journal.resume(BATCH_SIZE)
    hidden = journal.path.exists() or not log.isEnabledFor(logging.INFO)
    with tqdm(desc="answers", total=len(prompts), initial=len(records), disable=hidden) as progress:
        while not journal.path.exists() and len(records) < len(prompts):
            if len(records) >= least and time.monotonic() > deadline:
                break
            ids = range(len(records), min(len(records) + BATCH_SIZE, len(prompts)))
            keywords = vars(options) | {"batch_size": BATCH_SIZE, "sample_ids": ids}
            results = decoder.generate(prompts[ids.start : ids.stop], **keywords)
            new = [{"text": result.text, "tokens": result.tokens} for result in results]
            journal.append(new)
            records += new
            progress.update(len(new))
    journal.finish()
    if len(records) < len(prompts):
        log.warning(
            "Only %d of the %d prompts are used: there was no time to answer more.",
            *(len(records), len(prompts)),
        )
    return [Pair(prompt, each["tokens"]) for prompt, each in zip(prompts, records, strict=False)]
