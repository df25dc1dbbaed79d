"""From a file's bytes to its text and its lines."""

import codecs
import functools
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import webencodings

from spec_jax.errors import InputError, naming
from spec_jax.limits import MAX_LINE_CHARACTERS
from spec_jax.spool import IN_MEMORY_BYTES

BYTE_ORDER_MARK = "\ufeff"  # Joining two files leaves one at the start of a line.
REMEDY = "save it as UTF-8, or name its encoding, as in --encoding=cp1252"
PIECE_BYTES = 1 << 16


def decode(
    file: IO[bytes], name: str, encoding: str | None = None, start: bytes = b""
) -> Iterator[str]:
    """The text, in pieces. A byte-order mark takes precedence over `encoding`.

    `start` is what has already been read from the file.
    """
    codec, line = codecs.lookup(encoding or "utf-8"), 1
    pieces = itertools.chain([start], iter(functools.partial(file.read, PIECE_BYTES), b""))
    try:
        texts, _ = webencodings.iter_decode(
            pieces, webencodings.Encoding(codec.name, codec), "strict"
        )
        for text in texts:
            line += text.partition("\0")[0].count("\n")
            if "\0" in text:
                raise InputError(f"{name}, line {line}: no text has NUL characters; {REMEDY}")
            yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise InputError(f"{name}, line {line}: not {codec.name.upper()}; {REMEDY}") from None


def unicode_like(start: bytes, encoding: str | None) -> str:
    """The encoding for new text that goes to whatever program saved a file with this `start`.

    Excel takes a file with no byte-order mark to be in a code page, which cannot hold every text.
    """
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    is_plain = codecs.lookup(encoding or "utf-8").name == "utf-8" and start != codecs.BOM_UTF8
    return "utf-8" if is_plain else "utf-8-sig"


def open_text(pieces: Iterable[str], newline: str | None) -> IO[str]:
    """A temporary copy that can be read again, even of a pipe. `newline` is as for `open`."""
    copy = tempfile.SpooledTemporaryFile(  # noqa: SIM115
        IN_MEMORY_BYTES, "w+", encoding="utf-8", newline=newline, errors="surrogatepass"
    )
    for piece in pieces:
        with naming(tempfile.gettempdir()):
            copy.write(piece)
    copy.seek(0)
    return copy


def lines(text: IO[str], name: str, cr_ends_lines: bool = False) -> Iterator[tuple[int, str]]:
    """Every line from the file's start, without its end, and its number.

    Lines are counted as `wc -l` and sacrebleu count them: a carriage return by itself is part of
    a line, unless the file has no line feed or `cr_ends_lines`.
    """
    text.seek(0)
    number = 0
    for whole in text:
        content = whole.removesuffix("\n")
        if cr_ends_lines or (number == 0 and content == whole):
            parts = content.removesuffix("\r").split("\r")
        else:
            parts = [content.rstrip("\r")]
        for line in parts:
            number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{name}, line {number}: {len(line):,} characters, where the limit is "
                    f"{MAX_LINE_CHARACTERS:,}; split it"
                )
            yield number, line.removeprefix(BYTE_ORDER_MARK)


def filled_lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Those of `lines` that are not blank."""
    return ((number, line) for number, line in lines(text, name) if line.strip())
