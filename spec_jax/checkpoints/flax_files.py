"""transformers' flax_model.msgpack, a tensor at a time, where Flax would read the whole file."""

import functools
from collections.abc import Iterator
from pathlib import Path

import msgpack
import numpy as np
from flax import serialization

from spec_jax.errors import InputError
from spec_jax.models.pretrained import Tensors

WEIGHTS = ("kernel", "embedding", "scale")  # PyTorch calls each of these "weight".
LEAVES = (*WEIGHTS, "weight", "bias", "final_logits_bias")
FLOAT_TYPES = ("float32", "bfloat16", "float16")


def open_flax(path: Path) -> Tensors:
    """With PyTorch's names and layouts."""

    def read(keys: tuple[str, ...], start: int, end: int) -> np.ndarray:
        with path.open("rb") as file:
            file.seek(start)
            tensor = np.asarray(serialization.msgpack_restore(file.read(end - start)))
        if tensor.dtype.name not in FLOAT_TYPES:
            raise InputError(f"{path}: {'/'.join(keys)} is {tensor.dtype}, and not a float")
        return tensor

    try:
        with path.open("rb") as file:
            leaves = list(_walk(msgpack.Unpacker(file, max_buffer_size=0), ()))
    except (msgpack.UnpackException, ValueError, TypeError, OSError) as error:
        raise InputError(
            f"{path} is damaged or incomplete ({error!r}); delete it and fetch it again"
        ) from error
    return as_in_torch({".".join(leaf[0]): functools.partial(read, *leaf) for leaf in leaves})


def as_in_torch(tensors: Tensors) -> Tensors:
    """From Flax's paths, joined with dots. In PyTorch, a kernel is a transposed "weight"."""

    def transposed(name: str) -> np.ndarray:
        return tensors[name]().T

    renamed: Tensors = {}
    for name, read in tensors.items():
        *modules, leaf = name.removeprefix("params.").split(".")
        torch_name = ".".join([*modules, "weight" if leaf in WEIGHTS else leaf])
        renamed[torch_name] = functools.partial(transposed, name) if leaf == "kernel" else read
    return renamed


def _walk(
    unpacker: msgpack.Unpacker, keys: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], int, int]]:
    """Each tensor's keys, and where its bytes start and end."""
    for _ in range(unpacker.read_map_header()):
        key = str(unpacker.unpack())
        if key in LEAVES:
            start = unpacker.tell()
            unpacker.skip()
            yield (*keys, key), start, unpacker.tell()
        else:
            yield from _walk(unpacker, (*keys, key))
