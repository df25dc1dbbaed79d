"""The time of a model's pass at a machine's rates, and the sizes that suit a device."""

import dataclasses
from typing import NamedTuple

from spec_jax.hardware.backend import Backend
from spec_jax.hardware.choice import on_cpu
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.rates import TYPICAL_ACCELERATOR, TYPICAL_CPU, Rates
from spec_jax.hardware.xla import XlaBackend
from spec_jax.limits import MAX_PROMPT_TOKENS

KERNEL_BLOCK = 12  # The most tokens worth scoring in one pass of the CPU kernel.
ACCELERATOR_BLOCK = 16  # The rows of a TPU's bfloat16 tile.
# A pass over this many tokens takes little longer than a plain step, by the TPU compiler's
# estimate. Float32 products take several times as long.
FREE_TOKENS = {"bfloat16": 64, "float32": 16}
SMALL_MODEL_OVERHEAD = 1.3  # A draft's step takes this much longer than its bytes suggest.
# The fewer bytes a weight has, the sooner arithmetic and not memory sets the kernel's pace.
KERNEL_ROW_COSTS = {4: 0.03, 2: 0.10, 1: 0.25}

OPERATIONS_PER_LAYER = 12
LONGEST_BLOCK = 32  # Of a chain, even when it is free.


@dataclasses.dataclass(frozen=True)
class PassCost:
    """The seconds that a model's pass takes, for any number of tokens."""

    reading: float = 0.0  # Whatever the number of tokens.
    arithmetic: float = 0.0  # For each token.
    skips_padding: bool = True
    fetching: float = 0.0  # The part of `reading` that is spent on offloaded weights.

    @property
    def free_tokens(self) -> int:
        """The tokens whose arithmetic is done while those are fetched."""
        return int(self.fetching / self.arithmetic) if self.fetching else 0

    def __call__(self, tokens: float) -> float:
        # The two overlap, but not perfectly: a little over the larger of them.
        return float((self.reading**3 + (tokens * self.arithmetic) ** 3) ** (1 / 3))


def pass_cost(
    backend: Backend,
    rates: Rates,
    weights: int,
    weight_bytes: float,
    layers: int,
    offloaded: float = 0,
) -> PassCost:
    """For a pass through `layers` layers and `weights` weights, of `weight_bytes` bytes each.

    `offloaded` of those bytes are not resident.
    """
    fetching = offloaded / rates.offload
    reading = (weights * weight_bytes - offloaded) / rates.memory + fetching
    reading += layers * OPERATIONS_PER_LAYER * rates.operation
    arithmetic = weights / rates.arithmetic
    return PassCost(reading, arithmetic, isinstance(backend, KernelBackend), fetching)


def typical_rates(backend: Backend | None) -> Rates:
    """For decisions that must be the same on every machine, and where nothing was measured."""
    return TYPICAL_ACCELERATOR if computes_as_accelerator(backend) else TYPICAL_CPU


class BlockCosts(NamedTuple):
    """For rows that the load may not steer. A seed's text depends on these."""

    widest: int  # The most tokens worth scoring in one pass.
    extra_row: float  # What each adds, as a share of a step.


def block_costs(backend: Backend, weight_bytes: float, cost: PassCost) -> BlockCosts:
    if isinstance(backend, KernelBackend):
        if cost.free_tokens > KERNEL_BLOCK:
            return BlockCosts(min(cost.free_tokens, LONGEST_BLOCK), 0.0)
        nearest = min(KERNEL_ROW_COSTS, key=lambda size: abs(size - weight_bytes))
        return BlockCosts(KERNEL_BLOCK, KERNEL_ROW_COSTS[nearest])
    # XLA computes the whole block, used or not. On a CPU every row of it is dear.
    return BlockCosts(ACCELERATOR_BLOCK if computes_as_accelerator(backend) else 6, 0.0)


def free_block_rows(backend: Backend | None) -> int:
    """The most rows for which a whole block costs about as much as one token each."""
    if not isinstance(backend, XlaBackend) or not computes_as_accelerator(backend):
        return 0
    return FREE_TOKENS[backend.operands] // ACCELERATOR_BLOCK


def largest_paying_batch() -> int:
    """Above about this, a plain step already keeps the arithmetic units busy."""
    return 8 if on_cpu() else 16


def full_batch() -> int:
    """Above about this, more rows no longer make a token cheaper."""
    return 32 if on_cpu() else 128


def prefill_tokens() -> int:
    """Likewise for the padded tokens of the prompts that are read together."""
    return 512 if on_cpu() else MAX_PROMPT_TOKENS


def chunk_tokens() -> int:
    """The prompt tokens that are read between two rounds, while somebody is waiting for those."""
    return 128 if on_cpu() else 512


class DispatchRounds(NamedTuple):
    usual: int
    eager: int  # For a caller who is waiting for each token.


def dispatch_rounds(target_bytes: int) -> DispatchRounds:
    """Enough rounds to outweigh the cost of a dispatch, and few enough that Ctrl-C is heard."""
    usual, worth_a_dispatch = (8, 128e6) if on_cpu() else (64, 8e9)
    eager = int(min(max(worth_a_dispatch // max(target_bytes, 1), 1), 16))
    return DispatchRounds(max(usual, eager), eager)


def backend_of(model: object) -> Backend | None:
    """None for a caller's own model."""
    return getattr(getattr(model, "module", None), "backend", None)


def has_fixed_rounds(target: object) -> bool:
    """Whether its rounds are compiled with no branch and no loop of unknown length."""
    return computes_as_accelerator(backend_of(target))


def computes_as_accelerator(backend: Backend | None) -> bool:
    """A CPU does too when it emulates bfloat16 products, or compiles for a TPU."""
    return not on_cpu() or (isinstance(backend, XlaBackend) and backend.operands != "float32")
