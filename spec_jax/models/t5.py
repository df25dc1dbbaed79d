"""T5 v1.0, v1.1 and mT5, over T5X's parameter tree, and their checkpoints from transformers."""

import dataclasses
import re
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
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
from spec_jax.hardware.xla import XlaBackend
from spec_jax.models.config import Config
from spec_jax.models.layers import (
    Attention,
    EncoderDecoderCache,
    Live,
    Mlp,
    Places,
    Weight,
    dense,
    keep_path,
    rms_norm,
    run_layer,
)
from spec_jax.models.pretrained import (
    OUTPUT,
    CheckpointLayout,
    Family,
    Tensors,
    TensorSource,
    activation,
    differ,
    start_token,
)
from spec_jax.models.relative_positions import relative_buckets


@dataclasses.dataclass(frozen=True)
class T5Config(Config):
    """The defaults are v1.1's, which Flan-T5 and mT5 share. v1.0 has ReLU and a tied output."""

    vocab_size: int
    width: int
    heads: int
    head_size: int
    mlp_width: int
    encoder_layers: int
    decoder_layers: int
    activation: Activation = "gelu"
    gated: bool = True
    tied: bool = False  # Logits come through the embedding table.
    scale_logits: bool = False  # And are divided by the square root of the width.
    buckets: int = 32
    max_distance: int = 128
    bias_per_layer: bool = False  # As in scanned checkpoints; otherwise a stack shares one table.
    epsilon: float = 1e-6
    start_token: int = 0
    encoder_embedding: bool = False  # The encoder has a table of its own, as an adapter may train.

    kind = "t5"
    has_encoder = True
    encoder_length = context_length = None  # Relative positions set no limit.

    @property
    def position_buckets(self) -> int:
        return self.buckets

    def module(self, backend: Backend, differentiable: bool = False) -> nn.Module:
        return T5(self, backend)

    def decoder_stack(self, backend: Backend) -> nn.Module:
        return T5Decoder(self, backend)

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter, by its T5X name."""
        width, inner = self.width, self.heads * self.head_size
        attention = {f"{name}/kernel": (width, inner) for name in ("query", "key", "value")}
        attention["out/kernel"] = (inner, width)
        inputs = ("wi_0", "wi_1") if self.gated else ("wi",)
        mlp = {f"{name}/kernel": (width, self.mlp_width) for name in inputs}
        mlp["wo/kernel"] = (self.mlp_width, width)
        encoder = [("attention", "attention", attention), ("mlp", "mlp", mlp)]
        decoder = [
            ("self_attention", "self_attention", attention),
            ("cross_attention", "encoder_decoder_attention", attention),
            ("mlp", "mlp", mlp),
        ]

        shapes: dict[str, tuple[int, ...]] = {"token_embedder/embedding": (self.vocab_size, width)}
        for stack, layers, parts in [
            ("encoder", self.encoder_layers, encoder),
            ("decoder", self.decoder_layers, decoder),
        ]:
            for layer in (f"{stack}/layers_{index}" for index in range(layers)):
                owner = layer if self.bias_per_layer else stack
                shapes[f"{owner}/relpos_bias/rel_embedding"] = (self.heads, self.buckets)
                for norm, part, kernels in parts:
                    shapes[f"{layer}/pre_{norm}_layer_norm/scale"] = (width,)
                    shapes |= {f"{layer}/{part}/{name}": shape for name, shape in kernels.items()}
            shapes[f"{stack}/{stack}_norm/scale"] = (width,)
        if self.encoder_embedding:
            shapes["encoder_embedder/embedding"] = (self.vocab_size, width)
        if not self.tied:
            shapes["decoder/logits_dense/kernel"] = (width, self.vocab_size)
        return shapes


class _Part(nn.Module):
    config: T5Config
    backend: Backend

    @nn.nowrap
    def norm(self, name: str) -> Norm:
        return rms_norm(name, self.config.epsilon)

    @nn.nowrap
    def attention(self, name: str) -> Attention:
        return Attention(self.backend, self.config.head_size, name=name)

    @nn.nowrap
    def feed_forward(self, x: Rows, live: Live) -> Rows:
        config = self.config
        mlp = Mlp(self.backend, config.activation, config.gated, name="mlp")
        return mlp(x, live, self.norm("pre_mlp_layer_norm"))

    @nn.nowrap
    def position_bias(self, queries: Array, keys: Array, two_sided: bool) -> RelativeBias:
        config = self.config
        offsets = keys[:, None, :] - queries[:, :, None]
        buckets = relative_buckets(offsets, config.buckets, config.max_distance, two_sided)
        return RelativeBias(jnp.zeros(0) if config.bias_per_layer else self.bias_table(), buckets)

    @nn.nowrap
    def own_bias(self, shared: RelativeBias) -> RelativeBias:
        return shared._replace(table=self.bias_table()) if self.config.bias_per_layer else shared

    @nn.nowrap
    def bias_table(self) -> Array:
        return jnp.asarray(Weight("rel_embedding", name="relpos_bias")(), jnp.float32)

    @nn.nowrap
    def new_caches(self, layers: int, batch: int, slots: int) -> list[KeyValues]:
        shape = (batch, self.config.heads, slots, self.config.head_size)
        return self.backend.new_caches(layers, shape)


class EncoderLayer(_Part):
    @nn.compact
    def __call__(
        self, x: Rows, live: Live, scratch: KeyValues, mask: Array, bias: RelativeBias
    ) -> tuple[Rows, KeyValues]:
        norm, start = self.norm("pre_attention_layer_norm"), jnp.zeros(len(x), jnp.int32)
        places = Places(start, mask, self.own_bias(bias))
        x, scratch = self.attention("attention").attend_to_self(x, live, norm, scratch, places)
        return self.feed_forward(x, live), scratch


class Encoder(_Part):
    @nn.compact
    def __call__(self, x: Rows, live: Live) -> tuple[Rows, Norm]:
        """The last layer's output, and the norm that its readers must still apply."""
        positions = jnp.broadcast_to(jnp.arange(live.shape[1]), live.shape)
        bias = self.position_bias(positions, positions, two_sided=True)
        mask = live[:, :, None] & live[:, None, :]
        (scratch,) = self.new_caches(1, *live.shape)
        for index in range(self.config.encoder_layers):
            layer = EncoderLayer(self.config, self.backend, name=f"layers_{index}")
            x, scratch = run_layer(layer, "__call__", x, live, scratch, mask, bias)
        return x, self.norm("encoder_norm")


