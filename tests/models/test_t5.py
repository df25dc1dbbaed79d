import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

import spec_jax
from spec_jax.core.protocols import Block, Tokens
from spec_jax.models.positions import relative_buckets
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL


def padded(sequences, filler=7):
    width = max(map(len, sequences)) + 2
    ids = [sequence + [filler] * (width - len(sequence)) for sequence in sequences]
    return Tokens(np.array(ids), np.array([len(sequence) for sequence in sequences]))


@jax.jit
def forced_logits(model, prompts, inputs):
    ids, lengths = inputs
    cache = model.prefill(prompts, ids.shape[1] - 1).cache
    return model.score(cache, Block.chain(ids, 0 * lengths, lengths, ids.shape[1])).logits


def reference_logits(reference, prompt, inputs):
    with torch.no_grad():
        return reference(torch.tensor([prompt]), decoder_input_ids=torch.tensor([inputs])).logits[0]


@pytest.mark.parametrize(
    "name, kernel",
    [
        (T5_SMALL, True),
        (FLAN_SMALL, True),
        pytest.param(T5_SMALL, False, marks=pytest.mark.slow),
        pytest.param(FLAN_SMALL, False, marks=pytest.mark.exhaustive),
    ],
)
def test_logits_and_greedy_tokens_equal_transformers(name, kernel):
    reference = transformers.T5ForConditionalGeneration.from_pretrained(name)
    decoder = spec_jax.load(name, draft=T5_SMALL, kernel=kernel)
    prompts = [decoder.encode(prompt) for prompt in PROMPTS]
    greedy = [
        reference.generate(torch.tensor([ids]), max_new_tokens=30, num_beams=1)[0].tolist()
        for ids in prompts
    ]
    results = decoder.generate(PROMPTS, max_new_tokens=30)
    assert [result.tokens for result in results] == [tokens[1:] for tokens in greedy]

    logits = forced_logits(decoder.engine.parts.target, padded(prompts), padded(greedy))
    for ours, prompt, inputs in zip(logits, prompts, greedy, strict=True):
        expected = reference_logits(reference, prompt, inputs)
        np.testing.assert_allclose(ours[: len(inputs)], expected, atol=5e-4)


def test_a_sharded_untied_model_equals_transformers_at_long_distances(tiny_folder):
    assert len(list(tiny_folder.glob("*.safetensors"))) > 1
    reference = transformers.T5ForConditionalGeneration.from_pretrained(tiny_folder)
    prompt, inputs = np.random.default_rng(0).integers(5, size=(2, 200)).tolist()  # With ids 0.
    model = spec_jax.load(tiny_folder).engine.parts.target
    ours = forced_logits(model, padded([prompt]), padded([inputs]))[0, :200]
    np.testing.assert_allclose(ours, reference_logits(reference, prompt, inputs), atol=2e-4)


@pytest.mark.parametrize("kernel", [True, False], ids=["kernel", "xla"])
def test_cached_logits_equal_uncached_ones_after_every_rollback(tiny_folder, kernel):
    model = spec_jax.load(tiny_folder, kernel=kernel).engine.parts.target
    text = np.random.default_rng(0).integers(100, size=(2, 40))
    prompts = padded([[5, 6, 7], [8]])
    expected = np.asarray(forced_logits(model, prompts, padded(text.tolist())))
    cache = jax.jit(lambda model: model.prefill(prompts, 40).cache)(model)
    score = jax.jit(lambda model, *args: model.score(*args))
    start = np.zeros(2, int)
    for accepted in np.array([[0, 1, 2, 3, 4, 0], [4, 4, 0, 2, 1, 3]]).T:
        places = start[:, None] + np.arange(5)
        right = np.arange(5) <= accepted[:, None]
        tokens = np.where(right, np.take_along_axis(text, places, 1), 999)
        logits, cache, _ = score(model, cache, Block.chain(tokens, start, np.array([5, 5]), 41))
        wanted = np.take_along_axis(expected, places[..., None], 1)
        np.testing.assert_allclose(
            np.asarray(logits)[right], wanted[right], atol=0 if kernel else 1e-4, rtol=0
        )
        start = start + accepted + 1


def test_the_cross_attention_cache_is_made_a_layer_at_a_time(decoder):
    model = decoder.engine.parts.target
    encoded, live = np.zeros((2, 64, 512), np.float32), np.ones((2, 64), bool)
    make = jax.jit(lambda model, *rows: model.apply("cross_attention_cache", *rows))
    sizes = make.lower(model, encoded, live).compile().memory_analysis()
    one_layer = 2 * encoded.nbytes  # Its keys and its values. The model has six.
    assert sizes.temp_size_in_bytes < 2 * one_layer


@pytest.mark.parametrize("two_sided", [True, False])
@pytest.mark.parametrize("buckets, distance", [(32, 128), (16, 50), (64, 256)])
def test_relative_buckets_equal_transformers(two_sided, buckets, distance):
    offsets = np.arange(-300, 301)
    expected = T5Attention._relative_position_bucket(
        torch.tensor(offsets), two_sided, buckets, distance
    )
    np.testing.assert_array_equal(relative_buckets(offsets, buckets, distance, two_sided), expected)


@pytest.mark.exhaustive
def test_bfloat16_products_stay_finite_and_differ_only_at_near_ties(monkeypatch):
    """The accelerators' arithmetic, run on a CPU."""
    exact = spec_jax.load(FLAN_SMALL).engine.parts.target
    monkeypatch.setattr("spec_jax.hardware.choice.on_cpu", lambda: False)
    decoder = spec_jax.load(FLAN_SMALL, draft=T5_SMALL, gamma=4)
    assert decoder.engine.parts.target.module.backend.operands == "bfloat16"
    results = decoder.generate(PROMPTS, max_new_tokens=20)
    prompts, inputs = [decoder.encode(p) for p in PROMPTS], [[0, *r.tokens] for r in results]
    for result, logits in zip(
        results, forced_logits(exact, padded(prompts), padded(inputs)), strict=True
    ):
        assert np.isfinite(result.logprobs).all()
        margins = [
            row.max() - row[token]
            for row, token in zip(np.asarray(logits), result.tokens, strict=False)
        ]
        assert max(margins) < 0.25, f"distances from float32's best logit: {margins}"
