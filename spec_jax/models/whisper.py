"""Whisper (Radford et al., arXiv 2212.04356), and its checkpoints from transformers.

A window of audio may be decoded several times: for its language, for its text, and again at a
higher temperature. So the encoder is not a part of `prefill`. It runs once for a window, and its
cross-attention cache is an input of `prefill`.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from spec_jax.core.protocols import Block, Prefill, Tokens
from spec_jax.errors import InputError
from spec_jax.hardware.backend import Backend, KeyValues, Rows
from spec_jax.models import pretrained, seq2seq
from spec_jax.models.config import Shapes
from spec_jax.models.layers import AttentionMetadata, EncoderDecoderCache, dense
from spec_jax.models.pretrained import CheckpointLayout, Family, Tensors
from spec_jax.models.transformer import Transformer

FRAMES_PER_POSITION = 2  # The second convolution's stride.
Heads = tuple[tuple[int, int], ...]  # Each is a layer of the decoder, and a head of that layer.


@dataclasses.dataclass(frozen=True)
class WhisperConfig(seq2seq.Seq2SeqConfig):
    """With no `encoder_layers`, it is a draft that reads its target's encoder."""

    key_bias: bool = False
    mel_bins: int = 80

    kind = "whisper"
    takes_audio = True

    def module(self, backend: Backend, differentiable: bool = False) -> "Whisper":
        return Whisper(self, backend)

    def parameter_shapes(self) -> Shapes:
        shapes, inputs = super().parameter_shapes(), {"conv1": self.mel_bins, "conv2": self.width}
        for name, channels in inputs.items() if self.encoder_layers else ():
            shapes[f"{name}/kernel"] = (3 * channels, self.width)
            shapes[f"{name}_bias/bias"] = (self.width,)
        return shapes

    def cached_numbers(self, prompt: int, output: int) -> int:
        return super().cached_numbers(prompt + self.encoder_length, output)


class Whisper(Transformer):
    config: WhisperConfig

    def encode(self, features: Float[Array, "batch frames bins"]) -> Rows:
        x = features
        for name, stride in (("conv1", 1), ("conv2", FRAMES_PER_POSITION)):
            padded, frames = jnp.pad(x, ((0, 0), (1, 1), (0, 0))), x.shape[1]
            x = jnp.concatenate([padded[:, at : at + frames : stride] for at in range(3)], -1)
            live, weights = jnp.ones(x.shape[:2], bool), dense(self.params, name)
            (x,) = self.backend.project(x, live, [weights], activation="exact_gelu")
        return self.run_encoder(x, live)

    def prefill(self, prompts: Tokens, room: int, precomputed: Any = None) -> Prefill:
        """Prefills the decoder's prompt. `precomputed` is the audio's cross-attention cache."""
        if precomputed is None:
            raise InputError("this model takes audio; use transcribe")
        config, (batch, width) = self.config, prompts.ids.shape
        blank = self.new_caches(config.decoder_layers, batch, width + room)
        everywhere = jnp.ones((batch, config.encoder_length), bool)
        cache = EncoderDecoderCache(blank, precomputed, everywhere)
        text = prompts._replace(ids=jnp.where(prompts.mask, prompts.ids, 0))
        block = Block.chain(text.ids, 0 * text.lengths, text.lengths - 1, width + room)
        return Prefill(text, self.score(cache, block).cache, config.context_length)

    def attention_scores(
        self, cross_attention: list[KeyValues], tokens: Array, count: Array, heads: Heads
    ) -> tuple[Float[Array, "tokens vocab"], list[Float[Array, "heads tokens positions"]]]:
        """Reads the first `count` tokens of one row.

        Returns their logits and, for each layer that has any of the `heads`, those heads'
        cross-attention scores before the softmax.
        """
        config, width = self.config, len(tokens)
        block = Block.chain(tokens[None], jnp.zeros(1, jnp.int32), count[None], width)
        blank = self.new_caches(config.decoder_layers, 1, width)
        everywhere = jnp.ones((1, config.encoder_length), bool)
        scored = self.score(EncoderDecoderCache(blank, cross_attention, everywhere), block)
        embedded = self.backend.embed(self.params["token_embedder/embedding"], block.tokens)
        inputs = [self._with_positions("decoder", embedded, block.positions, None), *scored.hidden]
        metadata, scores = AttentionMetadata(block.start, block.mask), []
        for index, layer in enumerate(self._layers("decoder")):
            if own := [head for number, head in heads if number == index]:
                cache = scored.cache.self_attention[index]
                queries = layer.cross_attention_queries(inputs[index], block.valid, cache, metadata)
                queries = queries.reshape(width, config.heads, -1)[:, own] * config.head_size**-0.5
                keys = cross_attention[index].keys_of(0, own)
                scores.append(jnp.einsum("thd,hpd->htp", queries, keys, precision="highest"))
        return scored.logits[0], scores


DEFAULTS = seq2seq.size_defaults(384, 4, 6) | {
    "vocab_size": 51865,
    "num_mel_bins": 80,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    "activation_function": "gelu",
    "tie_word_embeddings": True,
    "decoder_start_token_id": 50257,
    "eos_token_id": 50256,
    "begin_suppress_tokens": [220, 50256],
}
EMBEDDING, OUTPUT = "model.decoder.embed_tokens.weight", "proj_out.weight"


def layout(settings: dict[str, Any], tensors: Tensors) -> CheckpointLayout:
    claims_tied = settings["tie_word_embeddings"]
    embeddings = pretrained.find_embeddings(tensors, claims_tied, EMBEDDING, output=OUTPUT)
    config = WhisperConfig(
        **seq2seq.shared_fields(settings),
        encoder_length=settings["max_source_positions"],
        context_length=settings["max_target_positions"],
        mel_bins=settings["num_mel_bins"],
        tied=embeddings.tied,
    )
    sources = pretrained.tensor_sources(config, embeddings, "model.", seq2seq.RENAMES)
    return CheckpointLayout(config, sources, {OUTPUT})


FAMILY = Family(
    WhisperConfig, {"whisper": DEFAULTS}, layout, (EMBEDDING,), OUTPUT, aliases=seq2seq.ALIASES
)
