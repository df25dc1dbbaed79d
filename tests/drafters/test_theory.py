"""Against Tables 1 and 4 of Leviathan et al., arXiv 2211.17192."""

import pytest

from spec_jax.drafters import theory


@pytest.mark.parametrize(
    "alpha, gamma, operations, speed",
    [
        (0.6, 2, 1.53, 1.96), (0.7, 3, 1.58, 2.53), (0.8, 2, 1.23, 2.44),
        (0.8, 5, 1.63, 3.69), (0.9, 2, 1.11, 2.71), (0.9, 10, 1.60, 6.86),
    ],
)  # fmt: skip
def test_table_1(alpha, gamma, operations, speed):
    assert round(theory.operations(alpha, gamma, 0), 2) == operations
    assert round(theory.speedup(alpha, gamma, 0), 2) == speed


@pytest.mark.parametrize(
    "gamma, alpha, c, expected",
    [
        (7, 0.75, 0.02, 3.2), (7, 0.80, 0.04, 3.3), (7, 0.82, 0.11, 2.5), (7, 0.62, 0.02, 2.3),
        (5, 0.68, 0.04, 2.4), (3, 0.71, 0.11, 2.0), (5, 0.65, 0.02, 2.4), (5, 0.73, 0.04, 2.6),
        (3, 0.74, 0.11, 2.0), (5, 0.53, 0.02, 1.9), (3, 0.55, 0.04, 1.8), (3, 0.56, 0.11, 1.6),
    ],
)  # fmt: skip
def test_table_4(gamma, alpha, c, expected):
    assert theory.speedup(alpha, gamma, c) == pytest.approx(expected, abs=0.1)


def test_the_best_gamma():
    assert theory.best_gamma(0.8, 0.05) == 8
    assert theory.best_gamma(0.1, 0.2) == 0
    assert theory.tokens_per_round(1.0, 4) == 5


def test_the_best_tree_is_a_chain_until_a_second_choice_is_likelier():
    assert theory.tree_tokens_per_round(0.9, 5, 16) == pytest.approx(
        theory.tokens_per_round(0.9, 5)
    )
    assert theory.tree_tokens_per_round(0.4, 2, 16) == pytest.approx(
        1 + 0.4 + 0.6 * theory.RUNNERS_UP[0]
    )
