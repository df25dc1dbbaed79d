"""Against Tables 1 and 4 of Leviathan et al., arXiv 2211.17192, and against real rounds."""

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


# Greedy tokens a round on 12 sentences into German, with every pass of the draft made. At α = 0.85
# t5-small drafts for t5-large, and at 0.58 flan-t5-small for flan-t5-base.
CHAINS_OF_7 = {0.85: 4.42, 0.58: 2.21}
TREES = [
    (0.85, 15, 7, 5.51), (0.85, 31, 4, 4.48),
    (0.58, 15, 7, 3.15), (0.58, 31, 4, 3.24), (0.58, 31, 7, 3.38), (0.58, 63, 7, 3.69),
]  # fmt: skip


@pytest.mark.parametrize("alpha, nodes, depth, measured", TREES)
def test_a_tree_and_a_chain_yield_what_was_measured(alpha, nodes, depth, measured):
    tree = theory.tree_tokens_per_round(alpha, nodes, depth)
    chain = theory.chain_tokens_per_round(alpha, 7)
    assert tree == pytest.approx(measured, rel=0.05)
    assert chain == pytest.approx(CHAINS_OF_7[alpha], rel=0.05)
    # The gain over a chain is never overstated. For a shallow tree it is understated.
    assert (0.97 if depth == 7 else 0.91) < (tree / chain) / (measured / CHAINS_OF_7[alpha]) <= 1


@pytest.mark.parametrize("alpha, nodes, depth", [(0, 15, 7), (1, 15, 7), (1, 3, 7), (0.6, 1, 1)])
def test_a_tree_is_no_better_than_a_chain_where_branching_cannot_help(alpha, nodes, depth):
    chain = theory.chain_tokens_per_round(alpha, min(nodes, depth))
    assert theory.tree_tokens_per_round(alpha, nodes, depth) == pytest.approx(chain)


def test_a_round_with_no_guesses_yields_one_token():
    assert theory.chain_tokens_per_round(0.8, 0) == 1
