"""Matrices that the kernel reads from a file each time that it multiplies by them."""

import contextlib
import fcntl
import logging
import math
import mmap
import os
import time
import typing
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from spec_jax.hardware.backend import Storage
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.hardware.kernel.panels import PANEL, panel_bytes

log = logging.getLogger(__name__)

DISK_BLOCK = 4096  # kDiskBlock in disk_reader.h
PIECE_BYTES = 4 << 20  # Of one read. Longer ones are no faster.
DISK_READERS = 2
FEWEST_BUFFERS, MOST_BUFFERS = 2, 16  # One is multiplied by, while the others are filled.
BUFFERS_SHARE = 1 / 6  # Of the memory for matrices. What buffers take cannot stay resident.


class InFile(NamedTuple):
    """Where a matrix's panels lie."""

    offset: int
    columns: int
    depth: int
    storage: Storage

    @property
    def panels(self) -> int:
        return math.ceil(self.columns / PANEL)

    @property
    def panel_bytes(self) -> int:
        return panel_bytes(self.depth, self.storage)

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes


class OnDisk(struct.PyTreeNode):
    """Stands in for `Panels`."""

    handle: Int[Array, ""]  # It is traced, so that like layers share one trace.
    scales: Float[Array, " columns"] | None
    columns: int = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)
    storage: Storage = struct.field(pytree_node=False)
    path: Path = struct.field(pytree_node=False)

    @property
    def offloaded_bytes(self) -> int:
        return InFile(0, self.columns, self.depth, self.storage).bytes


class Buffers(NamedTuple):
    """What a file is read into."""

    number: int
    piece_bytes: int

    @classmethod
    def fitting(cls, matrices: Sequence[InFile], room: float) -> "Buffers":
        """The buffers for these matrices, when they and the resident ones share `room` bytes."""
        piece = min(PIECE_BYTES, max(matrix.bytes for matrix in matrices))
        piece = max(piece, *(matrix.panel_bytes for matrix in matrices))
        piece = math.ceil(piece / DISK_BLOCK) * DISK_BLOCK
        return cls(
            int(min(max(BUFFERS_SHARE * room // piece, FEWEST_BUFFERS), MOST_BUFFERS)), piece
        )

    @property
    def bytes(self) -> int:
        return self.number * (self.piece_bytes + 2 * DISK_BLOCK)


def leave_on_disk(
    path: Path, matrices: Sequence[InFile], scales: Sequence[Array | None], buffers: Buffers
) -> list[OnDisk]:
    """Opens the file for as long as any of the results lives.

    Args:
        path: The file.
        matrices: Best given in the order of their use, which is otherwise learned in one pass.
        scales: For each matrix.
        buffers: What to read into.
    """
    library = load_kernel()
    assert library is not None
    formats = typing.get_args(Storage)  # In the order of the enum in linear.h.
    rows = [(m.offset, m.panels, m.panel_bytes, formats.index(m.storage)) for m in matrices]
    table, numbers = np.array(rows, np.int64), np.zeros(len(rows), np.int32)
    file = open_uncached(path), os.fsencode(path)
    sizes = len(rows), buffers.piece_bytes, buffers.number
    library.spec_jax_offload(*file, table.ctypes.data, *sizes, numbers.ctypes.data)
    results = []
    for matrix, own_scales, number in zip(matrices, scales, numbers, strict=True):
        handle = jax.device_put(number)
        weakref.finalize(handle, _forget, int(number), os.getpid())
        results.append(
            OnDisk(handle, own_scales, matrix.columns, matrix.depth, matrix.storage, path)
        )
    return results


def open_uncached(path: Path) -> int:
    """A descriptor whose reads bypass the page cache, which would hold the model after all."""
    file = os.open(path, os.O_RDONLY)
    with contextlib.suppress(AttributeError, OSError):
        if hasattr(os, "O_DIRECT"):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        else:
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)  # type: ignore[attr-defined]
        return file
    log.warning("The file system of %s reads only through the page cache.", path)
    return file


def disk_rate(path: Path, most_bytes: float) -> float:
    """Reads the file's start past the page cache, and returns the bytes that came in a second."""
    size, file = int(min(path.stat().st_size, most_bytes)), open_uncached(path)

    def read(first: int) -> int:
        with mmap.mmap(-1, PIECE_BYTES) as buffer:  # It is aligned, as such reads require.
            offsets = range(first * PIECE_BYTES, size, DISK_READERS * PIECE_BYTES)
            return sum(os.preadv(file, [buffer], offset) for offset in offsets)

    began = time.perf_counter()
    try:
        with ThreadPoolExecutor(DISK_READERS) as readers:
            return sum(readers.map(read, range(DISK_READERS))) / (time.perf_counter() - began)
    finally:
        os.close(file)


def _forget(handle: int, owner: int) -> None:
    library = load_kernel() if os.getpid() == owner else None  # A fork has no readers to stop.
    if library is not None:
        library.spec_jax_forget(handle)
