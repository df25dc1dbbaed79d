"""The backend in plain XLA: for TPUs, GPUs, and CPUs without the kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from spec_jax.hardware.backend import (
    Activation,
    KeyValues,
    Matrix,
    Norm,
    Projection,
    RelativeBias,
    Split,
    Storage,
)
from spec_jax.hardware.mesh import constrain, put
from spec_jax.hardware.precision import convert

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}
MASKED = -1e30  # Finite, so that a row which sees nothing is no NaN.


class Placed(NamedTuple):
    """A matrix as [out, in], which is XLA's faster layout for one row on a CPU."""

    values: Array
    scales: Array | None  # For int8, one for each output.


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    """`operands` is the type of what gets multiplied. Sums, norms and softmax are float32."""

    operands: str = "float32"
    mesh: Mesh | None = None
    model_axis: str | None = None  # What heads and MLP width are split along; None replicates.

    def place_matrix(
        self, matrix: np.ndarray, storage: Storage, transposed: bool, split: Split = None
    ) -> Matrix:
        values, scales = convert(matrix if transposed else matrix.T, storage)
        axes = self.matrix_axes(split)
        placed_scales = None if scales is None else put(scales, self.mesh, axes[0])
        return Placed(put(values, self.mesh, *axes), placed_scales)

    def matrix_axes(self, split: Split) -> tuple[str | None, ...]:
        return tuple(self.model_axis if side == split else None for side in ("outputs", "inputs"))

    def embed(self, table: Matrix, ids: Array) -> Array:
        values, scales = table if isinstance(table, Placed) else (jnp.asarray(table), None)
        rows = values[ids].astype(jnp.float32)
        return rows if scales is None else rows * scales[ids][..., None]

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
        if norm is not None:
            x = normalize(x, norm)
        first, *others = (self._apply(projection, x) for projection in projections)
        first = ACTIVATIONS[activation](first)
        if residual is not None:
            first = constrain(first + residual, self.mesh, "data")
        return [first, *others]

    def new_caches(self, layers: int, shape: tuple[int, int, int, int]) -> list[KeyValues]:
        # Zeros, because a masked NaN would still spoil a product.
        blank = self._as_cache(jnp.zeros(shape, self.operands))
        return [KeyValues(blank, blank)] * layers

    def write(self, cache: KeyValues, keys: Array, values: Array, start: Array) -> KeyValues:
        def write_row(buffer: Array, new: Array, at: Array) -> Array:
            new = new.reshape(len(new), len(buffer), -1).swapaxes(0, 1).astype(buffer.dtype)
            return lax.dynamic_update_slice_in_dim(buffer, new, at, axis=1)

        def write(buffer: Array, new: Array) -> Array:
            return self._as_cache(jax.vmap(write_row)(buffer, new, start))

        return KeyValues(write(cache.keys, keys), write(cache.values, values))

    def attend(
        self,
        queries: Array,
        cache: KeyValues,
        mask: Array,
        bias: RelativeBias | None = None,
        scale: float = 1.0,
    ) -> Array:
        batch, groups, _, size = cache.keys.shape
        grouped = queries.reshape(batch, queries.shape[1], groups, -1, size)
        scores = self._einsum("btghd,bgsd->bghts", grouped, cache.keys) * scale
        if bias is not None:
            # A product with a one-hot, because a TPU gathers slowly.
            chosen = jax.nn.one_hot(bias.buckets, bias.table.shape[1], dtype=jnp.float32)
            offsets = jnp.einsum("hn,btsn->bhts", bias.table, chosen, precision="highest")
            scores += offsets.reshape(scores.shape)
        weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, MASKED))
        return self._einsum("bghts,bgsd->btghd", weights, cache.values).reshape(queries.shape)

    def _as_cache(self, array: Array) -> Array:
        return constrain(array, self.mesh, "data", self.model_axis)

    def _apply(self, projection: Projection, x: Array) -> Array:
        matrix, scales = projection.matrix, None
        subscripts = "bti,oi->bto" if projection.transposed else "bti,io->bto"
        if isinstance(matrix, Placed):
            (matrix, scales), subscripts = matrix, "bti,oi->bto"
        y = _with_several_rows(functools.partial(self._einsum, subscripts), x, matrix)
        y = y if scales is None else y * scales
        return y if projection.bias is None else y + projection.bias

    def _einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        product = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
        left, right = left.astype(self.operands), right.astype(self.operands)
        if self.operands == "float32":
            return product(left, right, precision="highest")  # Or an accelerator would round them.
        return lax.platform_dependent(  # A CPU lacks some bfloat16 products, so it widens first.
            left, right, default=product, cpu=lambda *xs: product(*map(jnp.float32, xs))
        )


def _with_several_rows(product: Callable[[Array, Array], Array], x: Array, matrix: Array) -> Array:
    """A TPU multiplies a single row without its matrix units, which is far slower."""
    if x.shape[1] > 1:
        return product(x, matrix)

    def padded(x: Array, matrix: Array) -> Array:
        return product(jnp.pad(x, ((0, 0), (0, 1), (0, 0))), matrix)[:, :1]

    return lax.platform_dependent(x, matrix, default=product, tpu=padded)


def normalize(x: Array, norm: Norm) -> Array:
    if norm.bias is not None:
        return normalize(x - x.mean(-1, keepdims=True), norm._replace(bias=None)) + norm.bias
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + norm.epsilon) * norm.scale
