"""usage: spec-jax translate --target=T --source_language=en --target_language=de ["text"]

Translates the text, standard input, or the file that --input names, and keeps its format:
plain text, Markdown, SRT, WebVTT, or a CSV, TSV or JSON table, which gets one more column.
Sentences that someone should look at are listed with their lines.
Run again after an interruption, it carries on with an unfinished --output.
"""

import contextlib
import io
import logging
import os
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING

from absl import flags

from spec_jax.cli import common_flags, process_flags
from spec_jax.cli.common_flags import LOADING, given
from spec_jax.cli.output_files import PICTURES, UNWRITTEN, can_resume, check_output
from spec_jax.cli.terminal import show
from spec_jax.data.prompt_files import FORMAT_FIELDS, open_input, parse_prompts
from spec_jax.data.prompt_records import FileFormat
from spec_jax.data.text_files import decode
from spec_jax.documents.formats import FORMATS, aligned
from spec_jax.errors import InputError, locating, naming
from spec_jax.limits import check_batch_size
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import TRANSLATING, check_early

if TYPE_CHECKING:
    from spec_jax.jobs.source_files import Source

log = logging.getLogger(__name__)

TABLES = ("csv", "tsv", "jsonl", "json")
SUFFIXES = {f".{form}": form for form in ("srt", "vtt", "markdown", *TABLES)}
SUFFIXES |= {".md": "markdown", ".ndjson": "jsonl"}
OWN_FLAGS = {
    "input": (flags.DEFINE_string, "The file to translate. [standard input]"),
    "output": (flags.DEFINE_string, "Where the translation goes. [standard output]"),
    "reference": (flags.DEFINE_string, "A good translation of the input, for BLEU and chrF."),
    "keep_lines": (flags.DEFINE_bool, "Take each line by itself, and join no wrapped lines."),
    "source_language": (flags.DEFINE_string, "The input's, as in en, or by the model's own code."),
    "target_language": (flags.DEFINE_string, "The language to write, as in de."),
    "max_new_tokens": (flags.DEFINE_integer, "The most tokens in a sentence's translation. [512]"),
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_each(values, OWN_FLAGS)
    shared = (name for name in TRANSLATING if name not in OWN_FLAGS)
    common_flags.define(values, *LOADING, *shared, *FORMAT_FIELDS, "batch_size", "overwrite")
    meaning = "The input's, and so the output's. [by --input's suffix]"
    flags.DEFINE_enum("format", None, [*FORMATS, *TABLES], meaning, flag_values=values)
    process_flags.define(values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    if values.target is None:
        raise InputError("--target is required, as in --target=google-t5/t5-large")
    form, output = values.format or _format_of(values.input), None
    if values.output not in (None, "-"):
        output = check_output(values.output, values.overwrite, values.input, resumes=True)
        check_output(values.output, values.overwrite, values.reference, resumes=True)
        _check_same_format(output, form)
    source = _read_input(values, words, form)
    reference = _read_reference(values.reference, form, values.encoding)
    check_batch_size(values.batch_size)
    loading, keywords = LoadOptions(**given(values, *LOADING)), given(values, *TRANSLATING)
    check_early(keywords)

    from spec_jax.jobs.translate import TranslationJob

    show_scores = show if output else log.warning  # They are no part of the translation.
    job = TranslationJob(source, loading, keywords, show_scores, values.batch_size, reference)
    with process_flags.joined(values, values.mesh):
        if output is None:
            job.to_stream(_show)
        elif can_resume(output):
            job.to_file(output, bool(values.overwrite))
        else:
            with naming(output):
                job.to_stream(lambda text: output.write_bytes(job.encoded(text)))


def _show(text: str) -> None:
    if sys.stdout.isatty():  # It would spell out carriage returns, and a prompt follows.
        show(text.replace("\r\n", "\n").removesuffix("\n"))
    else:
        show(text, end="")


def _format_of(name: str | None) -> str | None:
    """None for any other suffix, such as a language's in news.en."""
    suffix = Path(name or "").suffix.lower()
    if suffix in (UNWRITTEN | PICTURES) - SUFFIXES.keys():
        raise InputError(
            f"{name}: a {suffix} file cannot be translated or written; use text, or one of "
            f"{', '.join(SUFFIXES)}"
        )
    return SUFFIXES.get(suffix)


def _check_same_format(output: Path, form: str | None) -> None:
    named = _format_of(str(output))
    if named not in (None, form) and {named, form} - {None, "text", "markdown"}:
        raise InputError(
            f"{output} is named as a {output.suffix} file, but a translation has the format of its "
            f"input, which is {form or 'text'}; choose another name, or give --format"
        )


def _read_input(values: flags.FlagValues, words: list[str], form: str | None) -> "Source":
    from spec_jax.jobs.source_files import Source, TableDocument, read_source

    described = given(values, *FORMAT_FIELDS)
    if form not in TABLES and (stray := described.keys() - {"encoding"}):
        raise InputError(f"--{min(stray)} needs a JSON, CSV or TSV file as --input")
    layout = FileFormat(**described)
    name, opened = _open(values.input, words)
    with opened as file:
        if form not in TABLES:
            return read_source(file, name, form, bool(values.keep_lines), layout.encoding)
        records = parse_prompts(file, name, f".{form}", layout, keep_table=True)
    return Source(
        name, TableDocument(records, form), records.encoding if records.table else "utf-8"
    )


def _open(
    name: str | None, words: list[str]
) -> tuple[str, contextlib.AbstractContextManager[IO[bytes]]]:
    if words and name is not None:
        raise InputError("give either a text or --input, not both")
    if len(words) > 1:
        raise InputError(f"expected one text but got {len(words)} words; put it in quotes")
    if words and words != ["-"]:
        return "the text", io.BytesIO(os.fsencode(words[0]) + b"\n")
    if name not in (None, "-"):
        return str(name), open_input(str(name))
    if not words and name is None and sys.stdin.isatty():
        raise InputError("no text: give one in quotes, on standard input, or with --input")
    return "standard input", contextlib.nullcontext(sys.stdin.buffer)


def _read_reference(name: str | None, form: str | None, encoding: str | None) -> str | None:
    if name is None:
        return None
    if form in TABLES or _format_of(name) in TABLES:
        raise InputError(
            "--reference is for text and subtitles; a table has its references in a column, "
            "which --target_field names"
        )
    with open_input(name) as file:
        text = "".join(decode(file, name, encoding))
    with locating(name):
        if not any(aligned(text, text)[1]):
            raise InputError("it holds no text")
    return text
