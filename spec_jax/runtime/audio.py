"""Runs the encoders of models that take audio, and hands the result to their `prefill`."""

import functools
from collections.abc import Hashable, Mapping, Sequence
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
from spec_jax.runtime.programs import program

Memory = list[KeyValues]  # The audio's keys and values, for each layer of a decoder.
Memories = tuple[Memory, Memory | None]  # The target's and the draft's.


def window_frames(parts: Parts) -> int:
    """The frames of features that the encoder reads at once."""
    return FRAMES_PER_POSITION * int(_models(parts)[0].module.config.encoder_length)


def mel_bins(parts: Parts) -> set[int]:
    """The sizes of a frame that the target and the draft take."""
    return {model.module.config.mel_bins for model in _models(parts)}


class EncodedAudio:
    """One window, as the decoders' cross-attention reads it. It is equal only to itself.

    Args:
        parts: The models.
        features: [1, frames, bins], for each of `mel_bins`.
        signature: What the models' programs are known by.
    """

    def __init__(self, parts: Parts, features: Mapping[int, Array], signature: Hashable) -> None:
        self._models, self._features, self._signature = _models(parts), features, signature
        self._encoded, self._targets = self._run(0, None)

    def memories(self, with_draft: bool) -> Memories:
        """The draft's encoder runs only once it is needed, which with beams may be never."""
        return self._targets, self._drafts if with_draft and len(self._models) > 1 else None

    @functools.cached_property
    def _drafts(self) -> Memory:
        return self._run(1, self._encoded)[1]

    def _run(self, index: int, targets_output: Array | None) -> tuple[Array, Memory]:
        model, encode = self._models[index], program(_encode, (self._signature, index))
        features = self._features[model.module.config.mel_bins]
        encoded, memory = encode(model, features, targets_output)
        return encoded, memory


def _encode(model: LinenModel, features: Array, targets_output: Array) -> tuple[Array, Memory]:
    has_own_encoder = model.module.config.encoder_layers > 0
    encoded = model.apply("encode", features) if has_own_encoder else targets_output
    return encoded, model.apply("memory", encoded)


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