class DecoderLayer(_Part):
    @nn.compact
    def store_encoded(
        self, encoded: Rows, live: Live, scale: Array, memory: KeyValues
    ) -> KeyValues:
        norm, start = Norm(scale, self.config.epsilon), jnp.zeros(len(live), jnp.int32)
        attention = self.attention("encoder_decoder_attention")
        return attention.store_keys_values(encoded, live, norm, memory, start)

    @nn.compact
    def store_context(self, context: Rows, block: Block, own: KeyValues) -> KeyValues:
        norm = self.norm("pre_self_attention_layer_norm")
        attention = self.attention("self_attention")
        return attention.store_keys_values(context, block.valid, norm, own, block.start)

    @nn.compact
    def __call__(
        self,
        x: Rows,
        block: Block,
        bias: RelativeBias,
        own: KeyValues,
        memory: KeyValues,
        memory_mask: Array,
    ) -> tuple[Rows, KeyValues]:
        live, places = block.valid, Places(block.start, block.mask, self.own_bias(bias))
        x, own = self.attention("self_attention").attend_to_self(
            x, live, self.norm("pre_self_attention_layer_norm"), own, places
        )
        x = self.attention("encoder_decoder_attention").attend_to_memory(
            x, live, self.norm("pre_cross_attention_layer_norm"), memory, memory_mask
        )
        return self.feed_forward(x, live), own


