"""Loads a model within `memory_limit`. The matrices that do not fit are fetched in every pass:
from disk by the CPU kernel, and from the host's memory by an accelerator."""

import collections
import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from spec_jax.checkpoints.checkpoint import (
    Checkpoint,
    in_reading_order,
    load_model,
    load_parameters,
)
from spec_jax.checkpoints.converted import ConvertedCopy
from spec_jax.errors import InputError
from spec_jax.hardware.backend import Storage
from spec_jax.hardware.choice import MATRICES, Placement
from spec_jax.hardware.kernel.on_disk import Buffers, InFile, leave_on_disk
from spec_jax.hardware.memory import check_device_memory, check_pinned_memory
from spec_jax.hardware.xla import OnHost
from spec_jax.models.assembly import assemble
from spec_jax.models.config import STEP_MATRIX, Config
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import EMBEDDING, placed_bytes

REMEDY = "lower memory_limit"


class Offloading:
    """Which of a model's matrices to offload.

    Args:
        config: The model's.
        storages: How each of its parameters is held.
        to_disk: Whether they go to disk, and not to an accelerator's host.
    """

    def __init__(self, config: Config, storages: Mapping[str, Storage], to_disk: bool) -> None:
        shapes, self._to_disk = config.parameter_shapes(), to_disk
        self.sizes = {name: placed_bytes(name, shapes[name], storages[name]) for name in shapes}
        # An embedding is looked up by rows, so it stays, as do the vectors and int8's scales.
        self._movable = {
            name: InFile(0, shapes[name][1], shapes[name][0], storages[name])
            for name in shapes
            if name.endswith("/kernel")
        }
        self.total = sum(self.sizes.values())
        self._fixed = self.total - sum(matrix.bytes for matrix in self._movable.values())

    @classmethod
    def uniform(cls, config: Config, storage: Storage, to_disk: bool) -> "Offloading":
        return cls(config, dict.fromkeys(config.parameter_shapes(), storage), to_disk)

    def check(self, name: str, limit: int, draft_bytes: int) -> None:
        """Refuses a limit that is too small even with every matrix offloaded."""
        least = draft_bytes + min(self._fixed + self._working_bytes(self._fixed), self.total)
        if limit < least:
            unit, size = ("MB", 1e6) if least > 1e7 else ("kB", 1e3)
            draft = f", and {draft_bytes / size:.0f}{unit} for the draft" if draft_bytes else ""
            raise InputError(
                f"memory_limit is too small for {name}; the least that will do is "
                f"{math.ceil(least / size)}{unit}, for its embedding and room to fetch into{draft}"
            )

    def offloaded(self, room: int) -> list[str]:
        """Those that do not fit in `room` bytes, in about the order in which they are used."""
        if self.total <= room:
            return []
        free, resident = room - self._fixed - self._working_bytes(room), set()
        # What every step reads comes first. Like matrices are taken together, so every layer
        # keeps a share, and fetching goes on all through a pass.
        by_worth = sorted(in_reading_order(self._movable), key=lambda n: not STEP_MATRIX.match(n))
        for name in by_worth:
            if self._movable[name].bytes <= free:
                free -= self._movable[name].bytes
                resident.add(name)
        return [name for name in self._movable if name not in resident]

    def buffers(self, room: int) -> Buffers:
        return Buffers.fitting(list(self._movable.values()), room - self._fixed)

    def _working_bytes(self, room: int) -> int:
        """What the matrices that are being fetched take: buffers, or else the largest layer."""
        if self._to_disk:
            return self.buffers(room).bytes
        layers = collections.Counter[str]()
        for name, matrix in self._movable.items():
            layers["/".join(name.split("/")[:2])] += matrix.bytes
        return max(layers.values())


def estimate(checkpoint: Checkpoint, placement: Placement) -> Offloading:
    """Before the weights are read. A storage that depends on their values is taken at its most."""
    names = checkpoint.config.parameter_shapes()
    storages = dict.fromkeys(names, placement.storage or "float32")
    storages[EMBEDDING] = placement.storage or placement.storage_of(checkpoint.read(EMBEDDING))
    return Offloading(checkpoint.config, storages, placement.backend.traits.offloads_to == "disk")


def load_within(checkpoint: Checkpoint, placement: Placement, room: int) -> LinenModel:
    """`load_model`, for a model that may take `room` bytes of the device's memory."""
    to_disk = placement.backend.traits.offloads_to == "disk"
    checkpoint = checkpoint.hashing() if to_disk else checkpoint
    storages = {
        name: placement.storage or placement.storage_of(checkpoint.read(name))
        for name in in_reading_order(checkpoint.config.parameter_shapes())
    }
    plan = Offloading(checkpoint.config, storages, to_disk)
    if not (offloaded := plan.offloaded(room)):
        return load_model(checkpoint, placement)
    check_device_memory(room, f"{checkpoint.name} within memory_limit", REMEDY)
    if to_disk:
        params = _from_disk(checkpoint, placement, storages, offloaded, plan.buffers(room))
    else:
        needed = sum(plan.sizes[name] for name in offloaded)
        check_pinned_memory(needed, f"the offloaded part of {checkpoint.name}", 'try dtype="int8"')

        def place(name: str, tensor: np.ndarray) -> Any:
            if name in offloaded:
                return OnHost.of(tensor, storages[name])
            return placement.place(name, tensor)

        params = load_parameters(checkpoint, storages, place)
    return assemble(checkpoint.config, placement.backend, params)


def _from_disk(
    checkpoint: Checkpoint,
    placement: Placement,
    storages: Mapping[str, Storage],
    offloaded: list[str],
    buffers: Buffers,
) -> dict[str, Any]:
    matrices = {n: each for n, each in storages.items() if n.rpartition("/")[2] in MATRICES}
    params = load_parameters(checkpoint, storages.keys() - matrices, placement.place)
    try:
        copy = ConvertedCopy.of(checkpoint, matrices)
        params |= {name: copy.read(name) for name in matrices if name not in offloaded}
        places, scales = [copy.matrices[n] for n in offloaded], [copy.scales(n) for n in offloaded]
        on_disk = leave_on_disk(copy.path, places, scales, buffers)
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} was deleted during loading; load again") from error
    if copy.unnamed is not None:
        weakref.finalize(on_disk[0].handle, copy.unnamed.close)
    return params | dict(zip(offloaded, on_disk, strict=True))
