"""T5X's own `temperature_sample` or `beam_search`, jitted."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.bench.timing import interleave
from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.models.t5 import T5Config

BUCKET = 32  # T5X pays for padding, so its shapes are as tight as a few compilations allow.

# From a prompt, the slots for it and for the answer, and a temperature, to the answer.
Decode = Callable[[list[int], int, int, float], list[int]]


def width(length: int, bucket: int = BUCKET) -> int:
    """The slots that hold `length` tokens, as a multiple of `bucket`."""
    return math.ceil(length / bucket) * bucket


def time_t5x(
    decode: Decode,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
    bucket: int = BUCKET,
) -> float:
    """The seconds that T5X takes for a token, end to end, once it has compiled.

    Args:
        decode: From `load_t5x`.
        prompts: Ids, which it decodes one prompt at a time.
        max_new_tokens: The room for each answer.
        temperature: 0 is greedy.
        bucket: Prompts are padded to a multiple of this.
    """

    def count_tokens(prompt: list[int]) -> int:
        return len(decode(prompt, width(len(prompt), bucket), max_new_tokens, temperature))

    for prompt in {width(len(prompt), bucket): prompt for prompt in prompts}.values():
        count_tokens(prompt)
    (timed,) = interleave({"T5X": lambda: map(count_tokens, prompts)}, turns=len(prompts))["T5X"]
    return timed.seconds / sum(timed.values)


def load_t5x(checkpoint: Checkpoint, dtype: str, num_beams: int = 1) -> Decode:
    """T5X's model with `checkpoint`'s weights in `dtype`. It searches if `num_beams` is over 1."""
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