class T5Decoder(_Part):
    @nn.nowrap
    def layers(self) -> list[DecoderLayer]:
        names = (f"layers_{index}" for index in range(self.config.decoder_layers))
        return [DecoderLayer(self.config, self.backend, name=name) for name in names]

    @nn.compact
    def new_cache(self, encoded: Rows, live: Live, norm: Norm, slots: int) -> EncoderDecoderCache:
        layers = self.layers()
        memory = [
            run_layer(layer, "store_encoded", encoded, live, norm.scale, blank)
            for layer, blank in zip(layers, self.new_caches(len(layers), *live.shape), strict=True)
        ]
        return EncoderDecoderCache(self.new_caches(len(layers), len(live), slots), memory, live)

    @nn.compact
    def store_context(
        self, context: Rows, cache: EncoderDecoderCache, block: Block
    ) -> EncoderDecoderCache:
        """Gives every layer the keys and values of `context`, without running it."""
        pairs = zip(self.layers(), cache.own, strict=True)
        return cache._replace(
            own=[layer.store_context(context, block, own) for layer, own in pairs]
        )

    @nn.compact
    def transform(
        self, x: Rows, cache: EncoderDecoderCache, block: Block
    ) -> tuple[list[Rows], EncoderDecoderCache]:
        """The output of each layer."""
        bias = self.position_bias(block.positions, block.slot_positions, two_sided=False)
        memory_mask = block.valid[:, :, None] & cache.memory_mask[:, None, :]
        hidden, written = [], []
        for layer, own, memory in zip(self.layers(), cache.own, cache.memory, strict=True):
            x, own = run_layer(layer, "__call__", x, block, bias, own, memory, memory_mask)
            hidden.append(x)
            written.append(own)
        return hidden, cache._replace(own=written)

    @nn.compact
    def final_norm(self) -> Norm:
        norm = self.norm("decoder_norm")
        if self.config.scale_logits:
            return norm._replace(scale=norm.scale.astype(jnp.float32) * self.config.width**-0.5)
        return norm

    @nn.compact
    def __call__(self, embedding: Any, cache: EncoderDecoderCache, block: Block) -> Scores:
        config = self.config
        hidden, cache = self.transform(self.backend.embed(embedding, block.tokens), cache, block)
        output = Projection(embedding, transposed=True) if config.tied else dense("logits_dense")
        (logits,) = self.backend.project(hidden[-1], block.valid, [output], norm=self.final_norm())
        return Scores(logits, cache, tuple(hidden))


class T5(nn.Module):
    config: T5Config
    backend: Backend = XlaBackend()
    supports_refill = True

    def setup(self) -> None:
        self.token_embedder = Weight("embedding")
        if self.config.encoder_embedding:
            self.encoder_embedder = Weight("embedding")
        self.encoder = Encoder(self.config, self.backend)
        self.decoder = T5Decoder(self.config, self.backend)

    def prefill(self, prompts: Tokens, room: int) -> Prefill:
        live = prompts.mask
        embedder = self.encoder_embedder if self.config.encoder_embedding else self.token_embedder
        embedded = self.backend.embed(embedder(), jnp.where(live, prompts.ids, 0))
        encoded, norm = self.encoder(embedded, live)
        ones = jnp.ones(len(live), jnp.int32)
        text = Tokens(ones[:, None] * self.config.start_token, ones)
        return Prefill(text, self.decoder.new_cache(encoded, live, norm, 1 + room))

    def score(self, cache: EncoderDecoderCache, block: Block) -> Scores:
        return self.decoder(self.token_embedder(), cache, block)

    def keep_path(
        self, cache: EncoderDecoderCache, start: Array, path: Array
    ) -> EncoderDecoderCache:
        return cache._replace(own=keep_path(self.backend, cache.own, start, path))


