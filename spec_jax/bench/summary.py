"""From a benchmark's timings to the figures of one row."""

from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

from spec_jax.bench.loop_cases import Timing
from spec_jax.bench.timing import speedup
from spec_jax.drafters import theory
from spec_jax.text.result import Stats


class Case(NamedTuple):
    """What tells one row of a report from another."""

    draft: str | None
    variant: int | str  # γ or, with no draft, the backend.
    temperature: float = 0.0
    tree: int | None = None
    verifier: str | None = None


def summarize(case: Case, timed: dict[Case, list[Timing]]) -> dict[str, Any]:
    """The row of `case`. `timed` has the passes of every contender, among them its baselines."""
    passes, variant = timed[case], "gamma" if case.draft else "backend"
    row = {variant if key == "variant" else key: value for key, value in case._asdict().items()}
    row |= passes[0].stats.as_dict() | {
        "decoding_ms_per_token": 1000 * fmean(each.decoding_per_token for each in passes),
        "total_ms_per_token": 1000 * fmean(each.total_per_token for each in passes),
        "first_token_seconds": fmean(each.first_token / each.batches for each in passes),
    }
    if case.draft is None:
        return row
    plains = [timed[key] for key in timed if not key.draft and key.temperature == case.temperature]
    same = sum(a == b for a, b in zip(plains[0][0].tokens, passes[0].tokens, strict=True))
    # Other sampled outputs are equal in distribution, not one by one.
    comparable = case.temperature == 0 or case.verifier == "coupled"
    return row | speedups(plains, passes) | {"identical": same if comparable else None}


def speedups(plains: list[list[Timing]], own: list[Timing]) -> dict[str, dict[str, float]]:
    """The speed of the passes in `own`, against those of the fastest of `plains`."""

    def over_fastest(seconds: Callable[[Timing], float]) -> dict[str, float]:
        baseline = min((list(map(seconds, passes)) for passes in plains), key=sum)
        return speedup(baseline, list(map(seconds, own)))

    return {
        "decoding_speedup": over_fastest(lambda timing: timing.decoding_per_token),
        "end_to_end_speedup": over_fastest(lambda timing: timing.total_per_token),
    }


def predict(case: Case, stats: Stats, c: float, verification: float) -> dict[str, Any]:
    """What the paper's formulas expect of a contender.

    Args:
        case: The contender.
        stats: The counts of its outputs.
        c: The cost of a guess, in plain steps.
        verification: The cost of a verification, in plain steps.
    """
    if case.variant == "auto":  # The paper's formula, with the lengths that were really chosen.
        tokens, drafted = stats.tokens_per_round, stats.drafted / stats.rounds
    else:
        tokens, drafted = (
            theory.tokens_per_round(stats.alpha or 0, int(case.variant)),
            int(case.variant),
        )
    return {
        "c": c,
        "verification_cost": verification,
        # The formula is for chains.
        "expected_speedup": None if case.tree else tokens / (drafted * c + 1),
        "expected_with_verification": None if case.tree else tokens / (drafted * c + verification),
        "best_gamma": None if stats.alpha is None else theory.best_gamma(stats.alpha, c),
    }
