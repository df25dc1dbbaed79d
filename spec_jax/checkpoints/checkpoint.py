"""A checkpoint of any format, and the step from it to a model in memory."""

import dataclasses
import hashlib
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.backend import STORAGE_BYTES, Storage
from spec_jax.hardware.choice import Placement
from spec_jax.hardware.memory import check_device_memory
from spec_jax.hardware.xla import ACTIVATIONS
from spec_jax.models.assembly import assemble
from spec_jax.models.config import Config
from spec_jax.models.linen import LinenModel
from spec_jax.progress import waiting

log = logging.getLogger(__name__)

MOST_READERS = 4  # Each holds one tensor beside the model.


@dataclasses.dataclass(frozen=True)
class Presets:
    """A checkpoint's own settings for generation, by transformers' names."""

    generation: Mapping[str, Any] | None = None  # None if its format has no place for any.
    tasks: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Opened and checked, with no weights read yet."""

    name: str
    config: Config
    end_tokens: tuple[int, ...]
    read: Callable[[str], np.ndarray]  # One parameter, by its name in the model's own tree.
    sliding_window: int | None = None  # Not implemented, so no text may be longer.
    presets: Presets = dataclasses.field(default_factory=Presets)
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)  # See `hashing`.
    # For an adapter, what stands for a parameter in `fingerprint` and `digest`: its base matrix
    # and its factors. Their product, which `read` gives, is rounded differently by each BLAS.
    read_unmerged: Callable[[str], np.ndarray] | None = None

    def read_checked(self, name: str) -> np.ndarray:
        tensor, shape = self.read(name), self.config.parameter_shapes()[name]
        if tensor.shape != shape:
            raise InputError(
                f"{self.name}: {name} has the shape {tensor.shape}, but the model's "
                f"configuration needs {shape}"
            )
        return tensor

    def rounded(self, dtype: str) -> "Checkpoint":
        """One whose every parameter is rounded to this type as it is read, even a norm's scale."""
        return dataclasses.replace(
            self, read=lambda name: self.read(name).astype(dtype, copy=False)
        )

    def hashing(self) -> "Checkpoint":
        """One that hashes tensors as they are read, so that `fingerprint` is free after loading."""
        hashes: dict[str, str] = {}

        def read(name: str) -> np.ndarray:
            tensor = self.read(name)
            hashes[name] = _hash(tensor)
            return tensor

        return dataclasses.replace(self, read=read, hashes=hashes)

    def fingerprint(self, recorded: str | None = None) -> str:
        """Of every weight, the architecture and the end tokens. Stored runs hold it.

        `recorded` is as for `digest`.
        """
        return self._identify(Checkpoint._fingerprint, recorded)

    def digest(self, recorded: str | None = None) -> str:
        """Tells most checkpoints apart at once, by tensors that even an adapter's training changes.

        Stored runs and heads hold it, so it must stay the same from release to release.

        Args:
            recorded: What a stored file holds. It is returned if it is this checkpoint's in the
                form that files of versions 1 and 2 have, which is of an adapter's merged weights.
        """
        return self._identify(Checkpoint._digest, recorded)

    def _identify(self, hash_of: Callable[["Checkpoint"], str], recorded: str | None) -> str:
        if self.read_unmerged is None:
            return hash_of(self)
        current = hash_of(dataclasses.replace(self, read=self.read_unmerged, hashes={}))
        return (
            recorded if recorded and recorded != current and recorded == hash_of(self) else current
        )

    def _fingerprint(self) -> str:
        names = in_reading_order(self.config.parameter_shapes())
        tensors = {name: self.hashes.get(name) or _hash(self.read(name)) for name in names}
        # Without defaults, so that a field which a later release adds changes nothing.
        fields = {
            field.name: value
            for field in dataclasses.fields(self.config)
            if (value := getattr(self.config, field.name)) != field.default
        }
        content = json.dumps([tensors, fields, self.end_tokens], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def _digest(self) -> str:
        last = f"layers_{self.config.decoder_layers - 1}"
        telling = re.compile(rf"decoder/(decoder_norm/scale|{last}/.*(value|wo)/kernel)")
        names = filter(telling.fullmatch, sorted(self.config.parameter_shapes()))
        return digest_of(self.read(name) for name in names)

    def check_window(self) -> None:
        if self.sliding_window and self.sliding_window < (self.config.context_length or math.inf):
            raise InputError(
                f"{self.name} has sliding_window={self.sliding_window}, which is not implemented; "
                "to use only as much context as the window holds, give "
                f'architecture={{"context_length": {self.sliding_window}}}'
            )

    def override(self, architecture: Mapping[str, Any] | None) -> "Checkpoint":
        """Sets what the tensors cannot tell. What they can tell must agree."""
        if architecture is None:
            return self
        known = [field.name for field in dataclasses.fields(self.config)]
        if not isinstance(architecture, Mapping) or set(architecture) - set(known):
            raise InputError(
                f"an architecture is a dictionary with some of the keys {', '.join(known)}, "
                f"not {architecture!r}"
            )
        shapes = self.config.parameter_shapes()
        for key, value in architecture.items():
            found = getattr(self.config, key)
            if type(value) is not type(found) or (key == "activation" and value not in ACTIVATIONS):
                raise InputError(f"{value!r} is no value for the architecture's {key}")
            if dataclasses.replace(self.config, **{key: value}).parameter_shapes() != shapes:
                raise InputError(
                    f"{self.name} has {key}={found}, but the architecture says {value}; "
                    "check which model is meant"
                )
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **architecture))


