"""Files that are named by a URL, such as gs://bucket/name, through fsspec."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import fsspec

from spec_jax.checkpoints import network
from spec_jax.errors import InputError

# It logs a traceback for each error that it raises, and we report those in one line.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


def file_system(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of `url`, and the path within it, once its server has answered."""

    def connect() -> tuple[Any, str]:
        files, path = fsspec.core.url_to_fs(url)  # This may search for credentials.
        _probe(files, path)
        return files, path

    try:
        found: tuple[Any, str] = network.answer(network.in_background(connect))
    except TimeoutError as error:
        raise InputError(f"cannot reach {url} ({error}); check the connection") from None
    except Exception as error:  # Each store has its own. fsspec's names the package to install.
        raise InputError(f"cannot open {url}: {error}") from None
    return found


def watched(files: fsspec.AbstractFileSystem, path: str, request: Callable[[], Any]) -> Any:
    """The result of a `request` to `files`, or a TimeoutError if they stop answering for `path`."""

    def probe() -> None:
        network.answer(network.in_background(lambda: _probe(files, path)))

    return network.transfer(network.in_background(request), probe)


def _probe(files: fsspec.AbstractFileSystem, path: str) -> None:
    with contextlib.suppress(Exception):  # A refusal is an answer, which the real request reports.
        files.invalidate_cache()
        files.info(path)


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    """Turns a failure into an OSError that names `url`. Each store has errors of its own."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise OSError(f"{url}: {type(error).__name__}: {error}") from error
