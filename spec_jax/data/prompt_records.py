"""A prompt with its place in a file, and how one is picked from a row's named values."""

import codecs
import dataclasses
import io
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from spec_jax.data.json_values import as_text
from spec_jax.declarations import Declared, OptionDoc
from spec_jax.errors import InputError
from spec_jax.limits import whole

PROMPT_FIELDS = ("prompt", "inputs", "text")
TARGET_FIELDS = ("targets", "target")
MAX_NESTING = 100  # Of the lists and objects in a field. Much deeper ones could not be written.

Pairs = tuple[tuple[str, Any], ...]  # Names and values, in which a name may repeat.


class Record(NamedTuple):
    prompt: str
    line: int  # Where it begins.
    target: str | None = None  # The reference answer, if the file has one.
    item: int | None = None  # Its number in a JSON array, whose items may share a line.
    others: Pairs = ()  # Its other fields, such as an id.
    fields: Pairs = ()  # All of a JSON object's, if the file is to be written again.

    def place(self, file: object) -> str:
        return f"{file}, line {self.line}" + (f", item {self.item}" if self.item else "")


@dataclasses.dataclass(frozen=True)
class FileFormat(Declared):
    """What a prompt file cannot say for itself."""

    field: Annotated[str | None, "The prompt's key or column. [prompt, inputs or text]"] = None
    target_field: Annotated[str | None, "The reference's, or empty for none. [targets]"] = None
    columns: Annotated[
        Sequence[str] | None, OptionDoc("list", "For a table with no header, as in prompt,targets.")
    ] = None
    quoted: Annotated[
        bool | None, "Quotes enclose a table's cells. --noquoted makes them text."
    ] = None
    encoding: Annotated[str | None, "Unless a byte-order mark says, as in cp1252. [UTF-8]"] = None
    delimiter: Annotated[str | None, "The character between a table's cells. [the header's]"] = None
    header_line: Annotated[
        int | None, "The line of a table's header. What is above it is not read.", whole(1, 2**31)
    ] = None
    repeated_header: Annotated[
        bool | None,
        "Skip rows that equal a table's header. --norepeated_header reads them as data.",
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = isinstance(self.columns, list | tuple | None)
        if not listed or not all(isinstance(name, str) for name in self.columns or ()):
            raise InputError(f"columns must be a list of names, not {self.columns!r:.60}")
        try:
            io.TextIOWrapper(io.BytesIO(), codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise InputError(f"unknown encoding {self.encoding!r}; try one like cp1252") from None
        delimiter = "," if self.delimiter is None else self.delimiter
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise InputError(f"delimiter must be one character, such as ';', not {delimiter!r}")
        if self.header_line is not None and self.columns:
            raise InputError("columns is for a table with no header; leave header_line out")

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return PROMPT_FIELDS if self.field is None else (self.field.strip().lower(),)

    def prompt_index(self, names: Sequence[str], place: str, remedy: str = "") -> int:
        if len(found := find(names, self.prompt_names)) != 1:
            raise InputError(
                f"{place}: expected exactly one field called {' or '.join(self.prompt_names)}, but "
                f"the fields are {', '.join(names) or 'none':.200}; name the prompt's with --field "
                f"and the reference's with --target_field{remedy}"
            )
        return found[0]

    def record(self, value: Any, blank: Record, name: str, keep: bool = False) -> Record:
        """Fills in `blank` from a string, or from pairs of names and values.

        With `keep`, the record has all its `fields`, and a null is an empty prompt.
        """
        place = blank.place(name)
        if isinstance(value, str) and self.field is None and not self.target_field:
            return blank._replace(prompt=value)
        if not isinstance(value, tuple):
            field = self.field or self.target_field
            expected = "or a string" if field is None else f"with the field {field!r}"
            found = _plain(value, place)
            raise InputError(f"{place}: expected an object {expected}, not {found!r:.40}")
        pairs = [(key, _plain(each, place)) for key, each in value]
        target_index, target = self._target(pairs, place)
        prompt_index = self.prompt_index([key for key, _ in pairs], place)
        key, prompt = pairs[prompt_index]
        if keep:
            blank, prompt = blank._replace(fields=tuple(pairs)), "" if prompt is None else prompt
        if not isinstance(prompt, str):
            raise InputError(f"{place}: {key} should be a string, not {prompt!r:.40}")
        others = (pair for i, pair in enumerate(pairs) if i not in (prompt_index, target_index))
        return blank._replace(prompt=prompt, target=target, others=tuple(others))

    def _target(self, pairs: Sequence[tuple[str, Any]], place: str) -> tuple[int, str | None]:
        """The index of the reference's field, or -1, and the reference if it is not empty."""
        if self.target_field == "":
            return -1, None
        wanted = [self.target_field.strip().lower()] if self.target_field else TARGET_FIELDS
        found = find([key for key, _ in pairs], wanted)
        if self.target_field and not found:
            raise InputError(f"{place} has no field {self.target_field!r}")
        for index in found:
            key, value = pairs[index]
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
            if value and isinstance(value, list | dict):
                raise InputError(
                    f"{place}: {key} should be one text, not {value!r:.40}; "
                    "to do without references, give --target_field= with no name"
                )
            if value not in (None, "", [], {}):
                return index, as_text(value)
        return next(iter(found), -1), None


def find(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if name.strip().lower() in wanted]


def without_collisions(pairs: Iterable[tuple[str, Any]], taken: Collection[str]) -> dict[str, Any]:
    """An input's fields for an output record. A name that is `taken`, or repeats, gets a prefix."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        while name in taken or name in fields:
            name = f"input_{name}"
        fields[name] = value
    return fields


def _plain(value: Any, place: str, depth: int = 0) -> Any:
    """With dictionaries for the objects, which the JSON reader leaves as pairs."""
    if depth > MAX_NESTING:
        raise InputError(f"{place}: a field is nested more than {MAX_NESTING} deep")
    if isinstance(value, tuple):
        return {key: _plain(each, place, depth + 1) for key, each in value}
    if isinstance(value, list):
        return [_plain(each, place, depth + 1) for each in value]
    return value
