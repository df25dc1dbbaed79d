"""A folder on disk or in a bucket, read through TensorStore."""

import os
import re
from pathlib import Path
from typing import Any

from spec_jax.errors import InputError


def is_remote(name: object) -> bool:
    return isinstance(name, str) and name.startswith("gs://")


class Store:
    def __init__(self, name: str | os.PathLike[str], ocdbt: bool = False) -> None:
        """`ocdbt`: the folder is one of Orbax's databases, and what is read are its entries."""
        import tensorstore  # Slow to import, and Hugging Face models do without it.

        self.name = os.fspath(name).rstrip("/")
        if is_remote(self.name):
            bucket, _, path = self.name.removeprefix("gs://").partition("/")
            spec: dict[str, Any] = {
                "driver": "gcs",
                "bucket": bucket,
                "path": f"{path}/".lstrip("/"),
            }
        else:
            spec = {"driver": "file", "path": f"{Path(self.name).expanduser().resolve()}/"}
        self.spec = {"driver": "ocdbt", "base": spec} if ocdbt else spec
        self._tensorstore = tensorstore
        self._files = self._wait(tensorstore.KvStore.open(self.spec), "")

    def read(self, file: str) -> bytes | None:
        result = self._wait(self._files.read(file), file)
        return bytes(result.value) if result.state == "value" else None

    def require(self, file: str) -> bytes:
        if (content := self.read(file)) is None:
            raise InputError(f"{self.name}/{file} is missing")
        return content

    def files(self, prefix: str = "") -> list[str]:
        """All below the folder whose paths start with `prefix`."""
        keys = self._tensorstore.KvStore.KeyRange(prefix, f"{prefix}\x7f")
        return [key.decode() for key in self._wait(self._files.list(keys), prefix)]

    def open_array(self, folder: str, driver: str) -> Any:
        spec = {
            "driver": driver,
            "kvstore": self.spec | {"path": f"{self.spec.get('path', '')}{folder}/"},
            "fill_missing_data_reads": False,  # Zarr would read a missing chunk as zeros.
        }
        return self._wait(self._tensorstore.open(spec, read=True), folder)

    def read_array(self, array: Any, folder: str) -> Any:
        return self._wait(array.read(), folder)

    def _wait(self, future: Any, file: str) -> Any:
        try:
            return future.result()
        except ValueError as error:
            cause = re.split(r" \[[a-z_ ]+=", str(error))[0].replace("\n", " ")
            raise InputError(
                f"cannot read {self.name}/{file} ({cause}); copy the checkpoint again"
            ) from error
