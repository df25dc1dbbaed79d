"""From a benchmark's timings to the figures of one row."""

from statistics import fmean
from typing import Any, NamedTuple

from spec_jax.bench.loop_cases import Timing
from spec_jax.bench.timing import speedup
from spec_jax.planning import theory
from spec_jax.text.result import Stats

Runs = list[list[Timing]]  # [repeat][batch]


class Case(NamedTuple):
    draft: str | None
    variant: int | str  # γ or, with no draft, the backend.
    temperature: float = 0.0
    tree: int | None = None
    verifier: str | None = None


def summarize(
    case: Case, runs: dict[Case, Runs], costs: dict[Case, tuple[float, float]]
) -> dict[str, Any]:
    """The figures of one row of a report.

    Args:
        case: The row's contender.
        runs: The timings of every contender, among which are its baselines.
        costs: For each contender with a chain or a tree, c and the cost of a verification.
    """
    own, stats = runs[case], total_stats(runs[case])
    row: dict[str, Any] = stats.as_dict() | {
        "decoding_ms_per_token": 1000 * fmean(seconds_per_token(own, "decoding")),
        "total_ms_per_token": 1000 * fmean(seconds_per_token(own, "total")),
        "first_token_seconds": fmean(timing.first_token for run in own for timing in run),
    }
    if case.draft is None:
        return row

    plains = [
        each
        for key, each in runs.items()
        if key.draft is None and key.temperature == case.temperature
    ]
    row |= speedups(plains, own)
    pairs = zip(outputs(plains[0]), outputs(own), strict=True)
    comparable = case.temperature == 0 or case.verifier == "coupled"
    # Other sampled outputs are equal in distribution, not one by one.
    row["identical"] = sum(a == b for a, b in pairs) if comparable else None
    if case not in costs:  # Beam search, for which the paper has no formula.
        return row | {"steps_per_round": stats.steps_per_round}

    c, verification = costs[case]
    if case.variant == "auto":  # The paper's formula, with the lengths that were really chosen.
        tokens, drafted = stats.tokens_per_round, stats.drafted / stats.rounds
    else:
        tokens, drafted = theory.tokens_per_round(stats.alpha, int(case.variant)), int(case.variant)
    return row | {
        "c": c,
        "verification_cost": verification,
        # The formula is for chains.
        "expected_speedup": None if case.tree else tokens / (drafted * c + 1),
        "expected_with_verification": None if case.tree else tokens / (drafted * c + verification),
        "best_gamma": theory.best_gamma(stats.alpha, c),
    }


def total_stats(runs: Runs) -> Stats:
    return sum((timing.stats for timing in runs[0]), Stats())


def outputs(runs: Runs) -> list[list[int]]:
    return [tokens for timing in runs[0] for tokens in timing.tokens]


def speedups(plains: list[Runs], own: Runs) -> dict[str, dict[str, float]]:
    """The speed of `own` against the fastest of `plains`, without and with reading the prompts."""
    return {
        name: speedup(
            min((seconds_per_token(each, part) for each in plains), key=sum),
            seconds_per_token(own, part),
        )
        for name, part in {"decoding_speedup": "decoding", "end_to_end_speedup": "total"}.items()
    }


def seconds_per_token(runs: Runs, part: str) -> list[float]:
    """For each pass in `runs`. The `part` that is counted is "decoding" or "total"."""
    return [sum(getattr(t, part) for t in run) / sum(t.stats.tokens for t in run) for run in runs]
