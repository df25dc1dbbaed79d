"""Examples to decode, wherever they came from."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from spec_jax.text.prompts import Prompt
from spec_jax.text.tokenizer import Tokenizer


class Example(NamedTuple):
    prompt: Prompt
    target: str | Sequence[int] | None
    shown: dict[str, Any]  # What an output record repeats of it.
    place: str  # For error messages.

    @classmethod
    def of_text(cls, prompt: str, target: str | None, place: str) -> "Example":
        shown = {"inputs_pretokenized": prompt, "targets_pretokenized": target or ""}
        return cls(prompt, target, shown, place)


Metrics = Callable[[Sequence[Example], Sequence[str]], dict[str, float]]  # Given the predictions.


@dataclasses.dataclass(frozen=True)
class Examples:
    name: str
    examples: list[Example]
    metrics: Metrics
    tokenizer: Tokenizer | None = None  # A task brings its own.


def bleu(examples: Sequence[Example], predictions: Sequence[str]) -> dict[str, float]:
    """Empty unless every example has a target."""
    references = [example.shown.get("targets_pretokenized", "") for example in examples]
    if not references or not all(references):
        return {}
    import sacrebleu

    return {"bleu": sacrebleu.corpus_bleu(predictions, [references]).score}
