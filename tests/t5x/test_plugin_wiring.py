"""The plug-in's own module, against a mock of T5X. test_plugin.py runs the real one."""

import functools
import importlib
import sys
import types

import flax
import jax
import numpy as np
import pytest
from flax import traverse_util

from spec_jax import DecodingError, InputError
from spec_jax.checkpoints.t5x_layouts import find_tensors
from spec_jax.text.tokenizer_files import find_tokenizer


def temperature_sample():
    raise AssertionError("the plug-in replaces this")


def beam_search():
    raise AssertionError("the plug-in replaces this")


class EncoderDecoderModel:
    module = types.SimpleNamespace(
        config=types.SimpleNamespace(mlp_activations=("gelu", "linear"), dtype="float32")
    )

    def __init__(self, decode_fn):
        self._decode_fn = decode_fn

    def predict_batch_with_aux(self, params, batch, rng=None, num_decodes=1):
        tokens, scores = self._decode_fn(
            inputs=batch["decoder_input_tokens"], cache=None, tokens_to_logits=None,
            eos_id=1, num_decodes=num_decodes, cache_offset=0,
        )  # fmt: skip
        return tokens[:, -1], {"scores": scores[:, -1]}


@flax.struct.dataclass
class TrainState:
    step: int
    params: flax.core.FrozenDict
    params_axes: flax.core.FrozenDict


@pytest.fixture
def plugin(monkeypatch, tiny_spiece):
    t5x = types.ModuleType("t5x")
    t5x.decoding = t5x.models = sys.modules[__name__]
    t5x.utils = types.SimpleNamespace(get_infer_fn=jax.jit)
    t5x.checkpoints = types.SimpleNamespace(OrbaxCheckpointManagerInterface=None)
    monkeypatch.setitem(sys.modules, "t5x", t5x)
    monkeypatch.delitem(sys.modules, "spec_jax.t5x.plugin", raising=False)
    module = importlib.import_module("spec_jax.t5x.plugin")
    monkeypatch.setattr(module, "SeqioTokenizer", lambda _: find_tokenizer(tiny_spiece))
    yield module
    del sys.modules["spec_jax.t5x.plugin"], sys.modules["spec_jax.t5x"].plugin


def restore(plugin, t5x_models, factor):
    tensors = find_tensors(t5x_models / "v1_1-legacy")[1]
    flat = {name: factor * tensor.read() for name, tensor in tensors.items()}
    params = flax.core.freeze(traverse_util.unflatten_dict(flat, "/"))

    def base(train_state, partitioner):
        assert "spec_jax" not in train_state.params  # No checkpoint has it.
        read = functools.partial(train_state.replace, step=7, params=params)
        return types.SimpleNamespace(restore=read, restore_from_tf_checkpoint=read)

    model = types.SimpleNamespace(output_vocabulary=None)
    build = plugin.checkpoint_manager(str(t5x_models / "v1_0-orbax"), model, base=base)
    shapes = TrainState(0, *map(flax.core.freeze, ({"spec_jax": 0}, {"spec_jax_axes": 0})))
    partitioner = types.SimpleNamespace(mesh=jax.sharding.Mesh(jax.devices()[:1], "data"))
    return build(train_state=shapes, partitioner=partitioner).restore().params


@pytest.mark.parametrize("decode_fn, beams", [(temperature_sample, 1), (beam_search, 2)])
def test_predictions_and_broken_weights(plugin, t5x_models, tiny, decode_fn, beams):
    bound = {"alpha": 1.5} if beams > 1 else {}
    model = plugin.speculative(EncoderDecoderModel(functools.partial(decode_fn, **bound)), gamma=2)
    prompts = np.array([[5, 6, 7, 1], [0, 0, 0, 0]])  # T5X pads its last batch.
    batch = {"encoder_input_tokens": prompts, "decoder_input_tokens": np.zeros((2, 6), int)}
    step = functools.partial(model.predict_batch_with_aux, num_decodes=beams)
    predict = plugin.utils.get_infer_fn(step)
    assert "callback" not in jax.jit(step).lower(restore(plugin, t5x_models, 1), batch).as_text()
    tokens, aux = predict(restore(plugin, t5x_models, 1), batch)
    options = {"num_beams": 2, "beam_rules": "t5x", "length_penalty": 1.5} if bound else {}
    (expected,) = tiny.generate(prompts[:1], max_new_tokens=6, **options)
    assert tokens[0, : aux["tokens"][0]].tolist() == expected.tokens
    with pytest.raises(DecodingError, match="the target gave NaN"):
        jax.block_until_ready(predict(restore(plugin, t5x_models, np.float32("nan")), batch))


def test_what_it_cannot_stand_in_for(plugin):
    with pytest.raises(InputError, match="needs an EncoderDecoderModel"):
        plugin.speculative(object())
    with pytest.raises(InputError, match="replaces temperature_sample or beam_search"):
        plugin.speculative(EncoderDecoderModel(print))
