"""Rotary positions (Su et al., arXiv 2104.09864), and T5's relative ones."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8


class Llama3Scaling(NamedTuple):
    """Slows the waves that are long beside the context first trained on."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Rotation(NamedTuple):
    cos: Float[Array, "batch width 1 half"]
    sin: Float[Array, "batch width 1 half"]

    @classmethod
    def at(cls, positions: Int[Array, "batch width"], frequencies: np.ndarray) -> "Rotation":
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        return cls(jnp.cos(angles), jnp.sin(angles))

    def turn(self, x: Float[Array, "batch width features"]) -> Array:
        """Pairs each feature in the first half of a head with its like in the second."""
        first, second = jnp.split(x.reshape(*x.shape[:2], -1, 2 * self.cos.shape[-1]), 2, -1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(turned, -1).reshape(x.shape)


def frequencies(head_size: int, theta: float, scaling: Llama3Scaling | None) -> np.ndarray:
    """Radians for each step of position."""
    rates = theta ** -(np.arange(0, head_size, 2) / head_size)
    if scaling is not None:
        turns = rates * scaling.original_max_position_embeddings / (2 * np.pi)
        band = [scaling.low_freq_factor, scaling.high_freq_factor]
        rates *= np.interp(turns, band, [1 / scaling.factor, 1])
    return rates.astype(np.float32)


def relative_buckets(
    offsets: Int[Array, "*shape"], buckets: int, max_distance: int, two_sided: bool
) -> UInt8[Array, "*shape"]:
    """T5's buckets of relative position: exact nearby, and logarithmic further off.

    `offsets` are a key's position less the query's.
    """
    side = buckets // 2 if two_sided else buckets
    distance = jnp.abs(offsets) if two_sided else -offsets
    # Comparisons with whole numbers, so that no device's logarithm can move a boundary.
    bucket = sum(
        ((distance >= first).astype(jnp.uint8) for first in _boundaries(side, max_distance)),
        start=jnp.zeros(offsets.shape, jnp.uint8),
    )
    return jnp.where(offsets > 0, bucket + side, bucket) if two_sided else bucket


def _boundaries(buckets: int, max_distance: int) -> list[int]:
    """The least distance in each bucket after the first."""
    exact = buckets // 2
    far = np.arange(exact, max_distance + 1)
    spread = np.log(far / exact) / np.log(max_distance / exact) * (buckets - exact)
    # The margin keeps a distance that lies exactly on a boundary in the upper bucket.
    firsts = far[np.searchsorted(spread + 1e-9, np.arange(buckets - exact))]
    return [*range(1, exact), *firsts.tolist()]
