"""Prompts from CSV and TSV files. What could be read in two ways is refused, with its line."""

import csv
import dataclasses
import enum
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from spec_jax.data.prompt_records import FileFormat, Record, find
from spec_jax.data.text_files import lines
from spec_jax.errors import InputError
from spec_jax.limits import MAX_LINE_CHARACTERS
from spec_jax.spool import Spool

log = logging.getLogger(__name__)

NO_DELIMITER = "\uffff"  # Unicode never assigns it, so each line is one cell.
EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t| ]*', re.IGNORECASE)
EMPTY_ROW = re.compile(r'([,;\t| ]|"")*')
TOP_LINES = 10  # The header is looked for among this many lines that are not empty.
NO_HEADER = "; if there is no header, list the columns, as in --columns=prompt,targets"

Rows = Iterator[tuple[int, list[str], str]]  # Each row's first line, its cells and its text.


class Kind(enum.Enum):
    """What a row is."""

    HEADER = enum.auto()
    PROMPT = enum.auto()
    NO_PROMPT = enum.auto()  # A row whose prompt is empty.
    OUTSIDE = enum.auto()  # A title or a blank line, which need not have the table's columns.


class Row(NamedTuple):
    kind: Kind
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """All of a table, so that it can be written again."""

    names: list[str]  # Of the columns, even if there is no header.
    rows: Spool[Row]
    delimiter: str = ","  # For a copy as a CSV file.
    line_end: str = "\n"
    has_hint: bool = False  # Whether a `sep=` line tells Excel the delimiter.


def parse_table(
    text: IO[str], name: str, form: FileFormat, tabs: bool, keep: bool
) -> tuple[Spool[Record], Table | None]:
    """Returns the prompts and, with `keep`, the whole table.

    Args:
        text: The file, at its start.
        name: The file's, for messages.
        form: What the user has said of it.
        tabs: Whether its name promises tabs between the cells.
        keep: Keep every row, and allow those whose prompt is empty.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    first_line, hint_line = text.readline(), None
    # Excel for the Mac ends rows with a carriage return, and has line feeds within cells.
    each_line = functools.partial(lines, text, name, "\r" in first_line.rstrip("\r\n"))
    start, delimiters = form.header_line or 1, "\t" if tabs and form.columns else ",;\t|"
    filled = ((n, line) for n, line in each_line() if n >= start and not EMPTY_ROW.fullmatch(line))
    top = dict(itertools.islice(filled, TOP_LINES))
    if top and (hint := EXCEL_HINT.fullmatch(top[min(top)])):
        hint_line = min(top)
        start, delimiters = hint_line + 1, hint[1]
        del top[hint_line]
    if not top:
        return Spool([]), None
    number, delimiter = _find_header(top, form.delimiter or delimiters, name, form, tabs)
    start = start if form.columns else number
    # Where the header has a space after every delimiter, such spaces are not part of the cells.
    starts = {cell[0] for cell in _split(top[number], delimiter, spaced=False)[1:] if cell}
    style: Any = {"delimiter": delimiter, "skipinitialspace": starts == {" "} and not form.columns}

    def rows(quoted: bool) -> Rows:
        to_parse, as_written = itertools.tee(f"{line}\n" for n, line in each_line() if n >= start)
        reader = csv.reader(to_parse, quotechar='"' if quoted else None, strict=True, **style)
        taken = 0
        try:
            for cells in reader:
                source = "".join(itertools.islice(as_written, reader.line_num - taken))
                yield start + taken, cells, source
                taken = reader.line_num
        except csv.Error as error:
            cause = f"its quotes do not pair up ({error}); if they are text, give --noquoted"
            cause = "a carriage return needs quotes around it" if "new-line" in cause else cause
            raise InputError(f"{name}, line {start + taken}: {cause}") from None

    def read(quoted: bool) -> Spool[Record]:
        return Spool(_records(rows(quoted), name, form, may_be_empty=keep))

    if form.quoted is None and delimiter == "\t":
        quoted, records = _quoted_or_not(read, rows, name)
    else:
        records = read(quoted := form.quoted is not False)
    if not keep:
        return records, None
    names = _without_padding(form.columns or next(rows(quoted))[1])
    above = (
        line.replace("\r", " ") + "\n" for n, line in each_line() if n < start and n != hint_line
    )
    title = [Row(Kind.OUTSIDE, cells) for cells in csv.reader(above, delimiter=delimiter)]
    every_row = Spool(itertools.chain(title, _kinds_of(rows(quoted), names, records)))
    has_own = delimiter != NO_DELIMITER and not (tabs and delimiter == "\t")
    end = "\r\n" if first_line.endswith("\r\n") else "\n"
    return records, Table(names, every_row, delimiter if has_own else ",", end, bool(hint_line))


def _kinds_of(rows: Rows, names: list[str], records: Iterable[Record]) -> Iterator[Row]:
    prompt_lines = (record.line for record in records)
    next_prompt = next(prompt_lines, None)
    for number, cells, _ in rows:
        cells = cells[: len(names)]
        if number == next_prompt:
            kind, next_prompt = Kind.PROMPT, next(prompt_lines, None)
        elif _folded(cells) == _folded(names):
            kind = Kind.HEADER
        else:  # In a table of one column, a blank line is how an empty cell is saved.
            kind = Kind.NO_PROMPT if cells or len(names) == 1 else Kind.OUTSIDE
        yield Row(kind, cells)


def _without_padding(header: Sequence[str]) -> list[str]:
    """A spreadsheet may save columns with no name and no content after the last real one."""
    return list(header[: max((n for n, cell in enumerate(header, 1) if cell.strip()), default=0)])


def _folded(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _split(line: str, delimiter: str, spaced: bool = True) -> list[str]:
    return next(csv.reader([line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=spaced))


def _find_header(
    top: dict[int, str], delimiters: str, name: str, form: FileFormat, tabs: bool
) -> tuple[int, str]:
    """The first line that names the prompt's column, or has the given ones, and its delimiter."""

    def fits(cells: list[str]) -> object:
        return len(cells) == len(form.columns) if form.columns else find(cells, form.prompt_names)

    def width(number: int, delimiter: str) -> int:
        return sum(bool(cell.strip()) for cell in _split(top[number], delimiter))

    numbers = [min(top)] if form.columns or form.header_line else top
    found = [(n, each) for n in numbers for each in delimiters if fits(_split(top[n], each))]
    number, delimiter = found[0] if found else (min(top), delimiters[0])
    place, columns = f"{name}, line {min(top)}", width(number, delimiter)
    if columns == 1 and (wider := [n for n, each in found if n > number and width(n, each) > 1]):
        raise InputError(f"{place}: it or line {wider[0]} is the header; give --header_line")
    if title := [width(n, delimiter) for n in top if n < number]:
        is_set_off = number - 1 not in top  # By an empty row.
        if columns > 1:  # A title is narrower than the table.
            is_title = max(title) == 1 or (is_set_off and max(title) < columns)
        else:  # A row may happen to say "Text", but hardly in lower case and after a gap.
            is_title = is_set_off and top[number].islower()
        if not is_title:
            raise InputError(f"{place}: if it is a title, give --header_line={number}{NO_HEADER}")
        log.warning("%s: the header is line %d; what is above it is not read", name, number)
    if len(delimiters) > 1 and len(form.columns or _split(top[number], delimiter)) == 1:
        return number, "\t" if tabs else NO_DELIMITER
    if len(both := [each for n, each in found if n == number]) > 1:
        raise InputError(f"{name}, line {number}: any of {both} may split it; give --delimiter")
    return number, delimiter


