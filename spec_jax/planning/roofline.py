"""What a pass reads and multiplies on one device, from sizes alone, and so how long it takes."""

import dataclasses
import math

import numpy as np

from spec_jax.hardware.backend import STORAGE_BYTES, Storage
from spec_jax.hardware.choice import SPLITS
from spec_jax.hardware.costs import PassCost
from spec_jax.models.config import STEP_MATRIX, Config
from spec_jax.planning.chips import Chip


@dataclasses.dataclass(frozen=True)
class Share:
    """One device's part of a model, and of a batch."""

    config: Config
    storage: Storage
    ways: int  # Devices that the model is split over.
    rows: int
    prompt: int
    output: int
    offloaded: tuple[str, ...] = ()  # The matrices that stay in the host's memory.

    @property
    def weight_bytes(self) -> float:
        shapes = {
            n: s for n, s in self.config.parameter_shapes().items() if n not in self.offloaded
        }
        counts = [math.prod(shape) for shape in shapes.values()]
        ways = [self.ways if name.split("/")[-2] in SPLITS else 1 for name in shapes]
        return float(np.divide(counts, ways).sum() * STORAGE_BYTES[self.storage])

    @property
    def cache_bytes(self) -> float:
        return self._cached_numbers * (4 if self.storage == "float32" else 2)

    @property
    def step_bytes(self) -> float:
        return self._step_weights * STORAGE_BYTES[self.storage] + self.cache_bytes

    @property
    def fetched_bytes(self) -> float:
        """The part of `step_bytes` that comes from the host."""
        shapes = self.config.parameter_shapes()
        weights = sum(math.prod(shapes[name]) for name in self.offloaded if STEP_MATRIX.match(name))
        return weights * STORAGE_BYTES[self.storage]

    def work(self, tokens: int, chip: Chip) -> dict[str, float]:
        """What a pass over `tokens` in each row takes on one device of the `chip`."""
        read, each_token = self.step_bytes, self.rows * self._step_weights + self._cached_numbers
        # The time of operations is left out, since a plan counts them in the compiled program.
        cost = PassCost.of(chip.rates(self.storage), each_token, read, 0, self.fetched_bytes)
        return {"bytes": read, "operations": 2 * tokens * each_token, "seconds": cost(tokens)}

    @property
    def _step_weights(self) -> float:
        whole = self.config.vocab_size * self.config.width  # The output matrix is not split.
        return whole + (self.config.step_parameters - whole) / self.ways

    @property
    def _cached_numbers(self) -> float:
        return self.rows * self.config.cached_numbers(self.prompt, self.output) / self.ways
