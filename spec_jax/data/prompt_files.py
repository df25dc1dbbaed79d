"""Reads prompts from text, JSON Lines, JSON, CSV and TSV files."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from spec_jax.errors import InputError
from spec_jax.limits import MAX_LINE_CHARACTERS

PROMPT_FIELDS = ("prompt", "inputs", "text")
TARGET_FIELDS = ("targets", "target")
# UTF-32's marks begin as UTF-16's do, so they come first.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
LINE_END = re.compile(r"\r\n|\r|\n")  # str.splitlines would also split inside JSON strings.
DELIMITERS = (",", ";", "\t", "|")
BETWEEN_ITEMS = re.compile(r"\s*,?\s*")
# Objects stay lists of pairs, so that a repeated name is seen.
JSON = json.JSONDecoder(object_pairs_hook=tuple)


class Record(NamedTuple):
    prompt: str
    line: int  # Where it begins.
    target: str | None = None  # The reference answer, if the file has one.
    item: int | None = None  # Its number in a JSON array, whose items may share a line.

    def place(self, file: object) -> str:
        return f"{file}, line {self.line}" + (f", item {self.item}" if self.item else "")


def read_prompts(path: str | Path, field: str | None = None) -> list[Record]:
    """`field` names the prompt's column or key. Blank lines are skipped."""
    path = Path(path).expanduser()
    kind = path.suffix.lower() or ".txt"
    if kind not in PARSERS:
        raise InputError(f"{path}: prompts are read from {', '.join(PARSERS)} files, not {kind}")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return parse_prompts(content, str(path), kind, field)


def parse_prompts(
    content: bytes, name: str, kind: str = ".txt", field: str | None = None
) -> list[Record]:
    text = LINE_END.sub("\n", decode_text(content, name))
    if not (records := list(PARSERS[kind](text, name, field))):
        raise InputError(f"{name} holds no prompts")
    return records


def decode_text(content: bytes, name: str) -> str:
    """UTF-8, unless a byte-order mark says otherwise. Other encodings cannot be told apart."""
    marked = (encoding for mark, encoding in BYTE_ORDER_MARKS if content.startswith(mark))
    encoding = next(marked, "utf-8")
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = len(LINE_END.split(content[: error.start].decode(encoding, "replace")))
        raise InputError(f"{name}, line {line}: not {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} is binary, or UTF-16 with no byte-order mark; save it as UTF-8")
    return text


def _lines(text: str, name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}, line {number}: {len(line):,} characters, where the limit is "
                f"{MAX_LINE_CHARACTERS:,}; split it"
            )
        if line.strip():
            yield number, line


def _parse_text(text: str, name: str, field: str | None) -> list[Record]:
    if field is not None:
        raise InputError(f"{name} is plain text, so it has no field {field!r}")
    records = [Record(line, number) for number, line in _lines(text, name)]
    if records and len(cells := records[0].prompt.split("\t")) > 1 and _find(cells, PROMPT_FIELDS):
        raise InputError(f"{records[0].place(name)} looks like a table's header; name it .tsv")
    return records


def _parse_json(text: str, name: str, field: str | None) -> Iterator[Record]:
    """An array, or a value on each line, whichever the file's name says."""
    if not text.lstrip().startswith("["):
        for number, line in _lines(text, name):
            yield _record(_decode(line, name, number), Record("", number), name, field)
        return
    number, counted, start = 1, 0, text.index("[") + 1
    for item, value in enumerate(_decode(text, name, 1), 1):
        start += len(BETWEEN_ITEMS.match(text, start)[0])  # type: ignore[index]
        number, counted = number + text.count("\n", counted, start), start
        yield _record(value, Record("", number, item=item), name, field)
        start = JSON.raw_decode(text, start)[1]


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        return JSON.decode(text)
    except (ValueError, RecursionError) as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise InputError(
            f"{name}, line {line}: not valid JSON ({cause}); "
            "give one array, or one object on each line"
        ) from None


def _parse_table(text: str, name: str, field: str | None) -> list[Record]:
    """The delimiter is the one that shows the prompt's column in the header."""
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's hint.
    header = next((line for _, line in list(_lines(text, name))), "")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # Spaces after the delimiters of the header are layout, and so they are below it.
    styles = {d: {"delimiter": d, "skipinitialspace": f"{d} " in header} for d in DELIMITERS}
    cells: dict[str, list[str]] = {
        each: next(_reader(header, styles[each]), []) for each in DELIMITERS
    }
    widest = max(DELIMITERS, key=lambda each: len(cells[each]))
    fitting = [each for each in DELIMITERS if _find(cells[each], _wanted(field))] or [widest]
    errors = []
    for delimiter in fitting:  # A single column fits them all.
        # Tab-separated files are often written with no quoting at all.
        is_tsv = delimiter == "\t" and (len(fitting) == 1 or name.lower().endswith(".tsv"))
        for quote in ('"', None) if is_tsv else ('"',):
            reader = _reader(text, styles[delimiter] | {"quotechar": quote, "strict": True})
            try:
                return list(_parse_rows(reader, name, field))
            except InputError as error:
                errors.append(error)
    raise errors[0]


def _reader(text: str, style: dict[str, Any]) -> Any:
    return csv.reader(io.StringIO(text), **style)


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


PARSERS: dict[str, Any] = {
    ".txt": _parse_text,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _parse_json),
    **dict.fromkeys((".csv", ".tsv"), _parse_table),
}
