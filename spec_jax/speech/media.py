"""From a file, a pipe or an array to a `Recording`."""

import contextlib
import io
import itertools
import logging
import math
import numbers
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from spec_jax.errors import InputError, locating
from spec_jax.limits import check_whole_number
from spec_jax.speech import framing
from spec_jax.speech.channels import downmix
from spec_jax.speech.recording import RATE, UNDECODABLE, Recording, joined
from spec_jax.speech.track import DamagedError, Track
from spec_jax.speech.transcript import LostStretch
from spec_jax.speech.with_av import import_av, open_container

log = logging.getLogger(__name__)

RATES, MOST_CHANNELS = (1000, 768_000), 64
# A damaged packet can decode to huge values. Whisper's features are relative to the loudest, so
# that would turn the rest of the recording into silence.
LOUDEST_DECODED = 4.0
MOST_NAMED = 5  # Lost stretches in one warning.


def read_recording(
    source: Any, sample_rate: int | None = None, longest: float = math.inf, name: str | None = None
) -> Recording:
    """Decodes all that can be decoded, and logs one warning if any of it was lost.

    Args:
        source: The path of a file or a pipe, a file's bytes, a binary file object, an array, an
            array and its rate as a pair, or audio from Hugging Face's datasets.
        sample_rate: That of a bare array.
        longest: The most seconds that a file may have.
        name: What errors and the warning call the source.
    """
    with locating(name):
        try:
            recording = _read(source, sample_rate, longest)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror or error}") from None
    if recording.lost:
        log.warning("%s: %s", name or _label(source), _describe(recording.lost))
    return recording


def read_audio(
    source: Any, sample_rate: int | None = None, longest: float = math.inf
) -> np.ndarray:
    """The samples of `read_recording`, for a caller that needs no times."""
    return read_recording(source, sample_rate, longest).samples


def stated_seconds(source: Any) -> float:
    """The length that a file's header gives, or 0. A pipe is not read: it can be read only once."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    path = Path(source).expanduser()
    # Whatever goes wrong here is reported when the file is read.
    with contextlib.suppress(OSError, InputError), contextlib.suppress(import_av().FFmpegError):
        if path.is_file():
            with path.open("rb") as file, open_container(file) as container:
                return float(max(container.duration or 0, 0) / import_av().time_base)
    return 0.0


def is_pair(source: Any) -> bool:
    """Whether it is an array with its rate, and not two recordings."""
    return isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], numbers.Real)


def _read(source: Any, sample_rate: int | None, longest: float) -> Recording:
    if isinstance(source, str | os.PathLike):
        with Path(source).expanduser().open("rb") as file:
            return _decode(file, longest) if file.seekable() else _read(file, None, longest)
    if isinstance(source, bytes):
        return _decode(io.BytesIO(source), longest)
    if hasattr(source, "readinto"):
        # FFmpeg has to seek, if only to an MP4's index, and a video may not fit in memory.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            return _decode(copy, longest)
    if not hasattr(source, "__array__"):
        # datasets gives a dictionary, or a decoder that is no Mapping but has the same two keys.
        with contextlib.suppress(TypeError, LookupError):
            source = source["array"], source["sampling_rate"]
    return Recording(_of_array(*source) if is_pair(source) else _of_array(source, sample_rate))


def _label(source: Any) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(source if is_path else getattr(source, "name", "The recording"))


def _describe(lost: Sequence[LostStretch]) -> str:
    named = [f"{each.start:.2f} s to {each.end:.2f} s ({each.reason})" for each in lost]
    more = f", and in {len(lost) - MOST_NAMED} more places" if len(lost) > MOST_NAMED else ""
    return f"sound was lost from {', '.join(named[:MOST_NAMED])}{more}; the rest is kept"


def _decode(file: IO[bytes], longest: float) -> Recording:
    if not framing.size_of(file):
        raise InputError("the file is empty")
    if len(links := framing.ogg_links(file)) == 1:
        return _decode_link(file, longest)
    # FFmpeg stops at a link whose codec, rate or channels are new, so each is opened by itself.
    parts, seconds = [], 0.0
    for link in links:
        try:
            part = _decode_link(io.BytesIO(framing.read_at(file, link.start, len(link))), longest)
        except DamagedError:
            part = Recording(np.zeros(0, np.float32), lost=[LostStretch(0.0, 0.0, UNDECODABLE)])
        _check_length(seconds := seconds + max(part.duration, len(part.samples) / RATE), longest)
        parts.append(part)
    return joined(parts) if seconds else _decode_link(file, longest)


def _decode_link(file: IO[bytes], longest: float) -> Recording:
    try:
        with open_container(file) as container:
            track = Track(file, container)
            samples = _resampled(track.frames(), longest)
            np.clip(samples, -LOUDEST_DECODED, LOUDEST_DECODED, out=samples)
            recording = track.recording(samples)
    except import_av().FFmpegError as error:
        if framing.read_at(file, 4, 4) == b"ftyp":
            raise DamagedError(
                "the file is damaged or cut short: an MP4 cannot be played without its index"
            ) from None
        raise DamagedError(
            f"the file is damaged, or is not audio or video ({error.strerror})"
        ) from None
    _check_length(recording.duration, longest)
    return recording


def _resampled(frames: Iterable[Any], longest: float = math.inf) -> np.ndarray:
    """The frames, back to back, at 16 kHz and in one channel."""
    samples, seconds = bytearray(), 0.0  # It grows in place, where joining would hold it twice.

    def form_of(frame: Any) -> tuple[str, str, int]:
        check_whole_number("the file's sample rate", frame.sample_rate, *RATES)
        check_whole_number("the file's channels", frame.layout.nb_channels, 1, MOST_CHANNELS)
        return frame.layout.name, frame.format.name, frame.sample_rate

    # Joined files may change their form midway.
    for (layout, *_), run in itertools.groupby(frames, form_of):
        resampler = import_av().AudioResampler(format="flt", rate=RATE, frame_size=RATE)
        for frame in itertools.chain(run, [None]):
            if frame:
                _check_length(seconds := seconds + frame.samples / frame.sample_rate, longest)
                frame.pts = None  # The resampler has no need of it, and it may be wrong.
            for second in resampler.resample(frame):
                block = second.to_ndarray().reshape(second.samples, -1)
                samples += downmix(block, layout).tobytes()
    return _finite(np.frombuffer(samples, np.float32))


def _check_length(seconds: float, longest: float) -> None:
    if seconds > longest:
        raise InputError(f"the recording is longer than the limit of {longest:,.0f} seconds")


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
        given = given.T if given.shape[0] <= given.shape[1] else given
        blocks = (given[first : first + rate] for first in range(0, len(given), rate))
        given = np.concatenate([downmix(_finite(block.astype(np.float32))) for block in blocks])
    samples = _finite(np.multiply(given.ravel(), scale, dtype=np.float32))
    if (peak := _loudest(samples)) > 16:
        raise InputError(f"float samples are from -1 to 1, and these reach {peak:.0f}; scale them")
    if rate == RATE or not len(samples):
        return samples
    frame = import_av().AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = int(rate)
    return _resampled([frame])


def _loudest(samples: np.ndarray) -> float:
    return float(max(samples.max(initial=0), -samples.min(initial=0)))


def _finite(samples: np.ndarray) -> np.ndarray:
    if not math.isfinite(_loudest(samples)):
        raise InputError("some samples are NaN or infinite")
    return samples
