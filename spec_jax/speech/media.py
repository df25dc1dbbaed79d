"""From a file or an array to the samples that Whisper takes: 16 kHz, one channel, float32."""

import contextlib
import io
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from spec_jax.errors import InputError
from spec_jax.limits import check_whole_number

RATE = 16_000
RATES, MOST_CHANNELS = (1000, 768_000), 64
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


def stated_seconds(source: Any) -> float:
    """The length that a file's header gives, or 0. A pipe is not read: it can be read only once."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    av, path = _import_av(), Path(source).expanduser()
    with contextlib.suppress(OSError, ValueError, av.FFmpegError):  # Reading it names the cause.
        if path.is_file():
            with path.open("rb") as file, av.open(file, options=OPENING) as container:
                return float(container.duration or 0) / av.time_base
    return 0.0


def is_pair(source: Any) -> bool:
    """Whether it is an array with its rate, and not two recordings."""
    return isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], numbers.Real)


def _decode(file: IO[bytes], longest: float) -> np.ndarray:
    av = _import_av()
    if not (header := file.read(8)):
        raise InputError("the file is empty")
    # FFmpeg would take a WAV for as long as its file is. One that was streamed gives no true size.
    size, declared_size = file.seek(0, os.SEEK_END), int.from_bytes(header[4:], "little")
    if header.startswith(b"RIFF") and size + 1024 < declared_size < 0x7FFF0000:
        raise InputError(f"the file is cut short: it has {size:,} of its {declared_size:,} bytes")
    file.seek(0)
    # Before version 19, which needs Python 3.12, PyAV would refuse a tag that is not UTF-8.
    tags = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(file, options=OPENING, **tags) as container:
            if (stream := container.streams.best("audio")) is None:
                raise InputError("the file has no audio track")
            samples = _resampled(_frames(container, stream), longest)
            declared = float((stream.duration or 0) * stream.time_base)
            # Without a header, an MP3's duration is an estimate from its size, and so fits that.
            bits = declared * (stream.codec_context.bit_rate or 0)
            is_exact = container.format.name.startswith(EXACT_DURATION) or (
                container.format.name == "mp3" and bits > 8.1 * size
            )
    except av.FFmpegError as error:
        raise InputError(
            f"the file is damaged, or is not audio or video ({error.strerror})"
        ) from None
    if (seconds := len(samples) / RATE) < 0.98 * declared - 1 and is_exact:
        raise InputError(
            f"the file is cut short: it has {seconds:.0f} of its {declared:.0f} seconds"
        )
    return samples


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except _import_av().InvalidDataError:
            # Between MP3's frames, each of which begins with this byte, may lie tags or padding.
            if container.format.name != "mp3" or bytes(packet)[:1] == b"\xff":
                raise


def _resampled(frames: Iterable[Any], longest: float = math.inf) -> np.ndarray:
    """The channels are averaged here, since FFmpeg's own mix would change the loudness."""
    samples, seconds = bytearray(), 0.0  # It grows in place, where joining would hold it twice.

    def form_of(frame: Any) -> tuple[object, ...]:
        check_whole_number("the file's sample rate", frame.sample_rate, *RATES)
        check_whole_number("the file's channels", frame.layout.nb_channels, 1, MOST_CHANNELS)
        return frame.format.name, frame.layout.name, frame.sample_rate

    for _, run in itertools.groupby(frames, form_of):  # Joined files may change theirs midway.
        resampler = _import_av().AudioResampler(format="flt", rate=RATE)
        for frame in itertools.chain(run, [None]):
            if frame and (seconds := seconds + frame.samples / frame.sample_rate) > longest:
                raise InputError(
                    f"the recording is longer than the limit of {longest:,.0f} seconds"
                )
            for part in resampler.resample(frame):
                samples += part.to_ndarray().reshape(part.samples, -1).mean(1).tobytes()
    return _finite(np.frombuffer(samples, np.float32))


def _of_array(array: Any, rate: Any) -> np.ndarray:
    given = np.asarray(array) if hasattr(array, "__array__") else None
    if given is None or given.dtype.kind not in "fi" or given.ndim not in (1, 2):
        raise InputError(f"audio is a path, bytes or an array of samples, not {array!r:.60}")
    if rate is None:
        raise InputError("an array needs its rate; give sample_rate, or a pair (array, rate)")
    rate = int(rate) if isinstance(rate, float) and rate.is_integer() else rate
    check_whole_number("sample_rate", rate, *RATES)
    if given.dtype.kind == "i" and given.itemsize not in (2, 4):
        raise InputError(f"whole samples must be int16 or int32, not {given.dtype}")
    if given.ndim == 2 and min(given.shape) > MOST_CHANNELS:
        raise InputError(f"{given.shape} is not the shape of samples and their channels")
    scale = np.float32(1 if given.dtype.kind == "f" else 2.0 ** (1 - 8 * given.itemsize))
    if given.ndim == 2 and given.size:
        given = given.mean(int(np.argmin(given.shape)), dtype=np.float32)
    samples = _finite(given.ravel().astype(np.float32) * scale)
    if (peak := _loudest(samples)) > 16:
        raise InputError(f"float samples are from -1 to 1, and these reach {peak:.0f}; scale them")
    if rate == RATE or not len(samples):
        return samples
    frame = _import_av().AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = int(rate)
    return _resampled([frame])


def _loudest(samples: np.ndarray) -> float:
    return float(max(samples.max(initial=0), -samples.min(initial=0)))


def _finite(samples: np.ndarray) -> np.ndarray:
    if not math.isfinite(_loudest(samples)):
        raise InputError("some samples are NaN or infinite")
    return samples


def _import_av() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise InputError('reading audio needs its extra: pip install ".[audio]"') from None
    return av
