"""Rough costs for `gamma="auto"`. They come from sizes, not a clock, so seeds stay repeatable."""

from typing import NamedTuple

from spec_jax.hardware.backend import Backend
from spec_jax.hardware.choice import on_cpu
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.xla import XlaBackend

ACCELERATOR_BLOCK = 16  # The rows of a TPU's bfloat16 tile.
SMALL_MODEL_OVERHEAD = 1.3  # A draft's step takes this much longer than its bytes suggest.
# The fewer bytes a weight has, the sooner arithmetic and not memory sets the kernel's pace.
KERNEL_ROW_COSTS = {4: 0.03, 2: 0.10, 1: 0.25}


class BlockCosts(NamedTuple):
    widest: int  # The most tokens worth scoring in one pass.
    extra_row: float  # What each adds, as a share of a step.


def block_costs(backend: Backend, weight_bytes: float) -> BlockCosts:
    if isinstance(backend, KernelBackend):
        nearest = min(KERNEL_ROW_COSTS, key=lambda size: abs(size - weight_bytes))
        return BlockCosts(12, KERNEL_ROW_COSTS[nearest])
    # XLA computes the whole block, used or not. On a CPU every row of it is dear.
    for_cpu = on_cpu() and isinstance(backend, XlaBackend) and backend.operands == "float32"
    return BlockCosts(6 if for_cpu else ACCELERATOR_BLOCK, 0.0)


def largest_paying_batch() -> int:
    """Above about this, a plain step already keeps the arithmetic units busy."""
    return 8 if on_cpu() else 16
