"""Whisper's log-mel features, as transformers' extractor gives them, a window at a time."""

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spec_jax.speech.recording import RATE
from spec_jax.text.with_transformers import import_transformers

HOP = 160  # Samples from one frame to the next.
FRAME_SECONDS = HOP / RATE
RANGE = 8.0  # Decades below the loudest value of the whole recording, where the others are cut off.
FRAMES_AT_ONCE = 3000


@functools.cache
def extractor(bins: int) -> Any:
    return import_transformers().WhisperFeatureExtractor(feature_size=bins)


class LogMel:
    """A recording's features. They are computed when asked for, so a long one's are never all held.

    Args:
        samples: At 16 kHz.
        bins: The size of a frame.
        least_frames: A shorter recording is followed by silence.
    """

    def __init__(self, samples: np.ndarray, bins: int, least_frames: int) -> None:
        own, frames = extractor(bins), max(len(samples) // HOP, least_frames)
        if len(samples) < least_frames * HOP:
            samples = np.pad(samples, (0, least_frames * HOP - len(samples)))
        self.bins, self._samples = bins, samples
        self._filters = own.mel_filters.astype(np.float32)
        self._hann = np.hanning(own.n_fft + 1)[:-1].astype(np.float32)
        self._floor = -RANGE + max(
            self._decades(first, min(first + FRAMES_AT_ONCE, frames)).max()
            for first in range(0, frames, FRAMES_AT_ONCE)
        )

    def at(self, frames: np.ndarray) -> np.ndarray:
        """[frames, bins], for the frames with these numbers."""
        runs = np.split(frames, np.flatnonzero(np.diff(frames) != 1) + 1)
        decades = np.concatenate([self._decades(run[0], run[-1] + 1) for run in runs])
        features: np.ndarray = (np.maximum(decades, self._floor) + 4) / 4
        return features

    @property
    def silence(self) -> float:
        """The value of every bin in digital silence."""
        return float(max(self._floor, -10) + 4) / 4

    def _decades(self, first: int, end: int) -> np.ndarray:
        size, last = len(self._hann), len(self._samples) - 1
        places = np.arange(first * HOP - size // 2, (end - 1) * HOP + size // 2)
        samples = self._samples[last - np.abs(last - np.abs(places))]  # Reflected at both ends.
        spectrum = np.fft.rfft(sliding_window_view(samples, size)[::HOP] * self._hann)
        power = spectrum.real**2 + spectrum.imag**2
        decades: np.ndarray = np.log10(np.maximum(power @ self._filters, 1e-10))
        return decades
