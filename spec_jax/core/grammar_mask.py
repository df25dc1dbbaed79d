"""Holds rows to grammars, whose matchers run on the host.

The mask is a logits processor like any other: a function of the output so far. So it is applied to
the draft and at each place of a block, and the output is that of plain decoding under it.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from spec_jax.core.protocols import Tokens

WORD_BITS = 32


class Matcher(Protocol):
    """One answer's grammar. Its replies must depend only on the tokens that it is given."""

    def mask(self, tokens: list[int]) -> np.ndarray | None:
        """A bit for each token that may follow these, in int32 words. None allows every token."""

    def forced(self, tokens: list[int]) -> list[int]:
        """The tokens that spell the text which must follow these, if any must."""


# A compiled program can be handed only numbers, so a row names its matcher by a number.
_matchers = weakref.WeakValueDictionary[int, Matcher]()
_numbers = weakref.WeakKeyDictionary[Matcher, int]()
_unused_numbers = itertools.count(1)


class GrammarMask(struct.PyTreeNode):
    """Bans the tokens that each row's grammar does not allow. Make one with `of`."""

    numbers: Int[np.ndarray, " batch"]  # 0 for a row that has no grammar.
    capacity: int = struct.field(pytree_node=False)  # The longest output.

    @classmethod
    def of(cls, matchers: Sequence[Matcher | None], capacity: int) -> "GrammarMask":
        """The caller must keep the matchers alive for as long as it uses the mask."""
        for matcher in matchers:
            if matcher is not None and matcher not in _numbers:
                _matchers[_numbers.setdefault(matcher, next(_unused_numbers))] = matcher
        numbers = [0 if matcher is None else _numbers[matcher] for matcher in matchers]
        return cls(np.array(numbers, np.int32), capacity)

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        words = -(-logits.shape[1] // WORD_BITS)
        packed = self._ask(lambda matcher, tokens: matcher.mask(tokens), text, generated, words)
        bits = (packed[..., None] >> jnp.arange(WORD_BITS, dtype=jnp.int32)) & 1
        return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)

    def forced(self, text: Tokens, generated: Array, width: int) -> Int[Array, "batch width"]:
        """The tokens that the grammar would force next, and -1 after them."""
        return self._ask(lambda matcher, tokens: matcher.forced(tokens), text, generated, width)

    def _ask(
        self,
        question: Callable[[Matcher, list[int]], Sequence[int] | np.ndarray | None],
        text: Tokens,
        generated: Array,
        width: int,
    ) -> Array:
        """Each row's reply, padded with -1, which as a mask has every bit set."""

        def on_host(*arrays: Array) -> np.ndarray:
            numbers, ids, lengths = map(np.asarray, arrays)
            replies = np.full((*numbers.shape, width), -1, np.int32)
            for place in zip(*np.nonzero(numbers), strict=True):
                if (matcher := _matchers.get(numbers[place])) is not None:
                    reply = question(matcher, ids[place][: lengths[place]].tolist())
                    if reply is not None:
                        replies[place][: len(reply)] = reply[:width]
            return replies

        # Under `jax.vmap`, all the places of a block go to the host in one call.
        shape = jax.ShapeDtypeStruct((len(generated), width), jnp.int32)
        output = text.last(generated, self.capacity)
        replies: Array = jax.pure_callback(
            on_host, shape, self.numbers, *output, vmap_method="broadcast_all"
        )
        return replies
