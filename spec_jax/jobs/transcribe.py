"""What `spec-jax transcribe` does with its files."""

import collections
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from spec_jax.errors import InputError
from spec_jax.jobs.job import Job
from spec_jax.jobs.journal import Journal, discard
from spec_jax.jobs.resumable import ResumableRun
from spec_jax.jobs.transcript_files import Formats, Source, TranscriptFiles
from spec_jax.loading.loader import Loader
from spec_jax.progress import minutes_of_sound
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.formats import Writer
from spec_jax.speech.options import SUFFIXES, SpeechOptions
from spec_jax.speech.transcript import Passage, Transcript
from spec_jax.speech.vocabulary import Vocabulary

log = logging.getLogger(__name__)

TRIES = 2  # At a recording that changes while it is transcribed.
MEDIA = {
    *(".wav", ".w64", ".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".aac", ".m4a", ".m4b"),
    *(".ogg", ".oga", ".opus", ".amr", ".wma", ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".mka"),
    *(".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mpga", ".ts", ".mts"),
}

Parts = Iterator[tuple[int, Passage | Transcript]]  # Each with its recording's index.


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
    formats: Formats,
    output: Path | Callable[[str], None],
    batch_size: int | None = None,
    overwrite: bool = False,
    shows_progress: bool = True,
) -> int:
    """Returns how many recordings could not be transcribed.

    Args:
        recordings: From `find_recordings`.
        loader: The models.
        options: How to transcribe.
        formats: What to write. Only a folder takes more than one.
        output: A folder, or a function that takes the text as it comes, in the recordings' order.
        batch_size: As for `transcribe`.
        overwrite: Replace the files in that folder.
        shows_progress: Show a bar. It would write over text that goes to the same terminal.
    """
    Vocabulary(loader.encoder, loader.target.presets).check(options)
    with ResumableRun(loader) as run:
        settings = formats.needing(options), batch_size, shows_progress
        transcribe = functools.partial(_parts, run, *settings)
        if callable(output):
            failures = _print(transcribe(list(recordings)), formats, output)
        else:
            files = TranscriptFiles(output, recordings, formats, loader, options)
            run.lock_folder(output)
            every = formats.names if overwrite else None
            failures = _into_folder(list(recordings), run, files, transcribe, every)
    run.end()
    return failures


def _parts(
    job: Job,
    options: SpeechOptions,
    batch_size: int | None,
    shows_progress: bool,
    sources: Sequence[Path | Source],
    stored: Callable[[int], Iterable[Passage]] = lambda index: (),
) -> Parts:
    decoder: object = job.decoder
    assert isinstance(decoder, SpeechDecoder)
    with minutes_of_sound() if shows_progress else contextlib.nullcontext() as show:
        for index, part in decoder.transcripts(sources, options, None, batch_size, show, stored):
            if isinstance(part, Transcript):
                job.stats += part.stats
                if part.error:
                    log.error("%s", part.error)
            yield index, part


def _print(parts: Parts, formats: Formats, output: Callable[[str], None]) -> int:
    """A recording's text waits for those before it. Returns how many failed."""
    waiting = collections.defaultdict[int, list[Passage | Transcript]](list)
    turn, failures, writer = 0, 0, Writer(formats.names[0], formats.cues)
    for index, part in parts:
        waiting[index].append(part)
        while waiting[turn]:
            if isinstance(part := waiting[turn].pop(0), Passage):
                output(writer.add(part.segments))
            else:
                output(writer.finish(part))
                turn, failures = turn + 1, failures + bool(part.error)
                writer = Writer(formats.names[0], formats.cues)
    return failures


def _into_folder(
    paths: Sequence[Path],
    run: ResumableRun,
    files: TranscriptFiles,
    transcribe: Callable[..., Parts],
    overwritten: Sequence[str] | None,
) -> int:
    """Returns how many recordings are left without a new transcript."""
    begun: dict[int, tuple[object, str | None, Journal]] = {}  # With each one's version and digest.

    def wanted(source: Source) -> Sequence[str]:
        return overwritten or files.missing(source)

    def stored(index: int) -> Iterable[Passage]:
        version, digest = sources[index].version(), sources[index].digest()
        journal = files.begin(run, sources[index], digest)
        begun[index] = version, digest, journal
        if len(journal):
            log.info("Carrying on with %s from where it was stopped", sources[index])
        return [Passage.from_dict(record) for record in journal.records()]

    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(Source.open(path)) for path in paths]
        sources, failures = list(filter(wanted, sources)), 0
        if done := len(paths) - len(sources):
            log.info("%d of %d recordings are already transcribed", done, len(paths))
        for tries_left in reversed(range(TRIES)):
            changed = []
            for index, part in transcribe(sources, stored) if sources else ():
                source, (version, digest, journal) = sources[index], begun[index]
                if isinstance(part, Passage):
                    list(journal.store([(journal.end, dataclasses.asdict(part))]))
                    continue
                if source.version() != version:
                    then = "doing it again" if tries_left else "run again once it is complete"
                    log.warning("%s changed while it was being transcribed; %s", source, then)
                    changed.append(source)
                elif part.error:
                    failures += 1
                    if len(journal):  # It may be readable again later.
                        continue
                else:
                    for form in wanted(source):  # Someone may have put a file there meanwhile.
                        files.write(source, digest, part, form)
                discard(journal.path)
                journal.manifest.path.unlink()
            sources = changed
    return failures + len(sources)
