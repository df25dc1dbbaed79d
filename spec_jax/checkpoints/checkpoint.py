"""A checkpoint of any format, and the step from it to a model in memory."""

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.choice import Placement
from spec_jax.models.linen import LinenModel
from spec_jax.models.t5 import T5
from spec_jax.models.t5_config import T5Config

log = logging.getLogger(__name__)

MOST_READERS = 4  # Each holds one tensor beside the model.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Opened and checked, with no weights read yet."""

    name: str
    config: T5Config
    end_tokens: tuple[int, ...]
    read: Callable[[str], np.ndarray]  # One parameter, by its name in the model's own tree.


def load_model(checkpoint: Checkpoint, placement: Placement) -> LinenModel:
    """Reads and places a few tensors at a time, so that a model is never held twice."""
    log.info("Loading %s", checkpoint.name)
    config, backend = checkpoint.config, placement.backend
    shapes = config.parameter_shapes()

    def place(name: str) -> Any:
        tensor = checkpoint.read(name)
        if tensor.shape != shapes[name]:
            raise InputError(
                f"{checkpoint.name}: {name} has the shape {tensor.shape}, but the model's "
                f"configuration needs {shapes[name]}"
            )
        leaf = name.rpartition("/")[2]
        if leaf not in ("kernel", "embedding"):
            return jnp.asarray(tensor.astype(np.float32))
        return backend.place_matrix(tensor, placement.storage_for(tensor), leaf == "embedding")

    readers = ThreadPoolExecutor(min(host.thread_count(), MOST_READERS))
    try:
        params = dict(zip(shapes, readers.map(place, shapes), strict=True))
    finally:
        readers.shutdown(cancel_futures=True)
    tree = traverse_util.unflatten_dict(params, sep="/")
    return LinenModel(T5(config, backend), tree, config.vocab_size)
