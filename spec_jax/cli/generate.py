"""usage: spec-jax generate --target=T [--draft=D] ["prompt"]

Streams the answer to standard output; beams and several samples come whole, one after another.
With no prompt, standard input is the prompt.
With --input (or --input=- for the lines of standard input) it writes a line for each prompt.
"""

import contextlib
import functools
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

import spec_jax
from spec_jax.cli import common_flags, process_flags
from spec_jax.cli.common_flags import DECODING, LOADING, given
from spec_jax.cli.output_files import check_output
from spec_jax.cli.terminal import printable
from spec_jax.data.prompt_files import FORMAT_FIELDS, Record, parse_prompts, spool_prompts
from spec_jax.data.prompt_records import FileFormat
from spec_jax.data.text_files import decode
from spec_jax.durable import append_line
from spec_jax.errors import InputError, naming
from spec_jax.limits import check_batch_size
from spec_jax.loading.options import LoadOptions
from spec_jax.progress import progress_bar
from spec_jax.spool import Spool
from spec_jax.text.options import Options, check_early

if TYPE_CHECKING:
    from spec_jax import Result, Stats
    from spec_jax.text.stream import Stream

log = logging.getLogger(__name__)

SEQUENCE = ("text", "tokens", "finish_reason", "score")  # What is written of each of several.


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING, *DECODING, "batch_size", "overwrite")
    common_flags.define(values, "input", *FORMAT_FIELDS)
    process_flags.define(values)
    flags.DEFINE_string("output", None, "Where the lines go. [stdout]", flag_values=values)
    formats = "For each prompt, a JSON object or just one line of text. [jsonl]"
    flags.DEFINE_enum("output_format", None, ["jsonl", "text"], formats, flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    if values.target is None:
        raise InputError("--target is required, as in --target=google-t5/t5-large")
    records = _read_input(values, words)
    output = None
    if values.output not in (None, "-"):
        output = check_output(values.output, values.overwrite, values.input)
    check_batch_size(values.batch_size)
    loading, decoding = LoadOptions(**given(values, *LOADING)), given(values, *DECODING)
    check_early(decoding)

    from spec_jax.loading.prepared import Prepared

    process_flags.join(values)
    prepared = Prepared.of(loading)
    options = prepared.options_of(decoding)
    prompts = prepared.encoder.for_options(options).encode_each(
        (record.prompt, values.input and record.place(values.input)) for record in records
    )
    if values.output_format == "text" and options.num_return_sequences > 1:
        raise InputError("--output_format=text has one line for each prompt; use jsonl for several")
    if prepared.encoder.has_chat_template and not options.chat:
        log.info("This model has a chat template. To give it instructions, add --chat.")
    decoder = prepared.load()
    options = decoder.with_seed(options)
    if values.seed is None and options.seed is not None:
        log.info("Sampling with --seed=%d", options.seed)
    decode = functools.partial(decoder.run, prompts, options, values.batch_size)
    if values.input is not None or values.output is not None or values.output_format:
        _write(records, decode, options, output, as_text=values.output_format == "text")
    elif options.beams or options.num_return_sequences > 1:
        _show_sequences(next(decode()))
    else:
        _show(decoder.stream_ids(prompts[0], options))


def _read_input(values: flags.FlagValues, words: list[str]) -> Spool[Record]:
    form = given(values, *FORMAT_FIELDS)
    is_table = values.input == "-" and values.columns
    if values.input in (None, "-") and not is_table and (stray := form.keys() - {"encoding"}):
        raise InputError(f"--{min(stray)} needs a JSON, CSV or TSV file as --input")
    if values.input is not None:
        if words:
            raise InputError("give either a prompt or --input, not both")
        if values.input == "-":
            return parse_prompts(sys.stdin.buffer, "standard input", **form)
        return spool_prompts(values.input, **form)
    if len(words) > 1:
        raise InputError(f"expected one prompt but got {len(words)} words; put it in quotes")
    if words and words != ["-"]:
        return Spool([Record(words[0], 1)])
    if not words and sys.stdin.isatty():
        raise InputError("no prompt: give one in quotes, on standard input, or with --input")
    encoding = FileFormat(**form).encoding
    prompt = "".join(decode(sys.stdin.buffer, "standard input", encoding)).rstrip("\r\n")
    return Spool([Record(prompt, 1)])


def _show(stream: "Stream") -> None:
    for piece in stream:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)
    assert stream.result is not None
    _summarize(stream.result.stats, cut_short=int(stream.result.finish_reason == "length"))


def _show_sequences(result: "Result") -> None:
    for each in result.sequences:
        print(printable(each.text) if sys.stdout.isatty() else each.text, flush=True)
    _summarize(result.stats, sum(each.finish_reason == "length" for each in result.sequences))


def _write(
    records: Spool[Record],
    decode: Callable[..., Iterator["Result"]],
    options: Options,
    output: Path | None,
    as_text: bool,
) -> None:
    total, cut_short, joined, began = spec_jax.Stats(), 0, 0, time.perf_counter()
    with contextlib.ExitStack() as stack:
        write: Callable[[str], None] = _print
        if output:
            write = functools.partial(append_line, stack.enter_context(output.open("wb", 0)))
        to_terminal = output.is_char_device() if output else sys.stdout.isatty()
        progress = stack.enter_context(progress_bar(to_terminal, total=len(records), unit="prompt"))
        for record, result in zip(records, decode(on_finish=progress.update), strict=True):
            if as_text:
                line = " ".join(result.text.splitlines())  # At every character that ends a line.
                joined += line != result.text
                write(printable(line) if to_terminal else line)
            else:
                write(json.dumps(_entry(record, result, options), ensure_ascii=to_terminal))
            total += result.stats
            cut_short += result.finish_reason == "length"
    log.info("%d prompts in %.1f s", len(records), time.perf_counter() - began)
    if joined:
        log.warning("%d answer(s) had line breaks, which were written as spaces", joined)
    _summarize(total, cut_short)


def _print(line: str) -> None:
    with naming("standard output"):
        print(line, flush=True)


def _entry(record: Record, result: "Result", options: Options) -> dict[str, Any]:
    entry = {
        "prompt": record.prompt,
        "text": result.text,
        "tokens": result.tokens,
        "finish_reason": result.finish_reason,
        "stats": result.stats.as_dict(),
        "logprobs": result.logprobs,
        "line": record.line,
    }
    if options.beams or options.num_return_sequences > 1:
        sequences = [{key: getattr(each, key) for key in SEQUENCE} for each in result.sequences]
        entry |= {"score": result.score, "sequences": sequences}
    rare = {
        "item": record.item,
        "targets": record.target,
        "truncated": result.truncated,
        "unknown_characters": result.unknown_characters,
        "lossy": result.lossy,
    }
    return entry | {key: value for key, value in rare.items() if value}


def _summarize(stats: "Stats", cut_short: int) -> None:
    if stats.drafted:
        log.info(
            "%d tokens in %d rounds (%.1f a round); %d of %d guesses accepted",
            *(stats.tokens, stats.rounds, stats.tokens_per_round, stats.accepted, stats.drafted),
        )
    else:
        log.info("%d tokens", stats.tokens)
    if cut_short:
        log.warning(
            "%d answer(s) stopped at the token limit: --max_new_tokens, or the context", cut_short
        )
