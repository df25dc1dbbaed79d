"""A list that is kept in a temporary file once it is large."""

import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from spec_jax.errors import naming

Item = TypeVar("Item", covariant=True)

IN_MEMORY_BYTES = 1 << 20


class Spool(Generic[Item]):
    """Takes all of `items` at once, so that any error comes first, and gives them back as often as
    it is iterated over. The file has no name, and goes when the spool does."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        for item in items:
            with naming(tempfile.gettempdir()):
                pickle.dump(item, self._file)
            self._count += 1
        with naming(tempfile.gettempdir()):
            self._file.flush()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Item:
        """Reads all the items before it too."""
        return next(itertools.islice(self, range(self._count)[index], None))

    def __iter__(self) -> Iterator[Item]:
        offset = 0
        for _ in range(self._count):
            self._file.seek(offset)  # Another iterator may have moved it.
            item = pickle.load(self._file)
            offset = self._file.tell()
            yield item
