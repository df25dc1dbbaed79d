"""The files that `spec-jax translate` reads, and writes again in another language."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from spec_jax.data.json_values import as_text
from spec_jax.data.prompt_files import Records
from spec_jax.data.prompt_records import Record, find
from spec_jax.data.text_files import decode, unicode_like
from spec_jax.documents.formats import read_document
from spec_jax.documents.passages import Document, Piece
from spec_jax.documents.plain import PlainText
from spec_jax.errors import InputError
from spec_jax.jobs.answer_lines import TABLES, json_array
from spec_jax.jobs.answer_table import table_lines

COLUMN = "translation"


class Source(NamedTuple):
    name: str  # For messages.
    document: Document
    encoding: str  # For its translation.


def read_source(
    file: IO[bytes], name: str, form: str | None, keep_lines: bool, encoding: str | None
) -> Source:
    """For text and subtitles. `form` and `keep_lines` are as for `read_document`."""
    start = file.read(len(codecs.BOM_UTF8))
    if not (text := "".join(decode(file, name, encoding, start))).strip():
        raise InputError(f"{name} holds no text")
    try:
        document = read_document(text, form, keep_lines)
    except InputError as error:
        raise InputError(f"{name}, {error}") from None
    return Source(name, document, unicode_like(start, encoding))


class TableDocument:
    """A `Document` whose rows each get one more cell, with the translation of their prompt.

    Args:
        records: Read with `keep_table`.
        form: "csv", "tsv", "jsonl" or "json".

    Attributes:
        cells: Each row's translation, once it has been rendered.
    """

    def __init__(self, records: Records, form: str) -> None:
        self.records, self._form = records, form
        # A line break in a cell is meant, since cells are not wrapped.
        self._texts = [PlainText(each.prompt, keep_lines=True) for each in records]
        self.passages = [
            passage._replace(lines=[(0, record.line)])
            for record, text in zip(records, self._texts, strict=True)
            for passage in text.passages
        ]
        self.cells: list[str] = []

    def render(self, translations: Iterable[Sequence[Piece]]) -> str:
        rest = iter(translations)
        self.cells = [
            each.render(itertools.islice(rest, len(each.passages))) for each in self._texts
        ]
        end = self.records.table.line_end if self.records.table else "\n"
        return "".join(line + end for line in self._lines())

    def _lines(self) -> Iterator[str]:
        if self._form in TABLES:
            rows = ([cell] for cell in self.cells)
            return table_lines(self.records, [COLUMN], rows, tabs=self._form == "tsv")
        column, names = COLUMN, list({name for each in self.records for name, _ in each.fields})
        while find(names, [column]):
            column = f"new_{column}"
        objects = map(_json_object, self.records, itertools.repeat(column), self.cells)
        return json_array(objects, len(self.records)) if self._form == "json" else objects


def _json_object(record: Record, column: str, translation: str) -> str:
    """A number keeps its spelling, which `json.dumps` would change."""

    def as_json(value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)

    pairs = [*(record.fields or [("text", record.prompt)]), (column, translation)]
    return "{" + ", ".join(f"{as_json(name)}: {as_json(value)}" for name, value in pairs) + "}"
