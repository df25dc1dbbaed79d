"""The target's own first layers as its draft."""

import dataclasses

from spec_jax.core.protocols import Prefill, Tokens
from spec_jax.drafters.model import ModelGuesser, ModelState
from spec_jax.models.linen import LinenModel


class EarlyExitGuesser(ModelGuesser):
    """It shares the target's weights, and starts from the target's cache of the prompt."""

    model: LinenModel

    @classmethod
    def of(cls, target: LinenModel, layers: int) -> "EarlyExitGuesser":
        config = dataclasses.replace(target.module.config, decoder_layers=layers)
        return cls(target.replace(module=target.module.clone(config=config)))

    def init(self, prompts: Tokens, target: Prefill, room: int) -> ModelState:
        layers = range(self.model.module.config.decoder_layers)
        return ModelState(target.cache.of_layers(layers), target.text.lengths - 1)
