"""Records that are stored as they finish, survive a kill, and end as one file in their order.

Work in progress lives in the output folder's `.spec_jax`: `<name>.json` is the run's manifest, and
`<name>.partial` has a line `[index, record]` for each record so far.
"""

import array
import filecmp
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from spec_jax.durable import append_line, fitting, replacing
from spec_jax.errors import InputError, naming
from spec_jax.jobs.manifest import WORK, Manifest, ManifestFile, manifest_of
from spec_jax.jobs.upgrades import upgrade_journal_line

SYNC_SECONDS = 1.0  # A kill loses no record. Syncing is for a power cut, and too slow for each.
ABSENT = -1

Record = dict[str, Any]


class Journal:
    """The container of the indices whose records are stored. `ResumableRun.begin` opens one.

    Args:
        path: The finished file.
        manifest: Says how the records were made.
    """

    def __init__(self, path: Path, manifest: ManifestFile) -> None:
        self.path, self.manifest, self._partial = path, manifest, _partial_of(path)
        self._offsets = array.array("q")  # Where each index's line begins, or ABSENT.
        self._find_records()

    def __len__(self) -> int:
        return len(self._offsets) - self._offsets.count(ABSENT)

    def __contains__(self, index: object) -> bool:
        return isinstance(index, int) and index < self.end and self._offsets[index] != ABSENT

    @property
    def end(self) -> int:
        """One more than the highest index that is stored."""
        return len(self._offsets)

    @property
    def is_finished(self) -> bool:
        return self.path.exists() and not _has_content(self._partial)

    def records(self, start: int = 0) -> Iterator[Record]:
        """In order, from the index `start` up to the first one that is not stored."""
        if start in self:
            with (source := self._source).open("rb") as file:
                while start in self:
                    file.seek(self._offsets[start])
                    yield _parse(file.readline(), start, source == self.path)[1]
                    start += 1

    def store(self, records: Iterable[tuple[int, Record]]) -> Iterator[None]:
        """Stores each record with its index as it comes, and pauses after each."""
        with self._partial.open("ab", 0) as file:
            synced = time.monotonic()
            for index, record in records:
                offset = file.seek(0, os.SEEK_END)
                append_line(file, f"{json.dumps([index, record])}\n".encode())
                self._note(index, offset)
                if time.monotonic() > synced + SYNC_SECONDS:
                    self._sync(file)
                    synced = time.monotonic()
                yield
            self._sync(file)

    def finish(self, complete: Callable[[Iterator[Record]], Iterable[Record]] = iter) -> None:
        """Writes the finished file, with whatever `complete` adds to the records."""
        if self.is_finished:
            return
        with replacing(self.path) as unfinished:
            with unfinished.open("w") as file:
                file.writelines(json.dumps(record) + "\n" for record in complete(self.records()))
            # It is our own if a kill came just after an earlier run had written it.
            if self.path.exists() and not filecmp.cmp(self.path, unfinished, shallow=False):
                raise InputError(f"this run did not write {self.path}; move it, and run again")
        self._partial.unlink(missing_ok=True)
        self._find_records()

    @property
    def _source(self) -> Path:
        return self.path if self.is_finished else self._partial

    def _find_records(self) -> None:
        """A last line that a kill cut short is removed."""
        source, offset = self._source, 0
        self._offsets = array.array("q")
        if not source.exists():
            return
        with source.open("rb") as file:
            for number, line in enumerate(line for line in file if line.endswith(b"\n")):
                try:
                    self._note(_parse(line, number, source == self.path)[0], offset)
                except (ValueError, TypeError) as error:
                    raise InputError(
                        f"{source}, line {number + 1} is damaged ({error}); delete the file to "
                        "start again"
                    ) from error
                offset += len(line)
        if source == self._partial:
            os.truncate(source, offset)

    def _note(self, index: int, offset: int) -> None:
        self._offsets.extend([ABSENT] * (index + 1 - self.end))
        self._offsets[index] = offset

    def _sync(self, file: IO[bytes]) -> None:
        with naming(self._partial):
            os.fsync(file.fileno())


def has_begun(path: Path) -> bool:
    return path.exists() or _has_content(_partial_of(path))


def discard(path: Path) -> None:
    """Forgets the records of an unfinished run, so that it has not begun."""
    _partial_of(path).unlink(missing_ok=True)


def stored_run(path: Path) -> Manifest:
    """The manifest of the run that has begun to write `path`, if one has."""
    is_stored = has_begun(path) and manifest_of(path).exists()
    return Manifest.read(manifest_of(path)) if is_stored else Manifest()


def _partial_of(path: Path) -> Path:
    return fitting(path.parent / WORK, path.name, ".partial")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _parse(line: bytes, number: int, is_finished: bool) -> tuple[int, Record]:
    """The index and the record on the line with this `number`. A finished file is in order."""
    content = json.loads(line)
    index, record = (number, content) if is_finished else upgrade_journal_line(content, number)
    return index, record
