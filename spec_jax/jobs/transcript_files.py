"""The transcripts in an output folder.

Each has a hidden manifest, with the recording and the settings that it was made from. A recording
whose manifest matches is not transcribed again. Until its files are written, a journal holds its
finished passages.
"""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from spec_jax.durable import fitting, temporary
from spec_jax.errors import InputError, naming
from spec_jax.jobs.identity import TARGET_DIGEST, default_settings, settings_of
from spec_jax.jobs.journal import Journal, discard, stored_run
from spec_jax.jobs.manifest import ChangedRunError, Manifest, ManifestFile, manifest_of
from spec_jax.jobs.resumable import ResumableRun
from spec_jax.jobs.upgrades import RECORDING_DIGEST
from spec_jax.loading.loader import Loader
from spec_jax.speech.formats import Writer
from spec_jax.speech.options import SUBTITLES, SUFFIXES, CueOptions, SpeechOptions
from spec_jax.speech.transcript import Transcript
from spec_jax.speech.vocabulary import Vocabulary

log = logging.getLogger(__name__)

WORD_TIMESTAMPS = "spec_jax.transcribe.word_timestamps"
PASSAGES = ".passages"  # The suffix that a recording's journal is named for.


@dataclasses.dataclass(frozen=True)
class Formats:
    """What is written of each recording."""

    names: Sequence[str]  # Among `SUFFIXES`.
    cues: CueOptions = dataclasses.field(default_factory=CueOptions)

    def needing(self, options: SpeechOptions) -> SpeechOptions:
        """The options to transcribe with. Cues are broken by their words' times."""
        has_cues = any(name in SUBTITLES for name in self.names)
        return dataclasses.replace(options, word_timestamps=options.word_timestamps or has_cues)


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
        formats: Those of each recording.
        loader: The models that make them.
        options: How they are made.
    """

    def __init__(
        self,
        folder: Path,
        recordings: dict[Path, Path],
        formats: Formats,
        loader: Loader,
        options: SpeechOptions,
    ) -> None:
        self._formats, self._options, self._commits = formats, options, loader.commits
        self._settings = _settings(loader, options)
        self._stems, taken = _stems(folder, recordings), set()
        for source in recordings:
            if (path := self._path(source, SUFFIXES[formats.names[0]])) in taken:
                raise InputError(
                    f"two recordings would both be written to {path}; give their folder"
                )
            taken.add(path)

    def missing(self, source: Source) -> list[str]:
        """The formats that it has no file in yet. Refuses a file that is in the way."""
        paths = {form: self._path(source.name, SUFFIXES[form]) for form in self._formats.names}
        present = [form for form, path in paths.items() if path.exists()]
        digest = source.digest() if present else None
        for form in present:
            if self._manifest(source, digest, form).change():
                raise InputError(
                    f"{paths[form]} exists, and was not made from this recording with these "
                    "settings; delete it, choose another --output_dir, or pass --overwrite"
                )
        return [form for form in paths if form not in present]

    def begin(self, run: ResumableRun, source: Source, digest: str | None) -> Journal:
        """The journal of its passages, with those that an interrupted run of the same work left."""
        path = self._path(source.name, PASSAGES)
        words = {WORD_TIMESTAMPS: self._formats.needing(self._options).word_timestamps}
        settings = self._settings | words | {RECORDING_DIGEST: digest}
        try:
            journal = run.begin(path, settings, _defaults())
        except ChangedRunError as error:
            log.warning(
                "Starting %s again, since its unfinished transcript %s", source, error.change
            )
            discard(path)
            journal = run.begin(path, settings, _defaults())
        journal.manifest.confirm({}, self._commits)
        return journal

    def write(self, source: Source, digest: str | None, transcript: Transcript, form: str) -> None:
        """`digest` is that of the bytes that were transcribed."""
        if form == "json" and not self._options.word_timestamps:  # They were only for the cues.
            segments = [dataclasses.replace(each, words=None) for each in transcript.segments]
            transcript = dataclasses.replace(transcript, segments=segments)
        lost = [dataclasses.asdict(stretch) for stretch in transcript.lost]
        text = Writer(form, self._formats.cues).whole(transcript)
        self._manifest(source, digest, form).write_with_output(text, self._commits, lost=lost)

    def _path(self, name: Path, suffix: str) -> Path:
        return fitting(*self._stems[name], suffix)

    def _manifest(self, source: Source, digest: str | None, form: str) -> ManifestFile:
        settings = self._settings | {RECORDING_DIGEST: digest}
        if form != "json":  # It is the only format that shows words.
            del settings[WORD_TIMESTAMPS]
        if form in SUBTITLES:
            settings |= settings_of(transcribe=self._formats.cues)
        return ManifestFile(self._path(source.name, SUFFIXES[form]), settings, _defaults())


def earlier_run(folder: Path, recordings: dict[Path, Path], overwrite: bool) -> Manifest:
    """The manifest of the run that this one carries on, for its hub commits and its draft.

    Args:
        folder: Where the transcripts go.
        recordings: Each one's path, with its name within the folder.
        overwrite: The finished transcripts will be replaced, so only unfinished ones count.
    """
    stems = _stems(folder, recordings).values()
    for stem in stems:
        if (unfinished := stored_run(fitting(*stem, PASSAGES))).settings:
            return unfinished
    for stem, suffix in () if overwrite else itertools.product(stems, SUFFIXES.values()):
        if (path := fitting(*stem, suffix)).exists() and manifest_of(path).exists():
            return Manifest.read(manifest_of(path))
    return Manifest()


def _stems(folder: Path, recordings: dict[Path, Path]) -> dict[Path, tuple[Path, str]]:
    """Each recording's folder, and its files' stem. a.wav and a.mp3 keep their suffixes."""
    uses = collections.Counter(name.with_suffix("") for name in recordings.values())
    return {
        source: (folder / name.parent, name.stem if uses[name.with_suffix("")] == 1 else name.name)
        for source, name in recordings.items()
    }


def _defaults() -> dict[str, Any]:
    own = settings_of(transcribe=SpeechOptions()) | settings_of(transcribe=CueOptions())
    return default_settings() | own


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
