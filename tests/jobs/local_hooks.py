"""A logits function, as a user would offer it to gin."""

import gin
import jax.numpy as jnp


@gin.register
def only_sevens(logits, text, generated):
    return jnp.where(jnp.arange(logits.shape[1]) == 7, logits, -jnp.inf)
