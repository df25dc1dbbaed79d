"""The transcripts in an output folder.

Each has a hidden manifest, with the recording and the settings that it was made from. A recording
whose manifest matches is not transcribed again.
"""

import collections
import contextlib
import dataclasses
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spec_jax.durable import fitting, temporary
from spec_jax.errors import InputError, naming
from spec_jax.jobs.identity import TARGET_DIGEST, default_settings, settings_of
from spec_jax.jobs.manifest import ManifestFile
from spec_jax.jobs.upgrades import RECORDING_DIGEST
from spec_jax.loading.loader import Loader
from spec_jax.speech.options import SUFFIXES, SpeechOptions
from spec_jax.speech.transcript import Transcript
from spec_jax.speech.vocabulary import Vocabulary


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
        folder: Where they go.
        recordings: Each one's path, with its name within the folder.
        form: One of `SUFFIXES`.
        loader: The models that make them.
        options: How they are made.
    """

    def __init__(
        self,
        folder: Path,
        recordings: dict[Path, Path],
        form: str,
        loader: Loader,
        options: SpeechOptions,
    ) -> None:
        self._form, self._settings, self._commits = form, _settings(loader, options), loader.commits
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
        if self._manifest(source, source.digest()).change():
            raise InputError(
                f"{path} exists, and was not made from this recording with these settings; delete "
                "it, choose another --output_dir, or pass --overwrite"
            )
        return True

    def write(self, source: Source, digest: str | None, transcript: Transcript) -> None:
        """`digest` is that of the bytes that were transcribed."""
        lost = [dataclasses.asdict(stretch) for stretch in transcript.lost]
        text = transcript.written_as(self._form)
        self._manifest(source, digest).write_with_output(text, self._commits, lost=lost)

    def _manifest(self, source: Source, digest: str | None) -> ManifestFile:
        settings = self._settings | {RECORDING_DIGEST: digest}
        defaults = default_settings() | settings_of(transcribe=SpeechOptions())
        return ManifestFile(self._paths[source.name], settings, defaults)


def _settings(loader: Loader, options: SpeechOptions) -> dict[str, Any]:
    """All that a transcript depends on, apart from its recording."""
    # The default task reads "transcribe" even where it stands for the checkpoint's own.
    task = Vocabulary(loader.encoder, loader.target.presets).with_saved(options).task
    settings = settings_of(transcribe=dataclasses.replace(options, task=task))
    settings |= {"dtype": str(loader.options.dtype)}
    settings |= {TARGET_DIGEST: loader.target.digest(), "draft": None}
    if not loader.verifier.coupled:  # Otherwise a run may be carried on with another draft.
        settings |= settings_of(load=loader.options) | {"draft": str(loader.options.draft)}
    return settings
