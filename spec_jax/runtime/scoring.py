"""A model's whole distribution along known answers, for training and for measuring drafts."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from spec_jax.core.protocols import Block, Model, Prefill, Scores, Tokens
from spec_jax.hardware.mesh import fetch
from spec_jax.runtime.programs import program
from spec_jax.runtime.shapes import SHORTEST_BUCKET, bucket


def answer_log_probs(model: Model, prompt: Sequence[int], answer: Sequence[int]) -> np.ndarray:
    """[place, vocab]: the model's distribution at each place of the answer."""
    texts = _padded(prompt), _padded(answer)
    score = program(_score, (jax.tree.structure(model), *(text.ids.shape for text in texts)))
    return np.asarray(fetch(score(model, *texts)))[0, : len(answer)]


def _padded(ids: Sequence[int]) -> Tokens:
    padding = [0] * (bucket(len(ids), SHORTEST_BUCKET) - len(ids))
    return Tokens(jnp.array([[*ids, *padding]], jnp.int32), jnp.array([len(ids)], jnp.int32))


class Reading(NamedTuple):
    """A model's pass over known answers. Place t of the block predicts token t of the answer."""

    prefill: Prefill
    block: Block
    scores: Scores


def read_answers(model: Model, prompts: Tokens, answers: Tokens) -> Reading:
    room = answers.ids.shape[1]
    text, cache, *_ = prefill = model.prefill(prompts, room)
    start = text.lengths - 1
    inputs = jnp.concatenate([text.window(start, 1), answers.ids[:, :-1]], axis=1)
    block = Block.chain(inputs, start, answers.lengths, text.ids.shape[1] + room)
    return Reading(prefill, block, model.score(cache, block))


def _score(model: Model, prompt: Tokens, answer: Tokens) -> Array:
    return jax.nn.log_softmax(read_answers(model, prompt, answer).scores.logits)
