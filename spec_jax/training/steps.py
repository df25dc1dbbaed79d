"""One update of a student's weights, and one look at them."""

import functools
from typing import Any, NamedTuple

import jax
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from spec_jax.core.protocols import Model
from spec_jax.runtime.scoring import read_answers
from spec_jax.training.batches import Batch
from spec_jax.training.objective import Objective, Tally
from spec_jax.training.students import Student, Tensors

ADAM = optax.scale_by_adam(b2=0.98)
CLIP = optax.clip_by_global_norm(1.0)
# Steps are relative to each tensor's size, as T5's were, so one rate suits every family.
RELATIVE = optax.scale_by_param_block_rms(min_scale=0.05)


class Learner(NamedTuple):
    """All that an update changes."""

    trained: Tensors
    # The rest is Adam's state.
    count: Array  # type: ignore[assignment]
    mu: Tensors
    nu: Tensors

    @classmethod
    def of(cls, trained: Tensors) -> "Learner":
        return cls(trained, *ADAM.init(trained))


class Steps(struct.PyTreeNode):
    """All that an update only reads."""

    student: Student = struct.field(pytree_node=False)
    objective: Objective = struct.field(pytree_node=False)
    target: Model
    fixed: Tensors

    @jax.jit
    def tally(self, trained: Tensors, batch: Batch, key: PRNGKeyArray) -> Tally:
        target_pass = read_answers(self.target, batch.prompts, batch.answers)
        prediction = self.student.predict(trained | self.fixed, batch, target_pass, key)
        return self.objective(prediction, target_pass.scores.logits, batch.answers.ids)

    @functools.partial(jax.jit, donate_argnames="learner")
    def update(
        self, learner: Learner, batch: Batch, key: PRNGKeyArray, rate: ArrayLike
    ) -> tuple[Learner, Tally]:
        def loss(trained: Tensors) -> tuple[Array, Tally]:
            tally: Any = self.tally(trained, batch, key)
            return tally.loss / tally.weight, tally

        gradients, tally = jax.grad(loss, has_aux=True)(learner.trained)
        gradients, _ = CLIP.update(gradients, optax.EmptyState())
        moves, adam = ADAM.update(gradients, optax.ScaleByAdamState(*learner[1:]))
        moves, _ = RELATIVE.update(moves, optax.EmptyState(), learner.trained)
        trained = jax.tree.map(lambda weight, move: weight - rate * move, learner.trained, moves)
        return Learner(trained, *adam), tally
