"""What `spec-jax transcribe` does with its files."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from spec_jax.errors import InputError
from spec_jax.jobs.identity import TARGET_DIGEST, settings_of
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
    decoder, failures = None, 0

    def transcripts(sources: Sequence[object]) -> Iterator[tuple[int, Transcript]]:
        nonlocal decoder
        decoder = decoder or loader.load()
        assert isinstance(decoder, SpeechDecoder)
        with minutes_of_sound() as show:
            yield from decoder.transcripts(sources, options, None, batch_size, show)

    if callable(output):
        for transcript in in_order(transcripts(list(recordings))):
            if transcript.error:
                log.error("%s", transcript.error)
                failures += 1
            output(transcript.written_as(form))
        return failures
    settings = settings_of(transcribe=options) | {"dtype": str(loader.options.dtype)}
    settings |= {TARGET_DIGEST: loader.target.digest()}
    if not loader.verifier.coupled:  # Otherwise a run may be carried on with another draft.
        settings |= settings_of(load=loader.options) | {"draft": str(loader.options.draft)}
    files = TranscriptFiles(output, recordings, form, settings)
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(Source.open(path)) for path in recordings]
        sources = [source for source in sources if overwrite or not files.is_done(source)]
        output.mkdir(parents=True, exist_ok=True)
        if done := len(recordings) - len(sources):
            log.info("%d of %d recordings are already transcribed", done, len(recordings))
        for tries_left in reversed(range(TRIES)):
            versions, changed = [source.version() for source in sources], []
            for index, transcript in transcripts(sources) if sources else ():
                source = sources[index]
                digest = None if transcript.error else source.digest()
                if source.version() != versions[index]:
                    then = "doing it again" if tries_left else "run again once it is complete"
                    log.warning("%s changed while it was being transcribed; %s", source, then)
                    changed.append(source)
                elif transcript.error:
                    log.error("%s", transcript.error)
                    failures += 1
                else:
                    files.write(source, digest, transcript)
            sources = changed
    return failures + len(sources)