T5_DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
MT5_DEFAULTS = T5_DEFAULTS | {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
}
ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
# Applied in order, these turn a T5X name into transformers'.
RENAMES = [
    (r"/relpos_bias/.*", ".block.0.layer.0.SelfAttention.relative_attention_bias"),
    (r"/(en|de)coder_norm/", ".final_layer_norm/"),
    (r"/layers_(\d+)/", r".block.\1.layer/"),
    (r"/pre_(self_)?attention_layer_norm/", ".0.layer_norm/"),
    (r"/pre_cross_attention_layer_norm/", ".1.layer_norm/"),
    (r"/(self_)?attention/(\w)\w*", r".0.SelfAttention.\2"),
    (r"/encoder_decoder_attention/(\w)\w*", r".1.EncDecAttention.\1"),
    (r"^(encoder.*)/(pre_mlp|mlp)", r"\1.1/\2"),
    (r"^(decoder.*)/(pre_mlp|mlp)", r"\1.2/\2"),
    (r"/pre_mlp_layer_norm/", ".layer_norm/"),
    (r"/mlp/", ".DenseReluDense."),
    (r"/(kernel|scale)$", ""),
]
EMBEDDING_COPIES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
UNUSED_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def layout(settings: dict[str, Any], tensors: Tensors) -> CheckpointLayout:
    is_mt5 = settings["model_type"] == "mt5"
    feed_forward = settings["feed_forward_proj"]
    # "gated-gelu" means the tanh form, and a plain "gelu" the exact function.
    implied = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
    key = (
        "dense_act_fn" if settings.get("dense_act_fn", implied) != implied else "feed_forward_proj"
    )
    claims_tied = settings["tie_word_embeddings"] is not False
    # A stack uses the embedding that is stored under its own name, or else the shared one.
    copies = (*EMBEDDING_COPIES, *[OUTPUT] * claims_tied)
    shared = next((name for name in copies if name in tensors), copies[0])
    encoders, embedding = (name if name in tensors else shared for name in EMBEDDING_COPIES[1:])
    output = shared if claims_tied and OUTPUT not in tensors else OUTPUT
    config = T5Config(
        vocab_size=settings["vocab_size"],
        width=settings["d_model"],
        heads=settings["num_heads"],
        head_size=settings["d_kv"],
        mlp_width=settings["d_ff"],
        encoder_layers=settings["num_layers"],
        decoder_layers=settings.get("num_decoder_layers") or settings["num_layers"],
        activation=activation(key, settings.get("dense_act_fn", implied)),
        gated=settings.get("is_gated_act", feed_forward.startswith("gated")),
        # Newer configurations always claim to be tied, so a separate matrix has the last word.
        tied=claims_tied and not differ(tensors, output, embedding),
        scale_logits=not is_mt5 and settings.get("scale_decoder_outputs", claims_tied),
        buckets=settings["relative_attention_num_buckets"],
        max_distance=settings["relative_attention_max_distance"],
        epsilon=settings["layer_norm_epsilon"],
        start_token=start_token(settings) or 0,
        encoder_embedding=differ(tensors, encoders, embedding),
    )
    sources = {
        name: TensorSource(_rename(name), transposed=True) for name in config.parameter_shapes()
    }
    sources["token_embedder/embedding"] = TensorSource(embedding)
    if config.encoder_embedding:
        sources["encoder_embedder/embedding"] = TensorSource(encoders)
    if not config.tied:
        sources["decoder/logits_dense/kernel"] = TensorSource(output, transposed=True)
    return CheckpointLayout(config, sources, {*EMBEDDING_COPIES, UNUSED_BIAS, OUTPUT})


def _rename(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return f"{name}.weight"


FAMILY = Family(
    T5Config, {"t5": T5_DEFAULTS, "mt5": MT5_DEFAULTS}, layout, EMBEDDING_COPIES, aliases=ALIASES
)
