"""Transformer layers, with T5X's parameter names. The arithmetic is the backend's.

They read parameters and never make them: `Config.parameter_shapes` alone says which there are.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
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
from spec_jax.models.rotary import Rotation

Live = Bool[Array, "batch width"]


class Weight(nn.Module):
    """Holds one parameter: an array, or whatever the backend has packed it into."""

    leaf: str  # The last part of the parameter's name.
    optional: bool = False  # If so, a missing parameter reads as None.

    def __call__(self) -> Any:
        if not (self.optional or self.has_variable("params", self.leaf)):
            raise KeyError(f"the model lacks the parameter {'/'.join((*self.path, self.leaf))}")
        return self.get_variable("params", self.leaf)


def dense(name: str) -> Projection:
    """The matrix `{name}/kernel`, with `{name}_bias/bias` if the model has that parameter."""
    bias = Weight("bias", optional=True, name=f"{name}_bias")()
    return Projection(Weight("kernel", name=name)(), bias)


def rms_norm(name: str, epsilon: float) -> Norm:
    """RMS normalisation with the parameter `{name}/scale`."""
    return Norm(Weight("scale", name=name)(), epsilon)


def layer_norm(name: str, epsilon: float) -> Norm:
    """Layer normalisation with the parameters `{name}/scale` and `{name}_bias/bias`."""
    return rms_norm(name, epsilon)._replace(bias=Weight("bias", name=f"{name}_bias")())


class EncoderDecoderCache(NamedTuple):
    own: list[KeyValues]  # Self-attention, for each decoder layer.
    memory: list[KeyValues]  # Cross-attention, projected once.
    memory_mask: Bool[Array, "batch input"]

    def of_layers(self, layers: Sequence[int]) -> "EncoderDecoderCache":
        own, memory = ([part[layer] for layer in layers] for part in (self.own, self.memory))
        return EncoderDecoderCache(own, memory, self.memory_mask)


class Places(NamedTuple):
    """Where a block's tokens go in the cache, what they see, and how order is told to them."""

    start: Int[Array, " batch"]
    mask: Bool[Array, "batch *width slots"]  # As for `Backend.attend`.
    bias: RelativeBias | None = None
    rotation: Rotation | None = None


class Attention(nn.Module):
    """x + attention(norm(x)), where the norm may be None. Keys and values go through a cache."""

    backend: Backend
    head_size: int
    scale: float = 1.0  # It multiplies the products of queries and keys.
    head_epsilon: float | None = None  # If given, each head's queries and keys are normalised.

    @nn.compact
    def weights(self, *names: str) -> list[Projection]:
        return [dense(name) for name in names]

    @nn.compact
    def normalize_heads(self, name: str, x: Rows, epsilon: float) -> Rows:
        heads = x.reshape(*x.shape[:2], -1, self.head_size)
        return self.backend.normalize(heads, rms_norm(name, epsilon)).reshape(x.shape)

    def attend_to_self(
        self, x: Rows, live: Live, norm: Norm | None, cache: KeyValues, places: Places
    ) -> tuple[Rows, KeyValues]:
        *inputs, out = self.weights("query", "key", "value", "out")
        queries, keys, values = self.backend.project(x, live, inputs, norm=norm)
        queries = self._positioned("query", queries, places.rotation)
        keys = self._positioned("key", keys, places.rotation)
        cache = self.backend.write(cache, keys, values, places.start)
        mixed = self.backend.attend(queries, cache, places.mask, places.bias, self.scale)
        return self.backend.project(mixed, live, [out], residual=x)[0], cache

    def store_keys_values(
        self,
        source: Rows,
        live: Live,
        norm: Norm | None,
        cache: KeyValues,
        start: Array,
        rotation: Rotation | None = None,
    ) -> KeyValues:
        """Stores keys and values for later queries: the encoder's output, or a head's context."""
        keys, values = self.backend.project(source, live, self.weights("key", "value"), norm=norm)
        keys = self._positioned("key", keys, rotation)
        return self.backend.write(cache, keys, values, start)

    def attend_to_memory(
        self, x: Rows, live: Live, norm: Norm | None, memory: KeyValues, mask: Array
    ) -> Rows:
        query, out = self.weights("query", "out")
        (queries,) = self.backend.project(x, live, [query], norm=norm)
        mixed = self.backend.attend(queries, memory, mask, None, self.scale)
        return self.backend.project(mixed, live, [out], residual=x)[0]

    def _positioned(self, name: str, x: Rows, rotation: Rotation | None) -> Rows:
        if self.head_epsilon is not None:
            x = self.normalize_heads(f"{name}_norm", x, self.head_epsilon)
        return x if rotation is None else rotation.turn(x)


class Mlp(nn.Module):
    """x + mlp(norm(x)), where the norm may be None."""

    backend: Backend
    activation: Activation
    gated: bool

    @nn.compact
    def __call__(self, x: Rows, live: Live, norm: Norm | None) -> Rows:
        names = ("wi_0", "wi_1") if self.gated else ("wi",)
        inputs = [dense(name) for name in names]
        hidden = self.backend.project(x, live, inputs, norm=norm, activation=self.activation)
        gated = hidden[0] * hidden[1] if self.gated else hidden[0]
        return self.backend.project(gated, live, [dense("wo")], residual=x)[0]


def keep_path(
    backend: Backend, caches: list[KeyValues], start: Array, path: Int[Array, "batch width"]
) -> list[KeyValues]:
    """`Model.keep_path` for each layer's cache."""

    def gather(buffer: Array, at: Array, places: Array) -> Array:
        block = jax.lax.dynamic_slice_in_dim(buffer, at, len(places), axis=1)
        return block[:, places].swapaxes(0, 1).reshape(len(places), -1)

    def move(cache: KeyValues) -> KeyValues:
        keys, values = (jax.vmap(gather)(part, start, path) for part in cache)
        return backend.write(cache, keys, values, start)

    return [move(cache) for cache in caches]


def run_layer(layer: nn.Module, method: str, *args: Any) -> Any:
    """Calls a method of a bound layer, tracing it once for all the layers of a stack."""
    return _apply(layer.clone(name=None), method, layer.variables, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(layer: nn.Module, method: str, variables: Any, *args: Any) -> Any:
    return layer.apply(variables, *args, method=method)
