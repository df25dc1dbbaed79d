"""What the plug-in makes of T5X's parameters, without T5X."""

import types

import jax
import numpy as np
import pytest
from flax import traverse_util

from spec_jax.checkpoints.t5x import open_t5x
from spec_jax.checkpoints.t5x_layouts import find_tensors
from spec_jax.core.protocols import Tokens
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.loading.drafts import Draft
from spec_jax.t5x.residents import make_residents, make_target
from tests.models.test_t5 import forced_logits


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", ["v1_1-legacy", "scanned-legacy"])
def test_the_target_gives_t5xs_logits(t5x_models, name, packed):
    tensors = find_tensors(t5x_models / name)[1]
    params = traverse_util.unflatten_dict({n: t.read() for n, t in tensors.items()}, sep="/")
    mesh = jax.sharding.Mesh(jax.devices()[:1], ["data"])
    residents = make_residents(
        params, Draft(GuessSource(), open_t5x(t5x_models / "v1_0-orbax")), "auto", mesh
    )
    assert residents.packed_target is not None
    residents = residents if packed else residents._replace(packed_target=None)
    config = types.SimpleNamespace(mlp_activations=("gelu", "linear"), dtype="float32")

    expected = np.load(t5x_models / name / "expected.npz")
    inputs, forced = expected["encoder_input_tokens"], expected["decoder_input_tokens"]
    prompts, answers = Tokens(inputs, (inputs > 0).sum(1)), Tokens(forced, np.array([20, 20]))
    logits = forced_logits(make_target(params, residents, config), prompts, answers)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
