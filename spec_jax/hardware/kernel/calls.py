"""The backend that calls the kernel. The C++ trusts its shapes, so they are checked here."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Any, Literal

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
    RowCopies,
    Split,
    Storage,
)
from spec_jax.hardware.kernel.on_disk import OnDisk
from spec_jax.hardware.kernel.panels import HELD_AS, Panels, as_float32, pack
from spec_jax.hardware.traits import XLA_ON_CPU, Traits
from spec_jax.hardware.xla import XlaBackend

ACTIVATIONS = typing.get_args(Activation)  # In the order of the enum in activation.h.
KERNEL = dataclasses.replace(
    XLA_ON_CPU,
    name="kernel",
    batch_invariant=True,
    skips_padding=True,
    stores_scores=False,
    packs_weights=True,
    fast_int8=True,
    integer_products=True,
    offloads_to="disk",
    widest_block=12,
    timed_storage="bfloat16",
)


class UninitializedKeyValues(KeyValues):
    """A cache whose slots past the last one attended to are never read, so need no clearing."""

    def keys_of(self, row: int, heads: Sequence[int]) -> Array:
        return as_float32(self.keys[row, list(heads)])


@dataclasses.dataclass(frozen=True)
class KernelBackend:
    """Sums in one fixed order: a row gives the same bits in any block and any batch."""

    cache_storage: Literal["float32", "bfloat16"] = "float32"  # Of the keys and values.

    @property
    def traits(self) -> Traits:
        return KERNEL

    def on_one_device(self) -> "KernelBackend":
        return dataclasses.replace(self, cache_storage="float32")  # The rates are the same.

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
        blanks = _allocate(
            [jax.ShapeDtypeStruct(shape, HELD_AS[self.cache_storage])] * (2 * layers)
        )
        return [UninitializedKeyValues(*blanks[2 * n : 2 * n + 2]) for n in range(layers)]

    def blank_rows(self, shapes: Any) -> Any:
        caches, others = _split(shapes)
        blanks = _allocate(list(map(_like, caches)))
        return _join(shapes, blanks, XlaBackend().blank_rows(others))

    def copy_rows(self, state: Any, source: Any, copies: RowCopies) -> Any:
        """A slot takes no memory until it is written, so only those in use are copied."""
        (caches, others), (new_caches, new_others) = _split(state), _split(source)
        for whole, part in zip(caches, new_caches, strict=True):
            shape = len(part), whole.shape[1], part.shape[2], whole.shape[3]
            _expect("a cache", part, shape, whole.dtype)
        call = jax.ffi.ffi_call(
            "spec_jax_copy_rows",
            list(map(_like, caches)),
            input_output_aliases={2 + index: index for index in range(len(caches))},
        )
        table = jnp.stack(copies[:3], 1).astype(jnp.int32)
        copied = call(table, jnp.int32(copies.used), *caches, *new_caches) if caches else []
        return _join(state, copied, XlaBackend().copy_rows(others, new_others, copies))

    def write(self, cache: KeyValues, keys: Array, values: Array, start: Array) -> KeyValues:
        batch, heads, _, size = shape = cache.keys.shape
        _expect("the cached values", cache.values, shape, cache.keys.dtype)
        _expect("the keys", keys, (batch, keys.shape[1], heads * size))
        _expect("the values", values, keys.shape)
        _expect("the start", start, (batch,))
        call = jax.ffi.ffi_call(
            "spec_jax_write", list(map(_like, cache)), input_output_aliases={0: 0, 1: 1}
        )
        return type(cache)(
            *call(*cache, as_float32(keys), as_float32(values), start.astype(jnp.int32))
        )

    def after(self, cache: KeyValues, x: Array) -> Array:
        """XLA's CPU scheduler ignores `lax.optimization_barrier`, but waits for a call's inputs."""
        call = jax.ffi.ffi_call("spec_jax_after", _like(x), input_output_aliases={0: 0})
        return call(x, cache.keys)

    def attend(
        self,
        queries: Array,
        cache: KeyValues,
        mask: Array,
        bias: RelativeBias | None = None,
        scale: float = 1.0,
        recent: Array | None = None,
    ) -> Array:
        """`recent` is not needed, since the kernel's sums skip the slots that are masked."""
        batch, groups, slots, size = cache.keys.shape
        width, heads = queries.shape[1], groups * (queries.shape[2] // (groups * size))
        _expect("the cached values", cache.values, cache.keys.shape, cache.keys.dtype)
        _expect("the queries", queries, (batch, width, heads * size))
        is_encoders = mask.ndim == 2 and width == slots and bias is None
        _expect("the mask", mask, (batch, slots) if is_encoders else (batch, width, slots))
        table, buckets = bias or (np.zeros(0, np.float32), np.zeros(0, np.uint8))
        if bias:
            _expect("the bias table", table, (heads, table.shape[1]))
            _expect("the buckets", buckets, mask.shape)
        call = jax.ffi.ffi_call("spec_jax_attend", _floats(*queries.shape))
        return call(queries, *cache, mask, buckets, table, scale=np.float32(scale))


def _in_kernels_cache(tree: Any) -> list[bool]:
    """For each leaf, whether it is the keys or the values of one of the kernel's caches."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, UninitializedKeyValues))
    return [isinstance(n, UninitializedKeyValues) for n in nodes for _ in jax.tree.leaves(n)]


def _split(tree: Any) -> tuple[list[Any], list[Any]]:
    """The leaves of the kernel's caches, and the other leaves."""
    marked = list(zip(jax.tree.leaves(tree), _in_kernels_cache(tree), strict=True))
    return [leaf for leaf, ours in marked if ours], [leaf for leaf, ours in marked if not ours]


def _join(like: Any, caches: Sequence[Array], others: Sequence[Array]) -> Any:
    """The reverse of `_split`."""
    sources = {True: iter(caches), False: iter(others)}
    return jax.tree.unflatten(
        jax.tree.structure(like), [next(sources[x]) for x in _in_kernels_cache(like)]
    )


def _allocate(shapes: Sequence[jax.ShapeDtypeStruct]) -> Sequence[Array]:
    """Arrays that are left unwritten, and so take no memory until they are used."""
    return jax.ffi.ffi_call("spec_jax_allocate", shapes)()


def _like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _expect(
    name: str, array: Array | np.ndarray, shape: tuple[int, ...], dtype: Any = None
) -> None:
    if dtype is not None and array.dtype != dtype:
        raise ValueError(f"{name} should be of {dtype}, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} should have the shape {shape}, not {array.shape}")


def _optional(name: str, array: Array | None, shape: tuple[int, ...]) -> Array | np.ndarray:
    if array is None:
        return np.zeros(0, np.float32)
    _expect(name, array, shape)
    return array
