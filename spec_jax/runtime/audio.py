"""Runs the encoders of models that take audio. Their outputs are an input of `prefill`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Precomputed
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.hardware.mesh import put
from spec_jax.models.sizes import config_of
from spec_jax.models.whisper import FRAMES_PER_POSITION
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.programs import Program, result_shapes


def window_frames(parts: Parts) -> int:
    """The frames of features that the encoder reads at once."""
    return FRAMES_PER_POSITION * int(_models(parts)[0].module.config.encoder_length)


def mel_bins(parts: Parts) -> set[int]:
    """The sizes of a frame that the target and the draft take."""
    return {model.module.config.mel_bins for model in _models(parts)}


@dataclasses.dataclass(frozen=True)
class EncodeAudio(Program):
    """Gives one window's encoder output, and the cross-attention cache that is made from it.

    It takes the features and, for the draft, the target's encoder output. A draft with no encoder
    of its own uses that.
    """

    for_draft: bool = False

    def function(self, engine: Engine) -> Callable[..., tuple[Array, Precomputed]]:
        def encode(parts: Parts, features: Array, encoded: Array) -> tuple[Array, Precomputed]:
            model = _models(parts)[self.for_draft]
            if model.module.config.encoder_layers:
                encoded = model.apply("encode", features)
            cache = model.apply("cross_attention_cache", encoded, jnp.ones(encoded.shape[:2], bool))
            return encoded, Precomputed(draft=cache) if self.for_draft else Precomputed(cache)

        return encode

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        bins = _models(engine.parts)[self.for_draft].module.config.mel_bins
        features = put(np.zeros((1, window_frames(engine.parts), bins), np.float32), engine.mesh)
        return features, result_shapes(engine, EncodeAudio())[0] if self.for_draft else None

    def __str__(self) -> str:
        return "the draft's encoder" if self.for_draft else "the encoder"


def encoder_programs(engine: Engine) -> list[Program]:
    """The target's, and the draft's if it has one."""
    return [EncodeAudio(bool(index)) for index in range(len(_models(engine.parts)))]


def abstract_outputs(engine: Engine, with_draft: bool) -> Precomputed:
    """What `EncodedAudio.outputs` gives, with a ShapeDtypeStruct for each array."""
    programs = encoder_programs(engine)[: 1 + with_draft]
    found = [result_shapes(engine, program)[1] for program in programs]
    return Precomputed(found[0].target, found[-1].draft)


class EncodedAudio:
    """One window, as the decoders' cross-attention reads it. It is equal only to itself.

    Args:
        engine: The models.
        features: [frames, bins], for each of `mel_bins`.
    """

    def __init__(self, engine: Engine, features: Mapping[int, np.ndarray]) -> None:
        self._engine = engine
        self._features = [
            put(features[model.module.config.mel_bins][None], engine.mesh)
            for model in _models(engine.parts)
        ]
        self._encoded, self._targets = EncodeAudio().run(engine, self._features[0], None)

    @classmethod
    def of_silence(cls, engine: Engine) -> "EncodedAudio":
        frames, sizes = window_frames(engine.parts), mel_bins(engine.parts)
        return cls(engine, {bins: np.zeros((frames, bins), np.float32) for bins in sizes})

    def outputs(self, with_draft: bool) -> Precomputed:
        """The draft's encoder runs only once it is needed, which may be never."""
        has_draft = with_draft and len(self._features) > 1
        return Precomputed(self._targets.target, self._drafts if has_draft else None)

    @functools.cached_property
    def _drafts(self) -> Any:
        return EncodeAudio(True).run(self._engine, self._features[1], self._encoded)[1].draft


def _models(parts: Parts) -> list[Any]:
    """The target, and the draft if it needs encoder outputs of its own."""
    leaves = jax.tree.leaves(parts.drafter, is_leaf=lambda part: isinstance(part, ModelGuesser))
    own = (x for x in leaves if isinstance(x, ModelGuesser) and not isinstance(x, EarlyExitGuesser))
    return [parts.target, *(guesser.model for guesser in own if config_of(guesser.model))]
