import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import spec_jax
from spec_jax.speech.features import LogMel

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
AUDIO = Path(__file__).parents[3] / "shared/data/audio"
# transformers' defaults: one try at each window, no text from the window before, and no detector.
PLAIN = {
    "temperature": 0,
    "vad_filter": False,
    "condition_on_previous_text": False,
    **dict.fromkeys(("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")),
}


@pytest.fixture(scope="session")
def speech():
    """The recordings of each corpus, by the name of its folder."""
    if not AUDIO.exists():
        pytest.skip("there are no recordings in ../shared/data/audio")
    listed = [json.loads(line) for line in (AUDIO / "transcripts.jsonl").read_text().splitlines()]
    folders = {Path(each["file"]).parent.name: [] for each in listed}
    for each in listed:
        folders[Path(each["file"]).parent.name].append(AUDIO / each["file"])
    return folders


@pytest.fixture(scope="session")
def whisper():
    return spec_jax.load(BASE, draft=TINY)


def tones(seconds, rate=16_000):
    """A sound whose pitch and loudness keep changing."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (400 * time + 100 * np.sin(2 * time))
    return (0.2 * np.sin(phase) * (1.1 + np.sin(0.7 * time))).astype(np.float32)


def hiss(decibels, seconds):
    noise = np.random.default_rng(0).normal(0, 10 ** (decibels / 20), int(16000 * seconds))
    return noise.astype(np.float32)


def music(seconds):
    """Plucked major chords, two a second."""
    time, roots = np.arange(8000) / 16000, np.random.default_rng(0).integers(0, 12, 2 * seconds)
    pitches = 220 * 2 ** ((roots[:, None] + [0, 4, 7]) / 12)
    chords = sum(np.sin(2 * np.pi * n * pitches[..., None] * time).sum(1) / n for n in (1, 2, 3))
    return (0.05 * chords * np.exp(-3 * time)).ravel().astype(np.float32)


def log_mel(samples, bins, least_frames):
    frames = np.arange(max(len(samples) // 160, least_frames))
    return LogMel(samples, bins, least_frames).at(frames)


def write_media(path, samples, rate, codec, layout="mono", video=0, retime=None, **options):
    """Writes a file in the container that the path's suffix names.

    `samples` are for all channels, or are [channels, samples]. `video` is the seconds of picture.
    `retime` gives a packet of sound its new time in seconds, or None to leave it out.
    """
    import av

    with av.open(str(path), "w", options=options) as container:
        packets, kind = [], {".flv": "flv", ".mpg": "mpeg2video"}.get(Path(path).suffix, "mpeg4")
        pictures = container.add_stream(kind, 25, width=16, height=16) if video else None
        stream = container.add_stream(codec, rate, layout=layout) if codec else None
        if pictures:
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            for picture.pts in range(25 * video):
                packets += pictures.encode(picture)
            packets += pictures.encode(None)
        if stream:
            stream.bit_rate = 64_000
            shape = av.AudioLayout(layout).nb_channels, samples.shape[-1]
            for first in range(0, shape[1], 1000):
                channels = np.broadcast_to(samples, shape)[:, first : first + 1000]
                frame = av.AudioFrame.from_ndarray(channels.T.flatten()[None], "flt", layout)
                frame.sample_rate, frame.pts, frame.time_base = rate, first, Fraction(1, rate)
                packets += stream.encode(frame)
            packets += stream.encode(None)
        for packet in sorted(packets, key=lambda each: each.dts * each.time_base):
            if retime and packet.stream is stream:
                if (time := retime(float(packet.pts * packet.time_base))) is None:
                    continue
                packet.pts = packet.dts = round(time / packet.time_base)
            container.mux(packet)
    return path
