"""The parts of a transformer's layer, with T5X's parameter names. The arithmetic is the backend's.

They read parameters and never make them: `Config.parameter_shapes` alone says which there are.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Int

from spec_jax.hardware.backend import (
    Activation,
    Backend,
    KeyValues,
    Norm,
    Projection,
    RelativeBias,
    Rows,
)
from spec_jax.models.positions import Rotation

Live = Bool[Array, "batch width"]
# By their paths, joined with "/". Each is an array, or whatever the backend has packed it into.
Params = Mapping[str, Any]


def under(params: Params, path: str) -> Params:
    """The parameters below `path`, by the rest of their names."""
    prefix = f"{path}/"
    return {name.removeprefix(prefix): params[name] for name in params if name.startswith(prefix)}


def dense(params: Params, name: str) -> Projection:
    """The matrix `{name}/kernel`, with `{name}_bias/bias` if the model has that parameter."""
    return Projection(params[f"{name}/kernel"], params.get(f"{name}_bias/bias"))


def norm_of(params: Params, name: str, epsilon: float) -> Norm:
    """RMS normalisation by `{name}/scale`, or layer normalisation if `{name}_bias/bias` exists."""
    return Norm(params[f"{name}/scale"], epsilon, params.get(f"{name}_bias/bias"))


class CausalCache(NamedTuple):
    self_attention: list[KeyValues]  # For each layer.

    def of_layers(self, layers: Sequence[int]) -> "CausalCache":
        return CausalCache([self.self_attention[layer] for layer in layers])


class EncoderDecoderCache(NamedTuple):
    self_attention: list[KeyValues]  # For each decoder layer.
    cross_attention: list[KeyValues]  # Likewise. They are projected once, from the encoder.
    encoder_mask: Bool[Array, "batch input"]

    def of_layers(self, layers: Sequence[int]) -> "EncoderDecoderCache":
        return self._replace(
            self_attention=[self.self_attention[layer] for layer in layers],
            cross_attention=[self.cross_attention[layer] for layer in layers],
        )


class AttentionMetadata(NamedTuple):
    """Where a block's tokens go in the cache, what they see, and how order is told to them."""

    start: Int[Array, " batch"]
    mask: Bool[Array, "batch *width slots"]  # As for `Backend.attend`.
    bias: RelativeBias | None = None
    rotation: Rotation | None = None
    recent: Int[Array, "batch width recent"] | None = None  # As in `Block`.


@dataclasses.dataclass(frozen=True)
class Attention:
    """x + attention(norm(x)), where the norm may be None. Keys and values go through a cache."""

    backend: Backend
    params: Params
    head_size: int
    scale: float = 1.0  # It multiplies the products of queries and keys.
    head_epsilon: float | None = None  # If given, each head's queries and keys are normalised.

    def attend_to_self(
        self, x: Rows, live: Live, norm: Norm | None, cache: KeyValues, metadata: AttentionMetadata
    ) -> tuple[Rows, KeyValues]:
        *inputs, out = self._weights("query", "key", "value", "out")
        queries, keys, values = self.backend.project(x, live, inputs, norm=norm)
        queries = self._positioned("query", queries, metadata.rotation)
        keys = self._positioned("key", keys, metadata.rotation)
        cache = self.backend.write(cache, keys, values, metadata.start)
        mixed = self.backend.attend(
            queries, cache, metadata.mask, metadata.bias, self.scale, metadata.recent
        )
        return self.backend.project(mixed, live, [out], residual=x)[0], cache

    def store_keys_values(
        self, x: Rows, live: Live, norm: Norm | None, cache: KeyValues, metadata: AttentionMetadata
    ) -> KeyValues:
        """Stores keys and values for later queries: the encoder's output, or a head's context."""
        keys, values = self.backend.project(x, live, self._weights("key", "value"), norm=norm)
        keys = self._positioned("key", keys, metadata.rotation)
        return self.backend.write(cache, keys, values, metadata.start)

    def attend_to_encoder(
        self, x: Rows, live: Live, norm: Norm | None, cache: KeyValues, mask: Array
    ) -> Rows:
        query, out = self._weights("query", "out")
        (queries,) = self.backend.project(x, live, [query], norm=norm)
        mixed = self.backend.attend(queries, cache, mask, None, self.scale)
        return self.backend.project(mixed, live, [out], residual=x)[0]

    def _weights(self, *names: str) -> list[Projection]:
        return [dense(self.params, name) for name in names]

    def _positioned(self, name: str, x: Rows, rotation: Rotation | None) -> Rows:
        if self.head_epsilon is not None:
            heads = x.reshape(*x.shape[:2], -1, self.head_size)
            norm = norm_of(self.params, f"{name}_norm", self.head_epsilon)
            x = self.backend.normalize(heads, norm).reshape(x.shape)
        return x if rotation is None else rotation.turn(x)


def mlp(
    backend: Backend, params: Params, activation: Activation, x: Rows, live: Live, norm: Norm | None
) -> Rows:
    """x + mlp(norm(x)), where the norm may be None. With two input matrices, it is gated."""
    gated = "wi_0/kernel" in params
    inputs = [dense(params, name) for name in (("wi_0", "wi_1") if gated else ("wi",))]
    hidden = backend.project(x, live, inputs, norm=norm, activation=activation)
    product = hidden[0] * hidden[1] if gated else hidden[0]
    return backend.project(product, live, [dense(params, "wo")], residual=x)[0]


def keep_path(
    backend: Backend, cache: KeyValues, start: Array, path: Int[Array, "batch width"]
) -> KeyValues:
    """`Model.keep_path` for one layer's cache."""

    def gather(buffer: Array, at: Array, places: Array) -> Array:
        block = jax.lax.dynamic_slice_in_dim(buffer, at, len(places), axis=1)
        return block[:, places].swapaxes(0, 1).reshape(len(places), -1)

    keys, values = (jax.vmap(gather)(part, start, path) for part in cache)
    return backend.write(cache, keys, values, start)
