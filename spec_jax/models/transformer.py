"""The transformer that every shipped family is a variation on, with an encoder or without."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct, traverse_util
from jaxtyping import Array

from spec_jax.core.protocols import Block, Prefill, Scores, Tokens
from spec_jax.hardware.backend import (
    Activation,
    Backend,
    KeyValues,
    Norm,
    Projection,
    RelativeBias,
    Rows,
)
from spec_jax.models import layers
from spec_jax.models.config import Config, Shapes
from spec_jax.models.layers import (
    Attention,
    AttentionMetadata,
    CausalCache,
    EncoderDecoderCache,
    Live,
    Params,
)
from spec_jax.models.positions import Llama3Scaling, Rotation, frequencies, relative_buckets

PREFILL_CHUNK = 512  # Bounds the memory that attention over a long prompt takes.
CROSS_ATTENTION = "encoder_decoder_attention"
RELATIVE_TABLE = "relpos_bias/rel_embedding"
Cache = CausalCache | EncoderDecoderCache


class TransformerConfig(Config):
    """The ways in which one `Transformer` may differ from another.

    A subclass has a field for each that varies among its checkpoints, and fixes the others.
    """

    activation: Activation
    epsilon: float  # Of the norms.
    encoder_layers: int
    start_token: int  # Only with an encoder.
    max_distance: int  # Only with `position_buckets`: more distant tokens all share a bucket.
    position_offset: int = 0  # The rows that a table of positions has before the first position.
    unplaced_token: int = -1  # Padding, if it gets no position.
    rotary_theta: float | None = None  # None unless positions are rotary.
    rotary_scaling: Llama3Scaling | None = None
    bias_per_layer: bool = False  # Otherwise a stack shares one table of relative position biases.
    layer_norms: bool = False  # In place of RMS norms.
    norm_first: bool = True  # Norms come before each sublayer and at the end, and not after each.
    defer_encoder_norm: bool = False  # Each layer that reads the encoder applies its final norm.
    head_norms: bool = False  # Each head's queries and keys are normalised, as in Qwen3.
    scale_attention: bool = True  # Scores are divided by the square root of a head's size.
    scale_embedding: bool = False  # Tokens are multiplied by the square root of the width.
    embedding_norm: bool = False  # A norm comes before the first layer.
    encoder_embedding: bool = False  # The encoder has a table of its own, as an adapter may train.
    scale_logits: bool = False  # Logits are divided by the square root of the width.
    logits_bias: bool = False

    def module(self, backend: Backend, differentiable: bool = False) -> "Transformer":
        return Transformer(self, backend, differentiable)

    @property
    def absolute_positions(self) -> bool:
        """Whether a table has a row to add for each position, for want of any other kind."""
        return not self.position_buckets and self.rotary_theta is None

    def has_bias(self, matrix: str) -> bool:
        """Whether a layer's matrix of this name, such as "query" or "wo", is followed by a bias."""
        return False

    def self_attention_name(self, stack: str) -> str:
        """The sublayer's name. T5X says "self" only where there is cross-attention too."""
        return "self_attention" if self.has_encoder and stack == "decoder" else "attention"

    def norm_name(self, sublayer: str) -> str:
        """The name of the norm that goes with a sublayer."""
        return f"pre_{sublayer.replace(CROSS_ATTENTION, 'cross_attention')}_layer_norm"

    def parameter_shapes(self) -> Shapes:
        shapes: Shapes = {"token_embedder/embedding": (self.vocab_size, self.width)}
        if self.encoder_layers:
            shapes |= self._stack_shapes("encoder", self.encoder_layers, self.encoder_length)
        shapes |= self._stack_shapes("decoder", self.decoder_layers, self.context_length)
        if self.encoder_embedding:
            shapes["encoder_embedder/embedding"] = (self.vocab_size, self.width)
        if not self.tied:
            shapes["decoder/logits_dense/kernel"] = (self.width, self.vocab_size)
        if self.logits_bias:
            shapes["decoder/logits_bias/bias"] = (1, self.vocab_size)
        return shapes

    def _stack_shapes(self, stack: str, depth: int, length: int | None) -> Shapes:
        shapes: Shapes = {}
        if self.absolute_positions and length:
            shapes[f"{stack}/position_embedder/table"] = (length + self.position_offset, self.width)
        if self.embedding_norm:
            shapes |= self._norm_shapes(f"{stack}/embedding_norm")
        in_layer = self._layer_shapes(stack)
        for layer in (f"{stack}/layers_{index}" for index in range(depth)):
            if self.position_buckets:
                owner = layer if self.bias_per_layer else stack
                shapes[f"{owner}/{RELATIVE_TABLE}"] = (self.heads, self.position_buckets)
            shapes |= {f"{layer}/{name}": shape for name, shape in in_layer.items()}
        if self.norm_first:
            shapes |= self._norm_shapes(f"{stack}/{stack}_norm")
        return shapes

    def _layer_shapes(self, stack: str) -> Shapes:
        width, first = self.width, self.self_attention_name(stack)
        inner, cached = self.heads * self.head_size, self.key_value_heads * self.head_size
        attention = {"query": (width, inner), "key": (width, cached), "value": (width, cached)}
        sublayers = {first: attention | {"out": (inner, width)}}
        if self.has_encoder and stack == "decoder":
            sublayers[CROSS_ATTENTION] = sublayers[first]
        inputs = dict.fromkeys(("wi_0", "wi_1") if self.gated else ("wi",), (width, self.mlp_width))
        sublayers["mlp"] = inputs | {"wo": (self.mlp_width, width)}

        shapes: Shapes = {}
        for sublayer, matrices in sublayers.items():
            shapes |= self._norm_shapes(self.norm_name(sublayer))
            for name, shape in matrices.items():
                shapes[f"{sublayer}/{name}/kernel"] = shape
                if self.has_bias(name):
                    shapes[f"{sublayer}/{name}_bias/bias"] = shape[1:]
        if self.head_norms:
            shapes |= {f"{first}/{name}_norm/scale": (self.head_size,) for name in ("query", "key")}
        return shapes

    def _norm_shapes(self, name: str) -> Shapes:
        names = [f"{name}/scale", f"{name}_bias/bias"] if self.layer_norms else [f"{name}/scale"]
        return dict.fromkeys(names, (self.width,))


