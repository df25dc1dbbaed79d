"""A small model as the source of guesses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int

from spec_jax.core import optional
from spec_jax.core.protocols import Block, Guess, Model, Outcome, Prefill, Tokens

# After a fully accepted block the draft has two tokens to read: its last guess and the target's.
READ_WIDTH = 2
CATCH_UP_WIDTH = 32  # Tokens in a pass, for a draft that starts when the output is under way.


class ModelState(NamedTuple):
    cache: Any
    cached: Int[Array, " batch"]  # How much of the text the cache holds.


class ModelGuesser(struct.PyTreeNode):
    """Guesses with any `Model`.

    Attributes:
        model: The draft. It must share the target's tokenizer.
        read_width: The most tokens that it reads in one pass.
    """

    model: Model
    read_width: int = struct.field(pytree_node=False, default=READ_WIDTH)

    @property
    def spare_slots(self) -> int:
        """What its cache has beyond the target's, for a wider read to end in."""
        return self.read_width - READ_WIDTH

    @property
    def supports_refill(self) -> bool:
        return optional.supports_refill(self.model)

    def init(self, prompts: Tokens, target: Prefill, room: int) -> ModelState:
        prefill = optional.prefill(
            self.model, prompts, room + self.spare_slots, target.draft_precomputed
        )
        state = ModelState(prefill.cache, prefill.text.lengths - 1)
        if target.before_output:
            return state
        return self._catch_up(state, target.text, prefill.text.ids.shape[1] + room)

    def guess(
        self, state: ModelState, text: Tokens, wanted: Bool[Array, " batch"]
    ) -> tuple[Guess, ModelState]:
        """Reads whatever the cache lacks, which after skipped rounds takes several passes."""

        def unread(carry: tuple[Array, ModelState]) -> Array:
            return (wanted & (text.lengths > carry[1].cached)).any()

        def read(carry: tuple[Array, ModelState]) -> tuple[Array, ModelState]:
            return self._read(*carry, text, wanted)

        logits, state = lax.while_loop(unread, read, (self._no_logits(wanted), state))
        return Guess(logits, jnp.ones(len(wanted), jnp.float32)), state

    def guess_once(
        self, state: ModelState, text: Tokens, wanted: Array
    ) -> tuple[Guess, ModelState]:
        """One pass, which is enough for a draft that has guessed in every round."""
        logits, state = self._read(self._no_logits(wanted), state, text, wanted)
        return Guess(logits, jnp.ones(len(wanted), jnp.float32)), state

    def update(self, state: ModelState, outcome: Outcome) -> ModelState:
        return state._replace(
            cached=jnp.minimum(state.cached, outcome.start + 1 + outcome.accepted)
        )

    def _no_logits(self, wanted: Array) -> Array:
        return jnp.zeros((len(wanted), self.model.vocab_size), jnp.float32)

    def _read(
        self, logits: Array, state: ModelState, text: Tokens, wanted: Array
    ) -> tuple[Array, ModelState]:
        """One pass over tokens that the cache lacks. A row that has none keeps its `logits`."""
        count = jnp.minimum(jnp.where(wanted, text.lengths - state.cached, 0), self.read_width)
        block = self._block(text, state.cached, count, self.read_width)
        scores = self.model.score(state.cache, block)
        for slot in range(self.read_width):
            logits = jnp.where(block.valid[:, slot, None], scores.logits[:, slot], logits)
        return logits, ModelState(scores.cache, state.cached + count)

    def _catch_up(self, state: ModelState, text: Tokens, slots: int) -> ModelState:
        """Reads all of the text but its last token, in wide passes that stay within `slots`."""
        text, end = text._replace(ids=text.window(0 * text.lengths, slots)), text.lengths - 1
        width = min(CATCH_UP_WIDTH, slots)

        def read(state: ModelState) -> ModelState:
            # The whole block must fit, so near the cache's end some tokens are read again.
            start = jnp.minimum(state.cached, slots - width)
            count = jnp.minimum(end - start, width)
            scores = self.model.score(state.cache, self._block(text, start, count, width))
            return ModelState(scores.cache, start + count)

        return lax.while_loop(lambda state: (state.cached < end).any(), read, state)

    def _block(self, text: Tokens, start: Array, count: Array, width: int) -> Block:
        # The target's padding ids may lie past the draft's vocabulary.
        tokens = text.window(start, width).clip(max=self.model.vocab_size - 1)
        return Block.chain(tokens, start, count, text.ids.shape[1] + self.spare_slots)
