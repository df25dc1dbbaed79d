"""From a file or an array to the samples that Whisper takes: 16 kHz, one channel, float32."""

import io
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from spec_jax.errors import InputError
from spec_jax.limits import check_whole_number

RATE = 16_000
MOST_CHANNELS = 64
# Only containers that hold their own media. A playlist or a script would name other files and
# addresses, and for the same reason FFmpeg may open nothing itself.
CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,amr,mov,matroska,avi,asf,flv,mpeg,mpegts"
OPENING = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
EXACT_DURATION = ("flac", "mov")  # Other formats may only estimate theirs.


def read_audio(
    source: Any, sample_rate: int | None = None, longest: float = math.inf
) -> np.ndarray:
    """Returns the samples.

    Args:
        source: A file's path or its bytes, an array, an array and its rate as a pair, or a
            dictionary with "array" and "sampling_rate", as Hugging Face's datasets give.
        sample_rate: That of a bare array.
        longest: The most seconds that a file may have.
    """
    if isinstance(source, str | os.PathLike):
        try:
            with Path(source).expanduser().open("rb") as file:
                return _decode(file, longest)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}") from None
    if isinstance(source, bytes):
        return _decode(io.BytesIO(source), longest)
    if isinstance(source, Mapping) and {"array", "sampling_rate"} <= source.keys():
        source = source["array"], source["sampling_rate"]
    return _of_array(*source) if is_pair(source) else _of_array(source, sample_rate)


def is_pair(source: Any) -> bool:
    """Whether it is an array with its rate, and not two recordings."""
    return (
        isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], int | np.integer)
    )


def _decode(file: IO[bytes], longest: float) -> np.ndarray:
    av = _import_av()
    if not file.read(1):
        raise InputError("the file is empty")
    file.seek(0)
    try:
        with av.open(file, options=OPENING, metadata_errors="ignore") as container:
            if (stream := container.streams.best("audio")) is None:
                raise InputError("the file has no audio track")
            samples = _resampled(container.decode(stream), longest)
            is_exact = container.format.name.startswith(EXACT_DURATION) and stream.duration
            declared = float(stream.duration * stream.time_base) if is_exact else 0
    except av.FFmpegError as error:
        raise InputError(
            f"the file is damaged, or is not audio or video ({error.strerror})"
        ) from None
    if (seconds := len(samples) / RATE) < 0.98 * declared - 1:
        raise InputError(
            f"the file is cut short: it has {seconds:.0f} of its {declared:.0f} seconds"
        )
    return samples


def _resampled(frames: Iterable[Any], longest: float = math.inf) -> np.ndarray:
    """The channels are averaged here, since FFmpeg's own mix would change the loudness."""
    samples = bytearray()  # It grows in place, where joining arrays would hold them twice.

    def form_of(frame: Any) -> tuple[object, ...]:
        return frame.format.name, frame.layout.name, frame.sample_rate

    for _, run in itertools.groupby(frames, form_of):  # Joined files may change theirs midway.
        resampler = _import_av().AudioResampler(format="flt", rate=RATE)
        for frame in itertools.chain(run, [None]):
            for part in resampler.resample(frame):
                samples += part.to_ndarray().reshape(part.samples, -1).mean(1).tobytes()
            if len(samples) > 4 * RATE * longest:
                raise InputError(
                    f"the recording is longer than the limit of {longest:,.0f} seconds"
                )
    return _finite(np.frombuffer(samples, np.float32))


def _of_array(array: Any, rate: Any) -> np.ndarray:
    given = np.asarray(array) if hasattr(array, "__array__") else None
    if given is None or given.dtype.kind not in "fi" or given.ndim not in (1, 2):
        raise InputError(f"audio is a path, bytes or an array of samples, not {array!r:.60}")
    if rate is None:
        raise InputError("an array needs its rate; give sample_rate, or a pair (array, rate)")
    check_whole_number("sample_rate", rate, 1000, 768_000)
    if given.dtype.kind == "i" and given.itemsize not in (2, 4):
        raise InputError(f"whole samples must be int16 or int32, not {given.dtype}")
    if given.ndim == 2 and min(given.shape) > MOST_CHANNELS:
        raise InputError(f"{given.shape} is not the shape of samples and their channels")
    scale = np.float32(1 if given.dtype.kind == "f" else 2.0 ** (1 - 8 * given.itemsize))
    if given.ndim == 2 and given.size:
        given = given.mean(int(np.argmin(given.shape)), dtype=np.float32)
    samples = _finite(given.ravel().astype(np.float32) * scale)
    if (peak := loudest(samples)) > 16:
        raise InputError(f"float samples are from -1 to 1, and these reach {peak:.0f}; scale them")
    if rate == RATE or not len(samples):
        return samples
    frame = _import_av().AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = int(rate)
    return _resampled([frame])


def loudest(samples: np.ndarray) -> float:
    return float(max(samples.max(initial=0), -samples.min(initial=0)))


def _finite(samples: np.ndarray) -> np.ndarray:
    if not math.isfinite(loudest(samples)):
        raise InputError("some samples are NaN or infinite")
    return samples


def _import_av() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise InputError('reading audio needs its extra: pip install ".[audio]"') from None
    return av
