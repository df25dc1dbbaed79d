import jax
import numpy as np
import pytest

from spec_jax.core.gumbel import gumbel
from spec_jax.core.sampling import Sampler, argmax, top_tokens
from tests.tables import naive_probabilities

log_probs = jax.jit(Sampler.log_probs)


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.0])
@pytest.mark.parametrize("top_k", [0, 1, 7, 5000])
@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.3, 1e-6])
def test_filters_equal_those_that_sort(temperature, top_k, top_p):
    logits = 3 * np.random.default_rng(0).normal(size=(4, 300)).astype(np.float32)
    logits[0, :100] = -np.inf
    ours = np.exp(log_probs(Sampler(temperature, top_k, top_p), logits))
    expected = [naive_probabilities(np.float64(row), temperature, top_k, top_p) for row in logits]
    np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_each_row_has_its_own_filters_over_a_large_vocabulary():
    """The cut lies among the likeliest tokens, beyond them, or in a tie of them all."""
    cases = [
        (1, 0, 0.9),
        (0.5, 40, 1),
        (1, 3000, 1),
        (9, 0, 0.9),
        (2, 500, 0.5),
        (1, 0, 1),
        (1, 5, 0.5),
    ]
    logits = 4 * np.random.default_rng(0).normal(size=(7, 9001)).astype(np.float32)
    logits[0, 100:], logits[-1] = -np.inf, 0
    columns = map(np.array, zip(*cases, strict=True))
    ours = np.exp(log_probs(Sampler(*columns), logits))
    for row, case, result in zip(logits, cases, ours, strict=True):
        expected = naive_probabilities(np.float64(row), *case)
        np.testing.assert_array_equal(result > 0, expected > 0)
        np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("sampler", [Sampler(1.0, top_k=2), Sampler(1.0, top_p=0.6)])
def test_ties_are_kept(sampler):
    kept = np.isfinite(log_probs(sampler, np.log(np.float32([0.5, 0.2, 0.2, 0.1]))))
    assert kept.tolist() == [True, True, True, False]


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_the_noise_is_jaxs_own_bit_for_bit(impl):
    """A seed's text depends on it, from release to release."""
    key = jax.random.key(2**31 - 5, impl=impl)
    ours = jax.jit(gumbel, static_argnums=1)(key, 50_001)
    np.testing.assert_array_equal(ours, jax.random.gumbel(key, (50_001,)))


def test_a_tiny_temperature_is_greedy_and_not_nan():
    assert np.exp(log_probs(Sampler(1e-30), np.float32([1e9, 2e9, -5]))).tolist() == [0, 1, 0]


@pytest.mark.parametrize("size", [1, 127, 128, 129, 1000])
def test_argmax_takes_the_first_of_equals(size):
    logits = np.random.default_rng(0).integers(-200, 0, size=(3, 50, size)).astype(np.float32)
    np.testing.assert_array_equal(argmax(logits), logits.argmax(-1))


@pytest.mark.parametrize("size", [5, 384, 385, 1000])
def test_top_tokens_are_those_of_a_stable_sort(size):
    logits = np.random.default_rng(0).integers(-200, 0, size=(50, size)).astype(np.float32)
    logits[:9, -1] = 0
    tokens, values = top_tokens(logits, 3)
    np.testing.assert_array_equal(tokens, np.argsort(-logits, stable=True)[:, :3])
    np.testing.assert_array_equal(values, -np.sort(-logits)[:, :3])
