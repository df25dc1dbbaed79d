"""The options of `transcribe`, checked. Importing this does not import JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from spec_jax.declarations import Declared, OptionDoc, one_of
from spec_jax.errors import InputError
from spec_jax.limits import MAX_SEED, real, whole
from spec_jax.runtime.options import RowOptions, check_temperature, one_or_several

NO_WORD_TIMES = "word timestamps are not implemented; each segment has its own start and end"
NO_SPEAKERS = "speaker labels are not implemented"
SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}  # Of each format.
THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")
_check_threshold = real(-math.inf, math.inf, "a number or None")


class _Default(str):
    """A value that the caller did not give. Stored records hold it as the plain string."""


def _check_temperatures(name: str, value: Any) -> tuple[float, ...]:
    return tuple(check_temperature(name, each) for each in one_or_several(value) or [value])


@dataclasses.dataclass(frozen=True)
class SpeechOptions(Declared):
    """The defaults are those of OpenAI's own `transcribe`."""

    # What to say of other transcribers' options.
    FOREIGN: ClassVar = {
        **dict.fromkeys(("word_timestamps", "return_token_timestamps"), NO_WORD_TIMES),
        **dict.fromkeys(("diarize", "speaker_labels"), NO_SPEAKERS),
        "return_timestamps": f"use timestamps; {NO_WORD_TIMES}",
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

    def __post_init__(self) -> None:
        if self.timestamps == "word":
            raise InputError(NO_WORD_TIMES)
        super().__post_init__()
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