def _hash(tensor: np.ndarray) -> str:
    """Of its bytes as they lie in memory, since a transposed copy would cost more than the hash."""
    digest = hashlib.sha256(f"{tensor.dtype} {tensor.shape} {np.isfortran(tensor)}".encode())
    digest.update(tensor.ravel("K").view(np.uint8).data)
    return digest.hexdigest()


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Like tensors together, since a scanned checkpoint keeps all the layers' in one array."""
    return sorted(names, key=lambda name: re.sub(r"layers_\d+", "", name))


def digest_of(tensors: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def usual_storage(checkpoint: Checkpoint, placement: Placement) -> Storage:
    """How its matrices will be held. Where that depends on their values, one stands for all."""
    sizes = {name: math.prod(shape) for name, shape in checkpoint.config.parameter_shapes().items()}
    smallest = min((name for name in sizes if name.endswith("kernel")), key=sizes.__getitem__)
    return placement.storage or placement.storage_of(checkpoint.read(smallest))


def load_model(checkpoint: Checkpoint, placement: Placement) -> LinenModel:
    """The whole model, in the device's memory."""
    shapes = checkpoint.config.parameter_shapes()
    sizes = list(map(math.prod, shapes.values()))
    on_host = placement.backend.traits.on_host
    if on_host or placement.mesh is None:  # A mesh that runs out says so itself.
        needed = STORAGE_BYTES[usual_storage(checkpoint, placement)] * sum(sizes)
        needed += 4 * max(sizes) * on_host  # The largest tensor, as it is read.
        remedy = 'offload what does not fit with memory_limit, or round it with dtype="int8"'
        check_device_memory(needed, checkpoint.name, remedy)
    params = load_parameters(checkpoint, shapes, placement.place)
    return assemble(checkpoint.config, placement.backend, placement.fuse(params))


def load_parameters(
    checkpoint: Checkpoint, names: Iterable[str], place: Callable[[str, np.ndarray], Any]
) -> dict[str, Any]:
    """Reads and places a few tensors at a time, so that a model is never held twice."""
    log.info("Loading %s", checkpoint.name)
    names = in_reading_order(names)
    readers = ThreadPoolExecutor(min(host.thread_count(), MOST_READERS))
    try:
        with waiting(f"Reading the weights of {checkpoint.name}", len(names)) as step:
            placed = readers.map(lambda name: place(name, checkpoint.read_checked(name)), names)
            params = {}
            for name, tensor in zip(names, placed, strict=True):
                params[name] = tensor
                step()
        return params
    finally:
        readers.shutdown(cancel_futures=True)
