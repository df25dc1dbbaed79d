"""Runs the encoders of models that take audio, and hands the result to their `prefill`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from spec_jax.core.loop import Parts
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.hardware.backend import KeyValues
from spec_jax.models.linen import LinenModel
from spec_jax.models.whisper import FRAMES_PER_POSITION, MEMORY

Memory = list[KeyValues]  # The audio's keys and values, for each layer of a decoder.
Memories = tuple[Memory, Memory | None]  # The target's and the draft's.


def window_frames(parts: Parts) -> int:
    """The frames of features that the encoder reads at once."""
    return FRAMES_PER_POSITION * int(_models(parts)[0].module.config.encoder_length)


def mel_bins(parts: Parts) -> set[int]:
    """The sizes of a frame that the target and the draft take."""
    return {model.module.config.mel_bins for model in _models(parts)}


def encode(parts: Parts, features: Mapping[int, Array]) -> Memories:
    """`features` are [1, frames, bins], for each of `mel_bins`."""
    memories = []
    for model in _models(parts):
        config = model.module.config
        if config.encoder_layers:  # Otherwise it is a draft that shares the target's encoder.
            encoded = model.apply("encode", features[config.mel_bins])
        memories.append(model.apply("memory", encoded))
    return memories[0], memories[1] if len(memories) > 1 else None


def hearing(parts: Any, rows: Sequence[Memories]) -> Any:
    """`Parts` or `BeamParts` whose models will read these rows' audio, if there are any."""
    if not rows:
        return parts
    own, drafts = jax.tree.map(lambda *each: jnp.concatenate(each), *rows)

    def given(memory: Memory | None, part: Any) -> Any:
        return part.replace(params={**part.params, MEMORY: memory}) if _is_model(part) else part

    drafter = jax.tree.map(lambda part: given(drafts, part), parts.drafter, is_leaf=_is_model)
    return parts._replace(target=given(own, parts.target), drafter=drafter)


def _models(parts: Parts) -> list[Any]:
    """The target, and the draft if it reads the prompt for itself."""
    leaves = jax.tree.leaves(parts.drafter, is_leaf=lambda part: isinstance(part, ModelGuesser))
    own = (x for x in leaves if isinstance(x, ModelGuesser) and not isinstance(x, EarlyExitGuesser))
    return [parts.target, *(guesser.model for guesser in own if _is_model(guesser.model))]


def _is_model(part: object) -> bool:
    return isinstance(part, LinenModel)
