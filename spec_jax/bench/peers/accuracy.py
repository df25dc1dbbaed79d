"""How good a contender's outputs are, which matters where it rounds the model."""

import itertools
from typing import Any

import numpy as np
import sacrebleu

from spec_jax.bench.peers.peer import Job
from spec_jax.text.with_transformers import import_transformers

# The figures that a table shows, by their keys in a report's row.
COLUMNS = {"chrf": ("chrF", ".1f"), "bleu": ("BLEU", ".2f"), "logprob_error": ("error", ".4f")}


def accuracy(job: Job, outputs: list[list[Any]], expected: list[list[Any]]) -> dict[str, float]:
    """The figures that suit the job.

    Args:
        job: BLEU is against its `targets`, and word errors are against its `reference`.
        outputs: One contender's. For subtitles, they are words.
        expected: Those of our first dtype. chrF and log-probabilities are against these.
    """
    if job.task == "subtitle":
        if not job.reference:
            return {}
        errors, words = word_errors(
            job.models[0], job.reference, " ".join(itertools.chain(*outputs))
        )
        return {"word_errors": errors, "words": words}
    if job.task == "score":
        differences = np.concatenate(outputs) - np.concatenate(expected)
        return {"logprob_error": float(np.abs(differences).mean())}
    texts, exact = (
        list(map(job.loader.encoder.tokenizer.decode, ids)) for ids in (outputs, expected)
    )
    found = {"chrf": sacrebleu.corpus_chrf(texts, [exact]).score}
    return found | (
        {"bleu": sacrebleu.corpus_bleu(texts, [job.targets]).score} if job.targets else {}
    )


def format_accuracy(row: dict[str, Any]) -> dict[str, str]:
    """The cells of a table for the figures that a report's `row` has."""
    cells = {title: format(row[key], spec) for key, (title, spec) in COLUMNS.items() if key in row}
    return cells | (
        {"word errors": f"{row['word_errors']} in {row['words']}"} if "words" in row else {}
    )


def word_errors(model: str, reference: str, text: str) -> tuple[int, int]:
    """The words that are wrong, missing or added, and the reference's words.

    Both texts first go through the English normalizer of this Whisper's tokenizer.
    """
    import jiwer

    normalize = import_transformers().WhisperTokenizer.from_pretrained(model).normalize
    found = jiwer.process_words(normalize(reference), normalize(text))
    return found.substitutions + found.deletions + found.insertions, len(found.references[0])
