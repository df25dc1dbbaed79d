"""Whisper's log-mel features, with the filters and the spectrogram of transformers' extractor."""

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spec_jax.text.with_transformers import import_transformers

HOP = 160  # Samples from one frame to the next.
RANGE = 8.0  # Decades below the loudest value of the whole recording, where the others are cut off.
FRAMES_AT_ONCE = 3000
SYLLABLE_FRAMES, BAND_BINS = 13, 8
STEADY_RISE = 5 / 40  # 5 dB, since one unit of the features is 40 dB. Hiss rises by about 3.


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


def is_steady(features: np.ndarray) -> bool:
    """Whether the sound is silence, hiss or hum, however loud it is.

    It is if no band of frequencies rises above its usual level for as long as a syllable. The
    median over that time ignores clicks.

    Args:
        features: [frames, bins], from `log_mel`.
    """
    # Digital silence has one value in all bins. Next to it, hiss would count as a rise.
    sounding = features[np.ptp(features, axis=1) > 0]
    if len(sounding) < 100:  # A second is too little to have a usual level.
        return len(sounding) < SYLLABLE_FRAMES // 2
    bands = np.add.reduceat(sounding, np.arange(0, sounding.shape[1], BAND_BINS), 1) / BAND_BINS
    levels = np.median(sliding_window_view(bands, SYLLABLE_FRAMES, axis=0), axis=2)
    return bool((levels.max(0) - np.median(levels, axis=0)).max() < STEADY_RISE)
