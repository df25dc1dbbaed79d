"""Prompts from CSV and TSV files. What could be read in two ways is refused, with its line."""

import csv
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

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


def parse_table(text: IO[str], name: str, form: FileFormat, tabs: bool) -> Iterable[Record]:
    """`tabs` says that the file's name promises tabs between the cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # Excel for the Mac ends rows with a carriage return, and has line feeds within cells.
    each_line = functools.partial(lines, text, name, "\r" in text.readline().rstrip("\r\n"))
    start, delimiters = form.header_line or 1, "\t" if tabs and form.columns else ",;\t|"
    filled = ((n, line) for n, line in each_line() if n >= start and not EMPTY_ROW.fullmatch(line))
    top = dict(itertools.islice(filled, TOP_LINES))
    if top and (hint := EXCEL_HINT.fullmatch(top[min(top)])):
        start, delimiters = min(top) + 1, hint[1]
        del top[min(top)]
    if not top:
        return []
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
                if "".join(cells).strip():
                    yield start + taken, cells, source
                taken = reader.line_num
        except csv.Error as error:
            cause = f"its quotes do not pair up ({error}); if they are text, give --noquoted"
            cause = "a carriage return needs quotes around it" if "new-line" in cause else cause
            raise InputError(f"{name}, line {start + taken}: {cause}") from None

    if form.quoted is None and delimiter == "\t":
        return _quoted_or_not(rows, name, form)
    return _records(rows(form.quoted is not False), name, form)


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


def _quoted_or_not(rows: Callable[[bool], Rows], name: str, form: FileFormat) -> Spool[Record]:
    """A table with tabs is as often written with no quoting at all, so it is read both ways."""
    readings, errors = {}, []
    for quoted in (False, True):
        try:
            readings[quoted] = Spool(_records(rows(quoted), name, form))
        except InputError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if len(readings) == 1:
        return readings.popitem()[1]
    # A program that quotes cells also doubles every quote within them.
    inner = ((cell, text) for _, cells, text in rows(True) for cell in cells if '"' in cell)
    if doubled := {cell.replace('"', '""') in text for cell, text in inner}:
        return readings[all(doubled)]
    for one, other in itertools.zip_longest(*readings.values()):
        if one != other:
            place = (one or other).place(name)
            raise InputError(f"{place}: its quotes may be text or not; give --quoted or --noquoted")
    return readings[False]


def _records(rows: Rows, name: str, form: FileFormat) -> Iterator[Record]:
    first, header, _ = (1, form.columns, "") if form.columns else next(rows, (1, [], ""))
    prompt = form.prompt_index(header, f"{name}, line {first}", NO_HEADER)
    width = max(n for n, cell in enumerate(header, 1) if cell.strip())  # The rest is padding.
    names = [cell.strip() or f"column_{n}" for n, cell in enumerate(header[:width], 1)]
    for count, (number, cells, _) in enumerate(rows):
        place = f"{name}, line {number}"
        if not width <= len(cells) <= len(header) or "".join(cells[width:]).strip():
            raise InputError(
                f"{place}: {len(cells)} cells, where the header has {width}; put quotes around "
                "text that holds the delimiter or a line break, or give --delimiter"
            )
        ours, theirs = ([cell.strip().lower() for cell in row[:width]] for row in (header, cells))
        if ours == theirs and form.repeated_header:
            continue
        # With --columns there is said to be no header, so only the first row is in doubt.
        is_data = form.repeated_header is False or (form.columns and count)
        if sorted(ours) == sorted(theirs) and not is_data:
            skip = "give --repeated_header to skip it" if ours == theirs else "split the file there"
            raise InputError(f"{place} looks like a header; {skip}, or give --norepeated_header")
        if not cells[prompt]:
            raise InputError(f"{place}: the prompt is empty; fill it in or remove the row")
        yield form.record(tuple(zip(names, cells, strict=False)), Record("", number), name)
