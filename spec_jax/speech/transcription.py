"""Takes one recording through Whisper, window after window (Radford et al., section 4.5).

It decodes nothing itself. It is a generator that yields requests and is sent their results, so the
library and the server can each put them in their own batches.
"""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from spec_jax.errors import InputError
from spec_jax.runtime import audio
from spec_jax.runtime.requests import EncodedAudio, Request
from spec_jax.speech.features import HOP, log_mel
from spec_jax.speech.media import RATE
from spec_jax.speech.options import SpeechOptions
from spec_jax.speech.transcript import Segment, Transcript
from spec_jax.speech.vocabulary import Vocabulary
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.presets import resolve_options
from spec_jax.text.result import Result, Stats

FRAME_SECONDS = HOP / RATE
FRAMES_PER_TIMESTAMP = 2
# Whisper hears words in silence, and is sure enough of them to pass the thresholds. So a window is
# not decoded if its samples span no more than 16 steps of 16-bit audio. And one that is quieter
# than -40 dB is skipped if "no speech" is likely, however sure its text is.
SILENT_SPAN, QUIET_DEVIATION = 2**-11, 0.01
FORGETTING_TEMPERATURE = 0.5  # Text that needed more is not given to the next window.


class _Try(NamedTuple):
    """What one decoding of a window gave."""

    tokens: list[int]  # Without the end token.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None = None


