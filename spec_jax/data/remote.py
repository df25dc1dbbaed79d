"""Files that are named by a URL, such as gs://bucket/name, through fsspec."""

import contextlib
from collections.abc import Iterator
from typing import Any

import fsspec

from spec_jax.errors import InputError


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


def file_system(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of `url`, and the path within it."""
    try:
        found: tuple[Any, str] = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:  # fsspec's message names the package to install.
        raise InputError(f"cannot open {url}: {error}") from None
    return found


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    """Turns a failure into an OSError that names `url`. Each store has errors of its own."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise OSError(f"{url}: {type(error).__name__}: {error}") from error
