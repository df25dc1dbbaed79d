"""The built-in logits processors. Each setting is traced, and is a scalar or one for each row."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from spec_jax.core.protocols import LogitsProcessor, Tokens


class ForcedTokens(struct.PyTreeNode):
    tokens: Int[ArrayLike, "batch length"]  # For each place of the output, or -1 if it is free.

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        forced = jnp.take_along_axis(self.tokens, generated[:, None], 1, mode="fill", fill_value=-1)
        certain = jnp.where(jnp.arange(logits.shape[1]) == forced, 0.0, -jnp.inf)
        return jnp.where(forced >= 0, certain, logits)


class MinimumLength(struct.PyTreeNode):
    tokens: ArrayLike  # That must come before an end token.
    end_tokens: Int[ArrayLike, " count"]

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        ends = jnp.isin(jnp.arange(logits.shape[1]), jnp.asarray(self.end_tokens))
        return jnp.where(ends & (generated < self.tokens)[:, None], -jnp.inf, logits)


class RepetitionPenalty(struct.PyTreeNode):
    """Keskar et al. (arXiv 1909.05858), in the form that transformers gives it."""

    penalty: ArrayLike

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        penalty = jnp.asarray(self.penalty)[..., None]
        lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
        return jnp.where(_among(text.ids, text.mask, logits.shape[1]), lowered, logits)


class CountPenalties(struct.PyTreeNode):
    """The OpenAI protocol's penalties, which are subtracted for tokens that the output has used."""

    frequency: Float[Array, " batch"]  # For each use.
    presence: Float[Array, " batch"]  # Once.

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        output = text.last(generated, text.ids.shape[1])
        counts = _scattered(output.ids, output.mask.astype(jnp.float32), logits.shape[1])
        return logits - self.frequency[:, None] * counts - self.presence[:, None] * (counts > 0)


class LogitBias(struct.PyTreeNode):
    tokens: Int[Array, "batch count"]
    biases: Float[Array, "batch count"]  # 0 for padding.

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        return logits + _scattered(self.tokens, self.biases, logits.shape[1])


class NoRepeatedNgrams(struct.PyTreeNode):
    size: ArrayLike  # 0 bans nothing.
    # A bound on `size`, which gives the loop over it a fixed length.
    most: int | None = struct.field(pytree_node=False, default=None)

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        size, slots = jnp.asarray(self.size)[..., None], jnp.arange(text.ids.shape[1])

        def compare(back: Array, repeats: Array) -> Array:
            same = jnp.roll(text.ids, back, 1) == text.window(text.lengths - back, 1)
            return repeats & (same | (back >= size))

        # A token is banned if the size - 1 tokens before it are those that the text ends in.
        candidates = text.mask & (size > 0) & (slots >= size - 1)
        repeats = lax.fori_loop(
            1, size.max() if self.most is None else self.most, compare, candidates
        )
        return jnp.where(_among(text.ids, repeats, logits.shape[1]), -jnp.inf, logits)


class BadWords(struct.PyTreeNode):
    """Bans the last token of each word where the text ends in the word's other tokens."""

    words: Int[ArrayLike, "batch count length"]  # Padded at the front with -1.

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        words = jnp.asarray(self.words)
        places = text.lengths[:, None] + jnp.arange(1 - words.shape[2], 0)
        ending = jnp.where(places >= 0, jnp.take_along_axis(text.ids, places.clip(0), 1), -1)
        begun = ((words[..., :-1] == ending[:, None]) | (words[..., :-1] < 0)).all(-1)
        banned = _among(words[..., -1], begun & (words[..., -1] >= 0), logits.shape[1])
        return jnp.where(banned, -jnp.inf, logits)


