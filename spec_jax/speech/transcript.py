"""What `transcribe` returns."""

import dataclasses
from typing import Any

from spec_jax.text.result import Stats


@dataclasses.dataclass(frozen=True)
class Word:
    start: float  # In seconds from the start of the recording, as is `end`.
    end: float
    word: str  # With the space before it, and its punctuation.
    probability: float  # The mean of its tokens'.


@dataclasses.dataclass(frozen=True)
class Segment:
    """A stretch of speech. The fields from `window_start` to `no_speech_prob` are its window's."""

    start: float  # In seconds from the start of the recording, as is `end`.
    end: float
    text: str
    tokens: list[int]
    window_start: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None  # It is computed only where the log-probability is low.
    words: list[Word] | None = None  # With `word_timestamps`.


@dataclasses.dataclass(frozen=True)
class Passage:
    """A finished stretch of a recording, with all that is needed to carry on after it."""

    start: int  # In frames of the samples, as is `end`.
    end: int
    language: str | None
    prompt: list[int]  # The earlier text for the next window.
    tokens: list[int] = dataclasses.field(default_factory=list)
    segments: list[Segment] = dataclasses.field(default_factory=list)
    stats: Stats = dataclasses.field(default_factory=Stats)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Passage":
        """The reverse of `dataclasses.asdict`."""
        segments = [
            Segment(**each | {"words": each["words"] and [Word(**x) for x in each["words"]]})
            for each in fields["segments"]
        ]
        fields = fields | {"segments": segments, "stats": Stats(**fields["stats"])}
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class LostStretch:
    """A stretch of a recording whose sound is missing or could not be decoded."""

    start: float  # In seconds from the start of the recording, as is `end`.
    end: float
    reason: str

    @classmethod
    def rounded(cls, start: float, end: float, reason: str) -> "LostStretch":
        """To hundredths of a second, as a segment's times are."""
        return cls(round(float(start), 2), round(float(end), 2), reason)


@dataclasses.dataclass(frozen=True)
class Transcript:
    text: str = ""
    language: str | None = None  # None if the recording was silent, and none was given.
    tokens: list[int] = dataclasses.field(default_factory=list)  # Timestamps included.
    segments: list[Segment] = dataclasses.field(default_factory=list)
    stats: Stats = dataclasses.field(default_factory=Stats)  # Of every try at every window.
    duration: float = 0.0  # In seconds.
    error: str | None = None  # For a recording in a list: why it could not be transcribed.
    lost: list[LostStretch] = dataclasses.field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"stats": self.stats.as_dict()}
        return {name: value for name, value in fields.items() if name != "error" or value}

    def written_as(self, form: str, **options: Any) -> str:
        """A whole file's content.

        Args:
            form: "text", "json", "srt" or "vtt".
            **options: The fields of `CueOptions`, such as `max_line_width`.
        """
        # That module needs the classes above.
        from spec_jax.speech.formats import CueOptions, Writer

        return Writer(form, CueOptions.from_keywords(options)).whole(self)
