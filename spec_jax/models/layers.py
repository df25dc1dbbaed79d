"""Transformer layers, with T5X's parameter names. The arithmetic is the backend's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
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
from spec_jax.hardware.xla import normalize
from spec_jax.models.rotary import Rotation

Live = Bool[Array, "batch width"]


class Weight(nn.Module):
    """Holds one parameter: an array, or whatever the backend has packed it into."""

    leaf: str
    shape: tuple[int, ...]
    initializer: Callable[..., Array] = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self) -> Any:
        if self.has_variable("params", self.leaf):
            return self.get_variable("params", self.leaf)
        return self.param(self.leaf, self.initializer, self.shape)


def dense(name: str, inputs: int, outputs: int, biased: bool = False) -> Projection:
    bias = (
        Weight("bias", (outputs,), nn.initializers.zeros, name=f"{name}_bias")() if biased else None
    )
    return Projection(Weight("kernel", (inputs, outputs), name=name)(), bias)


def rms_norm(name: str, width: int, epsilon: float) -> Norm:
    return Norm(Weight("scale", (width,), nn.initializers.ones, name=name)(), epsilon)


def layer_norm(name: str, width: int, epsilon: float) -> Norm:
    bias = Weight("bias", (width,), nn.initializers.zeros, name=f"{name}_bias")()
    return rms_norm(name, width, epsilon)._replace(bias=bias)


class Places(NamedTuple):
    """Where a block's tokens go in the cache, what they see, and how order is told to them."""

    start: Int[Array, " batch"]
    mask: Bool[Array, "batch width slots"]
    bias: RelativeBias | None = None
    rotation: Rotation | None = None


class Attention(nn.Module):
    """x + attention(norm(x)). Its keys and values go through a cache."""

    backend: Backend
    width: int
    heads: int
    cached_heads: int  # Fewer, where queries share keys and values.
    head_size: int
    scale: float = 1.0
    input_biases: bool = False
    output_bias: bool = False
    head_norms: bool = False  # Each head's queries and keys are normalised.

    @nn.compact
    def weights(self) -> list[Projection]:
        heads = {"query": self.heads, "key": self.cached_heads, "value": self.cached_heads}
        inputs = [
            dense(name, self.width, count * self.head_size, self.input_biases)
            for name, count in heads.items()
        ]
        return [*inputs, dense("out", self.heads * self.head_size, self.width, self.output_bias)]

    @nn.compact
    def normalize_heads(self, name: str, x: Rows, epsilon: float) -> Rows:
        heads = x.reshape(*x.shape[:2], -1, self.head_size)
        return normalize(heads, rms_norm(name, self.head_size, epsilon)).reshape(x.shape)

    def attend_to_self(
        self, x: Rows, live: Live, norm: Norm, cache: KeyValues, places: Places
    ) -> tuple[Rows, KeyValues]:
        *inputs, out = self.weights()
        queries, keys, values = self.backend.project(x, live, inputs, norm=norm)
        if self.head_norms:
            queries = self.normalize_heads("query_norm", queries, norm.epsilon)
            keys = self.normalize_heads("key_norm", keys, norm.epsilon)
        if places.rotation is not None:
            queries, keys = places.rotation.turn(queries), places.rotation.turn(keys)
        cache = self.backend.write(cache, keys, values, places.start)
        mixed = self.backend.attend(queries, cache, places.mask, places.bias, self.scale)
        return self.backend.project(mixed, live, [out], residual=x)[0], cache

    def remember(self, source: Rows, live: Live, norm: Norm, cache: KeyValues) -> KeyValues:
        """Projects the encoder's output once, for every later `attend_to_memory`."""
        keys, values = self.backend.project(source, live, self.weights()[1:3], norm=norm)
        return self.backend.write(cache, keys, values, jnp.zeros(len(source), jnp.int32))

    def attend_to_memory(
        self, x: Rows, live: Live, norm: Norm, memory: KeyValues, mask: Array
    ) -> Rows:
        query, _, _, out = self.weights()
        (queries,) = self.backend.project(x, live, [query], norm=norm)
        mixed = self.backend.attend(queries, memory, mask)
        return self.backend.project(mixed, live, [out], residual=x)[0]


class Mlp(nn.Module):
    """x + mlp(norm(x))"""

    backend: Backend
    hidden: int
    activation: Activation
    gated: bool
    biased: bool = False

    @nn.compact
    def __call__(self, x: Rows, live: Live, norm: Norm) -> Rows:
        names = ("wi_0", "wi_1") if self.gated else ("wi",)
        inputs = [dense(name, x.shape[-1], self.hidden, self.biased) for name in names]
        hidden = self.backend.project(x, live, inputs, norm=norm, activation=self.activation)
        gated = hidden[0] * hidden[1] if self.gated else hidden[0]
        out = dense("wo", self.hidden, x.shape[-1], self.biased)
        return self.backend.project(gated, live, [out], residual=x)[0]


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
    if layer.is_initializing():
        return getattr(layer, method)(*args)
    return _apply(layer.clone(name=None), method, layer.variables, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(layer: nn.Module, method: str, variables: Any, *args: Any) -> Any:
    return layer.apply(variables, *args, method=method)
