"""Files that survive a kill."""

import contextlib
import errno
import fcntl
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spec_jax.errors import InputError, naming

KEPT_CHARACTERS = 24  # Of a name that is too long.

_unfinished: set[Path] = set()  # Files and folders that must not outlast this process.


def remove_unfinished() -> None:
    """For a process that is about to end without running its `finally` blocks."""
    for path in list(_unfinished):
        _remove(path)


@contextlib.contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Removes whatever is at `path` when the block ends, or when a signal ends the command."""
    _unfinished.add(path)
    try:
        yield path
    finally:
        _remove(path)
        _unfinished.discard(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def fitting(folder: Path, stem: str, suffix: str) -> Path:
    """The file `stem + suffix` in `folder`. A name that is too long is shortened with a hash."""
    try:  # Each file system has its own limit, and the folder may not exist yet.
        (next(filter(os.path.isdir, [folder, *folder.parents])) / (stem + suffix)).lstat()
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            stem = f"{stem[:KEPT_CHARACTERS]}-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:16]}"
    return folder / (stem + suffix)


@contextlib.contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yields a place to write to, which then becomes `path` whole or not at all.

    Without `sync` it does not wait for the disk, which suits a cache that has a checksum.
    """
    with naming(path):
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            yield path
            return
        path = path.resolve()
        with temporary(fitting(path.parent, f".{path.name}", ".unfinished")) as unfinished:
            yield unfinished
            if sync:
                with unfinished.open("rb") as file:
                    os.fsync(file.fileno())
            unfinished.replace(path)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8")


def work_folder(output: Path) -> Path:
    """Where a command keeps what it needs to carry on writing `output`."""
    real = output.resolve()
    return fitting(real.parent, f".{real.name}", ".spec_jax")


def append_line(file: io.FileIO, line: bytes) -> None:
    """The whole line, which has its end, or none of it if the disk is full."""
    rest, size = line, os.fstat(file.fileno()).st_size
    with naming(file.name):
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):  # Not everything can be cut.
                file.truncate(size)
            raise


@contextlib.contextmanager
def writing_alone(path: Path, wait: bool = False, name: Path | None = None) -> Iterator[None]:
    """Keeps other commands from writing `path`, with a lock beside it that a kill releases.

    If one is writing it already, this is an InputError unless it may `wait`. The message gives the
    `name`, if that is not the path.
    """
    real = path.resolve()
    beside = fitting(real.parent, f".{real.name}", ".lock")
    removable = os.access(real.parent, os.W_OK)
    while True:
        with naming(path):
            file = (beside if removable else real).open("a")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise InputError(f"another run is writing {name or path}") from None
            if os.fstat(file.fileno()).st_nlink == 0:  # Its last holder has just removed it.
                continue
            try:
                yield
            finally:
                if removable:
                    beside.unlink(missing_ok=True)
            return


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose `format_version` this release knows."""
    try:
        stored = json.loads(path.read_bytes())
        too_new = stored["format_version"] > newest
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error})") from None
    if too_new:
        raise InputError(f"{path} was written by a newer spec_jax; upgrade to open it")
    return dict(stored)
