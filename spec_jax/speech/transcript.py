"""What `transcribe` returns, and the forms in which it is written."""

import dataclasses
import html
import json
from typing import Any

from spec_jax.text.result import Stats


@dataclasses.dataclass(frozen=True)
class Segment:
    """A stretch of speech. The last three fields are those of the window that it was found in."""

    start: float  # In seconds from the start of the recording, as is `end`.
    end: float
    text: str
    tokens: list[int]
    window_start: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None  # It is computed only where the log-probability is low.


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

    def written_as(self, form: str) -> str:
        """A whole file's content. `form` is "text", "json", "srt" or "vtt"."""
        if form == "text":
            return f"{self.text}\n"
        if form == "json":
            return json.dumps(self.as_dict(), ensure_ascii=False) + "\n"
        mark, cues = {"srt": ",", "vtt": "."}[form], []
        for number, segment in enumerate(self.segments, 1):
            # An empty line or an arrow would end the cue.
            text = " ".join(segment.text.split()).replace("-->", "->")
            times = " --> ".join(_clock(time, mark) for time in (segment.start, segment.end))
            cues.append(
                f"{number}\n{times}\n{text}\n\n"
                if form == "srt"
                else f"{times}\n{html.escape(text, False)}\n\n"
            )
        return "WEBVTT\n\n" * (form == "vtt") + "".join(cues)


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return (
        f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
    )
