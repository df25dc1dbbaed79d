"""Reads prompts from text and JSON Lines files."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spec_jax.errors import InputError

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


class Record(NamedTuple):
    prompt: str
    line: int
    target: str | None = None  # The reference answer, if the file has one.


def read_prompts(path: str | Path, field: str | None = None) -> list[Record]:
    """A prompt for each line that is not blank. `field` names it in a .jsonl file's objects."""
    path = Path(path).expanduser()
    kind = path.suffix.lower()
    if kind not in (".txt", ".jsonl", ".ndjson", ""):
        raise InputError(f"{path}: prompts are read from .txt and .jsonl files, not {kind}")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if kind in (".txt", ""):
        if field is not None:
            raise InputError(f"{path} is plain text, so it has no field {field!r}")
        return parse_lines(content, str(path))
    records = [
        _parse_object(line, number, field, f"{path}, line {number}")
        for number, line in _lines(decode_text(content, str(path)))
    ]
    return _not_empty(records, str(path))


def parse_lines(content: bytes, name: str) -> list[Record]:
    lines = _lines(decode_text(content, name))
    return _not_empty([Record(line, number) for number, line in lines], name)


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


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(LINE_END.split(text), 1) if line.strip())


def _not_empty(records: list[Record], name: str) -> list[Record]:
    if not records:
        raise InputError(f"{name} holds no prompts")
    return records


def _parse_object(line: str, number: int, field: str | None, place: str) -> Record:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(
            f"{place}: not valid JSON ({cause}); put one object on each line"
        ) from None
    if isinstance(value, str):
        return Record(value, number)
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object or a string, not {type(value).__name__}")
    wanted = PROMPT_FIELDS if field is None else (field.lower(),)
    found = _matching(value, wanted)
    if len(found) != 1:
        raise InputError(
            f"{place}: expected exactly one field called {' or '.join(wanted)}, but the fields "
            f"are {', '.join(value) or 'none'}; choose one with --field"
        )
    prompt = value[found[0]]
    if not isinstance(prompt, str):
        raise InputError(f"{place}: {found[0]} should be a string, not {prompt!r:.40}")
    targets = [value[key] for key in _matching(value, TARGET_FIELDS) if isinstance(value[key], str)]
    return Record(prompt, number, targets[0] if targets else None)


def _matching(value: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    return [key for key in value if key.strip().lower() in names]
