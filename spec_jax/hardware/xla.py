"""The backend in plain XLA: for TPUs, GPUs, and CPUs without the kernel."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh
from jaxtyping import Array

from spec_jax.hardware.backend import (
    Activation,
    KeyValues,
    Matrix,
    Norm,
    Projection,
    RelativeBias,
    RowCopies,
    Split,
    Storage,
)
from spec_jax.hardware.mesh import constrain, put
from spec_jax.hardware.precision import convert
from spec_jax.hardware.traits import ACCELERATOR, XLA_ON_CPU, Traits

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
}
# A pass over this many tokens takes an accelerator little longer than a plain step, by the TPU
# compiler's estimate. Float32 products take several times as long.
FREE_TOKENS = {"bfloat16": 64, "float32": 16}
SHARED_OFFSETS_WIDTH = 128  # A prompt's relative biases are too large to keep for every layer.
# Up to this many multiply-adds, a GPU should need no longer for a product without its matrix units
# than to start a kernel or two. That covers a layer of T5 v1.1 small, for 8 tokens.
SMALL_PRODUCT = 2**23
MASKED = -1e30  # Finite, so that a row which sees nothing is no NaN.
NEGLIGIBLE = 1e-12  # Added to attention's largest weight, which is 1, it changes no bit.
MOST_SCORES = 2**21  # That attention holds at once for one head of one row.


class Placed(NamedTuple):
    """A matrix as [out, in], which is XLA's faster layout for one row on a CPU."""

    values: Array
    scales: Array | None  # For int8, one for each output.


class OnHost(Placed):
    """A matrix whose values stay in the host's pinned memory, and are fetched for each product."""

    @classmethod
    def of(cls, matrix: np.ndarray, storage: Storage) -> "OnHost":
        """From an [in, out] matrix."""
        values, scales = convert(matrix.T, storage)
        # A scalar gives the default device's sharding, whose constructor differs by JAX version.
        pinned = jax.device_put(0).sharding.with_memory_kind("pinned_host")
        return cls(jax.device_put(values, pinned), jax.device_put(scales))

    @property
    def offloaded_bytes(self) -> int:
        return int(self.values.size * self.values.dtype.itemsize)

    def fetched_after(self, x: Array) -> Placed:
        # Tied to the input, or XLA could lift every fetch out of the loop and run out of memory.
        _, values = lax.optimization_barrier((x, self.values))
        return Placed(jax.device_put(values, jax.memory.Space.Device), self.scales)


