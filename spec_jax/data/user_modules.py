"""Imports of a user's own modules, such as those that register seqio tasks."""

import contextlib
import os
import sys
from collections.abc import Iterator

from spec_jax.errors import InputError

REMEDIES = {
    **dict.fromkeys(("seqio", "tensorflow", "tensorflow_datasets"), 'pip install ".[seqio]"'),
    # Its own dependencies would replace seqio with a nightly build.
    "t5": "pip install --no-deps t5 && pip install babel editdistance scikit-learn",
    "t5x": "move the tasks to a module that does not import it, or install T5X",
}


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Lets an import search the working folder, as under `python -m`, and explains its failure."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        yield
    except ImportError as error:
        package = str(error.name).partition(".")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and package == error.name
        remedy = REMEDIES.get(package, "install it, or add its folder to PYTHONPATH")
        cause = f"{error}; {remedy}" if is_absent else error
        raise InputError(f"cannot import {module}: {cause}") from error
