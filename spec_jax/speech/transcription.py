"""Takes one recording through Whisper, window after window (Radford et al., section 4.5).

It decodes nothing itself. It is a generator that yields requests and is sent their results, so the
library and the server can each put them in their own batches.
"""

import bisect
import dataclasses
import itertools
import math
import zlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from spec_jax.errors import InputError
from spec_jax.runtime import audio
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.runtime.requests import Request
from spec_jax.speech.features import HOP, is_steady, log_mel
from spec_jax.speech.options import SpeechOptions
from spec_jax.speech.recording import RATE, Recording
from spec_jax.speech.transcript import Segment, Transcript
from spec_jax.speech.vocabulary import Vocabulary
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.presets import resolve_options
from spec_jax.text.result import Result, Stats

FRAME_SECONDS = HOP / RATE
FRAMES_PER_TIMESTAMP = 2
# Whisper invents words for silence and hiss, and is sure enough of them to pass the thresholds. So
# a window of steady sound is skipped if "no speech" is likely, however sure its text is. It is not
# even decoded if its samples also span no more than this, which is 16 steps of 16-bit audio.
SILENT_SPAN = 2**-11
BREAKING_GAP = 2.0  # A window ends at a gap of so many seconds, so that no segment spans it.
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
        recording: From `media.read_recording`.
        options: How to transcribe it, from `SpeechDecoder.resolve`.
        always_no_speech: Compute `no_speech_prob` even where it decides nothing.
    """

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        recording: Recording,
        options: SpeechOptions,
        always_no_speech: bool = False,
    ) -> None:
        self._always_no_speech = always_no_speech
        self._engine, self._vocabulary, self._options = decoder.engine, vocabulary, options
        self._recording, self._samples = recording, recording.samples
        self._window = audio.window_frames(self._engine.parts)
        self._frames = len(self._samples) // HOP
        self._breaks = [
            round(anchor.offset / FRAME_SECONDS)
            for anchor in recording.anchors
            if anchor.after - anchor.before >= BREAKING_GAP
        ]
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
            start, end, frames = self._seek, self._window_end, self._window
            span = np.ptp(self._samples[start * HOP : end * HOP])
            steady = not span or is_steady(features[min(features)][start : min(end, self._frames)])
            if options.no_speech_threshold is None or not steady or span > SILENT_SPAN:
                encoder_outputs = EncodedAudio(
                    engine, {n: self._cut(own) for n, own in features.items()}
                )
                found = yield from self._decode(
                    encoder_outputs, earlier[-vocabulary.most_earlier :], steady
                )
                del encoder_outputs  # It is large, and the next window's would be made beside it.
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
            self._seek = min(start + frames, end)
        spoken = [segment for segment in segments if segment.text.strip()]
        text, duration = vocabulary.text(tokens).strip(), self._recording.duration
        lost = list(self._recording.lost)
        return Transcript(text, self._language, tokens, spoken, self._stats, duration, lost=lost)

    def _decode(
        self, encoder_outputs: EncodedAudio, earlier: Sequence[int], steady: bool
    ) -> Generator[Request, Result, _Try | None]:
        """Tries each temperature until the text passes. Returns None if there is no speech."""
        options, vocabulary = self._options, self._vocabulary
        language = self._language or (yield from self._detect_language(encoder_outputs))
        is_doubtful = options.logprob_threshold is None or steady
        opening, no_speech = vocabulary.opening(earlier), None
        prompt = opening + vocabulary.instruction(language, options)
        for number, temperature in enumerate(options.temperatures):
            room = self._context - len(prompt)
            own = dataclasses.replace(self._rules, max_new_tokens=room, **options.at(temperature))
            sample_id = (self._seek * len(options.temperatures) + number) % 2**32
            result = yield Request(
                prompt,
                own,
                sample_id,
                audio=encoder_outputs,
                timestamps=options.timestamps and vocabulary.timestamp_ids,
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
                    opening, Options(1), prefix=[vocabulary.no_speech], audio=encoder_outputs
                )
                no_speech = math.exp(scored.score)
            if may_skip and (no_speech or 0) > (limit or 0):
                return None
            if not is_unsure and ratio <= (options.compression_ratio_threshold or math.inf):
                break
        self._language = language  # Only a window that has speech can tell it.
        return _Try(tokens, temperature, mean, ratio, no_speech)

    def _detect_language(self, encoder_outputs: EncodedAudio) -> Generator[Request, Result, str]:
        """The likeliest language token after the start token. A large bias rules the others out."""
        codes = {id_: code for code, id_ in self._vocabulary.languages.items()}
        options = Options(1, logit_bias=dict.fromkeys(codes, 100))
        result = yield Request(self._vocabulary.opening(()), options, audio=encoder_outputs)
        return codes[result.tokens[0]]

    @property
    def _window_end(self) -> int:
        """The frame after the present window, which stops short at a long gap."""
        following = bisect.bisect_right(self._breaks, self._seek)
        return min([self._seek + self._window, *self._breaks[following : following + 1]])

    def _cut(self, features: np.ndarray) -> np.ndarray:
        """The present window, padded with zeros as in OpenAI's and transformers' decoders."""
        own = features[self._seek : self._window_end]
        return np.pad(own, ((0, self._window - len(own)), (0, 0)))

    def _without_reopening(self, piece: list[int]) -> list[int]:
        """Less the timestamp that opens a segment which the window did not finish."""
        reopens = len(piece) > 2 and piece[-2] >= self._vocabulary.first_timestamp
        return piece[:-1] if reopens else piece

    def _segment(self, piece: list[int], found: _Try) -> Segment:
        first, whole = self._vocabulary.first_timestamp, self._without_reopening(piece)

        def frame(place: int, otherwise: int) -> int:
            is_timed = len(whole) > 1 and whole[place] >= first
            frames = FRAMES_PER_TIMESTAMP * (whole[place] - first) if is_timed else otherwise
            return min(self._seek + frames, self._frames, self._window_end)

        def time(frame: int) -> float:
            offset = round(frame * FRAME_SECONDS, 2)
            return round(self._recording.time_at(offset, is_end=frame > self._seek), 2)

        start, end = time(frame(0, 0)), time(frame(-1, self._window))
        text = self._vocabulary.text(piece)
        return Segment(start, end, text, piece, time(self._seek), *found[1:])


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