def _quoted_or_not(
    read: Callable[[bool], Spool[Record]], rows: Callable[[bool], Rows], name: str
) -> tuple[bool, Spool[Record]]:
    """A table with tabs is as often written with no quoting at all, so it is read both ways."""
    readings, errors = {}, []
    for quoted in (False, True):
        try:
            readings[quoted] = read(quoted)
        except InputError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if len(readings) == 1:
        return readings.popitem()
    # A program that quotes cells also doubles every quote within them.
    inner = ((cell, text) for _, cells, text in rows(True) for cell in cells if '"' in cell)
    if doubled := {cell.replace('"', '""') in text for cell, text in inner}:
        return all(doubled), readings[all(doubled)]
    for one, other in itertools.zip_longest(*readings.values()):
        if one != other:
            place = (one or other).place(name)
            raise InputError(f"{place}: its quotes may be text or not; give --quoted or --noquoted")
    return False, readings[False]


def _records(rows: Rows, name: str, form: FileFormat, may_be_empty: bool) -> Iterator[Record]:
    rows = (row for row in rows if "".join(row[1]).strip())
    first, header, _ = (1, form.columns, "") if form.columns else next(rows, (1, [], ""))
    prompt = form.prompt_index(header, f"{name}, line {first}", NO_HEADER)
    width = len(_without_padding(header))
    names = [cell.strip() or f"column_{n}" for n, cell in enumerate(header[:width], 1)]
    for count, (number, cells, _) in enumerate(rows):
        place = f"{name}, line {number}"
        if not width <= len(cells) <= len(header) or "".join(cells[width:]).strip():
            raise InputError(
                f"{place}: {len(cells)} cells, where the header has {width}; put quotes around "
                "text that holds the delimiter or a line break, or give --delimiter"
            )
        ours, theirs = _folded(header[:width]), _folded(cells[:width])
        if ours == theirs and form.repeated_header:
            continue
        # With --columns there is said to be no header, so only the first row is in doubt.
        is_data = form.repeated_header is False or (form.columns and count)
        if sorted(ours) == sorted(theirs) and not is_data:
            skip = "give --repeated_header to skip it" if ours == theirs else "split the file there"
            raise InputError(f"{place} looks like a header; {skip}, or give --norepeated_header")
        if cells[prompt]:
            yield form.record(tuple(zip(names, cells, strict=False)), Record("", number), name)
        elif not may_be_empty:
            raise InputError(f"{place}: the prompt is empty; fill it in or remove the row")
