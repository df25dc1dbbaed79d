"""Whisper's log-mel features, with the filters and the spectrogram of transformers' extractor."""

import functools
from typing import Any

import numpy as np

from spec_jax.text.with_transformers import import_transformers

HOP = 160  # Samples from one frame to the next.
RANGE = 8.0  # Decades below the loudest value of the whole recording, where the others are cut off.
FRAMES_AT_ONCE = 3000


@functools.cache
def extractor(bins: int) -> Any:
    return import_transformers().WhisperFeatureExtractor(feature_size=bins)


def log_mel(samples: np.ndarray, bins: int, least_frames: int) -> np.ndarray:
    """[frames, bins]. A shorter recording is padded with silence to `least_frames`.

    The extractor's own call holds a whole recording's spectrum in complex128, and takes its floor
    from whatever it is given. So the spectrum is made a piece at a time, and the floor at the end.
    """
    own = extractor(bins)
    from transformers.audio_utils import spectrogram, window_function

    if len(samples) < least_frames * HOP:
        samples = np.pad(samples, (0, least_frames * HOP - len(samples)))
    features, half = np.empty((len(samples) // HOP, bins), np.float32), own.n_fft // 2
    for first in range(0, len(features), FRAMES_AT_ONCE):
        piece = features[first : first + FRAMES_AT_ONCE]
        places = np.arange(first * HOP - half, (first + len(piece) - 1) * HOP + half)
        last = len(samples) - 1
        piece[:] = spectrogram(
            samples[last - np.abs(last - np.abs(places))],  # Reflected at both ends.
            window_function(own.n_fft, "hann"),
            frame_length=own.n_fft,
            hop_length=HOP,
            power=2.0,
            center=False,
            mel_filters=own.mel_filters,
            log_mel="log10",
        ).T
    np.maximum(features, features.max() - RANGE, out=features)
    features += 4
    features /= 4
    return features
