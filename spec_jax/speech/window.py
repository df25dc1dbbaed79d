"""Decodes one window of a recording, and makes timed segments of it (Radford et al., section 4.5).

It runs no decoding loop itself. It yields requests and is sent their results, so the library and
the server can each put them in their own batches.
"""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spec_jax.models.whisper import FRAMES_PER_POSITION, Heads
from spec_jax.runtime.alignment import align_tokens
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.requests import Request
from spec_jax.speech.features import FRAME_SECONDS
from spec_jax.speech.options import SpeechOptions
from spec_jax.speech.recording import Recording
from spec_jax.speech.transcript import Segment, Word
from spec_jax.speech.vocabulary import Vocabulary
from spec_jax.speech.words import AlignedWord, fit_to_voice, split_into_words, time_words
from spec_jax.text.options import Options
from spec_jax.text.result import Result, Stats


class Task(NamedTuple):
    """What all the windows of a recording share."""

    engine: Engine
    vocabulary: Vocabulary
    alignment_heads: Heads
    recording: Recording
    options: SpeechOptions
    rules: Options  # The checkpoint's banned tokens.
    always_no_speech: bool  # Compute `no_speech_prob` even where it decides nothing.


class Decoded(NamedTuple):
    """What one try at a window gave."""

    language: str
    tokens: list[int]  # Without the end token.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None


