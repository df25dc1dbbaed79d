"""The decoder-only transformer that the families in `gpt2.py` and `llama.py` share."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from spec_jax.core.protocols import Block, Prefill, Scores, Tokens
from spec_jax.hardware.backend import Activation, Backend, KeyValues, Norm, Projection, Rows
from spec_jax.hardware.xla import XlaBackend
from spec_jax.models import layers
from spec_jax.models.config import Config
from spec_jax.models.layers import Attention, Live, Mlp, Places, Weight
from spec_jax.models.pretrained import OUTPUT, CheckpointLayout, Tensors, TensorSource
from spec_jax.models.rotary import Llama3Scaling, Rotation, frequencies

PREFILL_CHUNK = 512  # Bounds the memory that attention over a long prompt takes.
# Older versions of transformers saved these beside the weights.
BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")


@dataclasses.dataclass(frozen=True)
class CausalConfig(Config):
    """The defaults are Llama's."""

    vocab_size: int
    width: int
    heads: int
    cached_heads: int
    head_size: int
    mlp_width: int
    decoder_layers: int
    context_length: int
    activation: Activation = "silu"
    gated: bool = True
    tied: bool = False
    epsilon: float = 1e-6
    layer_norms: bool = False  # In place of RMS norms.
    rotary_theta: float | None = 10_000.0  # None: positions are learned, as in GPT-2.
    rotary_scaling: Llama3Scaling | None = None
    input_biases: bool = False  # Of queries, keys and values.
    output_bias: bool = False  # Of attention.
    mlp_biases: bool = False
    head_norms: bool = False  # As in Qwen3.

    kind = "causal"
    has_encoder = False
    encoder_length = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        scaling = fields.get("rotary_scaling")
        return super().from_json({**fields, "rotary_scaling": scaling and Llama3Scaling(*scaling)})

    def module(self, backend: Backend, differentiable: bool = False) -> nn.Module:
        return CausalModel(self, backend, differentiable)

    def decoder_stack(self, backend: Backend) -> nn.Module:
        return CausalDecoder(self, backend)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"heads": self.heads, "cached_heads": self.cached_heads, "mlp_width": self.mlp_width}

    def cached_numbers(self, prompt: int, output: int) -> int:
        return 2 * self.decoder_layers * self.cached_heads * self.head_size * (prompt + output)

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        width, size = self.width, self.head_size
        inputs = ("wi_0", "wi_1") if self.gated else ("wi",)
        matrices = [
            ("attention/query", width, self.heads * size, self.input_biases),
            ("attention/key", width, self.cached_heads * size, self.input_biases),
            ("attention/value", width, self.cached_heads * size, self.input_biases),
            ("attention/out", self.heads * size, width, self.output_bias),
            *((f"mlp/{name}", width, self.mlp_width, self.mlp_biases) for name in inputs),
            ("mlp/wo", self.mlp_width, width, self.mlp_biases),
        ]
        shapes: dict[str, tuple[int, ...]] = {"token_embedder/embedding": (self.vocab_size, width)}
        norms = ["decoder/decoder_norm"]
        for layer in (f"decoder/layers_{index}" for index in range(self.decoder_layers)):
            norms += [f"{layer}/pre_attention_layer_norm", f"{layer}/pre_mlp_layer_norm"]
            for name, rows, columns, biased in matrices:
                shapes[f"{layer}/{name}/kernel"] = (rows, columns)
                if biased:
                    shapes[f"{layer}/{name}_bias/bias"] = (columns,)
            if self.head_norms:
                shapes |= {f"{layer}/attention/{n}_norm/scale": (size,) for n in ("query", "key")}
        shapes |= {f"{norm}/scale": (width,) for norm in norms}
        if self.layer_norms:
            shapes |= {f"{norm}_bias/bias": (width,) for norm in norms}
        if self.rotary_theta is None:
            shapes["decoder/position_embedder/table"] = (self.context_length, width)
        if not self.tied:
            shapes["decoder/logits_dense/kernel"] = (width, self.vocab_size)
        return shapes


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
        return kind(name, self.config.epsilon)


class Layer(_Part):
    @nn.nowrap
    def attention(self) -> Attention:
        size, epsilon = self.config.head_size, self.config.epsilon
        head_epsilon = epsilon if self.config.head_norms else None
        return Attention(self.backend, size, size**-0.5, head_epsilon, name="attention")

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
        mlp = Mlp(self.backend, config.activation, config.gated, name="mlp")
        return mlp(x, live, self.norm("pre_mlp_layer_norm")), cache


class CausalDecoder(_Part):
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
            table = Weight("table", name="position_embedder")
            # Only guesses that the loop will not keep lie past the end.
            x += jnp.take(table(), block.positions, axis=0, mode="clip")
        hidden, cache = self.transform(x, cache, block)
        if config.tied:
            output = Projection(embedding, transposed=True)
        else:
            output = layers.dense("logits_dense")
        (logits,) = self.backend.project(hidden[-1], block.valid, [output], norm=self.final_norm())
        return Scores(logits, cache, tuple(hidden))


class CausalModel(nn.Module):
    config: CausalConfig
    backend: Backend = XlaBackend()
    differentiable: bool = False
    supports_refill = True

    def setup(self) -> None:
        self.token_embedder = Weight("embedding")
        self.decoder = CausalDecoder(self.config, self.backend)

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


def owner_of(name: str) -> str:
    """The module that a parameter belongs to, such as "query" for a query's kernel or bias."""
    return name.split("/")[-2].removesuffix("_bias")


def tensor_source(name: str, root: str, stack: str, modules: Mapping[str, str]) -> TensorSource:
    """Where transformers keeps a parameter.

    Args:
        name: The parameter's name here.
        root: What the names of all tensors but the output matrix begin with.
        stack: Transformers' name for the list of layers.
        modules: Transformers' name for each module that `owner_of` may give.
    """
    if owner_of(name) == "logits_dense":
        return TensorSource(OUTPUT, transposed=True)
    layer = re.search(r"layers_(\d+)", name)
    place = f"{root}{stack}.{layer[1]}." if layer else root
    leaf = "bias" if name.endswith("bias") else "weight"
    return TensorSource(f"{place}{modules[owner_of(name)]}.{leaf}")


def checkpoint_layout(
    config: CausalConfig, sources: dict[str, TensorSource], tensors: Tensors
) -> CheckpointLayout:
    """Allows for old buffers, and for a tied embedding that is stored only as the output matrix."""
    name = "token_embedder/embedding"
    if config.tied and OUTPUT in tensors and sources[name].name not in tensors:
        sources = sources | {name: TensorSource(OUTPUT)}
    return CheckpointLayout(config, sources, {OUTPUT, *filter(BUFFERS.search, tensors)})
