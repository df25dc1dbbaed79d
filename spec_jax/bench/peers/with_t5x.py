"""T5X's own `temperature_sample` at temperature 0, in float32, jitted."""

import functools
import importlib.util
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from spec_jax.bench.peers.peer import Job, Translate, UnavailableError

BUCKET = 32  # T5X pays for padding, so its shapes are as tight as a few compilations allow.


def width(prompt_length: int, answer_length: int) -> int:
    return math.ceil(max(prompt_length, answer_length) / BUCKET) * BUCKET


def contenders(job: Job) -> dict[str, Translate]:
    if importlib.util.find_spec("t5x") is None:
        raise UnavailableError("put a checkout of google-research/t5x on PYTHONPATH")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import seqio
    from t5x import decoding, models
    from t5x.examples.t5 import network

    checkpoint = job.prepared.target
    config, (end,) = checkpoint.config, checkpoint.end_tokens
    module = network.Transformer(
        network.T5Config(
            vocab_size=config.vocab_size,
            dtype=jnp.float32,
            emb_dim=config.width,
            num_heads=config.heads,
            num_encoder_layers=config.encoder_layers,
            num_decoder_layers=config.decoder_layers,
            head_dim=config.head_size,
            mlp_dim=config.mlp_width,
            mlp_activations=(config.activation, "linear") if config.gated else (config.activation,),
            logits_via_embedding=config.tied,
        )
    )
    vocabulary = seqio.PassThroughVocabulary(config.vocab_size, eos_id=end)
    greedy = functools.partial(decoding.temperature_sample, temperature=0.0)
    predict = jax.jit(
        models.EncoderDecoderModel(module, vocabulary, vocabulary, None, greedy).predict_batch
    )
    tensors = {
        name: jnp.asarray(checkpoint.read(name), "float32") for name in config.parameter_shapes()
    }
    params = traverse_util.unflatten_dict(tensors, sep="/")

    def translate(prompt: list[int]) -> list[int]:
        slots = width(len(prompt), job.answer_lengths[tuple(prompt)])
        batch = {
            "encoder_input_tokens": np.array([prompt + [0] * (slots - len(prompt))], np.int32),
            "decoder_input_tokens": np.zeros((1, min(slots, job.max_new_tokens)), np.int32),
        }
        tokens: list[int] = predict(params, batch)[0].tolist()
        return tokens[: tokens.index(end) + 1] if end in tokens else tokens

    return {"T5X": translate}
