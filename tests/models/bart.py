"""BART, as a family from outside the package. It is the example for docs/families.md.

It has an encoder and learned positions, and normalises after each part of a layer. The backends
lack the exact GELU of the published checkpoints, so it loads only models with another activation.
"""

import dataclasses
import re
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from spec_jax import Prefill, Scores, Tokens
from spec_jax.hardware.backend import Activation, Backend, KeyValues, Projection
from spec_jax.models import layers, pretrained
from spec_jax.models.config import Config
from spec_jax.models.layers import Attention, Mlp, Places, Weight
from spec_jax.models.pretrained import CheckpointLayout, Family, TensorSource

POSITION_OFFSET = 2  # The first two rows of a table of positions are never used.


@dataclasses.dataclass(frozen=True)
class BartConfig(Config):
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

    kind = "bart"
    has_encoder = True
    gated = False
    tied = True

    @property
    def head_size(self):
        return self.width // self.heads

    def module(self, backend, differentiable=False):
        return Bart(self, backend)

    def parameter_shapes(self):
        width = self.width
        attention = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        mlp = {"wi": (width, self.mlp_width), "wo": (self.mlp_width, width)}
        encoder = {"self_attention": attention, "mlp": mlp}
        decoder = encoder | {"encoder_decoder_attention": attention}
        shapes = {
            "token_embedder/embedding": (self.vocab_size, width),
            "logits_bias/bias": (1, self.vocab_size),
        }
        for stack, depth, length, parts in [
            ("encoder", self.encoder_layers, self.encoder_length, encoder),
            ("decoder", self.decoder_layers, self.context_length, decoder),
        ]:
            shapes[f"{stack}/position_embedder/table"] = (length + POSITION_OFFSET, width)
            norms = [f"{stack}/embedding_norm"]
            for layer in (f"{stack}/layers_{index}" for index in range(depth)):
                for part, matrices in parts.items():
                    norms.append(f"{layer}/{part}_norm")
                    for name, shape in matrices.items():
                        shapes[f"{layer}/{part}/{name}/kernel"] = shape
                        shapes[f"{layer}/{part}/{name}_bias/bias"] = shape[1:]
            for norm in norms:
                shapes |= {f"{norm}/scale": (width,), f"{norm}_bias/bias": (width,)}
        return shapes


class BartCache(NamedTuple):
    own: list[KeyValues]
    memory: list[KeyValues]
    memory_mask: jax.Array

    def of_layers(self, indices):
        own, memory = ([part[index] for index in indices] for part in (self.own, self.memory))
        return BartCache(own, memory, self.memory_mask)


class Part(nn.Module):
    config: BartConfig
    backend: Backend

    @nn.nowrap
    def normalize(self, name, x):
        return self.backend.normalize(x, layers.layer_norm(name, 1e-5))


class Layer(Part):
    @nn.nowrap
    def attention(self, name):
        size = self.config.head_size
        return Attention(self.backend, size, size**-0.5, name=name)

    @nn.compact
    def store(self, encoded, live, blank):
        cross, start = self.attention("encoder_decoder_attention"), jnp.zeros(len(live), jnp.int32)
        return cross.store_keys_values(encoded, live, None, blank, start)

    @nn.compact
    def __call__(self, x, live, own, places, memory=None, memory_mask=None):
        x, own = self.attention("self_attention").attend_to_self(x, live, None, own, places)
        x = self.normalize("self_attention_norm", x)
        if memory is not None:
            cross = self.attention("encoder_decoder_attention")
            x = cross.attend_to_memory(x, live, None, memory, memory_mask)
            x = self.normalize("encoder_decoder_attention_norm", x)
        x = Mlp(self.backend, self.config.activation, gated=False, name="mlp")(x, live, None)
        return self.normalize("mlp_norm", x), own


class Stack(Part):
    depth: int

    def setup(self):
        self.layers = [Layer(self.config, self.backend) for _ in range(self.depth)]

    @nn.compact
    def embed(self, embedding, ids, positions):
        table = Weight("table", name="position_embedder")()
        # Padding, and guesses that will not be kept, may lie past the table's end.
        placed = jnp.take(table, positions + POSITION_OFFSET, axis=0, mode="clip")
        return self.normalize("embedding_norm", self.backend.embed(embedding, ids) + placed)


