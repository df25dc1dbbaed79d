"""The files of a model, in a local folder or in one commit on the Hugging Face hub."""

import contextlib
import contextvars
import copy
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from spec_jax.checkpoints.hub import WEIGHTS, Snapshot
from spec_jax.errors import InputError


@dataclasses.dataclass
class Commits:
    """The commits that hub names stand for, so that a stored run can resume on the same ones.

    Attributes:
        known: By "name@revision". A name that is not among them is looked up and added.
            What `draft="auto"` stood for is kept here too, for the same reason.
        prefer_cached: Look a name up in the cache before asking the hub for its newest commit.
    """

    known: dict[str, str] = dataclasses.field(default_factory=dict)
    prefer_cached: bool = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Applies them to every `Repository` that is made within the block."""
        token = _commits.set(self)
        try:
            yield
        finally:
            _commits.reset(token)


_commits = contextvars.ContextVar[Commits | None]("commits", default=None)


class Repository:
    """A branch stands for its newest commit or, if the hub cannot be reached, for the cached one.

    Args:
        name: A hub name or a folder.
        revision: A branch, tag or commit on the hub.
        subfolder: Where the model lies within either.
        main_files: Patterns for the files that the caller is after. With one of them in the
            cache, the hub is given only a few seconds.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str | None = None,
        main_files: Sequence[str] = WEIGHTS,
    ) -> None:
        if not isinstance(name, str | os.PathLike) or not str(name):
            given = repr(name) if name in (None, "") else f"a {type(name).__name__}"
            raise InputError(f"a model is given by its hub name or its folder, not by {given}")
        for part in (revision, subfolder):
            if part is not None and (not isinstance(part, str) or ".." in part.split("/")):
                raise InputError(f"{part!r:.60} is no revision or subfolder")
        if revision and revision.startswith("/"):
            raise InputError(f"{revision!r:.60} is no revision")
        self.id = os.fspath(name)
        self._subfolder = f"{subfolder.strip('/')}/" if subfolder else ""
        self._snapshot: Snapshot | None = None  # None for a local folder.
        self._root = Path(self.id).expanduser()
        if self._root.is_file():
            raise InputError(f"{self.name} is a file; give the folder that holds it")
        if isinstance(name, str) and name[0] not in "./~" and not self._root.is_dir():
            self._snapshot = self._open_snapshot(revision or "main", main_files)
            self._root = self._snapshot.folder
        elif not self.folder.is_dir():
            raise InputError(f"the folder {self.name} does not exist")
        elif revision is not None:
            raise InputError(f"{self.name} is a folder, which has no revisions; leave that out")

    @property
    def name(self) -> str:
        return f"{self.id}/{self._subfolder[:-1]}" if self._subfolder else self.id

    @property
    def folder(self) -> Path:
        """Where its files are, or will be once they are downloaded."""
        return self._root / self._subfolder

    def find(self, filename: str) -> Path | None:
        """The file's local path, downloading it if need be, or None if there is no such file."""
        path = self.folder / filename
        if self._snapshot and not path.is_file():
            self._snapshot.download(self._subfolder + filename)
        return path if path.is_file() else None

    def bytes_to_download(self, filename: str) -> int | None:
        """None if there is no such file."""
        if (self.folder / filename).is_file():
            return 0
        return self._snapshot.size(self._subfolder + filename) if self._snapshot else None

    def check_reached(self, what: str) -> None:
        """Call it before saying that `what` is missing. It raises if the hub could not be asked."""
        if self._snapshot:
            self._snapshot.check_reached(what)

    def root(self) -> "Repository":
        """The same commit, without the subfolder."""
        whole = copy.copy(self)
        whole._subfolder = ""
        return whole

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, OSError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} should hold a JSON object")
        return content

    def _open_snapshot(self, revision: str, main_files: Sequence[str]) -> Snapshot:
        commits, key = _commits.get() or Commits(), f"{self.id}@{revision}"
        known = commits.known.get(key)
        snapshot = Snapshot(
            self.id, revision, self._subfolder, main_files, known, commits.prefer_cached
        )
        commits.known[key] = snapshot.commit
        # A draft or a tokenizer need not wait for the same silent hub again.
        commits.prefer_cached |= isinstance(snapshot.failure, TimeoutError)
        return snapshot
