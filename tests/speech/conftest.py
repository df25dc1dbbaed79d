import json
from pathlib import Path

import numpy as np
import pytest

import spec_jax

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
AUDIO = Path(__file__).parents[3] / "shared/data/audio"
# transformers' defaults: one try at each window, and no text from the window before.
PLAIN = {
    "temperature": 0,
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


def write_media(path, samples, rate, codec, layout="mono", video=False):
    import av

    with av.open(str(path), "w") as container:
        pictures = container.add_stream("mpeg4", 1, width=16, height=16) if video else None
        stream = container.add_stream(codec, rate, layout=layout) if codec else None
        if pictures:
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux([*pictures.encode(picture), *pictures.encode(None)])
        if stream:
            channels = np.tile(samples, (av.AudioLayout(layout).nb_channels, 1))
            frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
            frame.sample_rate = rate
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