class Transcription:
    """One recording. `steps` is its generator.

    Args:
        decoder: The models.
        vocabulary: Theirs.
        samples: From `media.read_audio`.
        options: How to transcribe it.
        always_no_speech: Compute `no_speech_prob` even where it decides nothing.
    """

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        samples: np.ndarray,
        options: SpeechOptions,
        always_no_speech: bool = False,
    ) -> None:
        self._always_no_speech = always_no_speech
        self._engine, self._vocabulary, self._options = decoder.engine, vocabulary, options
        self._samples, self._window = samples, audio.window_frames(self._engine.parts)
        self._frames = len(samples) // HOP
        if self._frames > self._window and not options.timestamps:
            raise InputError(
                f"a recording of over {self._window * FRAME_SECONDS:.0f} seconds is followed by "
                "its timestamps; leave timestamps out"
            )
        self._context = decoder.encoder.context_length or 0
        self._rules = resolve_options({}, decoder.presets)  # The checkpoint's banned tokens.
        self._language = vocabulary.language_of(options)
        self._initial = vocabulary.earlier_text(options)
        self._stats, self._seek = Stats(), 0

    @property
    def seconds_left(self) -> float:
        """How much of the recording is still to be transcribed."""
        return max(len(self._samples) - self._seek * HOP, 0) / RATE

    def steps(self) -> Generator[Request, Result, Transcript]:
        options, vocabulary, engine = self._options, self._vocabulary, self._engine
        features = {
            n: log_mel(self._samples, n, self._window) for n in audio.mel_bins(engine.parts)
        }
        earlier, tokens, segments = list(self._initial), list[int](), list[Segment]()
        while self._seek < self._frames:
            start, frames = self._seek, self._window
            if options.no_speech_threshold is None or np.ptp(self._sound) > SILENT_SPAN:
                heard = engine.encode_audio({n: self._cut(own) for n, own in features.items()})
                found = yield from self._decode(heard, earlier[-vocabulary.most_earlier :])
                del heard  # It is large, and the next window's would be made beside it.
                if found is not None:
                    pieces, frames = split_at_timestamps(found.tokens, vocabulary, self._window)
                    tokens += itertools.chain(*pieces)
                    segments += (self._segment(piece, found) for piece in pieces)
                    earlier += (t for piece in pieces for t in self._without_reopening(piece))
                    if (
                        found.temperature > FORGETTING_TEMPERATURE
                        or not options.condition_on_previous_text
                    ):
                        earlier = list(self._initial)
            self._seek = start + frames
        spoken = [segment for segment in segments if segment.text.strip()]
        text, seconds = vocabulary.text(tokens).strip(), len(self._samples) / RATE
        return Transcript(text, self._language, tokens, spoken, self._stats, seconds)

    def _decode(
        self, heard: EncodedAudio, earlier: Sequence[int]
    ) -> Generator[Request, Result, _Try | None]:
        """Tries each temperature until the text passes. Returns None if there is no speech."""
        options, vocabulary = self._options, self._vocabulary
        language = self._language or (yield from self._detect_language(heard))
        is_doubtful = options.logprob_threshold is None or self._sound.std() < QUIET_DEVIATION
        opening, no_speech = vocabulary.opening(earlier), None
        prompt = opening + vocabulary.instruction(language, options)
        for number, temperature in enumerate(options.temperatures):
            room = self._context - len(prompt)
            own = dataclasses.replace(self._rules, max_new_tokens=room, **options.at(temperature))
            sample_id = (self._seek * len(options.temperatures) + number) % 2**32
            result = yield Request(
                prompt, own, sample_id, audio=heard, timestamps=options.timestamps
            )
            self._stats += result.stats
            tokens = result.tokens[:-1] if result.finish_reason == "stop" else result.tokens
            text, mean = vocabulary.text(tokens).strip().encode(), float(np.mean(result.logprobs))
            ratio = len(text) / len(zlib.compress(text))
            is_unsure = options.logprob_threshold is not None and mean < options.logprob_threshold
            limit = options.no_speech_threshold
            may_skip = limit is not None and (is_unsure or is_doubtful)
            if no_speech is None and (may_skip or self._always_no_speech):
                scored = yield Request(
                    opening, Options(1), prefix=[vocabulary.no_speech], audio=heard
                )
                no_speech = math.exp(scored.score)
            if may_skip and (no_speech or 0) > (limit or 0):
                return None
            if not is_unsure and ratio <= (options.compression_ratio_threshold or math.inf):
                break
        self._language = language  # Only a window that has speech can tell it.
        return _Try(tokens, temperature, mean, ratio, no_speech)

    def _detect_language(self, heard: EncodedAudio) -> Generator[Request, Result, str]:
        """The likeliest language token after the start token. A large bias rules the others out."""
        codes = {id_: code for code, id_ in self._vocabulary.languages.items()}
        options = Options(1, logit_bias=dict.fromkeys(codes, 100))
        result = yield Request(self._vocabulary.opening(()), options, audio=heard)
        return codes[result.tokens[0]]

    @property
    def _sound(self) -> np.ndarray:
        """The present window's samples."""
        return self._samples[self._seek * HOP : (self._seek + self._window) * HOP]

    def _cut(self, features: np.ndarray) -> np.ndarray:
        """The present window, padded with zeros as in OpenAI's and transformers' decoders."""
        own = features[self._seek : self._seek + self._window]
        return np.pad(own, ((0, self._window - len(own)), (0, 0)))

    def _without_reopening(self, piece: list[int]) -> list[int]:
        """Less the timestamp that opens a segment which the window did not finish."""
        reopens = len(piece) > 2 and piece[-2] >= self._vocabulary.first_timestamp
        return piece[:-1] if reopens else piece

    def _segment(self, piece: list[int], found: _Try) -> Segment:
        first, whole = self._vocabulary.first_timestamp, self._without_reopening(piece)

        def seconds(place: int, otherwise: int) -> float:
            is_timed = len(whole) > 1 and whole[place] >= first
            frames = FRAMES_PER_TIMESTAMP * (whole[place] - first) if is_timed else otherwise
            return round(min(self._seek + frames, self._frames) * FRAME_SECONDS, 2)

        start, end, offset = seconds(0, 0), seconds(-1, self._window), self._seek * FRAME_SECONDS
        return Segment(
            start, end, self._vocabulary.text(piece), piece, round(offset, 2), *found[1:]
        )


def split_at_timestamps(
    tokens: list[int], vocabulary: Vocabulary, window: int
) -> tuple[list[list[int]], int]:
    """A window's finished segments, and the frames to advance by.

    Two timestamps in a row close one segment and open the next. What follows the last such pair was
    cut off by the window's end, and is decoded again in the next window, unless it is closed too.
    """
    timed = [token >= vocabulary.first_timestamp for token in tokens]
    cuts = [place for place in range(1, len(tokens)) if timed[place - 1] and timed[place]]
    frames = window
    if not cuts or timed[-2:] == [False, True]:
        cuts.append(len(tokens))
    else:
        frames = FRAMES_PER_TIMESTAMP * (tokens[cuts[-1] - 1] - vocabulary.first_timestamp)
        cuts[-1] += 1  # transformers keeps the opening timestamp.
    return [tokens[start:end] for start, end in itertools.pairwise([0, *cuts])], frames or window
