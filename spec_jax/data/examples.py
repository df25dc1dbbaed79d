"""Examples to decode, wherever they came from."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spec_jax.data.prompt_records import Pairs
from spec_jax.spool import Spool
from spec_jax.text.prompts import Prompt
from spec_jax.text.tokenizer import Tokenizer


class Example(NamedTuple):
    prompt: Prompt
    target: str | Sequence[int] | None
    shown: dict[str, Any]  # What an output record repeats of it.
    place: str  # For error messages.
    others: Pairs = ()  # A prompt file's other fields, which an output record keeps.

    @classmethod
    def of_text(cls, prompt: str, target: str | None, place: str, others: Pairs = ()) -> "Example":
        shown = {"inputs_pretokenized": prompt, "targets_pretokenized": target or ""}
        return cls(prompt, target, shown, place, others)


class Download(NamedTuple):
    """Something that is not on this machine yet."""

    name: str
    size: int | None  # In bytes, if known.
    folder: str  # Where it will be kept.


Metrics = Callable[[Iterable[Example], Iterable[str]], dict[str, float]]  # Given the predictions.

SENTENCES_AT_ONCE = 1000


@dataclasses.dataclass(frozen=True)
class Examples:
    name: str
    examples: Spool[Example]
    metrics: Metrics
    tokenizer: Tokenizer | None = None  # A task brings its own.


def bleu(examples: Iterable[Example], predictions: Iterable[str]) -> dict[str, float]:
    """sacrebleu's corpus BLEU, counted in parts. Empty unless every example has a target."""
    import sacrebleu

    pairs = zip(examples, predictions, strict=True)
    matches, ngrams, lengths = np.zeros(4, int), np.zeros(4, int), np.zeros(2, int)
    while part := list(itertools.islice(pairs, SENTENCES_AT_ONCE)):
        references = [example.shown.get("targets_pretokenized", "") for example, _ in part]
        if not all(references):
            return {}
        score = sacrebleu.corpus_bleu([prediction for _, prediction in part], [references])
        matches += score.counts
        ngrams += score.totals
        lengths += [score.sys_len, score.ref_len]
    if not lengths.any():
        return {}
    ours, theirs = lengths.tolist()
    whole = sacrebleu.BLEU.compute_bleu(matches.tolist(), ngrams.tolist(), ours, theirs, "exp")
    return {"bleu": whole.score}
