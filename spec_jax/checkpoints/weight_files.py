"""A Hugging Face model's tensors, in one file or sharded, by their names in PyTorch."""

import functools
from collections.abc import Callable
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, the name "bfloat16".
import numpy as np
import safetensors

from spec_jax.checkpoints.flax_files import as_in_torch, open_flax
from spec_jax.checkpoints.repository import Repository
from spec_jax.errors import InputError
from spec_jax.models.pretrained import Tensors

FORMATS = ("model.safetensors", "flax_model.msgpack")  # In the order of preference.
INDEX = ".index.json"
PICKLES = ("pytorch_model.bin.index.json", "pytorch_model.bin")
FLOAT_TYPES = ("F32", "BF16", "F16")


def open_weights(repository: Repository) -> Tensors:
    tensors: Tensors = {}
    for name in _file_names(repository, lambda name: repository.find(name) is not None):
        if (path := repository.find(name)) is None:
            repository.check_reached(name)
            raise InputError(f"{repository.name} lacks {name}, which its index lists")
        tensors |= open_flax(path) if name.endswith(".msgpack") else open_safetensors(path)
    return tensors


def open_safetensors(path: Path) -> Tensors:
    def read(name: str) -> np.ndarray:
        # Opened anew each time: a file that stays mapped counts as memory in use.
        with safetensors.safe_open(path, "numpy") as file:
            if (kind := file.get_slice(name).get_dtype()) not in FLOAT_TYPES:
                raise InputError(
                    f"{path}: {name} is {kind}; use a checkpoint in float32, bfloat16 or float16"
                )
            return np.asarray(file.get_tensor(name))

    try:
        with safetensors.safe_open(path, "numpy") as file:
            names, metadata = file.keys(), file.metadata() or {}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged or incomplete ({error}); delete it and fetch it again"
        ) from error
    tensors: Tensors = {name: functools.partial(read, name) for name in names}
    return as_in_torch(tensors) if metadata.get("format") == "flax" else tensors


def bytes_to_download(repository: Repository) -> int:
    """The size of the weights that are not on this machine yet."""
    names = _file_names(repository, lambda name: repository.bytes_to_download(name) is not None)
    return sum(repository.bytes_to_download(name) or 0 for name in names)


def _file_names(repository: Repository, exists: Callable[[str], bool]) -> list[str]:
    for single in FORMATS:
        if exists(single):
            return [single]
        if weight_map := (repository.read_json(single + INDEX) or {}).get("weight_map"):
            return sorted(set(weight_map.values()))
    repository.check_reached("its weights")
    if any(repository.bytes_to_download(name) is not None for name in PICKLES):
        raise InputError(
            f"{repository.name} has only pickled weights, which can run code and are never opened; "
            "if its page on the hub has a pull request that adds safetensors, give that as "
            'revision="refs/pr/N"; otherwise load it with transformers, and call '
            "`save_pretrained(folder)` on the model and on its tokenizer"
        )
    raise InputError(
        f"{repository.name} has no weights: neither {' nor '.join(FORMATS)}, whole or in shards"
    )
