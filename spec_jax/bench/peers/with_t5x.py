"""T5X's own `temperature_sample` or `beam_search`, jitted."""

import functools
import importlib.util
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from spec_jax.bench.peers.peer import Job, Translate, UnavailableError
from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.models.t5 import T5Config

BUCKET = 32  # T5X pays for padding, so its shapes are as tight as a few compilations allow.

# From a prompt, the slots for it and for the answer, and a temperature, to the answer.
Decode = Callable[[list[int], int, int, float], list[int]]


def width(*lengths: int) -> int:
    return math.ceil(max(lengths) / BUCKET) * BUCKET


def contenders(job: Job) -> dict[str, Translate]:
    decode = load_t5x(job.prepared.target, "float32", job.num_beams)

    def translate(prompt: list[int]) -> list[int]:
        slots = width(len(prompt), job.answer_lengths[tuple(prompt)])
        return decode(prompt, slots, min(slots, job.max_new_tokens), 0.0)

    return {"T5X": translate}


def load_t5x(checkpoint: Checkpoint, dtype: str, num_beams: int = 1) -> Decode:
    config = checkpoint.config
    if not isinstance(config, T5Config) or config.bias_per_layer:
        raise UnavailableError("it is run only on T5 models that are not scanned")
    if importlib.util.find_spec("t5x") is None:
        raise UnavailableError("it is not installed; docs/t5x.md has the command")
    import seqio
    from t5x import decoding, models
    from t5x.examples.t5 import network

    (end,) = checkpoint.end_tokens
    module = network.Transformer(
        network.T5Config(
            vocab_size=config.vocab_size,
            dtype=dtype,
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
    tensors = {
        name: jnp.asarray(checkpoint.read(name), dtype) for name in config.parameter_shapes()
    }
    params = traverse_util.unflatten_dict(tensors, sep="/")

    @functools.cache
    def predictor(temperature: float) -> Callable[..., jax.Array]:
        filters = {"topk": 0} if temperature else {}
        sample = functools.partial(decoding.temperature_sample, temperature=temperature, **filters)
        search = decoding.beam_search if num_beams > 1 else sample
        model = models.EncoderDecoderModel(module, vocabulary, vocabulary, None, search)
        predict = functools.partial(model.predict_batch_with_aux, num_decodes=num_beams)
        return jax.jit(lambda params, batch: predict(params, batch)[0])

    def decode(prompt: list[int], inputs: int, outputs: int, temperature: float) -> list[int]:
        batch = {
            "encoder_input_tokens": np.array([prompt + [0] * (inputs - len(prompt))], np.int32),
            "decoder_input_tokens": np.zeros((1, outputs), np.int32),
        }
        tokens: list[int] = predictor(temperature)(params, batch)[0].tolist()
        return tokens[: tokens.index(end) + 1] if end in tokens else tokens

    return decode
