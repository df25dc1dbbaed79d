"""Records with the fields and the scores of `t5x.infer`, and no others."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from spec_jax.core.protocols import LogitsProcessor, Tokens
from spec_jax.core.sampling import Sampler
from spec_jax.jobs.journal import Record
from spec_jax.models.config import Config
from spec_jax.text.options import Options
from spec_jax.text.result import Result

NO_SCORE = -1e7  # T5X's, for a banned token or a place that holds no hypothesis.


@dataclasses.dataclass(frozen=True)
class Rescaled:
    """A logits processor that applies the temperature and the filters itself.

    A result's log-probabilities are taken after the processors and before the sampler. With this
    among the processors they are those of the distribution that was sampled, as T5X's are.
    """

    sampling: tuple[float, int, float, float]
    earlier: LogitsProcessor | None

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        logits = self.earlier(logits, text, generated) if self.earlier else logits
        temperature, top_k, top_p, min_p = self.sampling
        sampler = Sampler(temperature, top_k, top_p, min_p=min_p).specialized()
        # Finite, or a token that is left alone would count as forced and keep its own probability.
        return jnp.maximum(sampler.log_probs(logits), NO_SCORE)


def with_rescaled_scores(options: Options) -> Options:
    """Returns options that sample from the same distribution, and score by that distribution."""
    if not options.temperature:
        return options
    plain: dict[str, Any] = {"temperature": 1.0, "top_k": None, "top_p": None, "min_p": 0.0}
    processor = Rescaled(options.sampling, options.logits_fn)
    return dataclasses.replace(options, logits_fn=processor, **plain)


def prediction_record(
    result: Result, text_of: Callable[[Result], str], all_decodes: int | None, length: int
) -> Record:
    """Returns the fields for one example, among them `prediction_tokens` and `aux`.

    Args:
        result: The example's beams or samples.
        text_of: Gives the text of one of them.
        all_decodes: To list this many, with the best last. With None, only the best is given.
        length: What each listed decode is padded to with zeros.
    """
    ranked = sorted(result.sequences, key=lambda each: -each.score)[::-1]  # Ties keep their rank.
    if all_decodes is None:
        tokens = [*ranked[-1].tokens, 0]  # T5X takes the first 0 for padding, even a predicted one.
        return {
            "prediction": text_of(ranked[-1]),
            "prediction_tokens": tokens[: tokens.index(0)],
            "aux": {"scores": ranked[-1].score},
        }
    # A beam search may finish fewer hypotheses than it has beams. Greedy decodes are all alike.
    empty = dataclasses.replace(result, tokens=[], text="", score=NO_SCORE)
    ranked[:0] = [empty if result.stats.beam_steps else ranked[0]] * (all_decodes - len(ranked))
    return {
        "prediction": [text_of(each) for each in ranked],
        "prediction_tokens": [each.tokens + [0] * (length - len(each.tokens)) for each in ranked],
        "aux": {"scores": [each.score for each in ranked]},
    }


def model_info(config: Config) -> str:
    """The text of model-info.txt: each parameter's shape, and how many weights there are."""
    shapes = config.parameter_shapes()
    lines = [f"{name} {shape}\n" for name, shape in sorted(shapes.items())]
    return f"{''.join(lines)}{sum(map(math.prod, shapes.values())):,} weights in all\n"
