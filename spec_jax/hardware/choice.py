"""Picks the backend, and how weights are held, for the machine at hand."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from spec_jax.errors import InputError
from spec_jax.hardware.backend import Backend, Split, Storage
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.mesh import put
from spec_jax.hardware.precision import fits_bfloat16, fits_float16
from spec_jax.hardware.traits import Traits
from spec_jax.hardware.xla import Fused, XlaBackend

log = logging.getLogger(__name__)

STORAGES: dict[str, Storage] = {"float32": "float32", "bfloat16": "bfloat16", "int8": "int8"}
MATRICES = ("kernel", "embedding")
# Each device holds some heads and some of the MLP's width, and sums are exchanged after both.
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("query", "key", "value", "wi", "wi_0", "wi_1"), "outputs"),
    **dict.fromkeys(("out", "wo"), "inputs"),
}
# Projections that are always applied together, to one input, by the name of their module.
SHARING_INPUT = {
    "attention": ("query", "key", "value"),
    "self_attention": ("query", "key", "value"),
    "mlp": ("wi_0", "wi_1"),
}
FIRST_BFLOAT16_GPU = 8  # NVIDIA's compute capability, from the A100 on.


@dataclasses.dataclass(frozen=True)
class Placement:
    backend: Backend
    storage: Storage | None  # None: the narrowest that holds each matrix exactly.
    mesh: Mesh | None = None
    fuses: bool = False  # For a draft, whose step takes as long as it has operations.

    def place(self, name: str, tensor: np.ndarray) -> Any:
        """A parameter as the backend wants it. Only matrices are ever narrowed."""
        *_, owner, leaf = name.split("/")
        if leaf not in MATRICES:
            return put(tensor.astype(np.float32), self.mesh)
        storage = self.storage_of(tensor)
        return self.backend.place_matrix(tensor, storage, leaf == "embedding", SPLITS.get(owner))

    def fuse(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Placed parameters with one matrix for projections that share an input, if it `fuses`."""
        fused = dict(params)
        for name in params if self.fuses else ():
            *path, owner, leaf = name.split("/")
            group = SHARING_INPUT.get(path[-1], ()) if path else ()
            if group and (owner, leaf) == (group[0], "kernel"):
                names = ["/".join([*path, each, leaf]) for each in group]
                fused |= dict.fromkeys(names) | {name: Fused.of([params[n] for n in names])}
        return fused

    def storage_of(self, matrix: np.ndarray) -> Storage:
        if self.storage or fits_bfloat16(matrix):
            return self.storage or "bfloat16"
        return "float16" if fits_float16(matrix) else "float32"


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def choose_placement(
    dtype: object, *, kernel: bool = True, draft: bool = False, mesh: Mesh | None = None
) -> Placement:
    """Left to "auto", a CPU keeps a target's values and gives a draft the fewest bytes."""
    storage = parse_dtype(dtype)
    if not on_cpu():
        placement = accelerator_placement(dtype, draft=draft, mesh=mesh, device=jax.devices()[0])
        if storage is None and not draft and placement.storage == "bfloat16":
            log.warning('Weights and products are bfloat16 here; dtype="float32" avoids that.')
        return placement
    whole = mesh is None or mesh.size == 1  # The kernel cannot be split.
    if kernel and whole and load_kernel():
        # With int8 weights, reading the cache would take up to a third of a target's step.
        ours = KernelBackend("bfloat16" if storage == "int8" and not draft else "float32")
        return Placement(ours, storage or ("int8" if draft else None), mesh)
    backend = XlaBackend("float32", mesh, None if draft else "model")
    return Placement(backend, storage or "float32", mesh, fuses=draft)


def choose_traits(kernel: bool = True, mesh: Mesh | None = None) -> Traits:
    """Those of the backend that `choose_placement` picks, as far as they hold for every dtype."""
    return choose_placement("float32", kernel=kernel, mesh=mesh).backend.traits


def backend_for_arrays(dtype: str) -> Backend:
    """For weights of this type that another library has placed. A CPU computes in float32."""
    return XlaBackend("float32" if on_cpu() else parse_dtype(dtype) or dtype)


def backend_of(model: object) -> Backend:
    """A caller's own model is taken to run through XLA, on the default device."""
    return getattr(getattr(model, "module", None), "backend", None) or XlaBackend()


def accelerator_placement(
    dtype: object, *, draft: bool, mesh: Mesh | None, device: Any = None
) -> Placement:
    """For `device`, or else for a TPU. A CPU can emulate it."""
    storage = parse_dtype(dtype) or default_storage(draft, device)
    native = storage == "bfloat16" or (storage == "int8" and has_bfloat16(device))
    backend = XlaBackend("bfloat16" if native else "float32", mesh, None if draft else "model")
    return Placement(backend, storage, mesh, fuses=draft)


def default_storage(draft: bool, device: Any = None) -> Storage:
    """What "auto" means on an accelerator. float16 is no choice, since T5 overflows in it."""
    if not has_bfloat16(device):
        return "float32"
    # The TPU compiler puts an int8 draft's step lower. A GPU may need a kernel to widen it.
    return "int8" if draft and getattr(device, "platform", "tpu") == "tpu" else "bfloat16"


def has_bfloat16(device: Any) -> bool:
    """False for NVIDIA's older cards, such as a T4 or a V100, where XLA would emulate it."""
    version = re.fullmatch(r"(\d+)\.\d+", str(getattr(device, "compute_capability", "")))
    return version is None or int(version[1]) >= FIRST_BFLOAT16_GPU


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
