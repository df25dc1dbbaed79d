"""Picks the backend, and how weights are held, for the machine at hand."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np

from spec_jax.errors import InputError
from spec_jax.hardware.backend import Backend, Storage
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.precision import fits_bfloat16
from spec_jax.hardware.xla import XlaBackend

log = logging.getLogger(__name__)

STORAGES: dict[str, Storage] = {"float32": "float32", "bfloat16": "bfloat16", "int8": "int8"}


@dataclasses.dataclass(frozen=True)
class Placement:
    backend: Backend
    storage: Storage | None  # None: the narrowest that holds each matrix exactly.

    def place(self, name: str, tensor: np.ndarray) -> Any:
        """A parameter as the backend wants it. Only matrices are ever narrowed."""
        leaf = name.rpartition("/")[2]
        if leaf not in ("kernel", "embedding"):
            return jax.device_put(tensor.astype(np.float32))
        storage = self.storage or ("bfloat16" if fits_bfloat16(tensor) else "float32")
        return self.backend.place_matrix(tensor, storage, transposed=leaf == "embedding")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def choose_placement(dtype: object, *, kernel: bool = True, draft: bool = False) -> Placement:
    """Left to "auto", a CPU keeps a target's values and gives a draft the fewest bytes."""
    storage = parse_dtype(dtype)
    if not on_cpu():
        if storage is None and not draft:
            log.warning('Weights and products are bfloat16 here; dtype="float32" avoids that.')
        operands = "float32" if storage == "float32" else "bfloat16"
        return Placement(XlaBackend(operands), storage or "bfloat16")
    if kernel and load_kernel():
        return Placement(KernelBackend(), storage or ("int8" if draft else None))
    return Placement(XlaBackend(), storage or "float32")


def parse_dtype(dtype: object) -> Storage | None:
    """Takes a name, or a NumPy or JAX type."""
    name = str(getattr(dtype, "__name__", dtype))
    if name == "float16":
        raise InputError("T5's activations overflow in float16; use bfloat16 or float32")
    if name != "auto" and name not in STORAGES:
        raise InputError(f"unknown dtype {name!r}; use auto, {', '.join(STORAGES)}")
    return STORAGES.get(name)
