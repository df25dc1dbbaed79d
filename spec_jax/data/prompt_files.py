"""Reads prompts from text, JSON Lines, JSON, CSV and TSV files."""

import codecs
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from spec_jax.data.json_values import ValueReader, parse_line
from spec_jax.data.prompt_records import PROMPT_FIELDS, FileFormat, Record, find
from spec_jax.data.prompt_tables import Table, parse_table
from spec_jax.data.remote import file_system, is_url, reaching
from spec_jax.data.text_files import decode, filled_lines, lines, open_text, unicode_like
from spec_jax.errors import InputError
from spec_jax.spool import Spool

log = logging.getLogger(__name__)

FORMAT_FIELDS = tuple(field.name for field in dataclasses.fields(FileFormat))
TABLE_FIELDS = ("columns", "quoted", "delimiter", "header_line", "repeated_header")
JSON_KINDS = (".jsonl", ".ndjson", ".json")
KINDS = (".txt", *JSON_KINDS, ".csv", ".tsv")
USUAL_FORMAT = FileFormat()


class Records(Spool[Record]):
    """The prompts of a file."""

    line_count: int | None = None  # Of a text file, its blank lines included.
    table: Table | None = None  # If the file is one, and it was to be kept.
    encoding = "utf-8"  # For a table that is made from the file.


def read_prompts(
    path: str | Path, form: FileFormat = USUAL_FORMAT, keep_table: bool = False
) -> Records:
    """The prompts of the file or URL `path`. Its suffix tells its kind, and `form` the rest.

    With `keep_table`, all of a table's rows and of a JSON object's fields are kept too, and a
    prompt may be empty.
    """
    kind = Path(path).suffix.lower() or ".txt"
    if kind not in KINDS:
        raise InputError(f"{path}: prompts are read from {', '.join(KINDS)} files, not {kind}")
    with open_input(path) as file:
        name = str(path) if is_url(path) else str(Path(path).expanduser())
        return parse_prompts(file, name, kind, form, keep_table)


def open_input(path: str | Path) -> IO[bytes]:
    """Opens a file or a URL."""
    try:
        if is_url(path):
            files, inner = file_system(str(path))
            with reaching(str(path)):
                file = files.open(inner, "rb")
        else:
            file = (path := Path(path).expanduser()).open("rb")
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or repr(error.__cause__)}"
        ) from error
    return file


def parse_prompts(
    file: IO[bytes], name: str, kind: str, form: FileFormat, keep_table: bool = False
) -> Records:
    """`name` is for messages, and `kind` is one of `KINDS`. Blank lines are skipped."""
    is_table = kind in (".csv", ".tsv") or (kind == ".txt" and form.columns)
    if not is_table and (stray := [key for key in TABLE_FIELDS if getattr(form, key) is not None]):
        raise InputError(f"{name} is no table, so --{stray[0]} does not apply to it")
    start = file.read(len(codecs.BOM_UTF8))
    pieces = decode(file, name, form.encoding, start)
    # JSON has no carriage return within a value, so there each one ends a line.
    with open_text(pieces, None if kind in JSON_KINDS else "\n") as text:
        if is_table:
            found, table = parse_table(text, name, form, kind != ".csv", keep_table)
            records = Records(found)
            records.table = table
        elif kind == ".txt":
            records = Records(_parse_text(text, name, form))
        else:
            records = Records(_parse_json(text, name, form, keep_table))
        if kind == ".txt":
            records.line_count = sum(1 for _ in lines(text, name))
    if not records:
        raise InputError(f"{name} holds no prompts")
    records.encoding = unicode_like(start, form.encoding)
    return records


def _parse_text(text: IO[str], name: str, form: FileFormat) -> Iterator[Record]:
    if field := form.field or form.target_field:
        raise InputError(f"{name} is plain text, so it has no field {field!r}")
    number, first = next(filled_lines(text, name), (0, ""))
    if len(cells := first.split("\t")) > 1 and find(cells, PROMPT_FIELDS):
        raise InputError(f"{name}, line {number} looks like a table's header; name it .tsv")
    if first and all("\t" in line.strip() for _, line in filled_lines(text, name)):
        log.warning(
            "Every line of %s has a tab, and each whole line is taken as a prompt. If it is a "
            "table, list its columns, as in --columns=prompt,targets",
            name,
        )
    return (Record(line, number) for number, line in filled_lines(text, name))


def _parse_json(text: IO[str], name: str, form: FileFormat, keep: bool) -> Iterator[Record]:
    """An array, a value on each line, or objects of several lines, whatever the file's name."""
    if (reader := ValueReader(text, name)).begins_array():
        return (
            form.record(value, Record("", number, item=item), name, keep)
            for item, (number, value) in enumerate(reader.items(), 1)
        )
    first = next(filled_lines(text, name), (0, ""))[1].strip()
    values = ((number, parse_line(line, name, number)) for number, line in filled_lines(text, name))
    if first.startswith("{") and first.endswith(("{", ",")):
        text.seek(0)
        values = ValueReader(text, name).values()
    return (form.record(value, Record("", number), name, keep) for number, value in values)
