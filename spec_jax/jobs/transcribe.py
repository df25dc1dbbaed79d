"""What `spec-jax transcribe` does with its files."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from spec_jax.errors import InputError
from spec_jax.jobs.job import Job
from spec_jax.jobs.resumable import ResumableRun
from spec_jax.jobs.transcript_files import Source, TranscriptFiles
from spec_jax.loading.loader import Loader
from spec_jax.progress import minutes_of_sound
from spec_jax.runtime.windows import in_order
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.options import SUFFIXES, SpeechOptions
from spec_jax.speech.transcript import Transcript
from spec_jax.speech.vocabulary import Vocabulary

log = logging.getLogger(__name__)

TRIES = 2  # At a recording that changes while it is transcribed.
MEDIA = {
    *(".wav", ".w64", ".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".aac", ".m4a", ".m4b"),
    *(".ogg", ".oga", ".opus", ".amr", ".wma", ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".mka"),
    *(".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mpga", ".ts", ".mts"),
}

Numbered = Iterator[tuple[int, Transcript]]  # Each with its recording's index.


def find_recordings(names: Sequence[str]) -> dict[Path, Path]:
    """Each file, with its name within an output folder.

    A folder stands for all its recordings, and "-" for standard input.
    """
    found: dict[Path, Path] = {}
    for path in (Path("/dev/stdin" if name == "-" else name).expanduser() for name in names):
        if not os.path.isdir(path):
            found[path] = Path(path.name)
            continue
        media, others = [], []
        for each in _files_in(path):
            # Nothing may ever be written to a pipe that happens to lie here.
            if each.suffix.lower() in MEDIA and not each.is_fifo():
                media.append(each)
            elif each.suffix.lower() not in SUFFIXES.values():
                others.append(each.relative_to(path))
        if not media:
            raise InputError(f"{path} has no audio or video files")
        if others:
            log.warning(
                "Passing over %d file(s) that are no media, such as %s", len(others), others[0]
            )
        found |= {each: each.relative_to(path) for each in media}
    return found


def _files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All that are not hidden, in order. Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) in above:
        return
    try:
        visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        log.warning("Passing over %s, which cannot be read: %s", folder, error.strerror)
        return
    for path in visible:
        yield from _files_in(path, above | {real}) if os.path.isdir(path) else [path]


def transcribe_files(
    recordings: dict[Path, Path],
    loader: Loader,
    options: SpeechOptions,
    form: str,
    output: Path | Callable[[str], None],
    batch_size: int | None = None,
    overwrite: bool = False,
) -> int:
    """Returns how many recordings could not be transcribed.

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
    failures = 0
    with ResumableRun(loader) as run:
        transcribe = functools.partial(_transcripts, run, options, batch_size)
        if callable(output):
            for transcript in in_order(transcribe(list(recordings))):
                failures += bool(transcript.error)
                output(transcript.written_as(form))
        else:
            files = TranscriptFiles(output, recordings, form, loader, options)
            run.lock_folder(output)
            failures = _into_folder(list(recordings), files, transcribe, overwrite)
    run.end()
    return failures


def _transcripts(
    job: Job, options: SpeechOptions, batch_size: int | None, sources: Sequence[Path | Source]
) -> Numbered:
    decoder = job.decoder
    assert isinstance(decoder, SpeechDecoder)
    with minutes_of_sound() as show:
        for index, transcript in decoder.transcripts(sources, options, None, batch_size, show):
            if transcript.error:
                log.error("%s", transcript.error)
            job.stats += transcript.stats
            yield index, transcript


def _into_folder(
    paths: Sequence[Path],
    files: TranscriptFiles,
    transcribe: Callable[[Sequence[Source]], Numbered],
    overwrite: bool,
) -> int:
    """Returns how many recordings are left without a new transcript."""

    def is_wanted(source: Source) -> bool:
        return overwrite or not files.is_done(source)

    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(Source.open(path)) for path in paths]
        sources, failures = list(filter(is_wanted, sources)), 0
        if done := len(paths) - len(sources):
            log.info("%d of %d recordings are already transcribed", done, len(paths))
        for tries_left in reversed(range(TRIES)):
            versions, changed = [source.version() for source in sources], []
            for index, transcript in transcribe(sources) if sources else ():
                source = sources[index]
                digest = None if transcript.error else source.digest()
                if source.version() != versions[index]:
                    then = "doing it again" if tries_left else "run again once it is complete"
                    log.warning("%s changed while it was being transcribed; %s", source, then)
                    changed.append(source)
                elif transcript.error:
                    failures += 1
                elif is_wanted(source):  # Someone may have put a file there meanwhile.
                    files.write(source, digest, transcript)
            sources = changed
    return failures + len(sources)
