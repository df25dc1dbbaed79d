"""From a configuration and its parameters to a model for the loop."""

from collections.abc import Mapping
from typing import Any

from flax import traverse_util

from spec_jax.errors import InputError
from spec_jax.hardware.backend import Backend
from spec_jax.models.causal import CausalModel
from spec_jax.models.causal_config import CausalConfig
from spec_jax.models.linen import LinenModel
from spec_jax.models.t5 import T5
from spec_jax.models.t5_config import T5Config

Config = T5Config | CausalConfig


def check_same_kind(draft: Config, target: Config) -> None:
    if type(draft) is not type(target):
        raise InputError(
            "one of the draft and the target has an encoder and the other has none; "
            "choose a draft of the same kind"
        )


def assemble(
    config: Config, backend: Backend, params: Mapping[str, Any], differentiable: bool = False
) -> LinenModel:
    """`params` has the names of `config.parameter_shapes()`."""
    module = (
        T5(config, backend)
        if isinstance(config, T5Config)
        else CausalModel(config, backend, differentiable)
    )
    return LinenModel(module, traverse_util.unflatten_dict(params, sep="/"), config.vocab_size)
