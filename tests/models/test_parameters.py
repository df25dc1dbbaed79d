"""A config lists exactly the parameters that its module reads."""

import dataclasses

import jax
import numpy as np
import pytest

from spec_jax.core.protocols import Tokens
from spec_jax.hardware.xla import XlaBackend
from spec_jax.models.assembly import assemble
from spec_jax.runtime.scoring import read_answers
from tests import tiny

BIASES = {"input_biases": True, "output_bias": True, "mlp_biases": True}
CONFIGS = {
    "t5 v1.1": dataclasses.replace(tiny.T5, bias_per_layer=True, encoder_embedding=True),
    "t5 v1.0": dataclasses.replace(tiny.T5, gated=False, tied=True),
    "qwen3": tiny.CAUSAL,
    "gpt2": dataclasses.replace(
        tiny.CAUSAL, gated=False, tied=True, layer_norms=True, rotary_theta=None, **BIASES
    ),
}
TEXT = Tokens(np.array([[1, 2, 3, 0]]), np.array([4]))


def logits(config, tensors):
    model = assemble(config, XlaBackend(), tensors, differentiable=True)
    return read_answers(model, TEXT, TEXT).scores.logits


@pytest.mark.parametrize("name", CONFIGS)
def test_every_listed_parameter_changes_the_logits(name):
    config = CONFIGS[name]
    tensors, run = tiny.random_tensors(config, 0), jax.jit(logits, static_argnums=0)
    usual = np.asarray(run(config, tensors))
    for key, other in tiny.random_tensors(config, 1).items():
        assert not np.array_equal(run(config, tensors | {key: other}), usual), key


def test_a_missing_parameter_is_named():
    tensors = tiny.random_tensors(tiny.T5, 0)
    del tensors["decoder/decoder_norm/scale"]
    with pytest.raises(KeyError, match="decoder/decoder_norm/scale"):
        jax.eval_shape(lambda: logits(tiny.T5, tensors))
