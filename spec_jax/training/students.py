"""The two things that can be trained: a small model, and a head."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, PRNGKeyArray

from spec_jax.core.protocols import Block, Tokens
from spec_jax.hardware.backend import Backend
from spec_jax.models.assembly import assemble
from spec_jax.models.config import Config
from spec_jax.models.head import Head
from spec_jax.models.head_config import HeadConfig
from spec_jax.runtime.scoring import AnswerPass, read_answers
from spec_jax.training.batches import Batch
from spec_jax.training.objective import Prediction

Tensors = dict[str, Any]  # By their full names.


class Weights(NamedTuple):
    trained: Tensors
    fixed: Tensors  # Saved with them, and never changed.


@dataclasses.dataclass(frozen=True)
class ModelStudent:
    """A small model, all of whose weights are trained."""

    config: Config
    backend: Backend

    def predict(
        self, tensors: Tensors, batch: Batch, target: AnswerPass, key: PRNGKeyArray
    ) -> Prediction:
        """Its predictions, teacher-forced on the batch's answers."""
        own, theirs = self.config.vocab_size, target.scores.logits.shape[-1]
        prompts, answers = (
            Tokens(ids.clip(max=own - 1), lengths)
            for ids, lengths in (batch.prompts, batch.answers)
        )
        model = assemble(self.config, self.backend, tensors, differentiable=True)
        logits = read_answers(model, prompts, answers).scores.logits[:, :, None, :theirs]
        valid = answers.mask[..., None]
        places = jnp.broadcast_to(np.arange(valid.shape[1])[:, None], valid.shape)
        return Prediction(logits, places, valid, jnp.arange(own) if own < theirs else None)


@dataclasses.dataclass(frozen=True)
class HeadStudent:
    """Its tensors include the target's embedding and output matrix, under `target`."""

    config: HeadConfig
    backend: Backend

    def predict(
        self, tensors: Tensors, batch: Batch, target: AnswerPass, key: PRNGKeyArray
    ) -> Prediction:
        """Its predictions, teacher-forced on the batch's answers."""
        params, size = traverse_util.unflatten_dict(tensors, "/"), self.config.block
        head = Head(self.config, self.backend, params, params.get("shortlist"))
        head = head.sharing(params["target"])
        anchors = _choose_anchors(key, batch.answers, batch.anchors)
        places = anchors[..., None] + jnp.arange(size)
        block = _side_by_side(target.block, places)

        context = head.context(target.scores.hidden, target.block.valid)
        cache = head.new_cache(target.prefill, batch.anchors * size)
        cache = head.store_context(cache, context, target.block)
        before = jnp.pad(context, ((0, 0), (1, 0), (0, 0)))  # The first anchor has no context.
        latest = jnp.take_along_axis(before, anchors[..., None], 1)
        rows, _ = head.read(cache, block.tokens[:, ::size], latest, block)
        slots = jnp.tile(jnp.arange(size), batch.anchors)
        logits = head.logits(rows, block.valid)
        logits, odds = head.follow(rows, logits, block.tokens, slots, block.valid)
        return Prediction(
            logits.reshape(*places.shape, -1),
            places,
            places < batch.answers.lengths[:, None, None],
            head.shortlist,
            odds.reshape(places.shape),
        )


Student = ModelStudent | HeadStudent


def _choose_anchors(key: PRNGKeyArray, answers: Tokens, count: int) -> Array:
    """Distinct places at random; past the end only where an answer has too few."""
    return jnp.argsort(jax.random.uniform(key, answers.ids.shape) + ~answers.mask)[:, :count]


def _side_by_side(answer: Block, places: Array) -> Block:
    """Every anchor's block as one, in slots after the answer's. Each sees itself and its past."""
    (batch, anchors, size), slots = places.shape, answer.mask.shape[2]
    flat, owners = places.reshape(batch, -1), jnp.repeat(jnp.arange(anchors), size)
    past = answer.start[:, None] + jnp.repeat(places[..., 0], size, 1)
    own = jnp.broadcast_to(owners[:, None] == owners, (batch, len(owners), len(owners)))
    return Block(
        tokens=jnp.take_along_axis(answer.tokens, flat, 1, mode="clip"),
        start=jnp.full(batch, slots),
        slot_positions=jnp.concatenate([answer.slot_positions, answer.start[:, None] + flat], 1),
        mask=jnp.concatenate([jnp.arange(slots) < past[..., None], own], -1),
        valid=jnp.ones(flat.shape, bool),
    )
