"""Real architectures with four tokens and random weights."""

import functools

import jax
import numpy as np
from flax import traverse_util

from spec_jax.hardware.xla import XlaBackend
from spec_jax.models.assembly import assemble
from spec_jax.models.causal import CausalConfig
from spec_jax.models.head import Head
from spec_jax.models.head_config import HeadConfig
from spec_jax.models.t5 import T5Config

SHAPE = {"vocab_size": 4, "width": 8, "heads": 2, "head_size": 4, "mlp_width": 8}
T5 = T5Config(**SHAPE, encoder_layers=1, decoder_layers=2)
CAUSAL = CausalConfig(**SHAPE, cached_heads=1, decoder_layers=2, context_length=64, head_norms=True)


def random_tensors(config, seed):
    random = np.random.default_rng(seed)
    return {
        name: jax.device_put(
            np.float32(name.endswith(("scale", "spread")) + 0.3 * random.normal(size=shape))
        )
        for name, shape in config.parameter_shapes().items()
    }


@functools.cache
def tiny_model(config):
    return assemble(config, XlaBackend(), random_tensors(config, 0))


def random_head(target, sources=(), rank=0, shortlist=None):
    config = HeadConfig(
        target.module.config, sources, (0, 1), 3, rank, shortlist and len(shortlist)
    )
    params = traverse_util.unflatten_dict(random_tensors(config, 1), "/")
    return Head(config, XlaBackend(), params, shortlist and np.array(shortlist)).sharing(
        target.params
    )
