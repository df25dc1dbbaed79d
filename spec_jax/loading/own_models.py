"""`load`, given a model object in place of a name."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Drafter, Model, Tokens
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.lookup import LookupGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.errors import InputError
from spec_jax.loading.options import LoadOptions
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.config import Config
from spec_jax.runtime.engine import Engine
from spec_jax.text.decoder import Decoder
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import Tokenizer, settings_of
from spec_jax.text.tokenizer_files import find_tokenizer

USUAL_GAMMA = 4  # Nothing is known of what such a model costs.
PROBE_LENGTH = 8  # Of the prompt that shows what a model's output continues.
TAKEN = {"target", "draft", "tokenizer", "gamma", "verifier", "lenience"}


def is_model(given: object) -> bool:
    return all(hasattr(given, name) for name in ("vocab_size", "prefill", "score"))


def with_own_drafter(options: LoadOptions) -> LoadOptions:
    """With a chain in place of a draft that is a model object."""
    draft: Any = options.draft
    if hasattr(draft, "guess"):
        raise InputError("the draft is a guesser; wrap it, as in draft=Chain(guesser, gamma=4)")
    return _chained(options, ModelGuesser(draft)) if is_model(draft) else options


def load_own_target(options: LoadOptions) -> Decoder:
    """It ends its answers at the tokenizer's end token."""
    target: Any = options.target
    for field in dataclasses.fields(options):
        if field.name not in TAKEN and getattr(options, field.name) != field.default:
            raise InputError(f"a model object is used as it is; leave {field.name} out")
    tokenizer = options.tokenizer and find_tokenizer(options.tokenizer, None)
    if not tokenizer:
        raise InputError("a model object needs `tokenizer`: a hub name, a folder or an object")
    if isinstance(options.draft, str) and options.draft == "lookup":
        options = _chained(options, LookupGuesser(target.vocab_size))
    drafter = with_own_drafter(options).draft
    if drafter is not None and not isinstance(drafter, Drafter):
        raise InputError('beside a model object, a draft is "lookup", a model object or a Drafter')
    rule = choose_verifier(options.verifier, options.lenience)
    parts = Parts(target) if drafter is None else Parts(target, drafter, rule)
    end = settings_of(tokenizer).get("eos_token", "</s>")
    ends = tuple(id_ for id_, piece in tokenizer.vocabulary().items() if piece == end)
    return Decoder(Engine(parts), _prompt_encoder(target, tokenizer), ends)


def _chained(options: LoadOptions, guesser: Any) -> LoadOptions:
    gamma = USUAL_GAMMA if options.gamma == "auto" else int(options.gamma)
    return dataclasses.replace(options, draft=Chain(guesser, gamma), gamma="auto")


def _prompt_encoder(target: Model, tokenizer: Tokenizer) -> PromptEncoder:
    """Takes the limits from the model's config or, if it has none, from its `prefill`."""
    if isinstance(config := getattr(getattr(target, "module", None), "config", None), Config):
        return PromptEncoder.of(tokenizer, config)

    @jax.jit  # Only the lengths are used, so XLA leaves out the prefill itself.
    def lengths(model: Model) -> tuple[Array, int]:
        prompt = Tokens(jnp.ones((1, PROBE_LENGTH), jnp.int32), jnp.array([PROBE_LENGTH]))
        prefill = model.prefill(prompt, 1)
        return prefill.text.lengths[0], prefill.context_length

    text_length, context_length = map(int, lengths(target))
    # A model whose output does not continue the prompt has read it with an encoder.
    return PromptEncoder(tokenizer, target.vocab_size, context_length, text_length != PROBE_LENGTH)
