"""Makes a drafter of a small model, paced by what its guesses cost."""

import math

import jax

from spec_jax.drafters.chain import Chain
from spec_jax.drafters.model import ModelGuesser
from spec_jax.hardware.costs import SMALL_MODEL_OVERHEAD, block_costs
from spec_jax.models.linen import LinenModel


def model_drafter(draft: LinenModel, target: LinenModel, gamma: int | str) -> Chain:
    if not isinstance(gamma, str):
        return Chain(ModelGuesser(draft), int(gamma))
    costs = block_costs(target.module.backend, _weight_bytes(target))
    cost = SMALL_MODEL_OVERHEAD * _step_bytes(draft) / _step_bytes(target) + costs.extra_row
    return Chain.paced(ModelGuesser(draft), costs.widest - 1, cost)


def _weight_bytes(model: LinenModel) -> float:
    """The bytes of a weight, on average."""
    count = sum(map(math.prod, model.module.config.parameter_shapes().values()))
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model.params))
    return float(held / count)


def _step_bytes(model: LinenModel) -> float:
    return float(model.module.config.step_parameters * _weight_bytes(model))
