"""Tells which format a name refers to."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.huggingface import open_huggingface, read_config
from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.store import is_remote
from spec_jax.checkpoints.t5x import open_t5x

T5X_SIGNS = ("checkpoint", "checkpoint_*", "state", "target.*")


def is_t5x(name: object) -> bool:
    if is_remote(name):
        return True
    if not isinstance(name, str | os.PathLike) or not name:
        return False
    folder = Path(name).expanduser()
    if not folder.is_dir() or (folder / "config.json").exists():
        return False
    return folder.name.startswith("checkpoint_") or any(any(folder.glob(s)) for s in T5X_SIGNS)


def locate(name: str | os.PathLike[str]) -> Callable[[], Checkpoint]:
    """Fails at once if there is no such model. The function it returns may download gigabytes."""
    if is_t5x(name):
        return functools.partial(open_t5x, name)
    repository = Repository(name)
    read_config(repository)
    return functools.partial(open_huggingface, repository)
