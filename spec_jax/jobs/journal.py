"""An output file that grows a record at a time, survives a kill, and remembers how it was made.

Work in progress lives in the output folder's `.spec_jax`: `<name>.json` holds the format's version
and the run's settings, and `<name>.partial` the records so far, which become `<name>` at the end.
"""

import json
import os
from pathlib import Path
from typing import Any, Self

from spec_jax.durable import claim
from spec_jax.errors import InputError

FORMAT_VERSION = 1


class Journal:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        manifest = path.parent / ".spec_jax" / f"{path.name}.json"
        self._partial = manifest.with_suffix(".partial")
        self._claim = claim(path, manifest, FORMAT_VERSION, settings, self._begun)

    def __enter__(self) -> Self:
        self._claim.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.__exit__(None, None, None)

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
        with self._partial.open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        if not self.path.exists():
            self._partial.replace(self.path)

    def _begun(self) -> bool:
        return self.path.exists() or (self._partial.exists() and self._partial.stat().st_size > 0)

    def _parse(self, file: Path, lines: list[bytes]) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{file} is damaged ({error}); delete it to start again") from error
