"""What a round yields, from the acceptance rate α and the draft's cost c.

The first formulas are those of Leviathan et al. The others are fitted to rounds of real models.
"""

import heapq

from spec_jax.limits import MAX_GAMMA

# Where a draft's first choice is wrong, how often each of its next ones is right. Counted by
# scripts/draft_choices.py for t5-small and t5-large, on 7,563 tokens of news into German.
RUNNERS_UP = (0.511, 0.177, 0.074, 0.042, 0.036, 0.024, 0.016)
RUNNERS_UP_ALPHA = 0.84  # That pair's.
# These three are fitted to the tokens a round of two real pairs, at α = 0.58 and 0.85, with chains
# and with trees of 15 to 63 guesses. tests/drafters/test_theory.py has the counts.
ANSWER_TOKENS = 35  # About a sentence.
RUNNERS_UP_POWER = 0.75  # A weaker draft's runners-up are weaker too, by its α to this power.
# A draft knows where it is unsure, and its tree branches there. So n guesses yield as much as n to
# this power would in a tree whose shape is fixed.
NODES_POWER = 1.3
# The steps of a beam search that a round yields, by the guesses for each beam. Counted with 4
# beams, t5-large and t5-small, on news sentences into German.
FOREST_STEPS = {2: 1.8, 4: 2.65, 8: 3.3, 16: 3.9}
COUNTED_BEAMS = 4


def tokens_per_round(alpha: float, gamma: int) -> float:
    """Equation 1, as a sum so that α = 1 needs no special case."""
    return sum(alpha**accepted for accepted in range(gamma + 1))


def speedup(alpha: float, gamma: int, c: float) -> float:
    """Theorem 3.8, which takes a verification to cost one step."""
    return tokens_per_round(alpha, gamma) / (gamma * c + 1)


def operations(alpha: float, gamma: int, c: float) -> float:
    """Theorem 3.11: arithmetic over that of plain decoding. Here c is a ratio of operations."""
    return (gamma * c + gamma + 1) / tokens_per_round(alpha, gamma)


def best_gamma(alpha: float, c: float) -> int:
    """0 where no draft pays."""
    return max(range(MAX_GAMMA + 1), key=lambda gamma: speedup(alpha, gamma, c))


def tree_breadth(nodes: int) -> int:
    """The candidates that a pass of the draft reads, and those that it makes from each."""
    return min(nodes, max(4, nodes // 8))


def chain_tokens_per_round(alpha: float, gamma: int) -> float:
    """What a chain yields on real text. Compare a tree with this, and not with Equation 1."""
    return _in_an_answer(tokens_per_round(alpha, gamma))


def tree_tokens_per_round(alpha: float, nodes: int, depth: int) -> float:
    """What a `Tree` of `nodes` guesses, grown in `depth` passes, yields on real text."""
    breadth, weaker = tree_breadth(nodes), min(alpha / RUNNERS_UP_ALPHA, 1) ** RUNNERS_UP_POWER
    choices = [alpha, *((1 - alpha) * weaker * share for share in RUNNERS_UP)][:breadth]
    unread = [1.0]  # The chance that the path to each token is accepted.
    found: list[float] = []
    for _ in range(min(depth, nodes)):
        unread.sort(reverse=True)
        children = [path * choice for path in unread[:breadth] for choice in choices]
        unread, found = unread[breadth:] + children, found + children
    return _in_an_answer(1 + sum(heapq.nlargest(round(nodes**NODES_POWER), found)))


def _in_an_answer(tokens: float) -> float:
    """From the tokens a round in endless text. An answer's end cuts off half of a round's gain."""
    return tokens * ANSWER_TOKENS / (ANSWER_TOKENS + (tokens - 1) / 2)


def forest_steps_per_round(nodes: int, depth: int, beams: int) -> float:
    """An estimate from `FOREST_STEPS`, as if each beam were missed independently of the others."""
    steps = max((n for each, n in FOREST_STEPS.items() if each * beams <= nodes), default=1.0)
    covered = (1 - 1 / steps) ** (beams / COUNTED_BEAMS)
    return float(min(1 / (1 - covered), 1 + depth))
