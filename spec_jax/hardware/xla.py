"""The backend in plain XLA: for TPUs, GPUs, and CPUs without the kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from spec_jax.hardware.backend import (
    Activation,
    KeyValues,
    Matrix,
    Norm,
    Projection,
    RelativeBias,
    Storage,
)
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

    def place_matrix(self, matrix: np.ndarray, storage: Storage, transposed: bool) -> Matrix:
        values, scales = convert(matrix if transposed else matrix.T, storage)
        return Placed(jnp.asarray(values), None if scales is None else jnp.asarray(scales))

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
        return [first if residual is None else first + residual, *others]

    def new_caches(self, layers: int, shape: tuple[int, int, int, int]) -> list[KeyValues]:
        # Zeros, because a masked NaN would still spoil a product.
        blank = jnp.zeros(shape, self.operands)
        return [KeyValues(blank, blank)] * layers

    def write(self, cache: KeyValues, keys: Array, values: Array, start: Array) -> KeyValues:
        def write_row(buffer: Array, new: Array, at: Array) -> Array:
            new = new.reshape(len(new), len(buffer), -1).swapaxes(0, 1).astype(buffer.dtype)
            return lax.dynamic_update_slice_in_dim(buffer, new, at, axis=1)

        write = jax.vmap(write_row)
        return KeyValues(write(cache.keys, keys, start), write(cache.values, values, start))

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

    def _apply(self, projection: Projection, x: Array) -> Array:
        matrix = projection.matrix
        if isinstance(matrix, Placed):
            y = self._einsum("bti,oi->bto", x, matrix.values)
            y = y if matrix.scales is None else y * matrix.scales
        else:
            y = self._einsum("bti,oi->bto" if projection.transposed else "bti,io->bto", x, matrix)
        return y if projection.bias is None else y + projection.bias

    def _einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        product = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
        left, right = left.astype(self.operands), right.astype(self.operands)
        if self.operands == "float32":
            return product(left, right, precision="highest")  # Or an accelerator would round them.
        return lax.platform_dependent(  # A CPU lacks some bfloat16 products, so it widens first.
            left, right, default=product, cpu=lambda *xs: product(*map(jnp.float32, xs))
        )


def normalize(x: Array, norm: Norm) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + norm.epsilon) * norm.scale
