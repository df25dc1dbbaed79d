"""The pass of Whisper's decoder that tells where in a window each token of its text is heard.

The method is that of OpenAI's `whisper.timing`. Some cross-attention heads follow the speech, so
their weights show which positions of the encoder a token belongs to.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from spec_jax.core.loop import Parts
from spec_jax.hardware.mesh import put
from spec_jax.models.whisper import Heads
from spec_jax.runtime.audio import EncodedAudio, abstract_outputs
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.programs import Program

USUAL_WIDTH = 160  # Holds 30 seconds of fast English. The other width holds any window's text.
MEDIAN_WIDTH = 7


@dataclasses.dataclass(frozen=True)
class AlignTokens(Program):
    """Gives how well each token matches each position, and each token's probability.

    It takes the cross-attention cache, the padded tokens, their count, and the count of positions
    that hold sound. Row t of both results is about token t + 1, which token t predicts.
    """

    heads: Heads
    width: int

    def function(self, engine: Engine) -> Callable[..., tuple[Array, Array]]:
        def align(parts: Parts, cache: Any, tokens: Array, count: Array, positions: Array) -> Any:
            target = cast(Any, parts.target)
            logits, scores = target.apply("attention_scores", cache, tokens, count, self.heads)
            live = (jnp.arange(self.width) < count)[:, None]
            match = sum(_match(each, live, positions).sum(0) for each in scores) / len(self.heads)
            is_text = jnp.arange(logits.shape[-1]) < tokens[count - 1]  # That is the end token.
            chosen = jnp.take_along_axis(logits, jnp.roll(tokens, -1)[:, None], 1)[:, 0]
            return match, jnp.exp(chosen - jax.nn.logsumexp(logits, 1, where=is_text))

        return align

    def arguments(self, engine: Engine) -> tuple[Any, ...]:
        cache = abstract_outputs(engine, with_draft=False).target
        return cache, *_on_device(engine, np.zeros(self.width), 0, 0)

    def __str__(self) -> str:
        return "word times"


def alignment_programs(engine: Engine, heads: Heads) -> list[AlignTokens]:
    """From the narrowest to the widest."""
    widest = cast(Any, engine.config).context_length + 2  # For the tokens around a full text.
    return [AlignTokens(heads, width) for width in sorted({min(USUAL_WIDTH, widest), widest})]


def align_tokens(
    engine: Engine, heads: Heads, audio: EncodedAudio, tokens: Sequence[int], positions: int
) -> tuple[np.ndarray, np.ndarray]:
    """Runs `AlignTokens`, and returns its results for every token but the first.

    Args:
        engine: The models. Only the target is used.
        heads: Those that follow the speech.
        audio: The window.
        tokens: A prompt, the text, and the end token.
        positions: How many of the encoder's hold sound.
    """
    program = next(each for each in alignment_programs(engine, heads) if each.width >= len(tokens))
    padded = np.pad(tokens, (0, program.width - len(tokens)))
    arguments = _on_device(engine, padded, len(tokens), positions)
    match, probabilities = program.run(engine, audio.outputs(with_draft=False).target, *arguments)
    rows = len(tokens) - 1
    return np.asarray(match)[:rows, :positions], np.asarray(probabilities)[:rows]


def _on_device(engine: Engine, *values: Any) -> list[Array]:
    return [put(np.asarray(value, np.int32), engine.mesh) for value in values]


def _match(scores: Float[Array, "heads tokens positions"], live: Array, positions: Array) -> Array:
    """Attention weights, standardised over the tokens and median-filtered over the positions."""
    length, half = scores.shape[-1], MEDIAN_WIDTH // 2
    weights = jax.nn.softmax(scores, where=jnp.arange(length) < positions)
    centred = weights - weights.mean(1, keepdims=True, where=live)
    deviation = jnp.sqrt((centred**2).mean(1, keepdims=True, where=live))
    standard = jnp.where(deviation > 0, centred / deviation, 0)
    last = positions - 1
    reflected = last - jnp.abs(last - jnp.abs(jnp.arange(-half, length + half)))
    padded = jnp.take(standard, reflected, axis=2, mode="clip")
    return _median([padded[..., shift : shift + length] for shift in range(MEDIAN_WIDTH)])


def _median(values: list[Array]) -> Array:
    """Elementwise. XLA fuses this selection sort into one loop, where its own sort is slow."""
    for done in range(len(values) // 2):
        for other in range(done + 1, len(values)):
            pair = values[done], values[other]
            values[done], values[other] = jnp.minimum(*pair), jnp.maximum(*pair)
    return functools.reduce(jnp.minimum, values[len(values) // 2 :])
