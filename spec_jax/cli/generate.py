"""usage: spec-jax generate --target=T [--draft=D] ["prompt"]

Streams the answer to standard output; beams and several samples come whole, one after another.
With no prompt, standard input is the prompt.
With --input (or --input=- for the lines of standard input) it writes a line for each prompt.
The suffix of --output sets its format: a .csv or .tsv is the input's table, with the answers.
Run again after an interruption, it carries on with an unfinished --output.
With --score it generates nothing, and gives the log-probability of each of the file's targets.
"""

import contextlib
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from spec_jax.cli import common_flags, process_flags
from spec_jax.cli.common_flags import DECODING, LOADING, given
from spec_jax.cli.output_files import can_resume, check_output, choose_format
from spec_jax.cli.terminal import printable, show, show_rounds
from spec_jax.data.prompt_files import FORMAT_FIELDS, Records, parse_prompts, read_prompts
from spec_jax.data.prompt_records import FileFormat, Record
from spec_jax.data.text_files import decode
from spec_jax.durable import append_line, writing_alone
from spec_jax.errors import InputError
from spec_jax.limits import check_batch_size
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import check_early, check_for_scoring

if TYPE_CHECKING:
    from spec_jax.jobs.generate import Generation


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING, *DECODING, "batch_size", "overwrite")
    common_flags.define(values, "input", *FORMAT_FIELDS)
    process_flags.define(values)
    flags.DEFINE_string("output", None, "Where the lines go. [stdout]", flag_values=values)
    formats, meaning = ["jsonl", "json", "text", "csv", "tsv"], "[by --output's suffix, or jsonl]"
    flags.DEFINE_enum("output_format", None, formats, meaning, flag_values=values)
    drawing = "Draw each round: its accepted guesses, the rejected one, and the correction."
    flags.DEFINE_bool("show_rounds", False, drawing, flag_values=values)
    flags.DEFINE_bool("score", False, "Score the targets of --input.", flag_values=values)
    predicting = "Take each of the targets of --input as its prompt's prediction."
    flags.DEFINE_bool("predict_targets", False, predicting, flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    if values.target is None:
        raise InputError("--target is required, as in --target=google-t5/t5-large")
    output = None
    if values.output not in (None, "-"):
        output = check_output(values.output, values.overwrite, values.input, resumes=True)
    form = choose_format(output, values.output_format)
    records = _read_input(values, words, keep_table=form in ("csv", "tsv"))
    check_batch_size(values.batch_size)
    loading, decoding = LoadOptions(**given(values, *LOADING)), given(values, *DECODING)
    writes_lines = (values.input, values.output, values.output_format) != (None, None, None)
    if values.show_rounds:
        if writes_lines:
            raise InputError(
                "--show_rounds draws one prompt's answer; leave out --input and --output"
            )
        decoding["record_rounds"] = True
    check_early(decoding)
    targets = "score" if values.score else "predict" if values.predict_targets else None
    if values.score:
        check_for_scoring(decoding)
        if values.draft or values.predict_targets:
            raise InputError("--score takes no --draft or --predict_targets")
        if form == "text":
            raise InputError(
                "--score writes no text; write a .jsonl or .csv file, or give --output_format=jsonl"
            )
    if targets and (values.prediction or not any(record.target for record in records)):
        raise InputError(
            "--score and --predict_targets need --input with targets, and no --prediction"
        )

    from spec_jax.jobs.generate import Generation

    generation = Generation(
        records, values.input, loading, decoding, values.batch_size, form, targets
    )
    with process_flags.joined(values, values.mesh):
        if writes_lines:
            _write(generation, output, bool(values.overwrite))
        else:
            _show_answer(generation)


def _read_input(values: flags.FlagValues, words: list[str], keep_table: bool) -> Records:
    described = given(values, *FORMAT_FIELDS)
    is_table = values.input == "-" and values.columns
    if values.input in (None, "-") and not is_table and (stray := described.keys() - {"encoding"}):
        raise InputError(f"--{min(stray)} needs a JSON, CSV or TSV file as --input")
    form = FileFormat(**described)
    if values.input is not None:
        if words:
            raise InputError("give either a prompt or --input, not both")
        if values.input == "-":
            return parse_prompts(sys.stdin.buffer, "standard input", ".txt", form, keep_table)
        return read_prompts(values.input, form, keep_table)
    if len(words) > 1:
        raise InputError(f"expected one prompt but got {len(words)} words; put it in quotes")
    if words and words != ["-"]:
        return Records([Record(words[0], 1)])
    if not words and sys.stdin.isatty():
        raise InputError("no prompt: give one in quotes, on standard input, or with --input")
    prompt = "".join(decode(sys.stdin.buffer, "standard input", form.encoding)).rstrip("\r\n")
    return Records([Record(prompt, 1)])


def _show_answer(generation: "Generation") -> None:
    """Shows the answer to the one prompt, as it is decoded where that is possible."""
    from spec_jax.jobs.generate import end

    job, options, prompts = generation.load()
    decoder = job.decoder
    if options.beams or options.num_return_sequences > 1 or options.record_rounds:
        result = next(decoder.run(prompts, options, generation.batch_size))
        for each in result.sequences:
            if each.rounds:
                show_rounds(each.rounds)
            show(each.text)
    else:
        for piece in (stream := decoder.stream_ids(prompts[0], options)):
            show(piece, end="")
        show("")
        assert stream.result is not None
        result = stream.result
    end(job, result.stats, sum(each.finish_reason == "length" for each in result.sequences))


def _write(generation: "Generation", output: Path | None, overwrite: bool) -> None:
    from spec_jax.jobs.answer_lines import line_encoder

    if output is None:
        generation.to_stream(show, sys.stdout.isatty())
        return
    if can_resume(output):
        generation.to_file(output, overwrite)
        return
    is_terminal = output.is_char_device()
    encode = line_encoder(generation.records, generation.form)
    with contextlib.ExitStack() as stack:
        if output.is_file():
            stack.enter_context(writing_alone(output))
        # Opened with the first line, so that a run which fails before then replaces nothing.
        file = functools.cache(lambda: stack.enter_context(output.open("wb", 0)))
        generation.to_stream(
            lambda line: append_line(file(), encode(printable(line) if is_terminal else line)),
            is_terminal,
        )
