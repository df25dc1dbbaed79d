"""The transcripts in an output folder.

Each has a hidden record of the recording and the settings that it was made from. A recording whose
record matches is not transcribed again.
"""

import collections
import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spec_jax.durable import fitting, read_versioned, replacing, temporary
from spec_jax.errors import InputError, naming
from spec_jax.speech.options import SUFFIXES
from spec_jax.speech.transcript import Transcript

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Source:
    """A recording that can be read more than once. It is accepted wherever a path is."""

    name: Path  # As the user gave it, for messages.
    file: Path

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["Source"]:
        """A pipe is copied to a temporary file, since it has to be both hashed and decoded."""
        if not path.is_fifo():
            yield cls(path, path)
            return
        with temporary(Path(tempfile.mkdtemp(prefix="spec_jax-"))) as folder:
            copy = folder / "recording"
            with path.open("rb") as pipe, naming(copy), copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            yield cls(path, copy)

    def __fspath__(self) -> str:
        return str(self.file)

    def __str__(self) -> str:
        return str(self.name)

    def digest(self) -> str | None:
        """Of its bytes, or None if it cannot be read."""
        with contextlib.suppress(OSError), self.file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
        return None

    def version(self) -> tuple[int, ...] | None:
        """Changes whenever the file is written to, replaced or removed."""
        with contextlib.suppress(OSError):
            status = os.stat(self)
            return status.st_size, status.st_ino, status.st_mtime_ns
        return None


class TranscriptFiles:
    """Names, checks and writes the files.

    Args:
        folder: It is made if need be.
        recordings: Each one's path, with its name within the folder.
        form: One of `SUFFIXES`.
        settings: All that a transcript depends on, apart from its recording.
    """

    def __init__(
        self, folder: Path, recordings: dict[Path, Path], form: str, settings: dict[str, Any]
    ) -> None:
        self._form, self._settings = form, json.loads(json.dumps(settings))
        self._paths = dict[Path, Path]()
        stems = collections.Counter(name.with_suffix("") for name in recordings.values())
        taken = set()
        for source, name in recordings.items():
            # a.wav and a.mp3 keep their suffixes.
            stem = name.stem if stems[name.with_suffix("")] == 1 else name.name
            path = fitting(folder / name.parent, stem, SUFFIXES[form])
            if path in taken:
                raise InputError(
                    f"two recordings would both be written to {path}; give their folder"
                )
            self._paths[source] = path
            taken.add(path)

    def is_done(self, source: Source) -> bool:
        """Refuses a file that is in the way."""
        path = self._paths[source.name]
        if not path.exists():
            return False
        record = self._record_path(path)
        stored = read_versioned(record, FORMAT_VERSION) if record.exists() else {}
        if stored.get("settings") == self._settings and stored["recording"] == source.digest():
            return True
        raise InputError(
            f"{path} exists, and was not made from this recording with these settings; delete it, "
            "choose another --output_dir, or pass --overwrite"
        )

    def write(self, source: Source, digest: str | None, transcript: Transcript) -> None:
        """An old transcript stays until the new one is whole. A record is never untrue of it."""
        path = self._paths[source.name]
        record = self._record_path(path)
        lost = [dataclasses.asdict(stretch) for stretch in transcript.lost]
        fields = {"recording": digest, "settings": self._settings, "lost": lost}
        content = {
            record: json.dumps({"format_version": FORMAT_VERSION} | fields, indent=2),
            path: transcript.written_as(self._form),
        }
        record.parent.mkdir(parents=True, exist_ok=True)
        first, last = (path, record) if path.exists() else (record, path)
        with replacing(last) as new_last:
            new_last.write_text(content[last], encoding="utf-8")
            with replacing(first) as new_first:
                new_first.write_text(content[first], encoding="utf-8")
                record.unlink(missing_ok=True)

    def _record_path(self, path: Path) -> Path:
        return fitting(path.parent / ".spec_jax", path.name, ".json")
