"""A folder on disk or in a bucket, read through TensorStore."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spec_jax.checkpoints import network
from spec_jax.errors import InputError

# A probe does not queue behind the reads, and gives up where they would try 32 times.
PROBE_CONTEXT = {
    "gcs_request_concurrency": {"limit": 1},
    "gcs_request_retries": {"max_retries": 3, "initial_delay": "0.25s", "max_delay": "1s"},
}


# Without a cache, the index of an Orbax database is fetched again for every entry that is read.
INDEX_CACHE, INDEX_BYTES = "cache_pool#index", 100_000_000
REFUSALS = ("PERMISSION_DENIED", "UNAUTHENTICATED")  # How TensorStore's messages for them begin.


def is_remote(name: object) -> bool:
    return isinstance(name, str) and name.startswith("gs://")


def check_reachable(*names: object) -> None:
    """Raises an InputError if one of `names` is in a bucket that does not answer."""
    for name in filter(is_remote, names):
        Store(str(name))


class Store:
    def __init__(self, name: str | os.PathLike[str], ocdbt: bool = False) -> None:
        """`ocdbt`: the folder is one of Orbax's databases, and what is read are its entries."""
        # Without this, a connection that falls silent is never given up and tried again.
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "30")
        import tensorstore  # Slow to import, and Hugging Face models do without it.

        self.name = os.fspath(name).rstrip("/")
        if is_remote(self.name):
            bucket, _, path = self.name.removeprefix("gs://").partition("/")
            self._bucket = bucket
            with self._explaining(""):
                _first_probe(bucket)
            spec: dict[str, Any] = {
                "driver": "gcs",
                "bucket": bucket,
                "path": f"{path}/".lstrip("/"),
            }
        else:
            spec = {"driver": "file", "path": f"{Path(self.name).expanduser().resolve()}/"}
        self.spec = {"driver": "ocdbt", "base": spec, "cache_pool": INDEX_CACHE} if ocdbt else spec
        self._tensorstore = tensorstore
        self._context = tensorstore.Context({INDEX_CACHE: {"total_bytes_limit": INDEX_BYTES}})
        self._files = self._wait(tensorstore.KvStore.open(self.spec, context=self._context), "")

    def read(self, file: str) -> bytes | None:
        # A finished checkpoint does not change, so a cached index of any age will do.
        result = self._wait(self._files.read(file, staleness_bound=0), file)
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
            "recheck_cached_metadata": False,
            "recheck_cached_data": False,
        }
        return self._wait(self._tensorstore.open(spec, read=True, context=self._context), folder)

    def read_array(self, array: Any, folder: str) -> Any:
        return self._wait(array.read(), folder)

    def _wait(self, future: Any, file: str) -> Any:
        with self._explaining(file):
            if is_remote(self.name):
                return network.transfer(future, lambda: _probe(self._bucket))
            return future.result()

    @contextlib.contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TimeoutError) as error:
            cause = re.split(r" \[[a-z_ ]+=", str(error))[0].replace("\n", " ")
            if not is_remote(self.name) or cause.startswith(("NOT_FOUND", "DATA_LOSS")):
                remedy = "copy the checkpoint again"
            elif cause.startswith(REFUSALS):
                remedy = (
                    "give credentials that may read and list it, with `gcloud auth "
                    "application-default login` or GOOGLE_APPLICATION_CREDENTIALS"
                )
            else:
                remedy = "check the path and the connection"
            raise InputError(f"cannot read {self.name}/{file} ({cause}); {remedy}") from error


def _probe(bucket: str) -> None:
    """Raises unless the bucket answers. That a file is missing or forbidden is an answer."""
    import tensorstore

    spec = {"driver": "gcs", "bucket": bucket, "context": PROBE_CONTEXT}
    try:
        network.answer(tensorstore.KvStore.open(spec).result().read("probe"))
    except ValueError as error:
        if not str(error).startswith(REFUSALS):
            raise


@functools.cache
def _first_probe(bucket: str) -> None:
    """With standard error shut. If TensorStore finds no credentials, which a public bucket does
    not need, its C++ logs that as an error, and no setting turns that off."""
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(2), "w") as usual:
        os.dup2(nowhere.fileno(), 2)
        try:
            _probe(bucket)
        finally:
            os.dup2(usual.fileno(), 2)
