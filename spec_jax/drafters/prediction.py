"""Guesses from a text that the answer will probably resemble."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core.protocols import Tokens

LOOK_BACK = 24  # The tokens of output from which the place in the prediction is found.
LONGEST_SKIP = 8  # After a difference, a match this near to the last one carries it on.
FADING = 0.8  # What a match weighs after each token that differs.
AT_START = 3.0  # An answer is taken to begin as predicted, as if so many tokens had matched.


class Place(NamedTuple):
    """Where the output has got to in its prediction."""

    start: Int[Array, " batch"]  # The index of the prediction's next token.
    evidence: Float[Array, " batch"]  # About how many recent tokens have matched.
    in_step: Bool[Array, " batch"]  # Whether the very last one did.


class Predictions(NamedTuple):
    texts: Int[Array, "batch size"]  # Padded at the end with -1.
    word_starts: Bool[Any, " vocab"]  # The tokens that begin a word.

    def place(self, text: Tokens, generated: Array) -> Place:
        """Aligns the end of the output with the prediction, in the manner of Smith and Waterman.

        Each index holds the evidence that the output goes on from there. A token that matches hands
        that evidence to the next index. If the latest tokens match nothing, they are taken to have
        replaced as many words of the prediction, and those words are skipped.
        """
        indices = jnp.arange(self.texts.shape[1])

        def read(state: tuple[Array, Array], back: Array) -> tuple[tuple[Array, Array], None]:
            evidence, words = state  # `words` have come since the match, or -1 if it is the last.
            token = text.window(text.lengths - back, 1)
            window, padding = (1, LONGEST_SKIP + 1), ((0, 0), (LONGEST_SKIP, 0))
            near = lax.reduce_window(evidence, -jnp.inf, lax.max, window, (1, 1), padding)
            carried = jnp.maximum(jnp.where(words < 0, evidence, 0), FADING * near)
            matched = jnp.pad((self.texts == token) * (1 + carried), ((0, 0), (1, 0)))[:, :-1]
            is_new, is_output = matched > FADING * evidence, (back <= generated)[:, None]
            later = jnp.where(is_new, -1, jnp.maximum(words, 0) + self.word_starts[token])
            evidence = jnp.where(is_output, jnp.maximum(matched, FADING * evidence), evidence)
            return (evidence, jnp.where(is_output, later, words)), None

        start = jnp.float32(AT_START) * ((indices == 0) & (generated <= LOOK_BACK)[:, None])
        first = start, jnp.full(start.shape, -1, jnp.int32)
        (evidence, words), _ = lax.scan(read, first, jnp.arange(LOOK_BACK, 0, -1))
        # Where a passage occurs twice, the one nearer to the output's own length is taken.
        distance = jnp.abs(indices - generated[:, None])
        best = jnp.argmax(evidence - 0.1 * distance / (distance + 100), 1, keepdims=True)
        words = jnp.take_along_axis(words, best, 1)
        begun = jnp.cumsum((self.word_starts[self.texts] | (self.texts < 0)) & (indices >= best), 1)
        index = jnp.where(words[:, 0] < 0, best[:, 0], jnp.argmax(begun > words, 1))
        most = jnp.take_along_axis(evidence, best, 1)[:, 0]
        return Place(index.astype(generated.dtype), most, words[:, 0] < 0)