class Fused(struct.PyTreeNode):
    """The matrices of several projections of one input, as one. It stands in the first's place,
    and the others are None."""

    whole: Placed
    outputs: tuple[int, ...] = struct.field(pytree_node=False)  # Of each.

    @classmethod
    def of(cls, matrices: Sequence[Placed]) -> "Fused":
        whole = jax.tree.map(lambda *parts: jnp.concatenate(parts), *matrices)
        return cls(whole, tuple(len(matrix.values) for matrix in matrices))


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    """`operands` is the type of what gets multiplied. Sums, norms and softmax are float32."""

    operands: str = "float32"
    mesh: Mesh | None = None
    model_axis: str | None = None  # What heads and MLP width are split along; None replicates.

    @property
    def traits(self) -> Traits:
        if self._platform == "cpu" and self.operands == "float32":
            return XLA_ON_CPU
        # A CPU that emulates bfloat16 products runs an accelerator's programs.
        return dataclasses.replace(
            ACCELERATOR,
            on_host=self._platform == "cpu",
            bitwise_rows=FREE_TOKENS[self.operands] // ACCELERATOR.widest_block,
            timed_storage=self.operands,
        )

    def on_one_device(self) -> "XlaBackend":
        return dataclasses.replace(self, mesh=None, model_axis=None)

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
        if isinstance(fused := projections[0].matrix, Fused):
            whole = self._multiply(x, Projection(fused.whole))
            products = jnp.split(whole, np.cumsum(fused.outputs[:-1]), axis=-1)
        else:
            products = [self._multiply(x, projection) for projection in projections]
        first, *others = (
            y if projection.bias is None else y + projection.bias
            for y, projection in zip(products, projections, strict=True)
        )
        first = ACTIVATIONS[activation](first)
        if residual is not None:
            first = constrain(first + residual, self.mesh, "data")
        return [first, *others]

    def normalize(self, x: Array, norm: Norm) -> Array:
        return normalize(x, norm)

    def new_caches(self, layers: int, shape: tuple[int, int, int, int]) -> list[KeyValues]:
        # Zeros, because a masked NaN would still spoil a product.
        blank = self._as_cache(jnp.zeros(shape, self.operands))
        return [KeyValues(blank, blank)] * layers

    def blank_rows(self, shapes: Any) -> Any:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)

    def copy_rows(self, state: Any, source: Any, copies: RowCopies) -> Any:
        def copy_row(index: Array, state: Any) -> Any:
            def write(whole: Array, part: Array) -> Array:
                row = lax.dynamic_slice_in_dim(part, copies.sources[index], 1)
                if row.shape[1:] != whole.shape[1:]:  # Padding clears what the last request left.
                    sizes = zip(whole.shape[1:], row.shape[1:], strict=True)
                    row = jnp.pad(row, [(0, 0), *((0, size - taken) for size, taken in sizes)])
                return lax.dynamic_update_slice_in_dim(whole, row, copies.destinations[index], 0)

            return jax.tree.map(write, state, source)

        return lax.fori_loop(0, copies.used, copy_row, state)

    def write(self, cache: KeyValues, keys: Array, values: Array, start: Array) -> KeyValues:
        def write(buffer: Array, new: Array) -> Array:
            new = _by_head(new, buffer.shape[1]).astype(buffer.dtype)
            if len(buffer) == 1:
                return self._as_cache(lax.dynamic_update_slice_in_dim(buffer, new, start[0], 2))
            update = functools.partial(lax.dynamic_update_slice_in_dim, axis=-2)
            if self._platform == "gpu":
                # Its compiler moves the axes that a scatter indexes to the front, and would copy
                # the whole cache to do so, unless the heads are indexed too.
                update = jax.vmap(update, (0, 0, None))
            return self._as_cache(jax.vmap(update)(buffer, new, start))

        # A masked slot's value is still multiplied by 0, so a NaN there would spoil other tokens.
        # It is moved to the key, which spoils only those that attend to it.
        finite = jnp.isfinite(values)
        keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
        return KeyValues(write(cache.keys, keys), write(cache.values, values))

    def after(self, cache: KeyValues, x: Array) -> Array:
        return x

    def attend(
        self,
        queries: Array,
        cache: KeyValues,
        mask: Array,
        bias: RelativeBias | None = None,
        scale: float = 1.0,
        recent: Array | None = None,
    ) -> Array:
        mask = mask if mask.ndim == 3 else mask[:, :, None] & mask[:, None, :]
        tokens, size = queries.shape[1], query_block(mask.shape[2])
        if tokens <= size or recent is not None:
            return self._attend(queries, cache, mask, bias, scale, recent)

        # The scores of a whole prompt grow with the square of its length, so it goes in blocks.
        # The last block may overlap the one before it.
        def attend_block(index: Array, mixed: Array) -> Array:
            first = jnp.minimum(index * size, tokens - size)

            def cut(whole: Array) -> Array:
                return lax.dynamic_slice_in_dim(whole, first, size, axis=1)

            own_bias = bias and bias._replace(buckets=cut(bias.buckets))
            block = self._attend(cut(queries), cache, cut(mask), own_bias, scale)
            return lax.dynamic_update_slice_in_dim(mixed, block, first, axis=1)

        mixed: Array = lax.fori_loop(0, -(-tokens // size), attend_block, jnp.zeros_like(queries))
        return mixed

    def _attend(
        self,
        queries: Array,
        cache: KeyValues,
        mask: Array,
        bias: RelativeBias | None,
        scale: float,
        recent: Array | None = None,
    ) -> Array:
        (batch, tokens, _), (_, groups, slots, size) = queries.shape, cache.keys.shape
        heads = queries.shape[2] // size
        # The heads that share a group's keys are stacked as more rows. Both products then read the
        # cache as it lies, and the scores need no transposing.
        rows = _by_head(queries, heads).reshape(batch, groups, -1, size)
        scores = self._einsum("bgtd,bgsd->bgts", rows, cache.keys) * scale
        scores = scores.reshape(batch, heads, tokens, slots)
        if bias is not None:
            scores += self._offsets(bias)
        scores = jnp.where(mask[:, None], scores, MASKED)
        if recent is None:
            mixed = self._mix(jax.nn.softmax(scores), cache.values)
        else:
            mixed = self._mix_by_recency(scores, cache.values, recent)
        return mixed.swapaxes(1, 2).reshape(queries.shape)

    def _mix(self, weights: Array, values: Array) -> Array:
        """From weights [batch, heads, width, slots] to [batch, heads, width, size]."""
        rows = weights.reshape(*values.shape[:2], -1, values.shape[2])
        return self._einsum("bgts,bgsd->bgtd", rows, values).reshape(*weights.shape[:3], -1)

    def _mix_by_recency(self, scores: Array, values: Array, recent: Array) -> Array:
        """softmax(scores) · values, with the `recent` slots left out of every sum over slots.

        They are picked out, which rounds nothing, and added up in their own order. Their weights
        are marked by a minus sign, so that one array serves for both parts. The other weights are
        scaled to a total of 1, so that their total need not be kept. Each saves a GPU a kernel.
        """
        slots, sharing = scores.shape[3], scores.shape[1] // values.shape[1]
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        is_recent = recent[..., None] == jnp.arange(slots)
        weights = jnp.where(is_recent.any(2)[:, None], -weights, weights)
        earlier_total = jnp.maximum(weights, 0).sum(-1, keepdims=True)
        weights = (weights / jnp.maximum(earlier_total, NEGLIGIBLE)).astype(self.operands)
        if self._platform == "tpu":  # Products with a one-hot, because it gathers slowly.
            near_weights = self._einsum("bhts,btrs->bhtr", weights, is_recent)
            near_values = self._einsum("bgsd,btrs->bgtrd", values, is_recent)
        else:
            take = jax.vmap(functools.partial(jnp.take, axis=1, mode="clip"))
            near_weights = jax.vmap(take, (2, 1), 2)(weights, recent).astype(jnp.float32)
            near_values = take(values, recent).astype(jnp.float32)
        near_values = jnp.repeat(near_values, sharing, 1)
        mixed, total = self._mix(jnp.maximum(weights, 0), values), jnp.float32(1)
        for distance in range(recent.shape[2]):  # Written out, all of this is one kernel on a GPU.
            weight = -near_weights[..., distance, None]
            mixed, total = mixed + weight * near_values[..., distance, :], total + weight
        return mixed / total

    def _offsets(self, bias: RelativeBias) -> Array:
        """[batch, heads, width, slots]"""
        if self._platform == "gpu":
            offsets = jnp.take(bias.table, bias.buckets, axis=1, mode="clip").swapaxes(0, 1)
            # Without the barrier, each layer would work them out again in a kernel of its own.
            is_block = offsets.shape[2] <= SHARED_OFFSETS_WIDTH
            return lax.optimization_barrier(offsets) if is_block else offsets
        # A product with a one-hot, because a TPU gathers slowly.
        chosen = jax.nn.one_hot(bias.buckets, bias.table.shape[1], dtype=jnp.float32)
        return jnp.einsum("hn,btsn->bhts", bias.table, chosen, precision="highest")

    def _as_cache(self, array: Array) -> Array:
        return constrain(array, self.mesh, "data", self.model_axis)

    def _multiply(self, x: Array, projection: Projection) -> Array:
        matrix, scales = projection.matrix, None
        subscripts = "bti,oi->bto" if projection.transposed else "bti,io->bto"
        if isinstance(matrix, OnHost):
            matrix = matrix.fetched_after(x)
        if isinstance(matrix, Placed):
            (matrix, scales), subscripts = matrix, "bti,oi->bto"
        # A TPU multiplies a single row without its matrix units, which is far slower.
        alone = x.shape[1] == 1 and self._platform == "tpu"
        rows = jnp.pad(x, ((0, 0), (0, 1), (0, 0))) if alone else x
        y = self._einsum(subscripts, rows, matrix)[:, : x.shape[1]]
        return y if scales is None else y * scales

    def _einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        product = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
        left, right = left.astype(self.operands), right.astype(self.operands)
        if self._is_better_as_sum(subscripts, left, right):
            return _multiply_and_sum(subscripts, left, right)
        if self.operands == "float32":
            return product(left, right, precision="highest")  # Or an accelerator would round them.
        if self._platform == "cpu":  # It lacks some bfloat16 products.
            left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        return product(left, right)

    def _is_better_as_sum(self, subscripts: str, left: Array, right: Array) -> bool:
        left_axes, right_axes, result = re.split(",|->", subscripts)
        sizes = dict(zip(left_axes + right_axes, left.shape + right.shape, strict=True))
        if self._platform != "gpu" or math.prod(sizes.values()) > SMALL_PRODUCT:
            return False
        # A sum over any axis but the last needs a layout constraint, which gathers a split array.
        return right_axes[-1] not in result or not self._may_be_split

    @property
    def _may_be_split(self) -> bool:
        if self.mesh is None:  # The caller may have a mesh of its own, as T5X does.
            return jax.device_count() > 1
        return any(self.mesh.shape[axis] > 1 for axis in ("data", self.model_axis) if axis)

    @property
    def _platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform) if self.mesh else jax.default_backend()


def query_block(slots: int) -> int:
    """The most tokens that attend to this many slots at once."""
    return max(MOST_SCORES // slots // 128, 1) * 128


def _multiply_and_sum(subscripts: str, left: Array, right: Array) -> Array:
    """`jnp.einsum` over one axis, as a multiplication and a sum in float32.

    XLA fuses these with a norm, a softmax or an activation. A product of matrices is a kernel of
    its own.
    """
    left_axes, right_axes, result = re.split(",|->", subscripts)
    axes = result[:-1] + right_axes[-2:]  # Both sides have their axes in this order.
    (summed,) = (place for place, axis in enumerate(axes) if axis not in result)

    def spread(x: Array, own: str) -> Array:
        missing = [place for place, axis in enumerate(axes) if axis not in own]
        return jnp.expand_dims(x.astype(jnp.float32), missing)

    terms = spread(left, left_axes) * spread(right, right_axes)
    if summed != len(axes) - 1:  # XLA would move that axis to the end, and copy a cache to do so.
        terms = with_layout_constraint(terms, Layout(tuple(range(len(axes)))))
    return terms.sum(summed)


def _by_head(x: Array, heads: int) -> Array:
    """From [batch, width, features] to [batch, heads, width, size]."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def normalize(x: Array, norm: Norm) -> Array:
    if norm.bias is not None:
        return normalize(x - x.mean(-1, keepdims=True), norm._replace(bias=None)) + norm.bias
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + norm.epsilon) * norm.scale
