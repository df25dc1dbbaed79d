"""A model's whole distribution along known answers, for training and for measuring drafts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Block, Model, Prefill, Scores, Tokens
from spec_jax.hardware.mesh import fetch
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.programs import Program
from spec_jax.runtime.shapes import SHORTEST_BUCKET, bucket


@dataclasses.dataclass(frozen=True)
class ScoreAnswer(Program):
    """It takes a padded prompt and a padded answer of these widths."""

    prompt: int
    answer: int

    def function(self, engine: Engine) -> Callable[..., Array]:
        return lambda parts, *texts: jax.nn.log_softmax(
            read_answers(parts.target, *texts).scores.logits
        )

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        return _padded([0] * self.prompt), _padded([0] * self.answer)

    def __str__(self) -> str:
        return "a model's distribution along an answer"


def answer_log_probs(model: Model, prompt: Sequence[int], answer: Sequence[int]) -> np.ndarray:
    """[place, vocab]: the model's distribution at each place of the answer."""
    texts = _padded(prompt), _padded(answer)
    program = ScoreAnswer(*(text.ids.shape[1] for text in texts))
    return np.asarray(fetch(program.run(Engine(Parts(model)), *texts)))[0, : len(answer)]


def _padded(ids: Sequence[int]) -> Tokens:
    padding = [0] * (bucket(len(ids), SHORTEST_BUCKET) - len(ids))
    return Tokens(jnp.array([[*ids, *padding]], jnp.int32), jnp.array([len(ids)], jnp.int32))


class AnswerPass(NamedTuple):
    """A model's pass over known answers. Place t of the block predicts token t of the answer."""

    prefill: Prefill
    block: Block
    scores: Scores


def read_answers(model: Model, prompts: Tokens, answers: Tokens) -> AnswerPass:
    room = answers.ids.shape[1]
    text, cache, *_ = prefill = model.prefill(prompts, room)
    start = text.lengths - 1
    inputs = jnp.concatenate([text.window(start, 1), answers.ids[:, :-1]], axis=1)
    block = Block.chain(inputs, start, answers.lengths, text.ids.shape[1] + room)
    return AnswerPass(prefill, block, model.score(cache, block))
