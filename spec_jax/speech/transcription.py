"""Takes one recording through Whisper: chooses its windows, and joins what they give."""

import bisect
import dataclasses
import itertools
from collections.abc import Generator, Iterable

import numpy as np

from spec_jax.errors import InputError
from spec_jax.runtime import audio
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.runtime.requests import Request
from spec_jax.speech.features import FRAME_SECONDS, HOP, LogMel
from spec_jax.speech.options import VadOptions
from spec_jax.speech.recording import RATE
from spec_jax.speech.transcript import Passage, Transcript
from spec_jax.speech.vad import VoiceDetector
from spec_jax.speech.window import Task, Window, split_at_timestamps, without_reopening
from spec_jax.text.result import Result, Stats

BREAKING_GAP = 2.0  # A window ends at a gap of so many seconds, so that no segment spans it.
FORGETTING_TEMPERATURE = 0.5  # Text that needed more is not given to the next window.

Steps = Generator[Request, Result, Passage]


class Transcription:
    """Call `begin` for work, run the generator that it gives, and hand the result to `finish`.

    A passage is one window. With `batched` it is a stretch between two pauses, which has a second
    window only if the first leaves its last segment unfinished.

    Args:
        task: The models, the recording, and options from `SpeechDecoder.resolve`.
        finished: The passages of an earlier run, to carry on from.
    """

    def __init__(self, task: Task, finished: Iterable[Passage] = ()) -> None:
        self._task, options, samples = task, task.options, task.recording.samples
        self._size, self._frames = audio.window_frames(task.engine.parts), len(samples) // HOP
        if self._frames > self._size and not options.timestamps:
            raise InputError(
                f"a recording of over {self._size * FRAME_SECONDS:.0f} seconds is followed by "
                "its timestamps; leave timestamps out"
            )
        self._breaks = [
            round(anchor.offset / FRAME_SECONDS)
            for anchor in task.recording.anchors
            if anchor.after - anchor.before >= BREAKING_GAP
        ]
        self._features = {
            bins: LogMel(samples, bins, self._size) for bins in audio.mel_bins(task.engine.parts)
        }
        vad = VadOptions.from_keywords(options.vad_parameters or {})
        self._detector = VoiceDetector(samples, vad) if options.vad_filter else None
        self._hotwords = task.vocabulary.prompt_ids("hotwords", options.hotwords)
        self._initial = task.vocabulary.prompt_ids("initial_prompt", options.initial_prompt)
        opening = Passage(0, 0, task.vocabulary.language_of(options), self._initial)
        self._passages = [opening, *finished]
        self._begun = self._passages[-1].end  # The frame up to which work has been given out.
        self._running = 0
        self._early: dict[int, Passage] = {}  # Those that wait for one before them, by their start.

    @property
    def is_finished(self) -> bool:
        return self._passages[-1].end >= self._frames

    @property
    def seconds_left(self) -> float:
        """How much of the recording is still to be transcribed."""
        return (len(self._task.recording.samples) - self._passages[-1].end * HOP) / RATE

    def begin(self) -> Steps | None:
        """The next passage's work. None if there is no more, or if it needs one that is running."""
        last, is_batched = self._passages[-1], self._task.options.batched
        if self._begun >= self._frames or (self._running and not (is_batched and last.language)):
            return None
        start, frames = self._begun, self._window_from(self._begun)
        if is_batched and self._detector and len(frames) == self._size:
            frames = (
                frames if frames[-1] + 1 == self._frames else self._detector.up_to_pause(frames)
            )
        self._begun, self._running = self._end_of(frames), self._running + 1
        before = Passage(start, start, last.language, self._initial if is_batched else last.prompt)
        return self._steps(before, frames)

    def finish(self, passage: Passage) -> list[Passage]:
        """Returns the passages that now follow on from those returned before."""
        self._early[passage.start], count = passage, len(self._passages)
        self._running -= 1
        while self._passages[-1].end in self._early:
            self._passages.append(self._early.pop(self._passages[-1].end))
        if not self._running:  # A window may have ended before its last frame.
            self._begun = self._passages[-1].end
        return self._passages[count:]

    def transcript(self) -> Transcript:
        passages, recording = self._passages, self._task.recording
        segments = [segment for each in passages for segment in each.segments]
        return Transcript(
            text="".join(segment.text for segment in segments).strip(),
            language=passages[-1].language,
            tokens=[token for each in passages for token in each.tokens],
            segments=segments,
            stats=sum((each.stats for each in passages), Stats()),
            duration=recording.duration,
            lost=list(recording.lost),
        )

    def _steps(self, passage: Passage, frames: np.ndarray) -> Steps:
        end = self._end_of(frames)
        while len(frames):
            passage, used = yield from self._with_window(passage, frames)
            frames = frames[used:]
            if len(frames) and not self._task.options.batched:
                return dataclasses.replace(passage, end=int(frames[0]))
        return dataclasses.replace(passage, end=end)

    def _with_window(
        self, passage: Passage, frames: np.ndarray
    ) -> Generator[Request, Result, tuple[Passage, int]]:
        """Returns the passage with one more window's text, and how many frames that covers."""
        options, vocabulary = self._task.options, self._task.vocabulary
        voiced = self._detector.is_voiced(frames) if self._detector else None
        if voiced is not None and not voiced.any():  # Only a pause was left.
            return passage, len(frames)
        features = {bins: self._padded(own, frames) for bins, own in self._features.items()}
        window = Window(self._task, frames, voiced, EncodedAudio(self._task.engine, features))
        room = vocabulary.most_earlier - len(self._hotwords)
        earlier = passage.prompt[max(len(passage.prompt) - room, 0) :]
        found = yield from window.decode(self._hotwords + earlier, passage.language)
        passage = dataclasses.replace(passage, stats=passage.stats + window.stats)
        if found is None:
            return passage, len(frames)
        pieces, used = split_at_timestamps(found.tokens, vocabulary)
        earlier += (token for piece in pieces for token in without_reopening(piece, vocabulary))
        if found.temperature > FORGETTING_TEMPERATURE or not options.condition_on_previous_text:
            earlier = self._initial
        # A word may be aligned past the timestamp at which the next window starts.
        before = [passage] if options.batched else reversed(self._passages)
        earliest = next((each.segments[-1].end for each in before if each.segments), 0.0)
        return dataclasses.replace(
            passage,
            language=found.language,  # Only a window that has speech can tell it.
            prompt=earlier,
            tokens=[*passage.tokens, *itertools.chain(*pieces)],
            segments=passage.segments + window.segments(pieces, found, earliest),
        ), used or len(frames)

    def _window_from(self, first: int) -> np.ndarray:
        """A window's frames, without long pauses. It stops short at a gap in the file."""
        if self._detector:
            frames = self._detector.frames_from(first, self._size)
        else:
            frames = np.arange(first, min(first + self._size, self._frames))
        following = (
            self._breaks[bisect.bisect_right(self._breaks, frames[0]) :] if len(frames) else []
        )
        return frames[frames < following[0]] if following else frames

    def _end_of(self, frames: np.ndarray) -> int:
        return int(frames[-1]) + 1 if len(frames) else self._frames

    def _padded(self, features: LogMel, frames: np.ndarray) -> np.ndarray:
        """As in transformers: silence fills a short recording's window, and zeros any other."""
        own = np.zeros((self._size, features.bins), np.float32)
        silent = np.arange(self._frames, self._size)[: self._size - len(frames)]
        if self._detector and frames[-1] - frames[0] + 1 < self._frames <= self._size:
            own += features.silence  # It also takes the place of what was skipped.
        own[: len(frames) + len(silent)] = features.at(np.concatenate([frames, silent]))
        return own
