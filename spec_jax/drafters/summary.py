"""Adds up what a draft did, and says it in one sentence."""

import collections
import threading
from typing import NamedTuple

from spec_jax.drafters.policy import DraftPolicy
from spec_jax.drafters.records import NO_DRAFT, Decision, Load, Reason

ALPHAS = [step / 20 for step in range(1, 20)]  # Those among which the least that pays is sought.


class Counts(NamedTuple):
    """What some rounds did, summed over the rows."""

    tokens: int = 0  # In a beam search, its steps.
    rounds: int = 0
    drafted: int = 0
    agreed: int = 0  # The places at which the draft's first choice was accepted.
    judged: int = 0  # The places at which it was put to the target, after a correct text.

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class DraftSummary:
    """Threads may share one. It holds only counts, and no text."""

    def __init__(self, policy: DraftPolicy) -> None:
        self._policy, self._lock = policy, threading.Lock()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._drafted = Counts()  # Of the rounds that had a draft.
            self._tokens = collections.Counter[Reason]()
            self._latest: dict[Reason, Decision] = {}
            self._seconds = self._plain_seconds = 0.0  # Both are estimates.

    def add(self, decision: Decision, counts: Counts) -> None:
        """Takes the rounds that followed one decision."""
        shape, reason, load, _ = decision
        with self._lock:
            self._tokens[reason] += counts.tokens
            self._latest[reason] = decision
            if shape.steps:
                self._drafted = self._drafted.plus(counts)
            if (costs := self._policy.costs) is None:
                return
            if shape.steps and load.tokens_to_prefill:
                self._seconds += costs.prefill(load.tokens_to_prefill)
            if counts.rounds:
                plain = self._policy.round_seconds(NO_DRAFT, load, 0)
                guesses = counts.drafted / counts.rounds
                own = self._policy.round_seconds(shape, load, guesses) if shape.steps else plain
                self._plain_seconds += plain * counts.tokens / load.running
                self._seconds += (
                    own * (counts.rounds if shape.steps else counts.tokens) / load.running
                )

    def sentence(self) -> str:
        """What the draft is estimated to have saved, or why it was off and what would help."""
        with self._lock:
            total = self._tokens.total()
            if not self._policy.given.steps:
                return "No draft was used" + ('; draft="auto" would choose one.' if total else ".")
            if not total:
                return "The draft had nothing to guess."
            if 2 * self._drafted.tokens >= total:
                return self._what_it_saved()
            reason = max(
                (each for each in self._tokens if not self._latest[each].shape.steps),
                key=self._tokens.__getitem__,
            )
            share = 1 - self._drafted.tokens / total
            extent = f" for {min(share, 0.99):.0%} of the tokens" if share < 1 else ""
            return f"The draft was off{extent}, because {self._why_off(self._latest[reason])}."

    def _what_it_saved(self) -> str:
        counts, reason = self._drafted, self._tokens.most_common(1)[0][0]
        unit = "steps" if self._latest[reason].load.searches else "tokens"
        facts = f"{counts.tokens / max(counts.rounds, 1):.1f} {unit} a round"
        facts += f", α = {counts.agreed / counts.judged:.2f}" if counts.judged else ""
        if not self._seconds:
            return f"The draft gave {facts}; its cost is unknown, so no saving can be estimated."
        speedup, saved = self._plain_seconds / self._seconds, self._plain_seconds - self._seconds
        effect = f"The draft made decoding an estimated {speedup:.1f}× as fast"
        if saved > 0:
            return f"{effect}, which saved about {_duration(saved)} ({facts})."
        remedies = {
            Reason.GIVEN: "leave gamma and tree out, so that it guesses only where that pays",
            Reason.REPRODUCIBLE: "the default verifier would let it guess only where that pays",
        }
        remedy = remedies.get(reason, "longer answers, or a draft that agrees more, would pay")
        return f"{effect}, which cost about {_duration(-saved)} ({facts}); {remedy}."

    def _why_off(self, decision: Decision) -> str:
        _, reason, load, alpha = decision
        policy, alone = self._policy, Load(sampled=load.sampled)
        if reason == Reason.FULL_BATCH:
            sizes = (alone._replace(rows=n, running=n) for n in range(1, load.rows))
            most = max(each.rows for each in sizes if policy.saving(each, alpha) > 0)
            return (
                f"a batch of {load.rows} keeps the arithmetic units busy without it; it pays in "
                f"a batch of up to {most}"
            )
        if reason == Reason.LOW_ACCEPTANCE:
            needed = min((a for a in ALPHAS if policy.saving(alone, a) > 0), default=policy.alpha)
            counts = self._drafted
            alpha = counts.agreed / counts.judged if counts.judged else alpha
            return (
                f"few of its guesses were accepted (α = {alpha:.2f}); it pays from about "
                f"{needed:.2f}, so try a draft that is closer to the target, or train one"
            )
        if reason == Reason.SLOW_DRAFT and policy.costs:
            share = policy.costs.guess(1) / policy.costs.target(1)
            return (
                f"its step takes {share:.0%} of the target's, which is too long to pay on this "
                "machine; a smaller draft or a larger target would pay"
            )
        if reason == Reason.COSTLY_FOREST:
            beams = f"{load.beams} beams" if load.beams > 1 else "1 beam"
            remedy = "fewer beams or a smaller batch" if load.beams > 1 else "a smaller batch"
            return (
                f"checking guesses for {beams} would take longer than it could save on this "
                f"machine; {remedy} could make it pay"
            )
        return {
            Reason.SHORT_ANSWERS: "its prefill of the prompts would take longer than it could "
            "save; longer answers, shorter prompts or a smaller batch would make it pay",
            Reason.NOTHING_TO_GUESS: "every token was given, so there was nothing to guess",
            Reason.NO_FOREST: "this kind of draft cannot guess for a beam search; a small model "
            "can, and so can a head if it is given a tree",
        }[reason]


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:,.0f} minutes"