class TokenLists(struct.PyTreeNode):
    """transformers' forced and suppressed tokens. Each list is padded at the end with -1."""

    forced_bos: Int[Array, "batch count"]  # Follows a text of one token, such as a start token.
    forced_eos: Int[Array, "batch count"]  # Is the last token, if the output reaches its limit.
    suppressed: Int[Array, "batch count"]
    suppressed_at_begin: Int[Array, "batch count"]  # At the first place that is not forced.
    prefix_lengths: Int[Array, " batch"]
    limits: Int[Array, " batch"]  # max_new_tokens

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        def listed(ids: Array) -> Array:
            return _among(ids, ids >= 0, logits.shape[1])

        def force(logits: Array, ids: Array, now: Array) -> Array:
            certain = jnp.where(listed(ids), 0.0, -jnp.inf)
            return jnp.where((now & (ids[:, 0] >= 0))[:, None], certain, logits)

        logits = force(logits, self.forced_bos, text.lengths == 1)
        logits = force(logits, self.forced_eos, generated == self.limits - 1)
        given = text.lengths - generated + self.prefix_lengths
        begin = self.prefix_lengths + ((given == 1) & (self.forced_bos[:, 0] >= 0))
        at_begin = listed(self.suppressed_at_begin) & (generated == begin)[:, None]
        return jnp.where(listed(self.suppressed) | at_begin, -jnp.inf, logits)


class Timestamps(struct.PyTreeNode):
    """Whisper's rules for timestamps, which are the last ids of its vocabulary.

    A segment is a timestamp, some text, and a later timestamp. The next may begin where it ended.
    """

    used: Bool[Array, " batch"]
    first: int = struct.field(pytree_node=False)  # The id of time 0.
    end_token: int = struct.field(pytree_node=False)  # The ids of text are below it.
    latest_start: int = struct.field(pytree_node=False)  # Of an output, from `first`.

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        ids, count = jnp.arange(logits.shape[1]), generated[:, None]
        is_time, ending = ids >= self.first, text.window(text.lengths - 2, 2) >= self.first
        after_time = (count >= 1) & ending[:, 1:]
        has_opened = after_time & ((count < 2) | ending[:, :1])
        has_closed = after_time & ~has_opened
        output = text.last(generated, text.ids.shape[1])
        latest = jnp.where(output.mask, output.ids, 0).max(1, keepdims=True)
        banned = (
            (ids == self.first - 1)  # The token that asks for no timestamps.
            | ((count == 0) & (~is_time | (ids > self.first + self.latest_start)))
            | (has_opened & is_time)
            | (has_closed & (ids < self.end_token))
            | (is_time & (ids < latest + ~has_closed))
        )
        masked = jnp.where(banned, -jnp.inf, logits)
        # A timestamp must come if all of them together are likelier than any other token.
        best_other = masked[:, : self.first].max(1, keepdims=True)
        must_be_time = _sum_by_halves(jnp.exp(masked[:, self.first :] - best_other)) > 1
        masked = jnp.where(must_be_time & ~is_time, -jnp.inf, masked)
        return jnp.where(self.used[:, None], masked, logits)


class Renormalize(struct.PyTreeNode):
    """For beam search, whose processors act on log-probabilities."""

    used: Bool[Array, " batch"]

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        total = jax.nn.logsumexp(logits, 1, keepdims=True)
        return jnp.where(self.used[:, None] & (total > -jnp.inf), logits - total, logits)


class WhenUsed(struct.PyTreeNode):
    """Processors behind a branch, so that one program serves with them and without."""

    used: Bool[ArrayLike, ""]
    processors: tuple[LogitsProcessor, ...]

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        def apply(logits: Array) -> Array:
            for processor in self.processors:
                logits = processor(logits, text, generated)
            return logits

        edited: Array = lax.cond(self.used, apply, lambda logits: logits, logits)
        return edited


def _among(ids: Array, chosen: Array, vocab_size: int) -> Bool[Array, "batch vocab"]:
    def mark(row: Array) -> Array:
        return jnp.zeros(vocab_size, bool).at[row].set(True, mode="drop")

    return jax.vmap(mark)(jnp.where(chosen, ids, vocab_size))


def _scattered(ids: Array, values: Array, vocab_size: int) -> Float[Array, "batch vocab"]:
    """For each token, the sum of the values that stand beside it."""
    return jax.vmap(lambda at, own: jnp.zeros(vocab_size, own.dtype).at[at].add(own, mode="drop"))(
        ids, values
    )


def _sum_by_halves(values: Float[Array, "batch count"]) -> Float[Array, "batch 1"]:
    """In one fixed order. XLA's own sum has an order that changes with the shape of the block."""
    while (count := values.shape[1]) > 1:
        first, second = jnp.split(jnp.pad(values, ((0, 0), (0, count % 2))), 2, axis=1)
        values = first + second
    return values
