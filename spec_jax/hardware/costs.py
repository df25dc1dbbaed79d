"""The time of a model's pass at a machine's rates. The runtime and `spec-jax plan` both use it."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

from spec_jax.errors import InputError

OPERATIONS_PER_LAYER = 12  # Of a draft. A target may have more: see `Traits.target_operations`.


class Rates(NamedTuple):
    """Of one device."""

    memory: float  # Bytes of weights read in a second.
    arithmetic: float  # Multiply-adds in a second.
    operation: float  # The seconds that the smallest operation takes.
    offload: float  # Bytes fetched in a second, from disk or from an accelerator's host.
    int8_gain: float = 1.0  # How many times as fast the arithmetic is with int8 weights.

    @classmethod
    def checked(cls, values: Any, source: object) -> "Rates":
        with contextlib.suppress(TypeError):
            if all(0 < rate < math.inf for rate in cls(**values)):
                return cls(**values)
        raise InputError(
            f"{source} must give memory, arithmetic, operation, offload and perhaps int8_gain, "
            "as positive numbers"
        )

    def for_weights(self, each_weight: float) -> "Rates":
        """With the arithmetic of a model whose weights take this many bytes on average."""
        gain = self.int8_gain if each_weight < 2 else 1
        return self._replace(arithmetic=gain * self.arithmetic, int8_gain=1.0)

    def for_share(self, share: float) -> "Rates":
        """The rates at which a whole model is run, if each device has this `share` of its weights.

        Every device still starts every operation. Exchanges between devices are left out.
        """
        return self._replace(memory=self.memory / share, arithmetic=self.arithmetic / share)


# Two cores of a server with a 2 GB/s disk, and a TPU v4. They stand in where nothing is measured.
TYPICAL_CPU = Rates(memory=18e9, arithmetic=60e9, operation=1e6 / 18e9 / 12, offload=2e9)
TYPICAL_ACCELERATOR = Rates(1.2e12, 1.2e12 / 0.009, operation=25e-6 / 12, offload=24e9)


@dataclasses.dataclass(frozen=True)
class PassCost:
    """Called with a number of tokens, it gives the seconds that a pass over them takes."""

    fixed: float = 0.0  # For reading weights and starting operations, whatever the tokens.
    per_token: float = 0.0  # For arithmetic.
    fetching: float = 0.0  # The part of `fixed` that is spent on offloaded weights.

    @classmethod
    def of(
        cls, rates: Rates, multiply_adds: float, size: float, operations: int, offloaded: float = 0
    ) -> "PassCost":
        """From a model's sizes.

        Args:
            rates: The machine's.
            multiply_adds: Those for each token.
            size: The bytes that a pass reads.
            operations: Those that it starts, one after another.
            offloaded: The part of `size` that is not resident.
        """
        fetching = offloaded / rates.offload
        fixed = (size - offloaded) / rates.memory + fetching + operations * rates.operation
        return cls(fixed, multiply_adds / rates.arithmetic, fetching)

    @property
    def free_tokens(self) -> int:
        """The tokens whose arithmetic is done while offloaded weights are fetched."""
        return int(self.fetching / self.per_token) if self.fetching else 0

    def __call__(self, tokens: float) -> float:
        # Reading and arithmetic overlap, but not perfectly: a little over the larger of them.
        return float((self.fixed**3 + (tokens * self.per_token) ** 3) ** (1 / 3))
