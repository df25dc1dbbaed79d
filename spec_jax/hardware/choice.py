"""Picks the backend, and how weights are held, for the machine at hand."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from spec_jax.errors import InputError
from spec_jax.hardware.backend import Backend, Split, Storage
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.mesh import put
from spec_jax.hardware.precision import fits_bfloat16
from spec_jax.hardware.xla import XlaBackend

log = logging.getLogger(__name__)

STORAGES: dict[str, Storage] = {"float32": "float32", "bfloat16": "bfloat16", "int8": "int8"}
MATRICES = ("kernel", "embedding")
# Each device holds some heads and some of the MLP's width, and sums are exchanged after both.
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("query", "key", "value", "wi", "wi_0", "wi_1"), "outputs"),
    **dict.fromkeys(("out", "wo"), "inputs"),
}


@dataclasses.dataclass(frozen=True)
class Placement:
    backend: Backend
    storage: Storage | None  # None: the narrowest that holds each matrix exactly.
    mesh: Mesh | None = None

    def place(self, name: str, tensor: np.ndarray) -> Any:
        """A parameter as the backend wants it. Only matrices are ever narrowed."""
        *_, owner, leaf = name.split("/")
        if leaf not in MATRICES:
            return put(tensor.astype(np.float32), self.mesh)
        storage = self.storage_of(tensor)
        return self.backend.place_matrix(tensor, storage, leaf == "embedding", SPLITS.get(owner))

    def storage_of(self, matrix: np.ndarray) -> Storage:
        return self.storage or ("bfloat16" if fits_bfloat16(matrix) else "float32")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def choose_placement(
    dtype: object, *, kernel: bool = True, draft: bool = False, mesh: Mesh | None = None
) -> Placement:
    """Left to "auto", a CPU keeps a target's values and gives a draft the fewest bytes."""
    storage = parse_dtype(dtype)
    if not on_cpu():
        if storage is None and not draft:
            log.warning('Weights and products are bfloat16 here; dtype="float32" avoids that.')
        return accelerator_placement(dtype, draft=draft, mesh=mesh)
    if kernel and (mesh is None or mesh.size == 1) and load_kernel():  # It cannot be split.
        return Placement(KernelBackend(), storage or ("int8" if draft else None), mesh)
    backend = XlaBackend("float32", mesh, None if draft else "model")
    return Placement(backend, storage or "float32", mesh)


def accelerator_placement(dtype: object, *, draft: bool, mesh: Mesh | None) -> Placement:
    storage = parse_dtype(dtype) or "bfloat16"
    operands = "float32" if storage == "float32" else "bfloat16"
    return Placement(XlaBackend(operands, mesh, None if draft else "model"), storage, mesh)


def parse_dtype(dtype: object) -> Storage | None:
    """Takes a name, or a NumPy or JAX type."""
    name = str(getattr(dtype, "__name__", dtype))
    if name == "float16":
        raise InputError(
            "activations can overflow in float16, and T5's do; use bfloat16 or float32"
        )
    if name != "auto" and name not in STORAGES:
        raise InputError(f"unknown dtype {name!r}; use auto, {', '.join(STORAGES)}")
    return STORAGES.get(name)
