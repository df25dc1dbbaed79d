"""The table that `spec-jax generate` writes: the input's rows, with columns for the answers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from spec_jax.data.json_values import as_text
from spec_jax.data.prompt_files import Records
from spec_jax.data.prompt_records import Record, find, without_collisions
from spec_jax.data.prompt_tables import Kind, Row, Table
from spec_jax.spool import Spool

# A spreadsheet computes a cell that begins with one of these signs, or its full-width form.
SIGNS = r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]"
FORMULA = re.compile(rf"[\t\r]|{SIGNS}")
NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)*([eE][-+]?[0-9]+)?")
# Where a formula would begin if a spreadsheet split the row at another delimiter than ours.
INNER_FORMULA = re.compile(rf"[,;\t]{SIGNS}")


def table_lines(
    records: Records, columns: Sequence[str], answers: Iterable[Sequence[str]], tabs: bool
) -> Iterator[str]:
    """Yields each row without its line end, as far as the answers go.

    Args:
        records: The prompts, with their table if they came from one.
        columns: The names of the new columns. They get a prefix if the table has such a name.
        answers: For each prompt in order, the text of its new cells.
        tabs: Put tabs between the cells, whatever the table's own delimiter is.
    """
    table = records.table or _as_table(records)
    delimiter = "\t" if tabs else table.delimiter
    while find(table.names, columns):
        columns = [f"new_{name}" for name in columns]

    def line(row: Row, new: Sequence[str] = ()) -> str:
        if row.kind is Kind.OUTSIDE:
            return _joined(row.cells, delimiter)
        new = columns if row.kind is Kind.HEADER else [_never_a_formula(cell) for cell in new]
        cells = _padded(row.cells, len(table.names)) + _padded(new, len(columns))
        return _joined(cells, delimiter)

    rows = iter(table.rows)
    for count, cells in enumerate(answers, 1):
        if count == 1 and table.has_hint and not tabs:
            yield f"sep={delimiter}"
        while (row := next(rows)).kind is not Kind.PROMPT:
            yield line(row)
        yield line(row, cells)
        if count == len(records):
            yield from map(line, rows)


def _as_table(records: Records) -> Table:
    """For prompts that came from text or JSON. A text file's blank lines become empty rows."""

    def fields(record: Record) -> dict[str, object]:
        own = {"prompt": record.prompt} | ({"targets": record.target} if record.target else {})
        return without_collisions(record.others, ("prompt", "targets")) | own

    names = list(dict.fromkeys(name for record in records for name in fields(record)))

    def rows() -> Iterator[Row]:
        yield Row(Kind.HEADER, [_never_a_formula(name) for name in names])
        blank, line = Row(Kind.NO_PROMPT, []), 0
        for record in records:
            if records.line_count:
                yield from [blank] * (record.line - 1 - line)
            line, values = record.line, map(fields(record).get, names)
            texts = ("" if value is None else as_text(value) for value in values)
            yield Row(Kind.PROMPT, [_never_a_formula(text) for text in texts])
        yield from [blank] * ((records.line_count or line) - line)

    return Table(names, Spool(rows()))


def _never_a_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would compute."""
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def _padded(cells: Sequence[str], count: int) -> list[str]:
    return [*cells, *[""] * (count - len(cells))]


def _joined(cells: Sequence[str], delimiter: str) -> str:
    line, quote_all = io.StringIO(), any(map(INNER_FORMULA.search, cells))
    csv.writer(
        line, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    ).writerow(cells)
    return line.getvalue().removesuffix("\r\n")
