"""An output folder in a bucket, where a file cannot be appended to, locked or renamed.

The run works in a temporary local copy, and each file that changes there is uploaded whole. A
journal only grows, so its new lines go up as one more file, `<name>.partial.<their hash>`. Each
line has its index, so those files can be joined in any order.
"""

import contextlib
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from spec_jax.data.remote import file_system, reaching, watched
from spec_jax.durable import temporary
from spec_jax.errors import InputError
from spec_jax.jobs.manifest import WORK

UPLOAD_SECONDS = 5.0
JOURNAL, MARKER = ".partial", ".COMPLETED"


class Bucket:
    """Keeps a folder in a bucket like its local copy.

    Args:
        url: The folder in the bucket.
        local: The copy.
        prefixes: How the names of the run's files begin. Other shards share the folder.
    """

    def __init__(self, url: str, local: Path, prefixes: tuple[str, ...]) -> None:
        self.url, self.local, self._prefixes = url.rstrip("/"), local, prefixes
        self._files, self._root = file_system(self.url)
        self._uploaded: dict[Path, tuple[int, int, int]] = {}  # Each file's `_version`.
        self._pieces: dict[Path, list[str]] = {}  # The files that make up each journal.
        self._last_upload = time.monotonic()

    @classmethod
    @contextlib.contextmanager
    def open(cls, url: str, prefixes: tuple[str, ...]) -> Iterator["Bucket"]:
        """With an empty copy. Whatever ends the block, what is in the copy is uploaded."""
        with temporary(Path(tempfile.mkdtemp(prefix="spec_jax-"))) as local:
            bucket = cls(url, local, prefixes)
            try:
                yield bucket
            except InputError as error:
                raise InputError(str(error).replace(str(local), bucket.url)) from None
            finally:
                bucket.upload()

    def download(self) -> None:
        (self.local / WORK).mkdir()
        with reaching(self.url):
            for folder in self.local, self.local / WORK:
                for remote in self._request(self._files.find, self._remote(folder), maxdepth=1):
                    if (name := remote.rpartition("/")[2]).startswith(self._prefixes):
                        self._download(remote, folder / name)
        self._uploaded = {path: _version(path) for path in self._local_files()}

    def upload_if_due(self) -> None:
        if time.monotonic() > self._last_upload + UPLOAD_SECONDS:
            self.upload()

    def upload(self) -> None:
        """In an order that leaves a run which can be resumed, wherever a kill interrupts it."""
        present = self._local_files()
        gone = self._uploaded.keys() - present
        with reaching(self.url):
            for path in (path for path in gone if path.suffix != JOURNAL):
                self._request(self._files.rm_file, self._remote(path))
                del self._uploaded[path]
            # A manifest comes before what it describes, and a marker after what it vouches for.
            for path in sorted(
                present, key=lambda p: (p.parent == self.local, p.suffix == MARKER, p)
            ):
                if self._uploaded.get(path) != (version := _version(path)):
                    self._upload(path)
                    self._uploaded[path] = version
            for path in (path for path in gone if path.suffix == JOURNAL):
                for piece in self._pieces.pop(path, []):
                    self._request(self._files.rm_file, piece)
                del self._uploaded[path]
        self._last_upload = time.monotonic()

    def _download(self, remote: str, path: Path) -> None:
        if (journal := path.with_suffix("")).suffix != JOURNAL:
            self._request(self._files.get_file, remote, str(path))
            return
        content = self._request(self._files.cat_file, remote)
        with journal.open("ab") as file:  # Some stores keep the start of an interrupted upload.
            file.write(content[: content.rfind(b"\n") + 1])
        self._pieces.setdefault(journal, []).append(remote)

    def _upload(self, path: Path) -> None:
        self._request(self._files.makedirs, self._remote(path.parent), exist_ok=True)
        if path.suffix != JOURNAL:
            self._request(self._files.put_file, str(path), self._remote(path))
            return
        with path.open("rb") as file:
            file.seek(self._uploaded.get(path, (0,))[0])
            if lines := file.read():
                piece = f"{self._remote(path)}.{hashlib.sha256(lines).hexdigest()[:16]}"
                self._request(self._files.pipe_file, piece, lines)
                self._pieces.setdefault(path, []).append(piece)

    def _request(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return watched(self._files, self._root, lambda: method(*arguments, **keywords))

    def _local_files(self) -> list[Path]:
        return [p for p in self.local.rglob("*") if p.is_file() and p.suffix != ".lock"]

    def _remote(self, path: Path) -> str:
        return "/".join([self._root, *path.relative_to(self.local).parts])


def _version(path: Path) -> tuple[int, int, int]:
    """Its size first. A file that has been replaced has another inode."""
    status = path.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns
