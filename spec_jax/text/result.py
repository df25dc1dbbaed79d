"""What `generate` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from spec_jax.core.loop import Source
from spec_jax.runtime.requests import Beams
from spec_jax.text.rounds import Rounds

COUNTS = ("tokens", "rounds", "drafted", "accepted", "corrected")


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts for one result. Those of several can be added."""

    tokens: int = 0
    rounds: int = 0  # Passes of the target.
    drafted: int = 0  # Guesses put to the target.
    accepted: int = 0
    corrected: int = 0  # Rounds that ended with the target replacing a guess.
    alternatives: int = 0  # A tree's accepted guesses that were not the draft's first choice.
    beam_steps: int = 0  # Those of a beam search, and otherwise 0.

    @classmethod
    def of_sources(cls, sources: Sequence[int], drafted: int, alternatives: int = 0) -> "Stats":
        """From the `Source` of each token of one output."""
        accepted, corrected = sources.count(Source.DRAFT), sources.count(Source.CORRECTED)
        # A round ends with a token of the target's own, unless the output ends first.
        cut_short = bool(sources) and sources[-1] == Source.DRAFT
        rounds = len(sources) - accepted + cut_short
        return cls(len(sources), rounds, drafted, accepted, corrected, min(alternatives, accepted))

    @classmethod
    def of_beams(cls, beams: Beams, drafted: int) -> "Stats":
        """`accepted` and `corrected` count steps, by whether all they kept had been guessed."""
        counts = cls.of_sources(beams.sources, drafted)
        return dataclasses.replace(
            counts, tokens=len(beams.hypotheses[0].tokens), beam_steps=len(beams.sources)
        )

    @property
    def steps_per_round(self) -> float:
        """For beam search, whose steps outnumber the best hypothesis's tokens."""
        return 1 + self.accepted / self.rounds if self.rounds else 0.0

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / self.rounds if self.rounds else 0.0

    @property
    def alpha(self) -> float | None:
        """The paper's α: how often the draft's guess is accepted, given that those before it were.

        In a tree only the draft's first choice counts. It is None if nothing was guessed, and for a
        beam search, whose guesses are judged a whole step at a time.
        """
        judged = self.accepted + self.corrected
        return (
            (self.accepted - self.alternatives) / judged if judged and not self.beam_steps else None
        )

    def __add__(self, other: "Stats") -> "Stats":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Stats(*(ours + theirs for ours, theirs in pairs))

    @property
    def counts(self) -> dict[str, int]:
        """Those that output files have. The other two fields show only in `alpha`."""
        return {name: getattr(self, name) for name in COUNTS}

    def as_dict(self) -> dict[str, Any]:
        derived = {"tokens_per_round": self.tokens_per_round, "alpha": self.alpha}
        return self.counts | derived


@dataclasses.dataclass(frozen=True)
class Result:
    """The output for one prompt."""

    text: str
    tokens: list[int]  # New tokens only, the end token included.
    finish_reason: Literal["stop", "length"]
    stats: Stats
    logprobs: list[float]  # Under the target, before temperature and filters.
    sources: list[str]  # For each token: "draft", "corrected", or "target" if nothing was guessed.
    seed: int | None  # Repeats a sampled result.
    lossy: bool = False  # Made with `lenience`, so not the target's own output.
    score: float = 0.0  # A beam search's own, with its length penalty; otherwise `logprobs` summed.
    # The best `num_return_sequences` beams or that many samples. This result is the first's.
    sequences: list["Result"] = dataclasses.field(default_factory=list, repr=False)
    truncated: int = 0  # The tokens that `truncate_to` cut from the prompt.
    unknown_characters: str = ""  # Those of the prompt that the tokenizer cannot spell.
    # With `top_logprobs`, for each token: the likeliest ids there, with their log-probabilities.
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    rounds: Rounds | None = dataclasses.field(default=None, repr=False)  # With `record_rounds`.
    # Those of the prompt that came from the prefix cache.
    cached_tokens: int = dataclasses.field(default=0, compare=False)

    @classmethod
    def first_of(cls, sequences: Sequence["Result"]) -> "Result":
        return dataclasses.replace(sequences[0], sequences=list(sequences))
