"""An output file that grows a record at a time, survives a kill, and remembers how it was made.

Work in progress lives in the output folder's `.spec_jax`: `<name>.json` holds the format's version
and the run's settings, and `<name>.partial` the records so far, which become `<name>` at the end.
"""

import fcntl
import json
import os
from pathlib import Path
from typing import Any, Self

from spec_jax.errors import InputError

FORMAT_VERSION = 1


class Journal:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self._settings = json.loads(json.dumps(settings))
        self._manifest = path.parent / ".spec_jax" / f"{path.name}.json"
        self._partial = self._manifest.with_suffix(".partial")

    def __enter__(self) -> Self:
        try:
            self._manifest.parent.mkdir(parents=True, exist_ok=True)
            self._lock = self._manifest.with_suffix(".lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write to {self.path.parent}: {error.strerror}") from error
        try:
            self._claim()
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def resume(self, batch_size: int) -> list[dict[str, Any]]:
        """The records of whole batches. A torn batch is redone, so batches stay as they were."""
        if self.path.exists():
            return self._parse(self.path, self.path.read_bytes().split(b"\n")[:-1])
        self._partial.touch()
        lines = self._partial.read_bytes().split(b"\n")[:-1]
        lines = lines[: len(lines) - len(lines) % batch_size]
        records = self._parse(self._partial, lines)
        os.truncate(self._partial, sum(len(line) + 1 for line in lines))
        return records

    def append(self, records: list[dict[str, Any]]) -> None:
        _write(self._partial, "".join(json.dumps(record) + "\n" for record in records), "a")

    def finish(self) -> None:
        if not self.path.exists():
            self._partial.replace(self.path)
        self.path.with_name(f"{self.path.name}.COMPLETED").touch()

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {self.path}") from None
        begun = self.path.exists() or (self._partial.exists() and self._partial.stat().st_size > 0)
        if not begun:
            content = {"format_version": FORMAT_VERSION, "settings": self._settings}
            _write(self._manifest, json.dumps(content, indent=2), "w")
            return
        try:
            stored = json.loads(self._manifest.read_bytes())
        except (OSError, ValueError):
            raise InputError(
                f"{self.path} exists, with no record of how it was made; use another output folder"
            ) from None
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self._manifest} was written by a newer spec_jax; upgrade to resume")
        for name, then in stored["settings"].items():
            if (now := self._settings.get(name)) != then:
                raise InputError(
                    f"{self.path} was begun with {name} = {then!r}, and it is now {now!r}; "
                    "change it back, or use another output folder"
                )

    def _parse(self, file: Path, lines: list[bytes]) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{file} is damaged ({error}); delete it to start again") from error


def _write(path: Path, text: str, mode: str) -> None:
    with path.open(mode) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
