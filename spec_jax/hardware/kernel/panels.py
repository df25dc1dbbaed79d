"""The kernel's weight layout: panels of 64 outputs, each read from start to end."""

import contextlib
import math
import mmap
import threading

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Shaped

from spec_jax.hardware.backend import Storage
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.hardware.precision import convert

PANEL = 64  # kPanel in linear.h
# These are held as integers, or XLA would widen a whole table to look up one embedding.
HELD_AS = {"bfloat16": "uint16", "float16": "int16"}


class Panels(struct.PyTreeNode):
    values: Shaped[Array, "panels depth 64"]
    scales: Float[Array, " columns"] | None  # For int8.
    columns: int = struct.field(pytree_node=False)

    @property
    def depth(self) -> int:
        return self.values.shape[1]

    def take(self, columns: Array) -> Array:
        """Whole columns, so that an embedding table can also be the output matrix."""
        values = self.values[columns // PANEL, :, columns % PANEL]
        if values.dtype == jnp.uint16:
            return (values.astype(jnp.uint32) << 16).view(jnp.float32)
        if values.dtype == jnp.int16:
            return values.view(jnp.float16).astype(jnp.float32)
        return values if self.scales is None else values * self.scales[columns][..., None]


def pack(rows: np.ndarray, storage: Storage) -> Panels:
    """Lays out an [out, in] matrix."""
    library = load_kernel()
    if library is None:
        raise RuntimeError("weights cannot be packed without the CPU kernel")
    rows, scales = convert(rows, storage)
    columns, depth = rows.shape
    values = blank_panels(columns, depth, storage)
    library.spec_jax_pack(
        rows.ctypes.data, columns, depth, *rows.strides, values.itemsize, values.ctypes.data
    )
    return Panels(jax.device_put(values, may_alias=True), jax.device_put(scales), columns)


def blank_panels(columns: int, depth: int, storage: Storage) -> np.ndarray:
    """Zeros for `Panels.values`, which JAX can adopt without copying them."""
    dtype = np.dtype(HELD_AS.get(storage, storage))
    return _arena.zeros((math.ceil(columns / PANEL), depth, PANEL), dtype)


class _Arena:
    """Hands out memory on huge pages, which stream faster. A slab is freed with its last array."""

    SLAB_BYTES = 64 << 20
    ALIGNMENT = 64  # What JAX needs to adopt memory without copying it.

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        reserved = math.ceil(size / self.ALIGNMENT) * self.ALIGNMENT
        with self._lock:
            if reserved > len(self._free):
                slab = mmap.mmap(-1, max(reserved, self.SLAB_BYTES), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):  # Linux only, and optional.
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._free = np.frombuffer(slab, np.uint8)
            memory, self._free = self._free[:size], self._free[reserved:]
        return memory.view(dtype).reshape(shape)


_arena = _Arena()
