"""Decoder-only models: GPT-2, and the Llama family."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from spec_jax.core.protocols import Block, Prefill, Scores, Tokens
from spec_jax.hardware.backend import Backend, KeyValues, Norm, Projection, Rows
from spec_jax.hardware.xla import XlaBackend
from spec_jax.models import layers
from spec_jax.models.causal_config import CausalConfig
from spec_jax.models.layers import Attention, Live, Mlp, Places, Weight
from spec_jax.models.rotary import Rotation, frequencies

PREFILL_CHUNK = 512  # Bounds the memory that attention over a long prompt takes.


class CausalCache(NamedTuple):
    own: list[KeyValues]

    def of_layers(self, layers: Sequence[int]) -> "CausalCache":
        return CausalCache([self.own[layer] for layer in layers])


class _Part(nn.Module):
    config: CausalConfig
    backend: Backend

    @nn.nowrap
    def norm(self, name: str) -> Norm:
        kind = layers.layer_norm if self.config.layer_norms else layers.rms_norm
        return kind(name, self.config.width, self.config.epsilon)


class Layer(_Part):
    @nn.nowrap
    def attention(self) -> Attention:
        config = self.config
        return Attention(
            self.backend,
            config.width,
            config.heads,
            config.cached_heads,
            config.head_size,
            scale=config.head_size**-0.5,
            input_biases=config.input_biases,
            output_bias=config.output_bias,
            head_norms=config.head_norms,
            name="attention",
        )

    @nn.compact
    def store_context(
        self, context: Rows, live: Live, cache: KeyValues, places: Places
    ) -> KeyValues:
        norm = self.norm("pre_attention_layer_norm")
        return self.attention().store_keys_values(
            context, live, norm, cache, places.start, places.rotation
        )

    @nn.compact
    def __call__(
        self, x: Rows, live: Live, cache: KeyValues, places: Places
    ) -> tuple[Rows, KeyValues]:
        config, norm = self.config, self.norm("pre_attention_layer_norm")
        x, cache = self.attention().attend_to_self(x, live, norm, cache, places)
        shape = (config.mlp_width, config.activation, config.gated, config.mlp_biases)
        mlp = Mlp(self.backend, *shape, name="mlp")
        return mlp(x, live, self.norm("pre_mlp_layer_norm")), cache


class Decoder(_Part):
    @nn.nowrap
    def layers(self) -> list[Layer]:
        names = (f"layers_{index}" for index in range(self.config.decoder_layers))
        return [Layer(self.config, self.backend, name=name) for name in names]

    @nn.nowrap
    def places(self, block: Block) -> Places:
        config = self.config
        if config.rotary_theta is None:
            return Places(block.start, block.mask)
        rates = frequencies(config.head_size, config.rotary_theta, config.rotary_scaling)
        return Places(block.start, block.mask, rotation=Rotation.at(block.positions, rates))

    @nn.compact
    def store_context(self, context: Rows, cache: CausalCache, block: Block) -> CausalCache:
        """Gives every layer the keys and values of `context`, without running it."""
        places, pairs = self.places(block), zip(self.layers(), cache.own, strict=True)
        return CausalCache(
            [layer.store_context(context, block.valid, own, places) for layer, own in pairs]
        )

    @nn.compact
    def transform(
        self, x: Rows, cache: CausalCache, block: Block
    ) -> tuple[list[Rows], CausalCache]:
        """The output of each layer."""
        places, hidden, written = self.places(block), [], []
        for layer, own in zip(self.layers(), cache.own, strict=True):
            x, own = layers.run_layer(layer, "__call__", x, block.valid, own, places)
            hidden.append(x)
            written.append(own)
        return hidden, CausalCache(written)

    @nn.compact
    def final_norm(self) -> Norm:
        return self.norm("decoder_norm")

    @nn.compact
    def __call__(self, embedding: Any, cache: CausalCache, block: Block) -> Scores:
        config = self.config
        x = self.backend.embed(embedding, block.tokens)
        if config.rotary_theta is None:
            table = Weight("table", (config.context_length, config.width), name="position_embedder")
            # Only guesses that the loop will not keep lie past the end.
            x += jnp.take(table(), block.positions, axis=0, mode="clip")
        hidden, cache = self.transform(x, cache, block)
        if config.tied:
            output = Projection(embedding, transposed=True)
        else:
            output = layers.dense("logits_dense", config.width, config.vocab_size)
        (logits,) = self.backend.project(hidden[-1], block.valid, [output], norm=self.final_norm())
        return Scores(logits, cache, tuple(hidden))


class CausalModel(nn.Module):
    config: CausalConfig
    backend: Backend = XlaBackend()
    differentiable: bool = False
    supports_refill = True

    def setup(self) -> None:
        shape = (self.config.vocab_size, self.config.width)
        self.token_embedder = Weight("embedding", shape, nn.initializers.normal(1.0))
        self.decoder = Decoder(self.config, self.backend)

    def prefill(self, prompts: Tokens, room: int) -> Prefill:
        config, (batch, width) = self.config, prompts.ids.shape
        text = prompts._replace(ids=jnp.where(prompts.mask, prompts.ids, 0))
        chunk = width if width % PREFILL_CHUNK else PREFILL_CHUNK
        model, variables = self.unbind()  # A bound module cannot be called inside a loop.

        def read(index: Array, cache: CausalCache) -> Any:
            start = jnp.full(batch, index * chunk)
            count = text.lengths - 1 - start
            block = Block.chain(text.window(start, chunk), start, count, width + room)
            scores: Any = model.apply(variables, cache, block, method="score")
            return scores.cache

        shape = (batch, config.cached_heads, width + room, config.head_size)
        cache = CausalCache(self.backend.new_caches(config.decoder_layers, shape))
        chunks: Any = width // chunk
        if chunks > 1 and not self.differentiable:  # A gradient needs a count known beforehand.
            chunks = (text.lengths.max() + chunk - 1) // chunk
        cache = lax.fori_loop(0, chunks, read, cache)
        return Prefill(text, cache, config.context_length)

    def score(self, cache: CausalCache, block: Block) -> Scores:
        return self.decoder(self.token_embedder(), cache, block)

    def keep_path(self, cache: CausalCache, start: Array, path: Array) -> CausalCache:
        return CausalCache(layers.keep_path(self.backend, cache.own, start, path))
