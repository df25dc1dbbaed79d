"""usage: spec-jax transcribe --target=openai/whisper-small [--draft=openai/whisper-tiny] FILE...

Prints each recording's transcript. A folder stands for all the audio and video files in it.
A recording may be a pipe, and - is standard input.
With --output_dir it writes a file for each, and carries on from there when it is run again.
"""

import functools
from pathlib import Path

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import LOADING, given
from spec_jax.cli.terminal import show
from spec_jax.errors import InputError
from spec_jax.limits import check_batch_size
from spec_jax.loading.options import LoadOptions
from spec_jax.speech.options import NO_SPEAKERS, NO_WORD_TIMES, SUFFIXES, SpeechOptions

SPEECH = common_flags.flags_of(SpeechOptions)
REFUSED = {"word_timestamps": NO_WORD_TIMES, "diarize": NO_SPEAKERS}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING, "batch_size", "overwrite")
    common_flags.define_each(values, SPEECH)
    flags.DEFINE_string("output_dir", None, "Where the files go. [stdout]", flag_values=values)
    formats = list(SUFFIXES)
    flags.DEFINE_enum("output_format", "text", formats, "Of a transcript.", flag_values=values)
    for name in REFUSED:
        flags.DEFINE_bool(name, False, "Not implemented.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    if values.target is None or not words:
        raise InputError("give --target and a recording, as in --target=openai/whisper-small a.mp3")
    for name in filter(lambda name: values[name].value, REFUSED):
        raise InputError(REFUSED[name])
    check_batch_size(values.batch_size)
    loading = LoadOptions(**given(values, *LOADING))
    options = SpeechOptions(**given(values, *SPEECH, declared=SpeechOptions))

    from spec_jax.jobs.transcribe import find_recordings, transcribe_files
    from spec_jax.loading.loader import Loader

    recordings, form = find_recordings(words), values.output_format
    if values.output_dir is None and len(recordings) > 1 and form in ("srt", "vtt"):
        raise InputError("each recording needs a file of subtitles of its own; give --output_dir")
    folder = values.output_dir
    output = functools.partial(show, end="") if folder is None else Path(folder).expanduser()
    sizes = values.batch_size, bool(values.overwrite)
    if failed := transcribe_files(recordings, Loader.of(loading), options, form, output, *sizes):
        raise InputError(f"{failed} of {len(recordings)} recordings could not be transcribed")
