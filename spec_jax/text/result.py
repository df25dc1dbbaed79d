"""What `generate` returns."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from spec_jax.core.loop import Output, Source
from spec_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts for one result. Those of several can be added."""

    tokens: int = 0
    rounds: int = 0  # Passes of the target.
    drafted: int = 0  # Guesses put to the target.
    accepted: int = 0
    corrected: int = 0  # Rounds that ended with the target replacing a guess.

    @classmethod
    def of_row(cls, output: Output, row: int, length: int | None = None) -> "Stats":
        """For one row of what `decode` returned. With a `length`, later tokens are left out."""
        sources = output.sources[row, : output.lengths[row] if length is None else length]
        return cls.of_sources(sources.tolist(), int(output.drafted[row]))

    @classmethod
    def of_sources(cls, sources: Sequence[int], drafted: int) -> "Stats":
        """From the `Source` of each token of one output."""
        accepted, corrected = sources.count(Source.DRAFT), sources.count(Source.CORRECTED)
        # A round ends with a token of the target's own, unless the output ends first.
        cut_short = bool(sources) and sources[-1] == Source.DRAFT
        return cls(len(sources), len(sources) - accepted + cut_short, drafted, accepted, corrected)

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / self.rounds if self.rounds else 0.0

    @property
    def alpha(self) -> float:
        """The paper's α: how often a guess is accepted, given that those before it were."""
        return self.accepted / (self.accepted + self.corrected) if self.accepted else 0.0

    def __add__(self, other: "Stats") -> "Stats":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Stats(*(ours + theirs for ours, theirs in pairs))

    def as_dict(self) -> dict[str, Any]:
        derived = {"tokens_per_round": self.tokens_per_round, "alpha": self.alpha}
        return dataclasses.asdict(self) | derived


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

    def runs(self, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
        """The source and the text of each run of tokens that came about in the same way."""
        count, shown = 0, 0
        for source, tokens in itertools.groupby(self.sources):
            count += len(list(tokens))
            end = len(tokenizer.decode(self.tokens[:count]))
            yield source, self.text[shown:end]
            shown = end
