"""What the plug-in keeps on the device beside T5X's parameters, and the loop made of both."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.t5x_parameters import describe
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.errors import InputError
from spec_jax.hardware.choice import backend_for_arrays, choose_placement
from spec_jax.hardware.mesh import fetch, put
from spec_jax.hardware.xla import ACTIVATIONS
from spec_jax.loading.drafts import Draft
from spec_jax.models.assembly import assemble
from spec_jax.models.linen import LinenModel


class Residents(NamedTuple):
    draft: GuessSource
    packed_target: Any  # In the CPU kernel's layout, or None where XLA reads T5X's own arrays.


def make_residents(
    params: Mapping[str, Any], draft: Draft, draft_dtype: str, mesh: jax.sharding.Mesh
) -> Residents:
    """Runs once, when a checkpoint has been restored."""
    flat = traverse_util.flatten_dict(params, sep="/")
    config, origins = describe(flat)

    def read(name: str) -> np.ndarray:
        return np.asarray(origins[name].extract(fetch(flat[origins[name].name])))

    if draft.is_self:
        raise InputError('the plug-in does not take draft="self"; use `spec-jax infer` for that')
    draft.check_target(Checkpoint("the restored checkpoint", config, (), read))
    kernel = mesh.size == 1  # The kernel cannot be partitioned.
    placement = choose_placement(draft_dtype, kernel=kernel, draft=True)
    small = draft.load(placement)
    if mesh.size > 1:
        small = jax.tree.map(lambda array: put(np.asarray(array), mesh), small)
    if not placement.backend.traits.packs_weights:
        return Residents(small, None)
    exact = choose_placement("auto")
    return Residents(small, {name: exact.place(name, read(name)) for name in origins})


def make_target(params: Mapping[str, Any], residents: Residents, t5x_config: Any) -> LinenModel:
    """Runs while T5X traces its step. `t5x_config` is the run's `network.T5Config`."""
    flat = traverse_util.flatten_dict(params, sep="/")
    config, origins = describe(flat)
    activation, *others = t5x_config.mlp_activations
    if activation not in ACTIVATIONS or others not in ([], ["linear"]):
        raise InputError(f"mlp_activations={t5x_config.mlp_activations!r} is not implemented")
    config = dataclasses.replace(config, activation=activation)
    if residents.packed_target is not None:
        return assemble(config, choose_placement("auto").backend, residents.packed_target)

    own = {name: origin.extract(flat[origin.name]) for name, origin in origins.items()}
    backend = backend_for_arrays(jnp.dtype(t5x_config.dtype).name)
    return assemble(config, backend, own)
