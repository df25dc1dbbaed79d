"""Reads prompts from text, JSON Lines, JSON, CSV and TSV files."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from spec_jax.data.json_values import ArrayReader, parse_line
from spec_jax.data.text_files import open_text
from spec_jax.errors import InputError
from spec_jax.limits import MAX_LINE_CHARACTERS
from spec_jax.spool import Spool

PROMPT_FIELDS = ("prompt", "inputs", "text")
TARGET_FIELDS = ("targets", "target")
DELIMITERS = (",", ";", "\t", "|")
EXCEL_HINT = re.compile(r"sep=.\n")


class Record(NamedTuple):
    prompt: str
    line: int  # Where it begins.
    target: str | None = None  # The reference answer, if the file has one.
    item: int | None = None  # Its number in a JSON array, whose items may share a line.

    def place(self, file: object) -> str:
        return f"{file}, line {self.line}" + (f", item {self.item}" if self.item else "")


def read_prompts(path: str | Path, field: str | None = None) -> list[Record]:
    """`spool_prompts`, for a file that is wanted in memory."""
    return list(spool_prompts(path, field))


def spool_prompts(path: str | Path, field: str | None = None) -> Spool[Record]:
    """`field` names the prompt's column or key. Blank lines are skipped."""
    path = Path(path).expanduser()
    kind = path.suffix.lower() or ".txt"
    if kind not in PARSERS:
        raise InputError(f"{path}: prompts are read from {', '.join(PARSERS)} files, not {kind}")
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    with file:
        return parse_prompts(file, str(path), kind, field)


def parse_prompts(
    content: bytes | IO[bytes], name: str, kind: str = ".txt", field: str | None = None
) -> Spool[Record]:
    with open_text(io.BytesIO(content) if isinstance(content, bytes) else content, name) as text:
        records = PARSERS[kind](text, name, field)
    if not records:
        raise InputError(f"{name} holds no prompts")
    return records


def _lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, from the file's start."""
    text.seek(0)
    for number, line in enumerate((each.removesuffix("\n") for each in text), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}, line {number}: {len(line):,} characters, where the limit is "
                f"{MAX_LINE_CHARACTERS:,}; split it"
            )
        if line.strip():
            yield number, line


def _parse_text(text: IO[str], name: str, field: str | None) -> Spool[Record]:
    if field is not None:
        raise InputError(f"{name} is plain text, so it has no field {field!r}")
    number, first = next(_lines(text, name), (0, ""))
    if len(cells := first.split("\t")) > 1 and _find(cells, PROMPT_FIELDS):
        raise InputError(f"{name}, line {number} looks like a table's header; name it .tsv")
    return Spool(Record(line, number) for number, line in _lines(text, name))


def _parse_json(text: IO[str], name: str, field: str | None) -> Spool[Record]:
    """An array, or a value on each line, whichever the file's name says."""
    if (array := ArrayReader(text, name)).begins_array():
        return Spool(
            _record(value, Record("", number, item=item), name, field)
            for item, (number, value) in enumerate(array.items(), 1)
        )
    return Spool(
        _record(parse_line(line, name, number), Record("", number), name, field)
        for number, line in _lines(text, name)
    )


def _parse_table(text: IO[str], name: str, field: str | None) -> Spool[Record]:
    """The delimiter is the one that shows the prompt's column in the header."""
    collections.deque(_lines(text, name), maxlen=0)  # Refuses a line that is too long.
    header = next((line.removesuffix("\n") for line in _table_lines(text) if line.strip()), "")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # Spaces after the delimiters of the header are layout, and so they are below it.
    styles: Any = {d: {"delimiter": d, "skipinitialspace": f"{d} " in header} for d in DELIMITERS}
    cells = {each: next(csv.reader([header], **styles[each])) for each in DELIMITERS}
    widest = max(DELIMITERS, key=lambda each: len(cells[each]))
    fitting = [each for each in DELIMITERS if _find(cells[each], _wanted(field))] or [widest]
    errors = []
    for delimiter in fitting:  # A single column fits them all.
        # Tab-separated files are often written with no quoting at all.
        is_tsv = delimiter == "\t" and (len(fitting) == 1 or name.lower().endswith(".tsv"))
        for quote in ('"', None) if is_tsv else ('"',):
            reader = csv.reader(
                _table_lines(text), quotechar=quote, strict=True, **styles[delimiter]
            )
            try:
                return Spool(_parse_rows(reader, name, field))
            except InputError as error:
                errors.append(error)
    raise errors[0]


def _table_lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    first = text.readline()
    return itertools.chain(["\n" if EXCEL_HINT.fullmatch(first) else first], text)


def _parse_rows(reader: Any, name: str, field: str | None) -> Iterator[Record]:
    header: list[str] = []
    while True:
        blank = Record("", reader.line_num + 1)
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f"{blank.place(name)}: its quotes do not pair up ({error})") from None
        if not "".join(row).strip():
            continue
        if not header:
            header = row
            _choose(header, field, blank.place(name))
            while not header[-1].strip():
                header.pop()
        elif len(row) < len(header) or "".join(row[len(header) :]).strip():
            raise InputError(
                f"{blank.place(name)}: {len(row)} cells, where the header has {len(header)}; "
                f"put quotes around text that holds {reader.dialect.delimiter!r} or a line break"
            )
        else:
            yield _record(tuple(zip(header, row, strict=False)), blank, name, field)


def _record(value: Any, blank: Record, name: str, field: str | None) -> Record:
    """Fills in `blank` from a string, or from pairs of names and values."""
    place, target = blank.place(name), None
    if isinstance(value, tuple):
        names = [key for key, _ in value]
        references = (value[index][1] for index in _find(names, TARGET_FIELDS))
        target = next((each for each in references if each and isinstance(each, str)), None)
        key, value = value[_choose(names, field, place)]
        if not isinstance(value, str):
            raise InputError(f"{place}: {key} should be a string, not {value!r:.40}")
    elif not isinstance(value, str) or field is not None:
        expected = "or a string" if field is None else f"with the field {field!r}"
        raise InputError(f"{place}: expected an object {expected}, not {value!r:.40}")
    if not value.strip():
        raise InputError(f"{place}: the prompt is empty; fill it in or remove it")
    return blank._replace(prompt=value, target=target)


def _choose(names: Sequence[str], field: str | None, place: str) -> int:
    if len(found := _find(names, _wanted(field))) != 1:
        raise InputError(
            f"{place}: expected exactly one field called {' or '.join(_wanted(field))}, but the "
            f"fields are {', '.join(names) or 'none':.200}; choose one with --field"
        )
    return found[0]


def _wanted(field: str | None) -> tuple[str, ...]:
    return PROMPT_FIELDS if field is None else (field.strip().lower(),)


def _find(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name.strip().lower() in wanted]


PARSERS = {
    ".txt": _parse_text,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _parse_json),
    **dict.fromkeys((".csv", ".tsv"), _parse_table),
}
