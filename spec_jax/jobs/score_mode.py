"""`infer`'s score mode: the log-probability of each example's target."""

import math
from collections.abc import Iterable

from spec_jax.data.examples import Example
from spec_jax.data.options import DataOptions
from spec_jax.errors import InputError, locating
from spec_jax.hardware.choice import uses_kernel
from spec_jax.hardware.memory import describe_room, device_bytes
from spec_jax.limits import MAX_NEW_TOKENS
from spec_jax.loading.loader import Loader
from spec_jax.runtime import memory_plan
from spec_jax.runtime.scoring import score_answer
from spec_jax.runtime.shapes import SHORTEST_BUCKET, bucket
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder, warn_of_unknown_characters


def check_scorable(
    loader: Loader,
    data: DataOptions,
    pairs: Iterable[tuple[Example, list[int]]],
    options: Options,
) -> None:
    """Refuses, before anything is scored, the first example and its prompt that could not be."""
    config, room = loader.target.config, device_bytes()
    kernel = uses_kernel(loader.options.kernel, loader.mesh)
    most = min((data.feature_lengths or {}).get("targets", MAX_NEW_TOKENS), MAX_NEW_TOKENS)
    unknown: list[str] = []
    for example, prompt in pairs:
        if not example.target:
            raise InputError(f"{example.place} has no target to score")
        with locating(example.place):
            length = len(answer := _answer(loader.encoder, example, options))
            text = example.target if isinstance(example.target, str) else ""
            unknown += filter(None, [loader.encoder.spelling.unknown_characters(text, answer)])
            if length > most:
                raise InputError(f"the target has {length} tokens, where the limit is {most}")
            before = loader.encoder.text_before_answer(prompt)
            if before + length > (config.context_length or math.inf):
                raise InputError("input and target exceed the model's context length")
            widths = (bucket(each, SHORTEST_BUCKET) for each in (len(prompt), length))
            if (needed := memory_plan.scoring_bytes(config, kernel, *widths)) > room:
                raise InputError(
                    f"scoring it needs {needed / 1e9:.1f} GB, and {describe_room(room)}; "
                    "shorten or split it"
                )
    warn_of_unknown_characters("targets", unknown)


def score_example(decoder: Decoder, example: Example, prompt: list[int], options: Options) -> float:
    answer = _answer(decoder.encoder, example, options)
    return score_answer(decoder.engine.parts.target, prompt, answer)


def _answer(encoder: PromptEncoder, example: Example, options: Options) -> list[int]:
    return encoder.encode_answer(example.target or [], whole=True, chat=options.chat)
