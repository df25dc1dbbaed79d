"""The files of a model, in a local folder or in one commit on the Hugging Face hub."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import glob
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from spec_jax.errors import InputError

# A model, an adapter and a tokenizer each have one of these small files.
FIRST_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json")


@dataclasses.dataclass
class Commits:
    """The commits that hub names stand for, so that a stored run can resume on the same ones.

    Attributes:
        known: By "name@revision". A name that is not among them is looked up and added.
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
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> None:
        if not isinstance(name, str | os.PathLike) or not str(name):
            given = repr(name) if name in (None, "") else f"a {type(name).__name__}"
            raise InputError(f"a model is given by its hub name or its folder, not by {given}")
        for part in (revision, subfolder):
            if part is not None and (not isinstance(part, str) or ".." in part.split("/")):
                raise InputError(f"{part!r:.60} is no revision or subfolder")
        self.id = os.fspath(name)
        self._subfolder = f"{subfolder.strip('/')}/" if subfolder else ""
        self._commit: str | None = None  # None for a local folder.
        self._root = Path(self.id).expanduser()
        if self._root.is_file():
            raise InputError(f"{self.name} is a file; give the folder that holds it")
        if isinstance(name, str) and name[0] not in "./~" and not self._root.is_dir():
            self._root = self._snapshot_of(revision or "main")
            self._commit = self._root.name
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
        path, name = self.folder / filename, self._subfolder + filename
        if not path.is_file() and name in self._sizes:
            with self._explaining(filename, self._commit):
                patterns = [glob.escape(name)]
                huggingface_hub.snapshot_download(
                    self.id, revision=self._commit, allow_patterns=patterns
                )
        return path if path.is_file() else None

    def bytes_to_download(self, filename: str) -> int | None:
        """None if there is no such file."""
        is_here = (self.folder / filename).is_file()
        return 0 if is_here else self._sizes.get(self._subfolder + filename)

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

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        """Of the commit's files. With no list of them, what is on this machine is all there is."""
        if self._commit is not None:
            with contextlib.suppress(hub_errors.CachedRepoTreeNotFoundError):
                files = huggingface_hub.get_cached_repo_tree(self.id, revision=self._commit)
                return {file.path: file.size for file in files}
        return {}

    def _snapshot_of(self, revision: str) -> Path:
        """The cache's folder for the commit. This also has the hub list the commit's files."""
        commits, key = _commits.get() or Commits(), f"{self.id}@{revision}"
        download = functools.partial(huggingface_hub.snapshot_download, self.id, tqdm_class=_Hidden)
        patterns = [glob.escape(self._subfolder + name) for name in FIRST_FILES]
        with self._explaining("its files", commits.known.get(key, revision)):
            if commits.prefer_cached and key not in commits.known:
                with contextlib.suppress(hub_errors.LocalEntryNotFoundError):
                    cached = download(revision=revision, allow_patterns=[], local_files_only=True)
                    commits.known[key] = Path(cached).name
            wanted = commits.known.get(key, revision)
            folder = Path(download(revision=wanted, allow_patterns=patterns))
        commits.known[key] = folder.name
        return folder

    @contextlib.contextmanager
    def _explaining(self, what: str, revision: str | None) -> Iterator[None]:
        try:
            yield
        except hub_errors.GatedRepoError as error:
            raise InputError(
                f"{self.id} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise InputError(f"{self.id} has no revision {revision}") from error
        except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) as error:
            raise InputError(
                f"{self.id!r} is neither a folder nor a model on the Hugging Face hub; check "
                "the spelling, or run `hf auth login` if it is private"
            ) from error
        except Exception as error:  # The hub's HTTP client has errors of its own, which vary.
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            raise InputError(
                f"{self.name!r} is not a folder, and {what} could not be fetched from the "
                f"Hugging Face hub ({reason}); check the name and the connection"
            ) from error


class _Hidden(tqdm):
    """No progress bar, since every load asks for the first files and nearly always has them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})