class Layer(struct.PyTreeNode):
    """One layer and its parameters. A jitted method is traced once for all of a stack's layers."""

    config: TransformerConfig = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    self_attention: str = struct.field(pytree_node=False)  # That sublayer's name.
    params: Params

    @jax.jit
    def __call__(
        self,
        x: Rows,
        live: Live,
        cache: KeyValues,
        metadata: AttentionMetadata,
        cross_attention: tuple[KeyValues, Array] | None = None,
    ) -> tuple[Rows, KeyValues]:
        """`cache` is self-attention's. `cross_attention` is that sublayer's cache and mask."""
        if metadata.bias is not None and self.config.bias_per_layer:
            table = jnp.asarray(self.params[RELATIVE_TABLE], jnp.float32)
            metadata = metadata._replace(bias=RelativeBias(table, metadata.bias.buckets))
        name = self.self_attention
        attention, norm = self._attention(name), self._pre_norm(name)
        x, cache = attention.attend_to_self(x, live, norm, cache, metadata)
        x = self._post_norm(name, x)
        if cross_attention is not None:
            attention, norm = self._attention(CROSS_ATTENTION), self._pre_norm(CROSS_ATTENTION)
            x = attention.attend_to_encoder(x, live, norm, *cross_attention)
            x = self._post_norm(CROSS_ATTENTION, x)
        params = layers.under(self.params, "mlp")
        x = layers.mlp(self.backend, params, self.config.activation, x, live, self._pre_norm("mlp"))
        return self._post_norm("mlp", x), cache

    @jax.jit
    def cross_attention_queries(
        self, x: Rows, live: Live, cache: KeyValues, metadata: AttentionMetadata
    ) -> Rows:
        """The queries that a call with these arguments puts to the encoder's output."""
        name = self.self_attention
        x, _ = self._attention(name).attend_to_self(x, live, self._pre_norm(name), cache, metadata)
        query = layers.dense(self.params, f"{CROSS_ATTENTION}/query")
        x = self._post_norm(name, x)
        return self.backend.project(x, live, [query], norm=self._pre_norm(CROSS_ATTENTION))[0]

    @jax.jit
    def store_encoded(self, x: Rows, live: Live, norm: Norm | None, blank: KeyValues) -> KeyValues:
        """Cross-attention's keys and values of the encoder's output, which is norm(x)."""
        if norm is not None:  # jit has traced its epsilon, which the kernel needs as a number.
            norm = norm._replace(epsilon=self.config.epsilon)
        metadata = AttentionMetadata(jnp.zeros(len(live), jnp.int32), live)
        return self._attention(CROSS_ATTENTION).store_keys_values(x, live, norm, blank, metadata)

    def store_context(
        self, x: Rows, live: Live, cache: KeyValues, metadata: AttentionMetadata
    ) -> KeyValues:
        """Self-attention's keys and values of `x`, without running the layer."""
        attention, norm = self._attention(self.self_attention), self._pre_norm(self.self_attention)
        return attention.store_keys_values(x, live, norm, cache, metadata)

    def _attention(self, name: str) -> Attention:
        config, params = self.config, layers.under(self.params, name)
        scale = config.head_size**-0.5 if config.scale_attention else 1.0
        head_epsilon = config.epsilon if config.head_norms else None
        return Attention(self.backend, params, config.head_size, scale, head_epsilon)

    def _norm(self, sublayer: str) -> Norm:
        return layers.norm_of(self.params, self.config.norm_name(sublayer), self.config.epsilon)

    def _pre_norm(self, sublayer: str) -> Norm | None:
        return self._norm(sublayer) if self.config.norm_first else None

    def _post_norm(self, sublayer: str, x: Rows) -> Rows:
        return x if self.config.norm_first else self.backend.normalize(x, self._norm(sublayer))


