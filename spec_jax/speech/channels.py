"""Mixes a recording's channels into one."""

import functools

import numpy as np

from spec_jax.speech.with_av import import_av

OPPOSITE = -0.5  # Two channels with a lower correlation cancel each other.


def downmix(block: np.ndarray, layout: str | None = None) -> np.ndarray:
    """FFmpeg's mix, except that an inverted channel does not cancel the others.

    Args:
        block: [samples, channels], about a second of sound.
        layout: FFmpeg's name for the channels, such as "5.1", if it is known.
    """
    if (channels := block.shape[1]) == 1:
        return block[:, 0]
    weights, centred = _weights(layout, channels), block - block.mean(0, dtype=np.float64)
    covariance = centred.T @ centred
    levels = np.sqrt(covariance.diagonal())
    # The first loud channel is the reference. The loudest could change from block to block.
    first = np.argmax(weights * levels >= (weights * levels).max() / 2)
    is_inverted = covariance[first] < OPPOSITE * levels[first] * levels
    # Subtracted at its full weight, it would cancel whatever the two channels have in phase.
    weights = np.where(is_inverted, -weights / 2, weights)
    mixed: np.ndarray = block @ (weights / np.abs(weights).sum())
    return mixed


@functools.cache
def _weights(layout: str | None, channels: int) -> np.ndarray:
    """Each channel's weight in FFmpeg's mix, found by mixing one impulse in each channel."""
    if channels == 2:
        return np.ones(2, np.float32)
    av, is_named = import_av(), layout not in (None, f"{channels} channels")
    impulses = np.eye(channels, dtype=np.float32).reshape(1, -1)
    try:
        # "6c" is the usual layout of six channels.
        frame = av.AudioFrame.from_ndarray(impulses, "flt", layout if is_named else f"{channels}c")
        frame.sample_rate = 16_000
        weights: np.ndarray = av.AudioResampler("flt", "mono").resample(frame)[0].to_ndarray()[0]
    except (av.FFmpegError, ValueError):  # FFmpeg has no mix for these channels.
        return np.ones(channels, np.float32)
    # FFmpeg leaves the subwoofer out. Where the layout is a guess, that channel may hold a voice.
    return weights if is_named else np.maximum(weights, weights.max() / 10)
