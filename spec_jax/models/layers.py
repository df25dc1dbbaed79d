"""Transformer layers, with T5X's parameter names. The arithmetic is the backend's."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from spec_jax.hardware.backend import (
    Activation,
    Backend,
    KeyValues,
    Norm,
    Projection,
    RelativeBias,
    Rows,
)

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


def dense(name: str, inputs: int, outputs: int) -> Projection:
    return Projection(Weight("kernel", (inputs, outputs), name=name)())


def rms_norm(name: str, width: int, epsilon: float) -> Norm:
    return Norm(Weight("scale", (width,), nn.initializers.ones, name=name)(), epsilon)


class Attention(nn.Module):
    """x + attention(norm(x)). Its keys and values go through a cache."""

    backend: Backend
    width: int
    inner: int  # Heads times their size, which need not be the width.

    @nn.compact
    def weights(self) -> list[Projection]:
        inputs = [dense(name, self.width, self.inner) for name in ("query", "key", "value")]
        return [*inputs, dense("out", self.inner, self.width)]

    def attend_to_self(
        self,
        x: Rows,
        live: Live,
        norm: Norm,
        cache: KeyValues,
        start: Array,
        mask: Array,
        bias: RelativeBias,
    ) -> tuple[Rows, KeyValues]:
        *inputs, out = self.weights()
        queries, keys, values = self.backend.project(x, live, inputs, norm=norm)
        cache = self.backend.write(cache, keys, values, start)
        mixed = self.backend.attend(queries, cache, mask, bias)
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

    @nn.compact
    def __call__(self, x: Rows, live: Live, norm: Norm) -> Rows:
        names = ("wi_0", "wi_1") if self.gated else ("wi",)
        inputs = [dense(name, x.shape[-1], self.hidden) for name in names]
        hidden = self.backend.project(x, live, inputs, norm=norm, activation=self.activation)
        gated = hidden[0] * hidden[1] if self.gated else hidden[0]
        out = dense("wo", self.hidden, x.shape[-1])
        return self.backend.project(gated, live, [out], residual=x)[0]


def run_layer(layer: nn.Module, method: str, *args: Any) -> Any:
    """Calls a method of a bound layer, tracing it once for all the layers of a stack."""
    if layer.is_initializing():
        return getattr(layer, method)(*args)
    return _apply(layer.clone(name=None), method, layer.variables, *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(layer: nn.Module, method: str, variables: Any, *args: Any) -> Any:
    return layer.apply(variables, *args, method=method)
