"""The options of `transcribe`, checked. Importing this does not import JAX."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from spec_jax.declarations import OptionDoc, from_keywords
from spec_jax.errors import InputError
from spec_jax.runtime.options import RowOptions, as_list

NO_WORD_TIMES = "word timestamps are not implemented; each segment has its own start and end"
NO_SPEAKERS = "speaker labels are not implemented"
# What to say of other transcribers' options.
FOREIGN = {
    **dict.fromkeys(("word_timestamps", "return_token_timestamps"), NO_WORD_TIMES),
    **dict.fromkeys(("diarize", "speaker_labels"), NO_SPEAKERS),
    "return_timestamps": f"use timestamps; {NO_WORD_TIMES}",
    "beam_size": "use num_beams",
    "prompt": "use initial_prompt",
    "sampling_rate": "use sample_rate",
    "condition_on_prev_tokens": "use condition_on_previous_text",
}
SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}  # Of each format.
THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")


@dataclasses.dataclass(frozen=True)
class SpeechOptions:
    """The defaults are those of OpenAI's own `transcribe`."""

    language: Annotated[
        str | None, OptionDoc("string", "Of the speech, as in de or german. [detected]")
    ] = None
    task: Annotated[str, OptionDoc("string", "transcribe, or translate into English.")] = (
        "transcribe"
    )
    initial_prompt: Annotated[
        str, OptionDoc("string", "Taken as the text before the recording, to set its spelling.")
    ] = ""
    timestamps: Annotated[
        bool, OptionDoc("bool", "False decodes none, for a recording of at most 30 seconds.")
    ] = True
    temperature: Annotated[
        float | Sequence[float],
        OptionDoc("json", "One, or a list to try in turn on a window that fails the thresholds."),
    ] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    seed: Annotated[int, OptionDoc("integer", "For temperatures above 0.")] = 0
    num_beams: Annotated[int, OptionDoc("integer", "Above 1, beam search at temperature 0.")] = 1
    length_penalty: Annotated[float | None, OptionDoc("float", "With beams. [1]")] = None
    condition_on_previous_text: Annotated[
        bool, OptionDoc("bool", "Give each window the text before it.")
    ] = True
    compression_ratio_threshold: Annotated[
        float | None, OptionDoc("json", "A text that zlib shrinks by more is looping. null is off.")
    ] = 2.4
    logprob_threshold: Annotated[
        float | None, OptionDoc("json", "A lower mean log-probability fails. null is off.")
    ] = -1.0
    no_speech_threshold: Annotated[
        float | None,
        OptionDoc(
            "json", "Such a window is skipped if silence is likelier than this. null is off."
        ),
    ] = 0.6

    def __post_init__(self) -> None:
        if self.task not in ("transcribe", "translate"):
            raise InputError(f'task must be "transcribe" or "translate", not {self.task!r:.60}')
        if self.timestamps == "word":
            raise InputError(NO_WORD_TIMES)
        kinds: dict[str, Any] = {
            "language": str | None,
            "initial_prompt": str,
            "seed": numbers.Integral,
        }
        kinds |= dict.fromkeys(("timestamps", "condition_on_previous_text"), bool)
        kinds |= dict.fromkeys(THRESHOLDS, numbers.Real | None)
        for name, kind in kinds.items():
            value = getattr(self, name)
            if not isinstance(value, kind) or (isinstance(value, float) and math.isnan(value)):
                raise InputError(f"{value!r:.60} is no value for {name}")
        listed = as_list(self.temperature)
        listed = listed if isinstance(listed, list) and listed else [listed]
        object.__setattr__(
            self, "temperature", tuple(RowOptions(temperature=t).temperature for t in listed)
        )
        if RowOptions(**self.at(0)).beams and 0 not in self.temperatures:
            raise InputError("beam search is for temperature 0; leave one of the two out")

    @property
    def temperatures(self) -> Sequence[float]:
        assert isinstance(self.temperature, tuple)
        return self.temperature

    def at(self, temperature: float) -> dict[str, Any]:
        """The fields of `RowOptions` that these set, for one try at a window."""
        search = {"num_beams": self.num_beams, "length_penalty": self.length_penalty}
        return {"temperature": temperature, "seed": self.seed} | ({} if temperature else search)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "SpeechOptions":
        """As the constructor, but an unknown name is an InputError."""
        return from_keywords(cls, keywords, FOREIGN)
