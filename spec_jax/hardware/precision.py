"""Weights in fewer bits."""

import jax.numpy as jnp
import numpy as np

from spec_jax.hardware.backend import Storage


def fits_bfloat16(matrix: np.ndarray) -> bool:
    """Whether bfloat16 holds every value exactly, as it does in the original T5 checkpoints."""
    if matrix.dtype != np.float32:
        return bool(matrix.dtype == jnp.bfloat16)
    return not np.bitwise_or.reduce(matrix.view(np.uint32), axis=None) & 0xFFFF


def fits_float16(matrix: np.ndarray) -> bool:
    """Whether every value is finite and float16 holds it exactly, as in Whisper and BART."""
    if matrix.dtype == np.float32 and np.bitwise_or.reduce(matrix.view(np.uint32), None) & 0x1FFF:
        return False  # Most matrices fail this quick test of their last bits.
    with np.errstate(over="ignore"):
        narrow = matrix.astype(np.float16, copy=False)
    is_finite = (narrow.view(np.uint16) & 0x7FFF).max() < 0x7C00
    return bool(is_finite and (narrow is matrix or np.array_equal(narrow, matrix)))


def convert(rows: np.ndarray, storage: Storage) -> tuple[np.ndarray, np.ndarray | None]:
    """An [out, in] matrix in the given storage and, for int8, each output's scale."""
    if storage == "bfloat16" and rows.dtype == np.float32 and fits_bfloat16(rows):
        return rows[..., None].view(jnp.bfloat16)[..., 1], None  # The upper halves, uncopied.
    if storage != "int8":
        return rows.astype(jnp.dtype(storage), copy=False), None
    rows = rows.astype(np.float32, copy=False)
    scales = np.maximum(rows.max(1), -rows.min(1)) / np.float32(127)
    scaled = rows / np.where(scales > 0, scales, np.float32(1))[:, None]
    return np.rint(scaled, out=scaled).astype(np.int8), scales
