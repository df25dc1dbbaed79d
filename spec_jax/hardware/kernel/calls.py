"""The backend that calls the kernel. The C++ trusts its shapes, so they are checked here."""

import dataclasses
import typing
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from spec_jax.hardware.backend import (
    Activation,
    KeyValues,
    Norm,
    Projection,
    RelativeBias,
    Split,
    Storage,
    UninitializedKeyValues,
)
from spec_jax.hardware.kernel.on_disk import OnDisk
from spec_jax.hardware.kernel.panels import Panels, pack

ACTIVATIONS = typing.get_args(Activation)  # In the order of the enum in linear.h.


@dataclasses.dataclass(frozen=True)
class KernelBackend:
    """Float32 sums in one fixed order: a row gives the same bits in any block and any batch."""

    def place_matrix(
        self, matrix: np.ndarray, storage: Storage, transposed: bool, split: Split = None
    ) -> Panels:
        return pack(matrix if transposed else matrix.T, storage)

    def embed(self, table: Panels, ids: Array) -> Array:
        return table.take(ids)

    def project(
        self,
        x: Array,
        live: Array,
        projections: Sequence[Projection],
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Array | None = None,
    ) -> Sequence[Array]:
        *rows, depth = x.shape
        matrices, results = [], []
        for panels, bias, _ in projections:
            _expect("the input", x, (*live.shape, panels.depth))
            weights = panels.handle if isinstance(panels, OnDisk) else panels.values
            matrices += [weights, _optional("scales", panels.scales, (panels.columns,))]
            matrices.append(_optional("the bias", bias, (panels.columns,)))
            results.append(_floats(*rows, panels.columns))
        return jax.ffi.ffi_call("spec_jax_linear", results)(
            x,
            live,
            _optional("the norm's scale", norm.scale if norm else None, (depth,)),
            _optional("the norm's bias", norm.bias if norm else None, (depth,)),
            _optional("the residual", residual, results[0].shape),
            *matrices,
            epsilon=np.float32(norm.epsilon if norm else 0),
            activation=np.int32(ACTIVATIONS.index(activation)),
        )

    def normalize(self, x: Array, norm: Norm) -> Array:
        scale = _optional("the norm's scale", norm.scale, x.shape[-1:])
        bias = _optional("the norm's bias", norm.bias, x.shape[-1:])
        call = jax.ffi.ffi_call("spec_jax_normalize", _floats(*x.shape))
        return call(x, scale, bias, epsilon=np.float32(norm.epsilon))

    def new_caches(self, layers: int, shape: tuple[int, int, int, int]) -> list[KeyValues]:
        blanks = allocate([shape] * (2 * layers))
        return [UninitializedKeyValues(*blanks[2 * n : 2 * n + 2]) for n in range(layers)]

    def write(self, cache: KeyValues, keys: Array, values: Array, start: Array) -> KeyValues:
        batch, heads, _, size = shape = cache.keys.shape
        _expect("the cached values", cache.values, shape)
        _expect("the keys", keys, (batch, keys.shape[1], heads * size))
        _expect("the values", values, keys.shape)
        _expect("the start", start, (batch,))
        call = jax.ffi.ffi_call(
            "spec_jax_write", [_floats(*shape)] * 2, input_output_aliases={0: 0, 1: 1}
        )
        return type(cache)(*call(*cache, keys, values, start.astype(jnp.int32)))

    def attend(
        self,
        queries: Array,
        cache: KeyValues,
        mask: Array,
        bias: RelativeBias | None = None,
        scale: float = 1.0,
    ) -> Array:
        batch, groups, slots, size = cache.keys.shape
        width, heads = queries.shape[1], groups * (queries.shape[2] // (groups * size))
        _expect("the cached values", cache.values, cache.keys.shape)
        _expect("the queries", queries, (batch, width, heads * size))
        is_encoders = mask.ndim == 2 and width == slots and bias is None
        _expect("the mask", mask, (batch, slots) if is_encoders else (batch, width, slots))
        table, buckets = bias or (np.zeros(0, np.float32), np.zeros(0, np.uint8))
        if bias:
            _expect("the bias table", table, (heads, table.shape[1]))
            _expect("the buckets", buckets, mask.shape)
        call = jax.ffi.ffi_call("spec_jax_attend", _floats(*queries.shape))
        return call(queries, *cache, mask, buckets, table, scale=np.float32(scale))


def allocate(shapes: Sequence[tuple[int, ...]]) -> Sequence[Array]:
    """Float32 arrays that are left unwritten, and so take no memory until they are used."""
    return jax.ffi.ffi_call("spec_jax_allocate", [_floats(*shape) for shape in shapes])()


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _expect(name: str, array: Array | np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} should have the shape {shape}, not {array.shape}")


def _optional(name: str, array: Array | None, shape: tuple[int, ...]) -> Array | np.ndarray:
    if array is None:
        return np.zeros(0, np.float32)
    _expect(name, array, shape)
    return array
