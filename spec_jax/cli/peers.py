"""usage: spec-jax peers --target=T [--draft=D] --input=FILE

Times greedy decoding or beam search on a CPU, end to end, beside other decoders. A peer that is not
installed, or not run on this kind of model, is skipped. With t5-large, they need 20 GB together.
Prompts come one at a time or, with --file_batch_sizes, as one file. With --score the file's
targets are scored. For Whisper, --input is an English recording or a folder of them. With
--subtitles the job is a whole one, from the file to SRT, with a voice detector and word times.

Beside each time is how far the outputs are from those of the first --dtype: by chrF, or by the mean
error of a token's log-probability. BLEU is against the file's targets.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import given
from spec_jax.cli.output_files import check_output
from spec_jax.data.prompt_files import FORMAT_FIELDS
from spec_jax.durable import replace_text, temporary
from spec_jax.errors import InputError, locating
from spec_jax.text.options import Options

DATA = ("input", *FORMAT_FIELDS, "limit", "cut_to")
DECODING = ("max_new_tokens", "num_beams", "beam_rules", "generation_config")


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, "target", "draft", *DATA, *DECODING, "chat", "overwrite")
    flags.DEFINE_bool("score", False, "Score the targets of --input.", flag_values=values)
    flags.DEFINE_bool("subtitles", False, "Make subtitles of --input.", flag_values=values)
    flags.DEFINE_string("reference", None, "With that, a file of its text.", flag_values=values)
    flags.DEFINE_integer("repeats", 1, "Passes over the prompts.", flag_values=values)
    flags.DEFINE_list("file_batch_sizes", [], "For peers to try on the file.", flag_values=values)
    flags.DEFINE_string("checkout", None, "Another version of spec_jax.", flag_values=values)
    flags.DEFINE_list("dtype", "float32,auto,int8", "Our own contenders.", flag_values=values)
    flags.DEFINE_list("peer_dtype", "float32,int8", "CTranslate2's.", flag_values=values)
    everyone = "ctranslate2,t5x,transformers,llama_cpp"
    flags.DEFINE_list("peers", everyone, "Whom to compare with.", flag_values=values)
    flags.DEFINE_string("llama_cpp", None, "Where llama.cpp is installed.", flag_values=values)
    flags.DEFINE_string("output", None, "A JSON file for the report.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    if not (values.target and values.input and values.dtype):
        raise InputError("--target, --input and at least one --dtype are required")
    output = values.output and check_output(values.output, values.overwrite, values.input)

    from spec_jax.bench.peers.comparison import compare, format_comparison
    from spec_jax.bench.peers.peer import Job
    from spec_jax.loading.loader import prepare

    loader = prepare(values.target, values.draft)
    takes_audio, keywords = loader.encoder.takes_audio, given(values, *DECODING, "chat")
    options = Options(**keywords) if takes_audio else loader.options_of(keywords)
    if (values.subtitles and not takes_audio) or (values.reference and not values.subtitles):
        raise InputError("--subtitles is for Whisper, and --reference is for --subtitles")
    reference = values.reference and _reference(Path(values.reference))
    task: Any = "transcribe" if takes_audio else "score" if values.score else "generate"
    peers = list(dict.fromkeys(values.peers + ["checkout"] * bool(values.checkout)))
    with contextlib.ExitStack() as cleanup:
        scratch = cleanup.enter_context(temporary(Path(tempfile.mkdtemp())))
        inputs, targets = (
            (_recordings(values, scratch), []) if takes_audio else _prompts(values, loader, options)
        )
        job = Job(
            loader=loader,
            task="subtitle" if values.subtitles else task,
            prompts=inputs,
            options=options,
            file_batch_sizes=list(map(common_flags.number_or_word, values.file_batch_sizes)),
            llama_cpp=values.llama_cpp and Path(values.llama_cpp),
            checkout=values.checkout and Path(values.checkout),
            scratch=scratch,
            cleanup=cleanup,
            reference=reference,
            targets=targets,
            peer_dtypes=values.peer_dtype,
        )
        report = compare(job, peers, values.dtype, values.repeats)
    print(format_comparison(report))
    if output:
        replace_text(output, json.dumps(report, indent=2) + "\n")


def _prompts(
    values: flags.FlagValues, loader: Any, options: Options
) -> tuple[list[Any], list[str]]:
    """The inputs and, if they are to be translated and each has one, their references."""
    from spec_jax.data.sources import Data

    data, encoder = Data(**given(values, *DATA)), loader.encoder.for_options(options)
    prompts = data.encode(examples := data.examples(), encoder)
    if not values.score:
        targets = [each.target for each in examples if isinstance(each.target, str)]
        return [list(prompt.ids) for prompt in prompts], targets * (len(targets) == len(prompts))
    pairs = encoder.with_targets(prompts, ((each.target, each.place) for each in examples))
    return [(list(prompt.ids), list(prompt.target)) for prompt in pairs], []


def _reference(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read --reference: {error}") from None


def _recordings(values: flags.FlagValues, scratch: Path) -> list[Any]:
    """Decoded once, so that every contender starts from the same samples, or else the files."""
    import numpy as np

    from spec_jax.jobs.transcribe import find_recordings
    from spec_jax.speech.media import read_audio

    names, paths = [], list(find_recordings([values.input]))[: values.limit]
    if values.subtitles:
        return list(map(str, paths))
    for number, path in enumerate(paths):
        names.append(str(scratch / f"{number}.npy"))
        with locating(str(path)):
            np.save(names[-1], read_audio(path))
    return names
