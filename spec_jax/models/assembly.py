"""From a configuration and its parameters to a model for the loop."""

from collections.abc import Mapping
from typing import Any

from flax import traverse_util

from spec_jax.errors import InputError
from spec_jax.hardware.backend import Backend
from spec_jax.models.config import Config
from spec_jax.models.linen import LinenModel


def check_same_kind(draft: Config, target: Config) -> None:
    """Refuses a draft that would continue another text than its target does."""
    if draft.takes_audio != target.takes_audio:
        raise InputError("one of the draft and the target takes audio and the other takes text")
    if draft.has_encoder != target.has_encoder:
        raise InputError(
            "one of the draft and the target has an encoder and the other has none; "
            "choose a draft of the same kind"
        )


def assemble(
    config: Config, backend: Backend, params: Mapping[str, Any], differentiable: bool = False
) -> LinenModel:
    """Binds a config's module to its parameters.

    Args:
        config: The architecture.
        backend: It does the arithmetic.
        params: As the backend holds them, under the names of `config.parameter_shapes()`.
        differentiable: Whether gradients will be taken through the model.
    """
    module = config.module(backend, differentiable)
    return LinenModel(module, traverse_util.unflatten_dict(params, sep="/"), config.vocab_size)
