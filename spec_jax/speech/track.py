"""Decodes a file's audio track past any damage, and works out which stretches were lost."""

import contextlib
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from spec_jax.errors import InputError
from spec_jax.speech import framing
from spec_jax.speech.recording import CUT_SHORT, JITTER, UNDECODABLE, Recording, Run, place_runs
from spec_jax.speech.transcript import LostStretch
from spec_jax.speech.with_av import import_av

WITHOUT_TIMESTAMPS = ("mp3", "aac", "wav")  # FFmpeg counts their frames, so a hole takes no time.
MOST_RETRIES = 100  # Of reading a packet, while the position in the file stays the same.
# A shorter gap is no loss. Opus may send only one packet in 0.4 seconds while nobody speaks.
LEAST_GAP, LEAST_OPUS_GAP = 0.25, 0.5
# By how many seconds and bytes a whole file may fall short of its header.
SECONDS_SLACK, BYTES_SLACK = 0.5, 1024


class DamagedError(InputError):
    """No sound at all can be had from a file."""


class Track:
    """One pass over the track that a player would choose. Exhaust `frames`, then call `recording`.

    Args:
        file: It must be seekable.
        container: That file, from `open_container`.
    """

    def __init__(self, file: IO[bytes], container: Any) -> None:
        self._file, self._container = file, container
        self._form, self._stream = (
            container.format.name.split(",")[0],
            container.streams.best("audio"),
        )
        if self._stream is None:
            raise InputError("the file has no audio track")
        if self._stream.codec_context is None:
            raise InputError("FFmpeg has no decoder for the file's audio track")
        self._origin = (container.start_time or 0) / import_av().time_base
        self._runs: list[Run] = []
        self._has_failed = False  # Since the last frame that was decoded.
        self._frame_seconds = 0.0
        # The latest timestamps in the packets of this track, and of the others.
        self._sound_end = self._picture_end = -math.inf
        self._last_packet: Any = None  # Of any track.
        # For the formats without timestamps: the bytes before each run that gave no sound, and
        # the extent of those that did.
        self._skipped: list[range] = []
        self._first_byte = self._next_byte = 0
        self._frame_sizes: dict[bytes, int] = {}  # Of MP3's frames, by their header.

    def frames(self) -> Iterator[Any]:
        """All that can be decoded, in the file's order."""
        av, codec = import_av(), self._stream.codec_context
        for packet in self._packets():
            try:
                frames = codec.decode(packet)
            except av.FFmpegError:
                self._has_failed = True
                continue
            if codec.name.startswith("pcm_f") and not all(map(_is_finite, frames)):
                self._has_failed = True
                continue
            if frames and self._form in WITHOUT_TIMESTAMPS:
                self._note_bytes(packet)
            yield from map(self._note_frame, frames)
        with contextlib.suppress(av.FFmpegError):
            yield from map(self._note_frame, codec.decode(None))

    def recording(self, samples: np.ndarray) -> Recording:
        """`samples` are the frames, resampled."""
        size, stated_size = framing.size_of(self._file), framing.stated_size(self._file, self._form)
        if not self._runs:
            if self._has_failed or self._stream.duration or stated_size > size + BYTES_SLACK:
                raise DamagedError("the file is damaged: none of its sound can be decoded")
            return Recording(samples)
        undecodable = self._time_by_bytes(size) if self._form in WITHOUT_TIMESTAMPS else 0.0
        is_opus = "opus" in self._stream.codec_context.name
        anchors, lost = place_runs(
            self._runs, self._origin, self._picture_end, LEAST_OPUS_GAP if is_opus else LEAST_GAP
        )
        if framing.starts_mid_frame(self._file, self._form):
            lost.insert(0, LostStretch.rounded(0, self._frame_seconds, UNDECODABLE))
        end = Recording(samples, anchors).duration
        if cut_off := self._seconds_cut_off(size, stated_size):
            reason = CUT_SHORT + ("" if cut_off > self._frame_seconds else "; more may be missing")
            lost.append(LostStretch.rounded(end, end + cut_off, reason))
        elif undecodable:
            lost.append(LostStretch.rounded(end, end + undecodable, UNDECODABLE))
        return Recording(samples, anchors, lost)

    def _packets(self) -> Iterator[Any]:
        """The track's packets. Asked again after an error, FFmpeg looks for the next one."""
        retries, position = 0, -1
        while retries < MOST_RETRIES:
            try:
                for packet in self._container.demux():
                    if not packet.size:  # It would tell the decoder that the track has ended.
                        continue
                    self._last_packet, end = packet, -math.inf
                    if packet.pts is not None:
                        end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    if packet.stream_index == self._stream.index:
                        self._sound_end = max(self._sound_end, end)
                        yield packet
                    else:
                        self._picture_end = max(self._picture_end, end)
                return
            except IndexError:  # PyAV's, at the end of a file in which a further track turned up.
                return
            except import_av().FFmpegError:
                self._has_failed = True
                retries = retries + 1 if self._file.tell() <= position else 0
                position = max(position, self._file.tell())

    def _note_bytes(self, packet: Any) -> None:
        """Begins a run if there are bytes between this packet and the last that was decoded."""
        first = self._next_byte if packet.pos is None else packet.pos
        end = first + packet.size
        if self._form == "mp3":  # Its decoder passes over leading zeros without an error.
            content = bytes(packet).lstrip(b"\0")
            first = end - len(content)
            self._frame_sizes.setdefault(content[:3], len(content))
        if not self._runs:
            self._first_byte = self._next_byte = first
        if not self._runs or first > self._next_byte:
            self._skipped.append(range(self._next_byte, first))
            self._runs.append(Run(self._origin, follows_error=True))
        self._next_byte = end

    def _note_frame(self, frame: Any) -> Any:
        """Adds the frame to the last run, or begins a run with it."""
        if self._form not in WITHOUT_TIMESTAMPS:
            expected = self._decoded_end if self._runs else self._origin
            timestamp = expected if frame.pts is None else float(frame.pts * self._stream.time_base)
            if not self._runs or self._has_failed or abs(timestamp - expected) > JITTER:
                self._runs.append(Run(timestamp, self._has_failed))
        seconds = frame.samples / max(frame.sample_rate, 1)
        self._runs[-1].seconds += seconds
        self._has_failed, self._frame_seconds = False, max(self._frame_seconds, seconds)
        return frame

    @property
    def _decoded_end(self) -> float:
        return self._runs[-1].timestamp + self._runs[-1].seconds

    def _time_by_bytes(self, size: int) -> float:
        """Gives the runs timestamps, taking skipped bytes to last as long as the decoded ones do.

        Returns the seconds that were skipped after the last run.
        """
        decoded = self._next_byte - self._first_byte - sum(map(len, self._skipped))
        rate = max(decoded, 1) / sum(run.seconds for run in self._runs)
        # After a WAV's sound come its other chunks.
        rest = range(self._next_byte, size if self._has_failed or self._form != "wav" else 0)
        timestamp, is_in_tag = self._origin, False
        for skipped, run in zip([*self._skipped, rest], [*self._runs, Run(0, False)], strict=True):
            content = framing.read_at(self._file, skipped.start, min(len(skipped), 4096))
            is_in_tag = is_in_tag or bool(framing.TAG.match(content))
            is_padding = skipped is rest and len(skipped) <= max(rate, 4096) and not any(content)
            is_lost = skipped and not (is_in_tag or is_padding)
            seconds = max(len(skipped) / rate, 0.01) if is_lost else 0.0
            run.timestamp = timestamp + seconds
            timestamp = run.timestamp + run.seconds
            # A few bytes of a tag's picture may pass for a frame, and the tag goes on after them.
            is_in_tag &= run.seconds < LEAST_GAP
        return seconds

    def _seconds_cut_off(self, size: int, stated_size: int) -> float:
        """How much is missing at the end. Where the file does not say, it is at least a frame."""
        stream, form, seconds = self._stream, self._form, sum(run.seconds for run in self._runs)
        length = float((stream.duration or 0) * stream.time_base)
        stated_end = float((stream.start_time or 0) * stream.time_base) + length
        missing = stated_end - self._decoded_end
        if form == "mp3":
            # Without a header the length is an estimate from the size, and so fits the size.
            whole_size = self._first_byte + length * (stream.codec_context.bit_rate or 0) / 8
            if whole_size > size + BYTES_SLACK and missing > JITTER:
                return missing
            last = bytes(self._last_packet)
            return self._frame_seconds * (len(last) < self._frame_sizes.get(last[:3], 0))
        if stated_size > size + BYTES_SLACK:
            return seconds * (stated_size - size) / (size - self._first_byte)
        if form in ("flac", "mov") and length:
            if self._has_failed and form == "mov" and not stream.frames:
                # A fragmented file states only the length of the fragments that could be found.
                missing += seconds * (size / (self._last_packet.pos + self._last_packet.size) - 1)
            is_short = self._has_failed or stated_end - self._sound_end > SECONDS_SLACK
            return missing if is_short and missing > 0.01 else 0.0
        # These state only when their longest track ends, and a whole ASF may overstate it.
        is_unwritten_asf = form == "asf" and framing.ends_unwritten(self._file)
        if form in ("matroska", "flv", "avi") or is_unwritten_asf:
            stated_end = (self._container.duration or 0) / import_av().time_base
            if stated_end - max(self._sound_end, self._picture_end) > SECONDS_SLACK:
                return stated_end - self._decoded_end
        if self._has_failed and form not in WITHOUT_TIMESTAMPS:
            return max(self._sound_end - self._decoded_end, self._frame_seconds)
        return self._frame_seconds * framing.ends_mid_frame(self._file, form, self._last_packet)


def _is_finite(frame: Any) -> bool:
    return bool(np.isfinite(frame.to_ndarray()).all())
