"""T5X checkpoints, read without T5X."""

import functools
import os
import threading

import numpy as np

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.t5x_layouts import find_tensors
from spec_jax.checkpoints.t5x_parameters import describe
from spec_jax.errors import locating

END_TOKEN = 1


def open_t5x(path: str | os.PathLike[str]) -> Checkpoint:
    step, tensors = find_tensors(path)
    with locating(step):
        config, origins = describe(tensors)

    lock = threading.Lock()

    # Layers share compressed chunks, so a stack is read once for all of them. Two are kept,
    # because threads finish the end of one while others begin the next.
    @functools.lru_cache(maxsize=2)
    def read_stack(name: str) -> np.ndarray:
        return tensors[name].read()

    def read(name: str) -> np.ndarray:
        origin = origins[name]
        if origin.layer is None:
            return tensors[name].read()
        with lock:
            return np.ascontiguousarray(origin.extract(read_stack(origin.name)))

    return Checkpoint(step, config, (END_TOKEN,), read)