class Bart(Part):
    supports_refill = True

    def setup(self):
        self.token_embedder, self.logits_bias = Weight("embedding"), Weight("bias")
        self.encoder = Stack(self.config, self.backend, self.config.encoder_layers)
        self.decoder = Stack(self.config, self.backend, self.config.decoder_layers)

    def prefill(self, prompts, room):
        config, live, (batch, width) = self.config, prompts.mask, prompts.ids.shape

        def caches(count, slots):
            return self.backend.new_caches(count, (batch, config.heads, slots, config.head_size))

        ids, ones = jnp.where(live, prompts.ids, 0), jnp.ones(batch, jnp.int32)
        x = self.encoder.embed(self.token_embedder(), ids, jnp.arange(width))
        places, (scratch,) = Places(0 * ones, live[:, :, None] & live[:, None, :]), caches(1, width)
        for layer in self.encoder.layers:
            x, scratch = layers.run_layer(layer, "__call__", x, live, scratch, places)
        blanks = zip(self.decoder.layers, caches(config.decoder_layers, width), strict=True)
        memory = [layers.run_layer(layer, "store", x, live, blank) for layer, blank in blanks]
        cache = BartCache(caches(config.decoder_layers, 1 + room), memory, live)
        text = Tokens(ones[:, None] * config.start_token, ones)
        return Prefill(text, cache, config.context_length)

    def score(self, cache, block):
        x = self.decoder.embed(self.token_embedder(), block.tokens, block.positions)
        live, places, written = block.valid, Places(block.start, block.mask), []
        mask = live[:, :, None] & cache.memory_mask[:, None, :]
        for layer, own, memory in zip(self.decoder.layers, cache.own, cache.memory, strict=True):
            x, own = layers.run_layer(layer, "__call__", x, live, own, places, memory, mask)
            written.append(own)
        output = Projection(self.token_embedder(), self.logits_bias()[0], transposed=True)
        return Scores(self.backend.project(x, live, [output])[0], cache._replace(own=written))

    def keep_path(self, cache, start, path):
        return cache._replace(own=layers.keep_path(self.backend, cache.own, start, path))


DEFAULTS = {
    "vocab_size": 50265,
    "d_model": 1024,
    **{f"{stack}_layers": 12 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 16 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 4096 for stack in ("encoder", "decoder")},
    "max_position_embeddings": 1024,
    "activation_function": "gelu",
    "decoder_start_token_id": 2,
    "eos_token_id": 2,
}
EMBEDDINGS = tuple(
    f"model.{owner}.weight" for owner in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
)
# Applied in order, these turn a parameter's name into transformers'.
RENAMES = {
    "^(..coder)": r"model.\1",
    "token_embedder": "model.shared",
    "logits_bias/bias": "final_logits_bias",
    "position_embedder": "embed_positions",
    "embedding_norm": "layernorm_embedding",
    "layers_": "layers.",
    "self_attention": "self_attn",
    "encoder_decoder_attention": "encoder_attn",
    "attn_norm": "attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    "/(q(?=uery)|k(?=ey)|v(?=alue)|out)[a-z]*": r".\1_proj",
    "mlp/wi": "fc1",
    "mlp/wo": "fc2",
    "_bias/": "/",
    "/(kernel|scale|table|embedding)$": "/weight",
    "/": ".",
}


def layout(settings, tensors):
    heads, mlp_width = settings["decoder_attention_heads"], settings["decoder_ffn_dim"]
    pretrained.require(settings, {"encoder_attention_heads": heads, "encoder_ffn_dim": mlp_width})
    pretrained.require(settings, {"scale_embedding": False, "tie_word_embeddings": True})
    config = BartConfig(
        vocab_size=settings["vocab_size"],
        width=settings["d_model"],
        heads=heads,
        mlp_width=mlp_width,
        encoder_layers=settings["encoder_layers"],
        decoder_layers=settings["decoder_layers"],
        encoder_length=settings["max_position_embeddings"],
        context_length=settings["max_position_embeddings"],
        activation=pretrained.activation("activation_function", settings["activation_function"]),
        start_token=settings["decoder_start_token_id"],
    )
    sources = {name: source_of(name) for name in config.parameter_shapes()}
    return CheckpointLayout(config, sources, unused={*EMBEDDINGS, pretrained.OUTPUT})


def source_of(name):
    transposed = name.endswith("/kernel")
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return TensorSource(name, transposed)


FAMILY = Family(BartConfig, {"bart": DEFAULTS}, layout, EMBEDDINGS)
