"""`jax.random.gumbel`, bit for bit, in a form that a CPU computes several times faster.

On a CPU, JAX runs its Threefry generator (Salmon et al., 2011) as a loop, with a pass over memory
for each step. Written out, the rounds fuse into one pass. Every sampled token needs this noise for
the whole vocabulary.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = 0x1BD11BDA
MANTISSA_BITS, ONE_BITS = 23, 0x3F800000  # Of a float32.


def gumbel(key: PRNGKeyArray, size: int) -> Float[Array, " size"]:
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_typed or str(jax.random.key_impl(key)) != "threefry2x32":  # T5X may use another.
        return jax.random.gumbel(key, (size,), jnp.float32)
    bits = _threefry(jax.random.key_data(key), jnp.arange(size, dtype=jnp.uint32))
    # Random bits as the mantissa of a float make it uniform from 1 to 2.
    uniform = lax.bitcast_convert_type(bits >> (32 - MANTISSA_BITS) | ONE_BITS, jnp.float32) - 1
    return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))


@jax.jit
def _threefry(key: Array, counters: Array) -> Array:
    """Threefry-2x32 with 20 rounds, of each (0, counter). Its two words are folded into one."""
    keys = key[0], key[1], key[0] ^ key[1] ^ KEY_PARITY
    left, right = keys[0], counters + keys[1]
    for step in range(1, 6):
        for rotation in ROTATIONS[(step - 1) % 2]:
            left = left + right
            right = (right << rotation | right >> (32 - rotation)) ^ left
        left, right = left + keys[step % 3], right + keys[(step + 1) % 3] + step
    return left ^ right
