"""The OpenAI protocol's options, against a decoder that takes one step at a time."""

import collections

import numpy as np
import pytest
from transformers import MinPLogitsWarper

from spec_jax import InputError, Sampler
from spec_jax.runtime.scoring import answer_log_probs


def test_the_penalties_and_the_bias(tiny):
    options = {"frequency_penalty": 0.4, "presence_penalty": 0.9, "logit_bias": {"7": 2, 1: 1.5}}
    result = tiny.generate("The ferry", max_new_tokens=24, ignore_eos=True, **options)
    assert (len(result.tokens), result.finish_reason) == (24, "length") and 1 in result.tokens[:-1]
    log_probs = answer_log_probs(tiny.engine.parts.target, tiny.encode("The ferry"), result.tokens)
    for place, own in enumerate(log_probs.copy()):
        own[[7, 1]] += [2, 1.5]
        for token, count in collections.Counter(result.tokens[:place]).items():
            own[token] -= 0.4 * count + 0.9
        assert result.tokens[place] == own.argmax()


def test_min_p_keeps_what_transformers_keeps():
    import torch

    logits = np.random.default_rng(0).normal(size=(4, 50)).astype(np.float32)
    wanted = MinPLogitsWarper(0.2)(None, torch.tensor(logits / 0.7)).log_softmax(-1)
    np.testing.assert_allclose(Sampler(0.7, min_p=0.2).log_probs(logits), wanted, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 1.5},
        {"presence_penalty": "1"},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {"3": 1, 3: 2}},
        {"logit_bias": {3: float("nan")}},
        {"logit_bias": {64: 1}},
        {"ignore_eos": True, "num_beams": 2},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
    ],
    ids=str,
)
def test_mistakes_are_named(tiny, options):
    with pytest.raises(InputError, match=next(iter(options))):
        tiny.generate("The ferry", **options)
