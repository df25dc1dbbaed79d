"""Tells which format a name refers to."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.checkpoints.huggingface import HuggingFaceModel
from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.store import is_remote
from spec_jax.checkpoints.t5x import open_t5x
from spec_jax.checkpoints.weight_files import bytes_to_download
from spec_jax.errors import InputError
from spec_jax.models.config import Config

T5X_SIGNS = ("checkpoint", "checkpoint_*", "state", "target.*")
HUGGING_FACE_SIGNS = ("config.json", "adapter_config.json")


class ModelFiles(NamedTuple):
    """A model that has been found. Calling it opens its weights, which may download gigabytes."""

    open: Callable[[], Checkpoint]
    config: Callable[[], Config]  # From its small files alone.
    names: tuple[str, ...]  # Its own, and those of any models that it says it was made from.
    model_type: str = "t5"
    repositories: tuple[Repository, ...] = ()  # Where its tokenizer may be, in order.
    download_size: Callable[[], int] = lambda: 0  # The bytes that opening it would fetch.

    def __call__(self) -> Checkpoint:
        return self.open()


def is_t5x(name: object) -> bool:
    if is_remote(name):
        return True
    if not isinstance(name, str | os.PathLike) or not name:
        return False
    folder = Path(name).expanduser()
    if not folder.is_dir() or any((folder / sign).exists() for sign in HUGGING_FACE_SIGNS):
        return False
    return folder.name.startswith("checkpoint_") or any(any(folder.glob(s)) for s in T5X_SIGNS)


def locate(
    name: str | os.PathLike[str], revision: str | None = None, subfolder: str | None = None
) -> ModelFiles:
    """Finds a model without fetching its weights, and fails at once if there is none.

    Args:
        name: A name on the hub, a folder, or a T5X checkpoint.
        revision: A branch, tag or commit on the hub.
        subfolder: Where the model lies within its repository or folder.
    """
    if is_t5x(whole := f"{name}/{subfolder}" if subfolder else name):
        if revision is not None:
            raise InputError(f"{name} is a T5X checkpoint, which has no revisions; leave that out")
        opened = functools.partial(open_t5x, whole)
        return ModelFiles(opened, lambda: opened().config, (str(whole),))
    model = HuggingFaceModel(Repository(name, revision, subfolder))
    repositories = [model.repository, model.base]
    if subfolder:  # A trainer saves the tokenizer once, above its checkpoints.
        repositories.append(model.repository.root())
    size = functools.partial(bytes_to_download, model.base)
    names = model.repository.name, model.base.name, str(model.settings.get("_name_or_path", ""))
    kind = model.settings["model_type"]
    return ModelFiles(model.open, lambda: model.config, names, kind, tuple(repositories), size)
