"""What Leviathan et al. predict, from the acceptance rate α and the draft's cost c."""

import heapq

from spec_jax.limits import MAX_GAMMA

# Where a draft's first choice is wrong, how often each of its next ones is right. Counted by
# scripts/draft_choices.py for t5-small and t5-large, on 7,563 tokens of news into German.
RUNNERS_UP = (0.511, 0.177, 0.074, 0.042, 0.036, 0.024, 0.016)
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


def tree_tokens_per_round(alpha: float, nodes: int, depth: int) -> float:
    """Equation 1 for the tree that `Tree` grows, taking acceptances to be independent."""
    breadth = tree_breadth(nodes)
    choices = [alpha, *((1 - alpha) * share for share in RUNNERS_UP)][:breadth]
    unread = [1.0]  # The chance that the path to each token is accepted.
    found: list[float] = []
    for _ in range(depth):
        unread.sort(reverse=True)
        children = [path * choice for path in unread[:breadth] for choice in choices]
        unread, found = unread[breadth:] + children, found + children
    return 1 + sum(heapq.nlargest(nodes, found))


def forest_steps_per_round(nodes: int, depth: int, beams: int) -> float:
    """An estimate from `FOREST_STEPS`, as if each beam were missed independently of the others."""
    steps = max((n for each, n in FOREST_STEPS.items() if each * beams <= nodes), default=1.0)
    covered = (1 - 1 / steps) ** (beams / COUNTED_BEAMS)
    return float(min(1 / (1 - covered), 1 + depth))
