"""usage: spec-jax transcribe --target=openai/whisper-small [--draft=openai/whisper-tiny] FILE...

Prints each recording's transcript as it comes. A folder stands for all the audio and video files in
it. A recording may be a pipe, and - is standard input.
With --output_dir it writes files for each, and carries on from there when it is run again.
"""

import functools
import sys
from pathlib import Path

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import LOADING, given
from spec_jax.cli.terminal import show
from spec_jax.errors import InputError
from spec_jax.limits import check_batch_size
from spec_jax.loading.options import LoadOptions
from spec_jax.speech.options import NO_SPEAKERS, SUBTITLES, SUFFIXES, CueOptions, SpeechOptions

SPEECH, CUES = common_flags.flags_of(SpeechOptions), common_flags.flags_of(CueOptions)


class _Formats(flags.EnumParser):
    """Takes one format, several with commas between them, or all."""

    def parse(self, argument: str) -> str:
        names = SUFFIXES if argument == "all" else argument.split(",")
        return ",".join(dict.fromkeys(map(super().parse, names)))


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING, "batch_size", "overwrite")
    common_flags.define_each(values, SPEECH | CUES)
    values.set_default("word_timestamps", False)
    flags.DEFINE_string("output_dir", None, "Where the files go. [stdout]", flag_values=values)
    described = f"{', '.join(SUFFIXES)}; several, as in srt,vtt; or all."
    flags.DEFINE(_Formats(list(SUFFIXES)), "output_format", "text", described, values)
    flags.DEFINE_bool("diarize", False, "Not implemented.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    if values.target is None or not words:
        raise InputError("give --target and a recording, as in --target=openai/whisper-small a.mp3")
    if values.diarize:
        raise InputError(NO_SPEAKERS)
    check_batch_size(values.batch_size)
    loading = LoadOptions(**given(values, *LOADING))
    options = SpeechOptions(**given(values, *SPEECH, declared=SpeechOptions))
    cues = CueOptions(**(limits := given(values, *CUES)))
    forms, folder = values.output_format.split(","), values.output_dir
    has_cues = any(form in SUBTITLES for form in forms)
    if limits and not has_cues:
        raise InputError(f"--{min(limits)} is for subtitles; give --output_format=srt or vtt")
    if options.word_timestamps and forms == ["text"]:
        raise InputError("plain text has no place for word times; give --output_format=json")
    if folder is not None and "://" in folder:
        raise InputError(f"--output_dir must be a folder on this machine, not {folder}")
    if folder is None and len(forms) > 1:
        raise InputError("each format needs a file of its own; give --output_dir")

    from spec_jax.jobs.transcribe import find_recordings, transcribe_files
    from spec_jax.jobs.transcript_files import Formats, earlier_run
    from spec_jax.loading.loader import Loader

    recordings = find_recordings(words)
    if folder is None and len(recordings) > 1 and has_cues:
        raise InputError("each recording needs a file of subtitles of its own; give --output_dir")
    output = functools.partial(show, end="") if folder is None else Path(folder).expanduser()
    overwrite, commits = bool(values.overwrite), None
    if isinstance(output, Path):
        commits = earlier_run(output, recordings, overwrite).commits()
    shows_text = folder is None and sys.stdout.isatty() and forms != ["json"]
    work = recordings, Loader.of(loading, commits), options, Formats(forms, cues), output
    if failed := transcribe_files(*work, values.batch_size, overwrite, not shows_text):
        raise InputError(f"{failed} of {len(recordings)} recordings could not be transcribed")
