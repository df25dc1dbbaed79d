"""The encoder-decoder transformer that the families in `bart.py` and `whisper.py` share.

It has absolute positions, layer norms and biases, as the original transformer does.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from spec_jax.core.protocols import Block, Scores
from spec_jax.hardware.backend import Activation, Backend, KeyValues, Norm, Projection, Rows
from spec_jax.models import layers, pretrained
from spec_jax.models.config import Config
from spec_jax.models.layers import Attention, EncoderDecoderCache, Live, Mlp, Places, Weight

EPSILON = 1e-5
Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Seq2SeqConfig(Config):
    vocab_size: int
    width: int
    heads: int
    mlp_width: int
    encoder_layers: int
    decoder_layers: int
    encoder_length: int
    context_length: int
    activation: Activation
    start_token: int
    tied: bool = True
    norm_first: bool = True  # Norms come before each part and at the end, and not after each part.
    embedding_norm: bool = False
    scale_embedding: bool = False  # Tokens are multiplied by the square root of the width.
    position_offset: int = 0  # The rows that a table of positions has before the first position.
    unplaced_token: int = -1  # Padding, if it gets no position.
    key_bias: bool = True
    logits_bias: bool = False

    has_encoder = True
    gated = False

    @property
    def head_size(self) -> int:  # type: ignore[override]
        return self.width // self.heads

    def parameter_shapes(self) -> Shapes:
        shapes: Shapes = {"token_embedder/embedding": (self.vocab_size, self.width)}
        if self.encoder_layers:
            shapes |= self._stack_shapes("encoder", self.encoder_layers, self.encoder_length)
        shapes |= self._stack_shapes("decoder", self.decoder_layers, self.context_length)
        if not self.tied:
            shapes["decoder/logits_dense/kernel"] = (self.width, self.vocab_size)
        if self.logits_bias:
            shapes["decoder/logits_bias/bias"] = (1, self.vocab_size)
        return shapes

    def _stack_shapes(self, stack: str, depth: int, length: int) -> Shapes:
        width = self.width
        attention = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        parts = {"self_attention": attention}
        parts |= {"encoder_decoder_attention": attention} if stack == "decoder" else {}
        parts["mlp"] = {"wi": (width, self.mlp_width), "wo": (self.mlp_width, width)}
        shapes: Shapes = {
            f"{stack}/position_embedder/table": (length + self.position_offset, width)
        }
        norms = [f"{stack}/embedding_norm"] * self.embedding_norm
        norms += [f"{stack}/{stack}_norm"] * self.norm_first
        for layer in (f"{stack}/layers_{index}" for index in range(depth)):
            for part, matrices in parts.items():
                norms.append(f"{layer}/{part}_norm")
                for name, shape in matrices.items():
                    shapes[f"{layer}/{part}/{name}/kernel"] = shape
                    if name != "key" or self.key_bias:
                        shapes[f"{layer}/{part}/{name}_bias/bias"] = shape[1:]
        for norm in norms:
            shapes |= {f"{norm}/scale": (width,), f"{norm}_bias/bias": (width,)}
        return shapes


class Part(nn.Module):
    config: Seq2SeqConfig
    backend: Backend

    @nn.nowrap
    def new_caches(self, count: int, batch: int, slots: int) -> list[KeyValues]:
        config = self.config
        return self.backend.new_caches(count, (batch, config.heads, slots, config.head_size))


class Layer(Part):
    @nn.nowrap
    def attention(self, name: str) -> Attention:
        size = self.config.head_size
        return Attention(self.backend, size, size**-0.5, name=name)

    @nn.nowrap
    def norms(self, part: str) -> tuple[Norm | None, Callable[[Rows], Rows]]:
        """The norm of a part's input, and what is then done to its output."""
        norm = layers.layer_norm(f"{part}_norm", EPSILON)
        if self.config.norm_first:
            return norm, lambda x: x
        return None, lambda x: self.backend.normalize(x, norm)

    @nn.compact
    def store_encoded(self, encoded: Rows, live: Live, blank: KeyValues) -> KeyValues:
        cross, start = self.attention("encoder_decoder_attention"), jnp.zeros(len(live), jnp.int32)
        return cross.store_keys_values(encoded, live, None, blank, start)

    @nn.compact
    def __call__(
        self,
        x: Rows,
        live: Live,
        own: KeyValues,
        places: Places,
        memory: KeyValues | None = None,
        memory_mask: Any = None,
    ) -> tuple[Rows, KeyValues]:
        """An encoder's layer has no `memory`."""
        norm, finish = self.norms("self_attention")
        x, own = self.attention("self_attention").attend_to_self(x, live, norm, own, places)
        x = finish(x)
        if memory is not None:
            cross = self.attention("encoder_decoder_attention")
            norm, finish = self.norms("encoder_decoder_attention")
            x = finish(cross.attend_to_memory(x, live, norm, memory, memory_mask))
        norm, finish = self.norms("mlp")
        mlp = Mlp(self.backend, self.config.activation, gated=False, name="mlp")
        return finish(mlp(x, live, norm)), own


