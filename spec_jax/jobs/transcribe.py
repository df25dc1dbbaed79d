"""What `spec-jax transcribe` does with its files.

In an output folder, each transcript has a hidden record of the recording and the settings that it
was made from. A file whose record matches is not transcribed again.
"""

import collections
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from spec_jax.durable import read_versioned, replace_text
from spec_jax.errors import InputError
from spec_jax.jobs.identity import TARGET_DIGEST, settings_of
from spec_jax.loading.loader import Loader
from spec_jax.progress import progress_bar
from spec_jax.runtime.windows import in_order
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.options import SUFFIXES, SpeechOptions
from spec_jax.speech.vocabulary import Vocabulary

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MEDIA = {
    *(".wav", ".w64", ".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".aac", ".m4a", ".m4b"),
    *(".ogg", ".oga", ".opus", ".amr", ".wma", ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".mka"),
    *(".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mpga", ".ts", ".mts"),
}


def find_recordings(names: Sequence[str]) -> dict[Path, Path]:
    """Each file, with its name within an output folder. A folder stands for all its recordings."""
    found: dict[Path, Path] = {}
    for path in (Path(name).expanduser() for name in names):
        if not path.is_dir():
            found[path] = Path(path.name)
            continue
        inside = sorted(each.relative_to(path) for each in path.rglob("*") if each.is_file())
        visible = [own for own in inside if not any(part[0] == "." for part in own.parts)]
        if not (media := [own for own in visible if own.suffix.lower() in MEDIA]):
            raise InputError(f"{path} has no audio or video files")
        if others := [
            own for own in visible if own.suffix.lower() not in {*MEDIA, *SUFFIXES.values()}
        ]:
            log.warning(
                "Passing over %d file(s) that are no media, such as %s", len(others), others[0]
            )
        found |= {path / own: own for own in media}
    return found


class Outputs:
    """The transcripts' files in a folder.

    Args:
        folder: It is made if need be.
        recordings: From `find_recordings`.
        form: One of `SUFFIXES`.
        settings: All that a transcript depends on, apart from its recording.
    """

    def __init__(
        self, folder: Path, recordings: dict[Path, Path], form: str, settings: dict[str, Any]
    ) -> None:
        self._settings, self._paths = json.loads(json.dumps(settings)), dict[Path, Path]()
        stems = collections.Counter(name.with_suffix("") for name in recordings.values())
        taken = set()
        for source, name in recordings.items():
            stem = name.with_suffix("")  # a.wav and a.mp3 keep their suffixes.
            path = folder / f"{stem if stems[stem] == 1 else name}{SUFFIXES[form]}"
            if path in taken:
                raise InputError(
                    f"two recordings would both be written to {path}; give their folder"
                )
            self._paths[source] = path
            taken.add(path)

    def is_done(self, source: Path, overwrite: bool) -> bool:
        path = self._paths[source]
        if not path.exists():
            return False
        record = self._record_path(path)
        if record.exists() and read_versioned(record, FORMAT_VERSION) == self._record(source):
            return not overwrite
        if not overwrite:
            raise InputError(
                f"{path} exists, and was not made from this recording with these settings; choose "
                "another --output_dir, or pass --overwrite"
            )
        return False

    def write(self, source: Path, content: str) -> None:
        """In this order, a record never stands beside a file that it is not true of."""
        path, record = self._paths[source], self._record_path(self._paths[source])
        record.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        replace_text(record, json.dumps(self._record(source), indent=2))
        replace_text(path, content)

    def _record(self, source: Path) -> dict[str, Any]:
        with source.open("rb") as file:
            recording = hashlib.file_digest(file, "sha256").hexdigest()
        return {
            "format_version": FORMAT_VERSION,
            "recording": recording,
            "settings": self._settings,
        }

    def _record_path(self, path: Path) -> Path:
        return path.parent / ".spec_jax" / f"{path.name}.json"


def transcribe_files(
    recordings: dict[Path, Path],
    loader: Loader,
    options: SpeechOptions,
    form: str,
    output: Path | Callable[[str], None],
    batch_size: int | None = None,
    overwrite: bool = False,
) -> int:
    """Returns how many recordings could not be read.

    Args:
        recordings: From `find_recordings`.
        loader: The models.
        options: How to transcribe.
        form: One of `SUFFIXES`.
        output: A folder, or a function that takes each transcript in the recordings' order.
        batch_size: As for `transcribe`.
        overwrite: Replace the files in that folder.
    """
    Vocabulary(loader.encoder, loader.target.presets).check(options)
    sources, outputs = list(recordings), None
    if isinstance(output, Path):
        settings = settings_of(transcribe=options) | {"dtype": str(loader.options.dtype)}
        settings |= {TARGET_DIGEST: loader.target.digest()}
        if not loader.verifier.coupled:  # Otherwise a run may be carried on with another draft.
            settings |= settings_of(load=loader.options) | {"draft": str(loader.options.draft)}
        outputs = Outputs(output, recordings, form, settings)
        sources = [source for source in sources if not outputs.is_done(source, overwrite)]
        output.mkdir(parents=True, exist_ok=True)
    if done := len(recordings) - len(sources):
        log.info("%d of %d recordings are already transcribed", done, len(recordings))
    if not sources:
        return 0
    decoder, failures = loader.load(), 0
    assert isinstance(decoder, SpeechDecoder)
    shown = "{l_bar}{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
    with progress_bar(total=0, bar_format=shown) as bar:

        def show(seconds_done: float, seconds_total: float) -> None:
            bar.total = seconds_total
            bar.update(seconds_done - bar.n)

        finished = decoder.transcripts(sources, options, None, batch_size, show)
        for index, transcript in finished if outputs else enumerate(in_order(finished)):
            if transcript.error:
                log.error("%s", transcript.error)
                failures += 1
            if callable(output):
                output(transcript.written_as(form))
            elif outputs and not transcript.error:
                outputs.write(sources[index], transcript.written_as(form))
    return failures
