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

from spec_jax.hardware.backend import STORAGE_BYTES, Storage
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.hardware.precision import convert

PANEL = 64  # kPanel in panel.h
INT8_OFFSET = 128  # kWeightOffset in integer_product.h
# Narrow floats are held as integers, or XLA would widen a whole table to look up one embedding.
HELD_AS = {"float32": "float32", "bfloat16": "uint16", "float16": "int16", "int8": "uint32"}


class Panels(struct.PyTreeNode):
    values: Shaped[Array, "panels items 64"]  # An item is one weight, or four in int8.
    scales: Float[Array, " columns"] | None  # For int8.
    columns: int = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)

    @property
    def is_int8(self) -> bool:
        return bool(self.values.dtype == HELD_AS["int8"])

    def take(self, columns: Array) -> Array:
        """Whole columns, so that an embedding table can also be the output matrix."""
        values = self.values[columns // PANEL, :, columns % PANEL]
        if self.is_int8:
            values = self._whole_numbers(values)
        values = as_float32(values)
        return values if self.scales is None else values * self.scales[columns][..., None]

    def widened(self) -> "Panels":
        """The same weights, but multiplied in float32, so that their inputs are not rounded."""
        if not self.is_int8:
            return self
        numbers = self._whole_numbers(self.values.swapaxes(1, 2)).swapaxes(1, 2)
        return self.replace(values=numbers.astype(jnp.float16).view(jnp.int16))

    def _whole_numbers(self, items: Array) -> Array:
        """The int8 weights in the last axis of `items`, unscaled."""
        return items.view(jnp.uint8)[..., : self.depth].astype(jnp.float32) - INT8_OFFSET


def as_float32(held: Array) -> Array:
    """Floats that are held as `HELD_AS` says."""
    if held.dtype == HELD_AS["bfloat16"]:
        return (held.astype(jnp.uint32) << 16).view(jnp.float32)
    return held.view(jnp.float16).astype(jnp.float32) if held.dtype == HELD_AS["float16"] else held


def pack(rows: np.ndarray, storage: Storage) -> Panels:
    """Lays out an [out, in] matrix."""
    library = load_kernel()
    if library is None:
        raise RuntimeError("weights cannot be packed without the CPU kernel")
    rows, scales = convert(rows, storage)
    columns, depth = rows.shape
    values = blank_panels(columns, depth, storage)
    if storage == "int8":
        unsigned = np.zeros((columns, values.shape[1] * values.itemsize), np.uint8)
        np.add(rows.view(np.uint8), INT8_OFFSET, out=unsigned[:, :depth])  # It wraps around.
        rows = unsigned.view(values.dtype)
    library.spec_jax_pack(
        rows.ctypes.data, *rows.shape, *rows.strides, values.itemsize, values.ctypes.data
    )
    return Panels(jax.device_put(values, may_alias=True), jax.device_put(scales), columns, depth)


def panel_bytes(depth: int, storage: Storage) -> int:
    """The size of one panel. A column of int8 is padded to whole items."""
    item = np.dtype(HELD_AS[storage]).itemsize
    return PANEL * item * math.ceil(depth * STORAGE_BYTES[storage] / item)


def blank_panels(columns: int, depth: int, storage: Storage) -> np.ndarray:
    """Zeros for `Panels.values`, which JAX can adopt without copying them."""
    dtype = np.dtype(HELD_AS[storage])
    items = panel_bytes(depth, storage) // (PANEL * dtype.itemsize)
    return _arena.zeros((math.ceil(columns / PANEL), items, PANEL), dtype)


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
