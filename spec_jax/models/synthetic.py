"""Models with no checkpoint, for XLA: shapes alone, or random weights made on the device."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array

from spec_jax.hardware.choice import MATRICES, SPLITS, Placement
from spec_jax.hardware.mesh import sharding
from spec_jax.hardware.xla import OnHost, Placed, XlaBackend
from spec_jax.models.assembly import assemble
from spec_jax.models.config import Config
from spec_jax.models.head_config import HeadConfig
from spec_jax.models.linen import LinenModel

DAMPED = re.compile(r"decoder/.*/(out/kernel|wo/kernel|scale|bias|table)")


@dataclasses.dataclass(frozen=True)
class _BackendElsewhere(XlaBackend):
    platform: str = "tpu"

    @property
    def _platform(self) -> str:
        return self.platform


def for_platform(placement: Placement, platform: str) -> Placement:
    """With the traits and the branches that its backend has on a "tpu" or a "gpu".

    Its models can be traced on any machine, to plan for a device or to lower programs for it.
    """
    fields: dict[str, Any] = {**vars(placement.backend), "platform": platform}
    return dataclasses.replace(placement, backend=_BackendElsewhere(**fields))


def abstract_model(config: Config, placement: Placement) -> LinenModel:
    """What `load_model` would give, with a ShapeDtypeStruct for each array."""
    params = abstract_parameters(config, placement)
    if placement.fuses:  # Only a draft does, and it is whole on every device.
        whole, fused = sharding(placement.mesh), jax.eval_shape(placement.fuse, params)
        params = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), fused
        )
    return assemble(config, placement.backend, params)


def on_host(model: LinenModel, names: Iterable[str]) -> LinenModel:
    """An `abstract_model` on a mesh, with these matrices offloaded."""
    params = traverse_util.flatten_dict(model.params, sep="/")
    for name in names:
        values, scales = params[name]
        pinned = values.sharding.with_memory_kind("pinned_host")
        params[name] = OnHost(values.update(sharding=pinned), scales)
    return model.replace(params=traverse_util.unflatten_dict(params, sep="/"))


def random_model(
    config: Config,
    placement: Placement,
    seed: int = 0,
    damping: float = 1.0,
    first_rows: Mapping[str, np.ndarray] | None = None,
) -> LinenModel:
    """Scaled as at the start of training, so that activations stay near 1.

    Args:
        config: The architecture.
        placement: Where the weights go, and in which type.
        seed: With one seed, models agree in every parameter of the same name and shape.
        damping: A factor on all that the decoder adds to a token's embedding, or scales it by.
        first_rows: Values for the first tokens of an embedding or output matrix, by its name. They
            are in a checkpoint's own layout.
    """
    params = {}
    for name, part in abstract_parameters(config, placement).items():
        key = jax.random.fold_in(jax.random.key(seed, impl="rbg"), zlib.crc32(name.encode()))
        spread = damping if DAMPED.fullmatch(name) else 1.0
        if not isinstance(part, Placed):
            params[name] = _normal(key, name.endswith("scale"), 0.1 * spread, part)
            continue
        spread *= 1.0 if name.endswith("embedding") else part.values.shape[1] ** -0.5
        spread *= config.head_size**-0.5 if name.endswith("query/kernel") else 1
        if part.scales is None:
            params[name] = Placed(_normal(key, 0, spread, part.values), None)
        else:
            scales = _normal(key, spread / 32, 0, part.scales)
            params[name] = Placed(_normal(key, 0, 32, part.values), scales)
    for name, rows in (first_rows or {}).items():
        params[name] = jax.tree.map(_starting_with, params[name], placement.place(name, rows))
    return assemble(config, placement.backend, placement.fuse(params))


def random_tensor(config: Config, dtype: str, name: str) -> Array:
    """One parameter in a checkpoint's own layout, for other programs to be timed on."""
    like = jax.ShapeDtypeStruct(config.parameter_shapes()[name], dtype)
    key = jax.random.key(zlib.crc32(name.encode()), impl="rbg")
    tensor: Array = _normal(key, name.endswith("scale"), config.width**-0.5, like)
    return tensor


def abstract_parameters(config: Config | HeadConfig, placement: Placement) -> dict[str, Any]:
    """Each parameter by its name, as it would be placed, with ShapeDtypeStructs for arrays."""
    backend = placement.backend
    assert isinstance(backend, XlaBackend)

    def array(shape: tuple[int, ...], dtype: Any, *axes: str | None) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(placement.mesh, *axes))

    def parameter(name: str, shape: tuple[int, ...]) -> Any:
        *_, owner, leaf = name.split("/")
        if leaf not in MATRICES:
            return array(shape, jnp.float32)
        shape, axes = (
            shape if leaf == "embedding" else shape[::-1],
            backend.matrix_axes(SPLITS.get(owner)),
        )
        scales = array(shape[:1], jnp.float32, axes[0]) if placement.storage == "int8" else None
        return Placed(array(shape, placement.storage, *axes), scales)

    return {name: parameter(name, shape) for name, shape in config.parameter_shapes().items()}


def _starting_with(whole: Array, rows: Array) -> Array:
    return jax.device_put(whole.at[: len(rows)].set(rows), whole.sharding)


def _normal(key: Array, mean: float, spread: float, like: Any) -> Any:
    return _sampler(like.shape, like.dtype, like.sharding)(key, float(mean), float(spread))


@functools.cache
def _sampler(shape: tuple[int, ...], dtype: Any, layout: Any) -> Any:
    def sample(key: Array, mean: Array, spread: Array) -> Array:
        return (mean + spread * jax.random.normal(key, shape)).astype(dtype)

    return jax.jit(sample, out_shardings=layout)
