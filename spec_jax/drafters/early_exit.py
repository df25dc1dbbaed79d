"""The target's own first layers as its draft."""

import dataclasses

from flax import struct

from spec_jax.core.protocols import Prefill, Tokens
from spec_jax.drafters.model import ModelGuesser, ModelState
from spec_jax.models.linen import LinenModel


class EarlyExitGuesser(ModelGuesser):
    """It shares the target's weights, and starts from the target's reading of the prompt."""

    layers: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def of(cls, target: LinenModel, layers: int) -> "EarlyExitGuesser":
        config = dataclasses.replace(target.module.config, decoder_layers=layers)
        return cls(target.replace(module=target.module.clone(config=config)), layers=layers)

    def init(self, prompts: Tokens, target: Prefill, room: int) -> ModelState:
        return ModelState(target.cache.first_layers(self.layers), target.text.lengths - 1)