class Transformer(nn.Module):
    """It has the methods of `core.protocols.Model`. `Config.module` describes the fields."""

    config: TransformerConfig
    backend: Backend
    differentiable: bool = False
    supports_refill = True

    @property
    def params(self) -> Params:
        return dict(traverse_util.flatten_dict(self.variables["params"], sep="/"))

    def prefill(self, prompts: Tokens, room: int, precomputed: Any = None) -> Prefill:
        """`precomputed` is the cross-attention cache or, with no encoder, the whole cache."""
        config, live = self.config, prompts.mask
        text = prompts._replace(ids=jnp.where(live, prompts.ids, 0))
        cache: Cache
        if config.has_encoder:
            cross_attention = precomputed or self._encode_text(text)
            blank = self.new_caches(config.decoder_layers, len(live), 1 + room)
            cache, ones = (
                EncoderDecoderCache(blank, cross_attention, live),
                jnp.ones(len(live), jnp.int32),
            )
            text = Tokens(ones[:, None] * config.start_token, ones)
        else:
            cache = precomputed or self._prefill_in_chunks(text, room)
        prefill, limit = Prefill(text, cache), config.context_length
        return prefill if limit is None else prefill._replace(context_length=limit)

    def score(self, cache: Cache, block: Block) -> Scores:
        params = self.params
        x = self.backend.embed(params["token_embedder/embedding"], block.tokens)
        x = self._with_positions("decoder", x, block.positions, block.tokens)
        hidden, cache = self.run_decoder(x, cache, block)
        if self.config.tied:
            output = Projection(params["token_embedder/embedding"], transposed=True)
        else:
            output = layers.dense(params, "decoder/logits_dense")
        if self.config.logits_bias:
            output = output._replace(bias=params["decoder/logits_bias/bias"][0])
        norm = self.final_norm("decoder")
        (logits,) = self.backend.project(hidden[-1], block.valid, [output], norm=norm)
        return Scores(logits, cache, tuple(hidden))

    def keep_path(self, cache: Cache, start: Array, path: Array) -> Cache:
        kept = [layers.keep_path(self.backend, each, start, path) for each in cache.self_attention]
        return cache._replace(self_attention=kept)

    def run_encoder(self, x: Rows, live: Live, ids: Array | None = None) -> Rows:
        """The encoder's output. `x` are the embeddings of `ids`, or else of audio."""
        counted = live if ids is None else ids != self.config.unplaced_token
        x = self._with_positions("encoder", x, jnp.cumsum(counted, 1) - 1, ids)
        slots = jnp.broadcast_to(jnp.arange(live.shape[1]), live.shape)
        bias = self._relative_bias("encoder", slots, slots)
        # The backend's shorter form of an encoder's mask cannot go with a bias.
        mask = live if bias is None else live[:, :, None] & live[:, None, :]
        metadata = AttentionMetadata(
            jnp.zeros(len(x), jnp.int32), mask, bias, self._rotation(slots)
        )
        (scratch,) = self.new_caches(1, *live.shape)
        for layer in self._layers("encoder"):
            x, scratch = layer(x, live, scratch, metadata)
        norm = None if self.config.defer_encoder_norm else self.final_norm("encoder")
        return x if norm is None else self.backend.normalize(x, norm)

    def cross_attention_cache(self, encoded: Rows, live: Live) -> list[KeyValues]:
        """Each decoder layer's keys and values of the encoder's output."""
        norm = self.final_norm("encoder") if self.config.defer_encoder_norm else None
        blanks = self.new_caches(self.config.decoder_layers, *live.shape)
        caches = []
        for layer, blank in zip(self._layers("decoder"), blanks, strict=True):
            caches.append(layer.store_encoded(encoded, live, norm, blank))
            # Or XLA would hold every layer's keys and values before it wrote any to its cache.
            live = self.backend.after(caches[-1], live)
        return caches

    def run_decoder(self, x: Rows, cache: Cache, block: Block) -> tuple[list[Rows], Cache]:
        """The output of each layer, and the cache with the block written to it."""
        positions = block.positions
        bias = self._relative_bias("decoder", positions, block.slot_positions)
        rotation = self._rotation(positions)
        metadata = AttentionMetadata(block.start, block.mask, bias, rotation, block.recent)
        crossed: list[tuple[KeyValues, Array] | None] = [None] * len(cache.self_attention)
        if isinstance(cache, EncoderDecoderCache):
            mask = block.valid[:, :, None] & cache.encoder_mask[:, None, :]
            crossed = [(each, mask) for each in cache.cross_attention]
        hidden, written = [], []
        by_layer = zip(self._layers("decoder"), cache.self_attention, crossed, strict=True)
        for layer, before, cross_attention in by_layer:
            x, after = layer(x, block.valid, before, metadata, cross_attention)
            hidden.append(x)
            written.append(after)
        return hidden, cache._replace(self_attention=written)

    def store_context(self, context: Rows, cache: Cache, block: Block) -> Cache:
        """Gives every decoder layer the keys and values of `context`, without running it."""
        metadata = AttentionMetadata(
            block.start, block.mask, rotation=self._rotation(block.positions)
        )
        pairs = zip(self._layers("decoder"), cache.self_attention, strict=True)
        written = [
            layer.store_context(context, block.valid, each, metadata) for layer, each in pairs
        ]
        return cache._replace(self_attention=written)

    def final_norm(self, stack: str) -> Norm | None:
        """The norm after a stack's last layer, if it has one."""
        if not self.config.norm_first:
            return None
        norm = layers.norm_of(self.params, f"{stack}/{stack}_norm", self.config.epsilon)
        if stack == "decoder" and self.config.scale_logits:
            return norm._replace(scale=norm.scale.astype(jnp.float32) * self.config.width**-0.5)
        return norm

    def new_caches(self, count: int, batch: int, slots: int) -> list[KeyValues]:
        shape = (batch, self.config.key_value_heads, slots, self.config.head_size)
        return self.backend.new_caches(count, shape)

    def _encode_text(self, text: Tokens) -> list[KeyValues]:
        embedder = "encoder_embedder" if self.config.encoder_embedding else "token_embedder"
        embedded = self.backend.embed(self.params[f"{embedder}/embedding"], text.ids)
        encoded = self.run_encoder(embedded, text.mask, text.ids)
        return self.cross_attention_cache(encoded, text.mask)

    def _prefill_in_chunks(self, text: Tokens, room: int) -> Cache:
        """A decoder-only model's cache of all the text but its last token."""
        batch, width = text.ids.shape
        chunk = width if width % PREFILL_CHUNK else PREFILL_CHUNK

        def read(index: Array, cache: Cache) -> Any:
            start = jnp.full(batch, index * chunk)
            count = text.lengths - 1 - start
            block = Block.chain(text.window(start, chunk), start, count, width + room)
            return self.score(cache, block).cache

        cache = CausalCache(self.new_caches(self.config.decoder_layers, batch, width + room))
        chunks: Any = width // chunk
        if chunks > 1 and not self.differentiable:  # A gradient needs a count known beforehand.
            chunks = (text.lengths.max() + chunk - 1) // chunk
        return jax.lax.fori_loop(0, chunks, read, cache)

    def _layers(self, stack: str) -> list[Layer]:
        config, params = self.config, self.params
        depth = config.encoder_layers if stack == "encoder" else config.decoder_layers
        by_layer = (layers.under(params, f"{stack}/layers_{index}") for index in range(depth))
        name = config.self_attention_name(stack)
        return [Layer(config, self.backend, name, each) for each in by_layer]

    def _with_positions(self, stack: str, x: Rows, positions: Array, ids: Array | None) -> Rows:
        """The first layer's input, from the embeddings of `ids` or else of audio."""
        config, params = self.config, self.params
        if config.scale_embedding:
            x = x * config.width**0.5
        if config.absolute_positions:
            table = params[f"{stack}/position_embedder/table"]
            if config.position_offset:
                positions += config.position_offset
            # Padding, and guesses that will not be kept, may lie past the table's end.
            placed = jnp.take(table, positions, axis=0, mode="clip")
            if ids is not None and config.unplaced_token >= 0:
                placed *= (ids != config.unplaced_token)[..., None]
            x = x + placed
        if config.embedding_norm:
            norm = layers.norm_of(params, f"{stack}/embedding_norm", config.epsilon)
            return self.backend.normalize(x, norm)
        return x

    def _relative_bias(self, stack: str, queries: Array, keys: Array) -> RelativeBias | None:
        """From the positions of both. With `bias_per_layer`, each layer fills in its own table."""
        config, two_sided = self.config, stack == "encoder"
        if not config.position_buckets:
            return None
        offsets = keys[:, None, :] - queries[:, :, None]
        buckets = relative_buckets(offsets, config.position_buckets, config.max_distance, two_sided)
        table = () if config.bias_per_layer else self.params[f"{stack}/{RELATIVE_TABLE}"]
        return RelativeBias(jnp.asarray(table, jnp.float32), buckets)

    def _rotation(self, positions: Array) -> Rotation | None:
        config = self.config
        if config.rotary_theta is None:
            return None
        rates = frequencies(config.head_size, config.rotary_theta, config.rotary_scaling)
        return Rotation.at(positions, rates)
