"""T5's buckets of relative position: exact nearby, logarithmic further off."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8


def relative_buckets(
    offsets: Int[Array, "*shape"], buckets: int, max_distance: int, two_sided: bool
) -> UInt8[Array, "*shape"]:
    """`offsets` are a key's position less the query's."""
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
