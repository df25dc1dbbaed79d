"""What the target made of earlier texts, kept so that a later prompt need not be prefilled again.

It is for a batch-invariant backend, which gives a token the same bits in any pass. So no result
depends on what the cache holds.

A decoder-only model's keys and values are kept in blocks of a few tokens, as in vLLM. A block is
named by a hash of all the text up to its end, so texts that begin alike share blocks. An encoder
attends in both directions, so its cross-attention cache is kept whole, for only the same prompt.
"""

import collections
import hashlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from spec_jax.runtime.requests import Prompt

BLOCK = 16  # Tokens.
# Starting from the cache takes programs of its own. Unless they are compiled beforehand, as a
# server's are, that is not worth it for fewer tokens than this.
WORTH_COMPILING = 64


class PrefixCache:
    """Drops what has gone unused for longest. Threads may share one.

    Args:
        most_bytes: Its size.
        has_encoder: As in the target's config.
    """

    def __init__(self, most_bytes: int, has_encoder: bool) -> None:
        self.most_bytes, self.has_encoder = most_bytes, has_encoder
        self.bytes = 0
        self._parts = collections.OrderedDict[bytes, Any]()  # Blocks, or whole encodings.
        self._lock = threading.Lock()

    def find(self, prompt: Prompt) -> tuple[int, list[Any]]:
        """How many of the prompt's tokens it holds, and the parts that hold them."""
        found = []
        # A decoder-only model reads the prompt's last token in its first round.
        for name in self._names(prompt, len(prompt) - 1):
            if (part := self._parts.get(name)) is None:
                break
            found.append(part)
        return len(found) * (len(prompt) if self.has_encoder else BLOCK), found

    def opening(self, prompt: Prompt, tokens: int) -> Prompt | None:
        """What another prompt must have in common with this one, to save reading `tokens`."""
        if len(prompt) < tokens + (not self.has_encoder):
            return None
        return prompt if self.has_encoder else Prompt(prompt.ids[:tokens], prompt.cache_key)

    def add(self, text: Prompt, cache: Any, row: int) -> None:
        """Copies what is new from one row of the target's cache.

        Args:
            text: An encoder's prompt, or else the text, of which the cache holds all but the end.
            cache: A `CausalCache` or an `EncoderDecoderCache`.
            row: Of the batch.
        """
        names = list(self._names(text, len(text) - 1))
        held = cache.cross_attention if self.has_encoder else cache.self_attention
        arrays = None  # On a CPU these are views, and cost nothing.
        with self._lock:
            for index, name in enumerate(names):
                if name not in self._parts:
                    arrays = arrays or jax.tree.map(lambda whole: np.asarray(whole)[row], held)
                    part = self._copy(arrays, index, len(text))
                    if (index + 1) * _bytes_of(part) > self.most_bytes:
                        break
                    self._parts[name] = part
                    self.bytes += _bytes_of(part)
            # A block is of no use without those before it, so a text's end is dropped first.
            for name in filter(self._parts.__contains__, reversed(names)):
                self._parts.move_to_end(name)
            while self.bytes > self.most_bytes:
                self.bytes -= _bytes_of(self._parts.popitem(last=False)[1])

    def _copy(self, arrays: Any, index: int, length: int) -> Any:
        if not self.has_encoder:  # [keys and values of each layer, heads, BLOCK, size]
            slots = slice(index * BLOCK, (index + 1) * BLOCK)
            return np.stack([each[:, slots] for each in jax.tree.leaves(arrays)])
        return jax.tree.map(lambda each: each[:, :length].copy(), arrays)  # [heads, slots, size]

    def _names(self, text: Prompt, length: int) -> Iterator[bytes]:
        hashed = hashlib.sha256(hashlib.sha256(ascii(text.cache_key).encode()).digest())
        size, length = (len(text), len(text)) if self.has_encoder else (BLOCK, length)
        for end in range(size, length + 1, size):
            hashed.update(np.array(text.ids[end - size : end], np.int32).tobytes())
            yield hashed.digest()


def in_runs(blocks: list[np.ndarray], tokens: int) -> Iterator[tuple[int, np.ndarray]]:
    """The blocks joined in runs of `tokens`, each with its first slot. The last is padded."""
    count = tokens // BLOCK
    for first in range(0, len(blocks), count):
        run = blocks[first : first + count]
        yield first * BLOCK, np.concatenate(run + run[-1:] * (count - len(run)), axis=2)


def padded_encoding(encoding: Any, slots: int) -> Any:
    """What `find` gave for an encoder's prompt, as the cross-attention cache of one row."""
    return jax.tree.map(
        lambda x: np.pad(x, ((0, 0), (0, slots - x.shape[1]), (0, 0)))[None], encoding
    )


def _bytes_of(part: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(part))
