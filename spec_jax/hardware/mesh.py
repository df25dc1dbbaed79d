"""Several devices: batches are split along the axis `data`, and the target along `model`."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from spec_jax.errors import InputError
from spec_jax.limits import check_whole_number

AXES = ("data", "model")
MeshOption = Mesh | Mapping[str, int] | str | int | None
Tree = TypeVar("Tree")


def make_mesh(option: MeshOption, devices: Sequence[Any] | None = None) -> Mesh | None:
    """Takes 4, "data=2,model=2", {"data": 2, "model": 2}, or a mesh with those axes."""
    if option is None:
        return None
    shape = mesh_shape(option)
    # Left to the compiler: under explicit axes, an update for each row cannot be traced.
    types = (AxisType.Auto,) * len(AXES)
    if isinstance(option, Mesh):
        order = np.argsort([AXES.index(name) for name in option.axis_names])
        return Mesh(option.devices.transpose(order).reshape(shape), AXES, axis_types=types)
    devices = jax.devices() if devices is None else devices
    needed = math.prod(shape)
    if needed > len(devices) or (jax.process_count() > 1 and needed != len(devices)):
        raise InputError(
            f"the mesh data={shape[0]},model={shape[1]} has {needed} devices, "
            f"but there are {len(devices)}"
        )
    try:  # `jax.make_mesh` refuses several GPU hosts, and an axis that is part of a torus's.
        grid = mesh_utils.create_device_mesh(
            shape, devices[:needed], allow_split_physical_axes=True
        )
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise InputError(
            f"JAX cannot lay the mesh data={shape[0]},model={shape[1]} over {needed} of these "
            f"{len(devices)} devices; use them all, or give a jax.sharding.Mesh"
        ) from error
    return Mesh(grid, AXES, axis_types=types)


def mesh_shape(option: MeshOption) -> tuple[int, int]:
    """The sizes of `data` and `model`. A number alone is the latter."""
    sizes: Any = option.shape if isinstance(option, Mesh) else option
    if isinstance(sizes, str):
        entries = [entry.replace(" ", "").rpartition("=") for entry in sizes.split(",")]
        sizes = {name or "model": int(n) if n.isdecimal() else n for name, _, n in entries}
        if len(sizes) < len(entries):
            raise InputError(f'a mesh names each axis once, as in "data=2,model=2", not {option!r}')
    if not isinstance(sizes, Mapping):
        sizes = {"model": sizes}
    for name, size in sizes.items():
        if name not in AXES:
            raise InputError(f"a mesh has the axes data and model, not {name!r}")
        check_whole_number(f"the mesh's {name} axis", size, 1, 2**16)
    return sizes.get("data", 1), sizes.get("model", 1)


def check_split(ways: int, name: str, sizes: Mapping[str, int]) -> None:
    """`sizes` are those of the model's dimensions that get split."""
    for dimension, size in sizes.items():
        if size % ways:
            common = math.gcd(*sizes.values())
            fitting = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
            raise InputError(
                f"{name} has {dimension}={size}, which a mesh with model={ways} does not divide; "
                f"use one of {fitting}"
            )


def sharding(mesh: Mesh | None, *axes: str | None) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*axes))


def put(array: np.ndarray, mesh: Mesh | None, *axes: str | None) -> Array:
    """Sends each device its own part and no more. With no axes, each gets the whole."""
    if (layout := sharding(mesh, *axes)) is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, layout, lambda index: array[index])


def constrain(array: Array, mesh: Mesh | None, *axes: str | None) -> Array:
    layout = sharding(mesh, *axes)
    return array if layout is None else jax.lax.with_sharding_constraint(array, layout)


def fetch(tree: Tree) -> Tree:
    """A copy of the whole on this host, even where other processes hold parts of it."""
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree)):
        tree = multihost_utils.process_allgather(tree, tiled=True)
    copied: Tree = jax.tree.map(np.array, jax.device_get(tree))
    return copied


def is_first_process(mesh: Mesh | None) -> bool:
    return mesh is None or not mesh.is_multi_process or jax.process_index() == 0


def from_first_process(compute: Callable[[], Any], mesh: Mesh | None) -> Any:
    """Calls `compute` in the mesh's first process alone, and gives every process the result.

    The result is sent as JSON. If `compute` raises an InputError, every process raises it.
    """
    if mesh is None or not mesh.is_multi_process:
        return compute()
    try:
        message = {"result": compute() if is_first_process(mesh) else None}
    except InputError as error:
        message = {"error": str(error)}
    own = np.frombuffer(json.dumps(message).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(own))))
    sent = multihost_utils.broadcast_one_to_all(np.resize(own, size))
    message = json.loads(np.asarray(sent, np.uint8).tobytes())
    if "error" in message:
        raise InputError(message["error"])
    return message["result"]


def in_every_process(flags: np.ndarray, mesh: Mesh | None) -> np.ndarray:
    """The flags that all the processes have set, if the mesh spans several."""
    if mesh is None or not mesh.is_multi_process:
        return flags
    return np.asarray(multihost_utils.process_allgather(flags).all(0))