@dataclasses.dataclass
class Window:
    task: Task
    frames: np.ndarray  # The recording's number for each of its frames. Long pauses are left out.
    voiced: np.ndarray | None  # Whether each has speech, if the detector is on.
    audio: EncodedAudio
    stats: Stats = dataclasses.field(default_factory=Stats)  # Of every try.

    def decode(
        self, earlier: Sequence[int], language: str | None
    ) -> Generator[Request, Result, Decoded | None]:
        """Tries each temperature until the text passes. Returns None if there is no speech."""
        options, vocabulary = self.task.options, self.task.vocabulary
        language = language or (yield from self._detect_language())
        opening, no_speech = vocabulary.opening(earlier), None
        prompt = opening + vocabulary.instruction(language, options)
        rules = dataclasses.replace(
            self.task.rules, max_new_tokens=vocabulary.context - len(prompt)
        )
        for number, temperature in enumerate(options.temperatures):
            result = yield Request(
                prompt,
                dataclasses.replace(rules, **options.at(temperature)),
                (int(self.frames[0]) * len(options.temperatures) + number) % 2**32,
                audio=self.audio,
                timestamps=options.timestamps and vocabulary.timestamp_ids,
            )
            self.stats += result.stats
            tokens = result.tokens[:-1] if result.finish_reason == "stop" else result.tokens
            text, mean = vocabulary.text(tokens).strip().encode(), float(np.mean(result.logprobs))
            ratio = len(text) / len(zlib.compress(text))
            is_unsure = options.logprob_threshold is not None and mean < options.logprob_threshold
            limit = options.no_speech_threshold
            may_skip = limit is not None and (is_unsure or options.logprob_threshold is None)
            if no_speech is None and (may_skip or self.task.always_no_speech):
                prefix = [vocabulary.no_speech]
                scored = yield Request(opening, Options(1), prefix=prefix, audio=self.audio)
                no_speech = math.exp(scored.score)
            if may_skip and (no_speech or 0) > (limit or 0):
                return None
            if not is_unsure and ratio <= (options.compression_ratio_threshold or math.inf):
                break
        return Decoded(language, tokens, temperature, mean, ratio, no_speech)

    def segments(self, pieces: list[list[int]], found: Decoded, earliest: float) -> list[Segment]:
        """Those of `split_at_timestamps`' pieces that have text. No time is before `earliest`."""
        options, vocabulary, segments = self.task.options, self.task.vocabulary, []
        pieces = [piece for piece in pieces if vocabulary.text(piece).strip()]

        def times(start: int, end: int) -> tuple[float, float]:
            nonlocal earliest
            begins = max(self._time(start), earliest)
            earliest = max(self._time(end, is_end=True), begins)
            return begins, earliest

        def add(tokens: list[int], start: float, end: float, words: list[Word] | None) -> None:
            text = vocabulary.text(tokens)
            segments.append(Segment(start, end, text, tokens, self._time(0), *found[2:], words))

        # Without the alignment, a timestamp beside a skipped pause could fall on its wrong side.
        if not (pieces and (options.word_timestamps or options.vad_filter)):
            for piece in pieces:
                add(piece, *times(*self._timestamps(piece)), None)
            return segments
        for piece, aligned in zip(pieces, self._align(pieces, found.language), strict=True):
            for tokens, own in self._split_at_skips(piece, aligned):
                words = [Word(*times(x.start, x.end), x.text, x.probability) for x in own]
                add(
                    tokens,
                    words[0].start,
                    words[-1].end,
                    words if options.word_timestamps else None,
                )
        return segments

    def _detect_language(self) -> Generator[Request, Result, str]:
        """The likeliest language token after the start token. A large bias rules the others out."""
        codes = {id_: code for code, id_ in self.task.vocabulary.languages.items()}
        options = Options(1, logit_bias=dict.fromkeys(codes, 100))
        result = yield Request(self.task.vocabulary.opening(()), options, audio=self.audio)
        return codes[result.tokens[0]]

    def _align(self, pieces: list[list[int]], language: str) -> list[list[AlignedWord]]:
        engine, vocabulary = self.task.engine, self.task.vocabulary
        texts = [[token for token in piece if token < vocabulary.end] for piece in pieces]
        untimed = dataclasses.replace(self.task.options, timestamps=False)
        prompt = vocabulary.opening(()) + vocabulary.instruction(language, untimed)
        tokens = [*prompt, *itertools.chain(*texts), vocabulary.end]
        positions = max(len(self.frames) // FRAMES_PER_POSITION, 1)
        results = align_tokens(engine, self.task.alignment_heads, self.audio, tokens, positions)
        words = time_words(
            [split_into_words(text, vocabulary.text) for text in texts],
            [self._timestamps(piece) for piece in pieces],
            *(each[len(prompt) - 1 :] for each in results),
        )
        if self.voiced is not None:
            fit_to_voice(list(itertools.chain(*words)), self.frames, self.voiced)
        return words

    def _split_at_skips(
        self, piece: list[int], words: list[AlignedWord]
    ) -> Iterator[tuple[list[int], list[AlignedWord]]]:
        """A segment's tokens and words, in parts that each lie between two skipped pauses."""

        def skipped_before(word: AlignedWord) -> int:
            place = min(word.start, len(self.frames) - 1)
            return int(self.frames[place]) - place

        parts = [list(own) for _, own in itertools.groupby(words, skipped_before)]
        places = [n for n, token in enumerate(piece) if token < self.task.vocabulary.end]
        counts = itertools.accumulate(sum(len(word.tokens) for word in own) for own in parts[:-1])
        cuts = itertools.pairwise([0, *(places[count] for count in counts), len(piece)])
        return zip((piece[first:end] for first, end in cuts), parts, strict=True)

    def _timestamps(self, piece: list[int]) -> tuple[int, int]:
        """Its start and end by its own tokens, in the window's frames."""
        whole, first = (
            without_reopening(piece, self.task.vocabulary),
            self.task.vocabulary.first_timestamp,
        )

        def frame(place: int, otherwise: int) -> int:
            is_timed = len(whole) > 1 and whole[place] >= first
            return FRAMES_PER_POSITION * (whole[place] - first) if is_timed else otherwise

        return frame(0, 0), frame(-1, len(self.frames))

    def _time(self, place: int, is_end: bool = False) -> float:
        """The player's time at which the window's frame `place` begins, or the one before ends."""
        place = min(place, len(self.frames))
        is_end = (is_end and place > 0) or place == len(self.frames)
        offset = round(int(self.frames[place - is_end] + is_end) * FRAME_SECONDS, 2)
        return round(self.task.recording.time_at(offset, is_end), 2)


def split_at_timestamps(tokens: list[int], vocabulary: Vocabulary) -> tuple[list[list[int]], int]:
    """A window's finished segments, and the frames that they cover, or 0 for the whole window.

    Two timestamps in a row close one segment and open the next. What follows the last such pair was
    cut off by the window's end, and is decoded again in the next window, unless it is closed too.
    """
    timed = [token >= vocabulary.first_timestamp for token in tokens]
    cuts = [place for place in range(1, len(tokens)) if timed[place - 1] and timed[place]]
    frames = 0
    if not cuts or timed[-2:] == [False, True]:
        cuts.append(len(tokens))
    else:
        frames = FRAMES_PER_POSITION * (tokens[cuts[-1] - 1] - vocabulary.first_timestamp)
        cuts[-1] += 1  # transformers keeps the opening timestamp.
    return [tokens[start:end] for start, end in itertools.pairwise([0, *cuts])], frames


def without_reopening(piece: list[int], vocabulary: Vocabulary) -> list[int]:
    """Less the timestamp that opens a segment which the window did not finish."""
    return piece[:-1] if len(piece) > 2 and piece[-2] >= vocabulary.first_timestamp else piece
