"""The options of `transcribe`, checked. Importing this does not import JAX."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from spec_jax.declarations import Declared, OptionDoc, one_of
from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_SEED, real, whole
from spec_jax.runtime.options import RowOptions, check_temperature, one_or_several

NO_SPEAKERS = "speaker labels are not implemented"
SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}  # Of each format.
SUBTITLES = ("srt", "vtt")
THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")
_check_threshold = real(-math.inf, math.inf, "a number or None")


class _Default(str):
    """A value that the caller did not give. Stored records hold it as the plain string."""


def _check_temperatures(name: str, value: Any) -> tuple[float, ...]:
    return tuple(check_temperature(name, each) for each in one_or_several(value) or [value])


def check_format(form: str) -> str:
    return str(one_of(*SUFFIXES)("a transcript's format", form))


@dataclasses.dataclass(frozen=True)
class CueOptions(Declared):
    """The limits of a cue in SRT and WebVTT. The first three have OpenAI's names."""

    max_line_width: Annotated[int, "The most characters in a cue's line.", whole(1, 10**4)] = 42
    max_line_count: Annotated[int, "The most lines in a cue.", whole(1, 10**4)] = 2
    max_words_per_line: Annotated[int | None, "The most words in a line.", whole(1, 10**4)] = None
    max_cue_seconds: Annotated[float, "The longest that a cue lasts.", real(0.1, 3600)] = 7.0


@dataclasses.dataclass(frozen=True)
class VadOptions(Declared):
    """What `vad_parameters` may hold, by faster-whisper's names."""

    # It is low, since sound that may be speech is to be transcribed.
    threshold: Annotated[float, "The probability from which sound is speech.", real(0, 1)] = 0.25
    min_silence_duration_ms: Annotated[int, "Shorter pauses are kept.", whole(0, 10**6)] = 2000
    speech_pad_ms: Annotated[int, "Kept at each side of a longer one.", whole(0, 10**6)] = 400


def _check_vad_parameters(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f'{name} must be a dictionary such as {{"threshold": 0.5}}')
    with locating(name):
        return dataclasses.asdict(VadOptions.from_keywords(value))


@dataclasses.dataclass(frozen=True)
class SpeechOptions(Declared):
    """The defaults are those of OpenAI's own `transcribe`, which has no voice detector."""

    # What to say of other transcribers' options.
    FOREIGN: ClassVar = {
        "return_token_timestamps": "use word_timestamps",
        **dict.fromkeys(("diarize", "speaker_labels"), NO_SPEAKERS),
        "return_timestamps": "use timestamps, or word_timestamps",
        "without_timestamps": "use timestamps",
        "log_prob_threshold": "use logprob_threshold",
        "beam_size": "use num_beams",
        "prompt": "use initial_prompt",
        "sampling_rate": "use sample_rate",
        "condition_on_prev_tokens": "use condition_on_previous_text",
    }

    language: Annotated[
        str | None,
        "Of the speech, as in de or german; auto detects it. [the checkpoint's, or auto]",
    ] = None
    task: Annotated[
        str,
        "transcribe, or translate into English. A checkpoint may save another default.",
        one_of("transcribe", "translate"),
    ] = _Default("transcribe")
    initial_prompt: Annotated[
        str, "Taken as the text before the recording, to set its spelling."
    ] = ""
    timestamps: Annotated[bool, "False decodes none, for a recording of at most 30 seconds."] = True
    temperature: Annotated[
        float | Sequence[float],
        "One, or a list to try in turn on a window that fails the thresholds.",
        _check_temperatures,
    ] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    seed: Annotated[int, "For temperatures above 0.", whole(0, MAX_SEED)] = 0
    num_beams: Annotated[int, "Above 1, beam search at temperature 0."] = 1
    length_penalty: Annotated[float | None, "With beams. [1]"] = None
    condition_on_previous_text: Annotated[bool, "Give each window the text before it."] = True
    compression_ratio_threshold: Annotated[
        float | None,
        OptionDoc("json", "A text that zlib shrinks by more is looping. null is off."),
        _check_threshold,
    ] = 2.4
    logprob_threshold: Annotated[
        float | None,
        OptionDoc("json", "A lower mean log-probability fails. null is off."),
        _check_threshold,
    ] = -1.0
    no_speech_threshold: Annotated[
        float | None,
        OptionDoc(
            "json", "Such a window is skipped if silence is likelier than this. null is off."
        ),
        _check_threshold,
    ] = 0.6
    word_timestamps: Annotated[bool, "Give each segment its words, with their times."] = False
    hotwords: Annotated[str | None, "Names and terms, which every window is given."] = None
    vad_filter: Annotated[bool, "Skip long stretches without speech. It is on by default."] = True
    vad_parameters: Annotated[
        Mapping[str, Any] | None,
        "The detector's threshold, min_silence_duration_ms and speech_pad_ms.",
        _check_vad_parameters,
    ] = None
    batched: Annotated[bool, "Cut a recording at pauses, and decode the pieces together."] = False

    def __post_init__(self) -> None:
        if self.timestamps == "word":
            raise InputError("timestamps is True or False; for words, give word_timestamps=True")
        super().__post_init__()
        if not self.vad_filter and (self.batched or self.vad_parameters):
            name = "batched" if self.batched else "vad_parameters"
            raise InputError(f"{name} needs the voice detector; leave vad_filter on")
        # Making these options also checks num_beams and length_penalty.
        if RowOptions(**self.at(0)).beams and 0 not in self.temperatures:
            raise InputError("beam search is for temperature 0; leave one of the two out")

    @property
    def is_task_given(self) -> bool:
        return not isinstance(self.task, _Default)

    @property
    def temperatures(self) -> Sequence[float]:
        assert isinstance(self.temperature, tuple)
        return self.temperature

    def at(self, temperature: float) -> dict[str, Any]:
        """The fields of `RowOptions` that these set, for one try at a window."""
        search = {"num_beams": self.num_beams, "length_penalty": self.length_penalty}
        return {"temperature": temperature, "seed": self.seed} | ({} if temperature else search)
