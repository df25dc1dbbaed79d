"""The server's limits, where its flags leave them to the model and the memory."""

import dataclasses

from spec_jax.limits import MAX_PROMPT_TOKENS
from spec_jax.runtime import memory_plan
from spec_jax.runtime.shapes import Shape, bucket
from spec_jax.serve.options import ServeOptions
from spec_jax.text.decoder import Decoder

# What the usual clients need. It is also the room for a model that has no limit of its own, and
# through XLA, where unused room costs time.
USUAL_PROMPT, USUAL_ANSWER = 2048, 1024
LONGEST_ANSWER = 4096


@dataclasses.dataclass(frozen=True)
class Sizes:
    prompt: int
    answer: int

    @classmethod
    def of(cls, decoder: Decoder, options: ServeOptions) -> "Sizes":
        """As long as the model allows, halved while a full batch would not fit."""
        encoder, engine = decoder.encoder, decoder.engine
        prompt = min(encoder.prompt_positions or USUAL_PROMPT, MAX_PROMPT_TOKENS)
        answer = min(encoder.context_length or USUAL_ANSWER, LONGEST_ANSWER)
        given_prompt = min(options.max_prompt_tokens or 0, encoder.prompt_positions or 2**30)
        rows = 1 << (options.batch_size.bit_length() - 1)
        while True:
            sizes = cls(given_prompt or prompt, options.max_new_tokens or answer)
            if prompt <= USUAL_PROMPT and answer <= USUAL_ANSWER:
                return sizes
            shape = Shape(rows, bucket(sizes.prompt), sizes.answer)
            if engine.traits.skips_padding and memory_plan.holds(engine, shape):
                return sizes
            prompt = max(prompt // 2, min(prompt, USUAL_PROMPT))
            answer = max(answer // 2, min(answer, USUAL_ANSWER))