class _Stack(Part):
    @nn.nowrap
    def layers(self, count: int) -> list[Layer]:
        return [Layer(self.config, self.backend, name=f"layers_{n}") for n in range(count)]

    @nn.nowrap
    def with_positions(self, x: Rows, positions: Array, ids: Array | None) -> Rows:
        config, table = self.config, Weight("table", name="position_embedder")()
        # Padding, and guesses that will not be kept, may lie past the table's end.
        placed = jnp.take(table, positions + config.position_offset, axis=0, mode="clip")
        if ids is not None and config.unplaced_token >= 0:
            placed *= (ids != config.unplaced_token)[..., None]
        x = (x * config.width**0.5 if config.scale_embedding else x) + placed
        if config.embedding_norm:
            return self.backend.normalize(x, layers.layer_norm("embedding_norm", EPSILON))
        return x

    @nn.nowrap
    def final_norm(self, name: str) -> Norm | None:
        return layers.layer_norm(name, EPSILON) if self.config.norm_first else None


class Encoder(_Stack):
    @nn.compact
    def __call__(self, x: Rows, live: Live, ids: Array | None = None) -> Rows:
        """`x` are the embeddings of `ids`, or else of audio."""
        counted = live if ids is None else ids != self.config.unplaced_token
        x = self.with_positions(x, jnp.cumsum(counted, 1) - 1, ids)
        places, (scratch,) = (
            Places(jnp.zeros(len(x), jnp.int32), live),
            self.new_caches(1, *live.shape),
        )
        for layer in self.layers(self.config.encoder_layers):
            x, scratch = layers.run_layer(layer, "__call__", x, live, scratch, places)
        norm = self.final_norm("encoder_norm")
        return self.backend.normalize(x, norm) if norm else x


class Decoder(_Stack):
    @nn.compact
    def memory(self, encoded: Rows, live: Live) -> list[KeyValues]:
        """Each layer's keys and values of the encoder's output."""
        count = self.config.decoder_layers
        pairs = zip(self.layers(count), self.new_caches(count, *live.shape), strict=True)
        return [
            layers.run_layer(each, "store_encoded", encoded, live, blank) for each, blank in pairs
        ]

    @nn.compact
    def __call__(self, embedding: Any, cache: EncoderDecoderCache, block: Block) -> Scores:
        config, live, places = self.config, block.valid, Places(block.start, block.mask)
        x = self.backend.embed(embedding, block.tokens)
        x = self.with_positions(x, block.positions, block.tokens)
        mask, hidden, written = live[:, :, None] & cache.memory_mask[:, None, :], [], []
        stack = self.layers(config.decoder_layers)
        for layer, own, memory in zip(stack, cache.own, cache.memory, strict=True):
            x, own = layers.run_layer(layer, "__call__", x, live, own, places, memory, mask)
            hidden.append(x)
            written.append(own)
        output = Projection(embedding, None, True) if config.tied else layers.dense("logits_dense")
        if config.logits_bias:
            output = output._replace(bias=Weight("bias", name="logits_bias")()[0])
        (logits,) = self.backend.project(x, live, [output], norm=self.final_norm("decoder_norm"))
        return Scores(logits, cache._replace(own=written), tuple(hidden))


class Seq2Seq(Part):
    """All of a model but its `prefill`."""

    supports_refill = True

    def setup(self) -> None:
        self.token_embedder = Weight("embedding")
        self.encoder = Encoder(self.config, self.backend)
        self.decoder = Decoder(self.config, self.backend)

    def score(self, cache: EncoderDecoderCache, block: Block) -> Scores:
        return self.decoder(self.token_embedder(), cache, block)

    def keep_path(self, cache: EncoderDecoderCache, start: Array, path: Array) -> Any:
        return cache._replace(own=layers.keep_path(self.backend, cache.own, start, path))


ALIASES = {
    "num_attention_heads": "encoder_attention_heads",
    "hidden_size": "d_model",
    "num_hidden_layers": "encoder_layers",
}
# Applied in order, these turn a parameter's name into transformers', less its "model.".
RENAMES = {
    "_bias/": "/",
    "^conv": "encoder/conv",
    "position_embedder": "embed_positions",
    "embedding_norm": "layernorm_embedding",
    "/..coder_norm": "/layer_norm",
    "layers_": "layers.",
    "self_attention": "self_attn",
    "encoder_decoder_attention": "encoder_attn",
    "attn_norm": "attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    "/(q(?=uery)|k(?=ey/)|v(?=alue)|out)[a-z]*": r".\1_proj",
    "mlp/wi": "fc1",
    "mlp/wo": "fc2",
    "/(kernel|scale|table)$": "/weight",
    "/": ".",
}


def size_defaults(width: int, depth: int, heads: int) -> dict[str, int]:
    """Entries of a config.json whose two stacks are alike."""
    own = {"layers": depth, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{stack}_{key}": own[key] for stack in ("encoder", "decoder") for key in own}
    return both | {"d_model": width}


def shared_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Seq2SeqConfig` that every family's config.json gives in the same way."""
    heads, mlp_width = settings["decoder_attention_heads"], settings["decoder_ffn_dim"]
    pretrained.require(settings, {"encoder_attention_heads": heads, "encoder_ffn_dim": mlp_width})
    return {
        **{key: settings[key] for key in ("vocab_size", "encoder_layers", "decoder_layers")},
        "width": settings["d_model"],
        "heads": heads,
        "mlp_width": mlp_width,
        "activation": pretrained.activation("activation_function", settings["activation_function"]),
        "start_token": pretrained.start_token(settings) or 0,
    }


def tensor_sources(
    config: Config, root: str, named: Mapping[str, str]
) -> dict[str, pretrained.TensorSource]:
    """Where transformers keeps each parameter. `named` has those that follow no rule."""

    def renamed(name: str) -> str:
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        return root + name

    return {
        name: pretrained.TensorSource(named.get(name) or renamed(name), name.endswith("/kernel"))
        for name in config.parameter_shapes()
    }
