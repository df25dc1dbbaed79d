"""One commit of a repository on the Hugging Face hub, and its folder in the hub's cache.

Files are asked for one by one, as transformers asks for them, since a mirror need not list them.
"""

import contextlib
import functools
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors

from spec_jax.checkpoints import network
from spec_jax.durable import replace_text
from spec_jax.errors import InputError

# A model, an adapter and a tokenizer each have one of these small files.
FIRST_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
WEIGHTS = ("*.safetensors", "*.msgpack")
CACHED_SECONDS = 3.0  # The wait for the hub where the cache can do without it.
SMALL_BYTES = 100_000
RETRY_SECONDS = (1, 2, 4)


class _Answer(NamedTuple):
    """What the hub says of a file."""

    commit: str | None  # A mirror may not say, if there is no such file.
    size: int | None  # None if there is no such file.


class Snapshot:
    """The files of one commit. A file that is absent is told apart from a hub that fails.

    Args:
        name: The repository.
        revision: A branch, tag or commit.
        subfolder: Where the model lies, with a final slash, or "".
        main_files: Patterns for the files that are fetched last. With one of them in the cache,
            the hub is given little time, and the cache stands in for it if it fails.
        commit: What `revision` is known to stand for.
        prefer_cached: Take the cached commit, if there is one, and do not ask for a newer.
    """

    def __init__(
        self,
        name: str,
        revision: str,
        subfolder: str,
        main_files: Sequence[str],
        commit: str | None,
        prefer_cached: bool,
    ) -> None:
        self._name, self._revision = name, revision
        self._subfolder, self._main_files = subfolder, main_files
        folder_name = f"models/{name}".replace("/", "--")
        self._cache = Path(constants.HF_HUB_CACHE, folder_name).expanduser()
        self._ref = self._cache / "refs" / revision
        self._found: dict[str, tuple[str, int] | None] = {}  # See `_locate`.
        self._has_downloaded = False
        self.failure: Exception | None = None  # Once it is set, the hub is not asked again.
        self._is_newest = False  # The hub has just named the commit.
        self.commit = commit or self._resolve(prefer_cached)
        self._update_ref()

    @property
    def folder(self) -> Path:
        return self._folder_of(self.commit)

    def size(self, file: str) -> int | None:
        """Of a file that is not in `folder`. None if the commit has no such file."""
        found = self._locate(file)
        return found and found[1]

    def download(self, file: str) -> None:
        """Fetches a file into `folder`, if the commit has it."""
        if found := self._locate(file):
            self._has_downloaded = True
            revision, size = found
            fetch = functools.partial(
                huggingface_hub.hf_hub_download, self._name, file, revision=revision
            )
            with self._explaining(file):
                if size <= SMALL_BYTES:
                    network.answer(network.in_background(fetch))
                else:  # It may rightly take hours, so only the client's own timeouts apply.
                    fetch()
                if not (self.folder / file).is_file():
                    raise FileNotFoundError(f"{self._revision} has moved to another commit")
            self._update_ref()

    def check_reached(self, what: str) -> None:
        """Raises the failure for which only cached files were seen, if there was one."""
        if self.failure is not None:
            with self._explaining(what):
                raise self.failure

    def _resolve(self, prefer_cached: bool) -> str:
        """The revision's newest commit or, if the hub does not tell, its cached one."""
        cached = self._cached_commit()
        if cached and (prefer_cached or cached == self._revision):
            return cached
        is_whole = cached is not None and self._is_whole(cached, self._main_files)
        with self._explaining("its files"):
            try:
                for file in FIRST_FILES:
                    if commit := self._ask(self._subfolder + file, self._revision, is_whole).commit:
                        self._is_newest = True
                        return commit
                raise InputError(self._unknown())
            except Exception as error:
                if cached is None:
                    raise
                self.failure = error
                return cached

    def _locate(self, file: str) -> tuple[str, int] | None:
        """The revision under which the hub serves the commit's file, and the file's size."""
        if Path(file).is_absolute() or ".." in Path(file).parts:  # An index may list any name.
            return None
        absent = self._cache / ".no_exist" / self.commit / file  # transformers keeps these too.
        if file not in self._found and self.failure is None and not absent.exists():
            is_whole = self._is_whole(self.commit, self._main_files) and not self._has_downloaded
            with self._explaining(file):
                try:
                    self._found[file] = self._ask_for_commit(file, is_whole, absent)
                except Exception as error:
                    if not is_whole:
                        raise
                    self.failure = error
        if self.failure is not None and (self._found.get(file) or file in self._listed):
            self.check_reached(file)
        return self._found.get(file)

    def _ask_for_commit(self, file: str, briefly: bool, absent: Path) -> tuple[str, int] | None:
        """Asks by the commit and then by the branch, since some mirrors know only branches."""
        is_known = True
        for revision in dict.fromkeys([self.commit, self._revision]):
            try:
                commit, size = self._ask(file, revision, briefly)
            except errors.RevisionNotFoundError:
                if revision == self._revision:
                    raise
                is_known = False
                continue
            if not is_known and commit not in (None, self.commit):
                raise InputError(f"{self._name} no longer has the commit {self.commit}")
            if commit == self.commit and size is not None:
                return revision, size
            if commit == self.commit:
                with contextlib.suppress(OSError):  # The cache may be read-only.
                    absent.parent.mkdir(parents=True, exist_ok=True)
                    absent.touch()
                break
        return None

    def _ask(self, file: str, revision: str, briefly: bool) -> _Answer:
        seconds = CACHED_SECONDS if briefly else network.ANSWER_SECONDS
        if not briefly and any(map(Path(file).match, WEIGHTS)):
            # A caching mirror answers only once it has the file, and its users raise this for it.
            seconds = max(seconds, constants.HF_HUB_ETAG_TIMEOUT)
        url = huggingface_hub.hf_hub_url(self._name, file, revision=revision)

        def ask(waits: Sequence[float]) -> _Answer:
            try:
                return _head(url, seconds)
            except Exception as error:
                if not waits or not _may_pass(error):
                    raise
            time.sleep(waits[0])
            return ask(waits[1:])

        asking = network.in_background(lambda: ask(() if briefly else RETRY_SECONDS))
        found: _Answer = network.answer(asking, seconds)
        return found

    def _folder_of(self, commit: str) -> Path:
        return self._cache / "snapshots" / commit

    def _cached_commit(self) -> str | None:
        commit = self._ref.read_text().strip() if self._ref.is_file() else self._revision
        return commit if commit and self._folder_of(commit).is_dir() else None

    def _is_whole(self, commit: str, patterns: Sequence[str] = WEIGHTS) -> bool:
        """Whether the cache has such a file of the commit, with all its shards."""
        folder = self._folder_of(commit) / self._subfolder
        names = [path.name for each in patterns for path in folder.glob(each)]
        shards = (re.search(r"-of-(\d+)\.", name) for name in names)
        return any(match is None or int(match[1]) <= len(names) for match in shards)

    def _update_ref(self) -> None:
        """Notes the commit for offline use. A whole model is not given up for part of a newer."""
        cached = self._cached_commit()
        if not self._is_newest or self.commit in (cached, self._revision):
            return
        if cached is None or self._is_whole(self.commit) or not self._is_whole(cached):
            with contextlib.suppress(OSError):
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                replace_text(self._ref, self.commit)

    @functools.cached_property
    def _listed(self) -> set[str]:
        """The commit's files, if another program has left a list of them in the cache."""
        try:
            files = huggingface_hub.get_cached_repo_tree(self._name, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            return set()
        return {file.path for file in files}

    def _unknown(self) -> str:
        return (
            f"{self._place!r} is neither a folder nor a model on the Hugging Face hub; check the "
            "spelling, or run `hf auth login` if it is private"
        )

    @property
    def _place(self) -> str:
        return f"{self._name}/{self._subfolder}".rstrip("/")

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self._name} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self._name} has no revision {self._revision}") from error
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise InputError(self._unknown()) from error
        except Exception as error:  # The hub's HTTP client has errors of its own, which vary.
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            raise InputError(
                f"{self._place!r} is not a folder, and {what} could not be fetched from the hub at "
                f"{constants.ENDPOINT} ({reason}); check the name and the connection"
            ) from error


def _head(url: str, seconds: float) -> _Answer:
    try:
        found = huggingface_hub.get_hf_file_metadata(url, timeout=seconds + 1)
    except errors.HfHubHTTPError as error:
        names_more = isinstance(
            error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
        )
        if names_more or error.response.status_code != 404:
            raise
        return _Answer(_checked(error.response.headers.get("X-Repo-Commit")), None)
    if not found.commit_hash:
        raise errors.FileMetadataError("the answer is not a hub's, and may be a proxy's web page")
    return _Answer(_checked(found.commit_hash), found.size or 0)


def _checked(commit: str | None) -> str | None:
    """It will name a folder."""
    if commit and not re.fullmatch(r"[\w-]+", commit):
        raise errors.FileMetadataError(f"{commit!r:.60} is no commit")
    return commit


def _may_pass(error: Exception) -> bool:
    """Whether the same request could succeed a moment later."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return not isinstance(error, errors.OfflineModeIsEnabled | errors.FileMetadataError)
