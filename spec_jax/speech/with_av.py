"""PyAV, which only the audio extra installs, and the one way in which a file is opened with it."""

from typing import IO, Any

from spec_jax.speech.extra import import_extra

# Only containers that hold their own media. A playlist or a script would name other files and
# addresses, and for the same reason FFmpeg may open nothing itself.
CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,amr,mov,matroska,avi,asf,flv,mpeg,mpegts"
OPENING = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
# With these flags FFmpeg tells where a file has a hole. Its parser would hide the positions of AAC
# frames, and it takes an AVI's timestamps from the index only if it is asked to sort by them.
BY_FORMAT = {"aac": {"fflags": "+noparse"}, "avi": {"fflags": "+sortdts"}}
# FFmpeg looks for a broadcast's tracks in its first few seconds, and the sound may start later.
LONG_SEARCH = {"analyzeduration": str(3600 * 10**6), "probesize": str(2**28)}


def import_av() -> Any:
    return import_extra("av")


def open_container(file: IO[bytes]) -> Any:
    """Opens a seekable file from its start. The caller closes the container."""
    av = import_av()
    # Before version 19, which needs Python 3.12, PyAV would refuse a tag that is not UTF-8.
    tags = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    file.seek(0)
    # With `options` in place of `container_options`, PyAV 14 crashes on FLV and MPEG files.
    container = av.open(file, "r", container_options=OPENING, **tags)
    has_sound = container.streams.best("audio") is not None
    if more := BY_FORMAT.get(container.format.name, {}) if has_sound else LONG_SEARCH:
        container.close()
        file.seek(0)
        container = av.open(file, "r", container_options=OPENING | more, **tags)
    return container
