"""What the target made of earlier texts, kept so that a later prompt need not be prefilled again.

No result depends on what it holds. A batch-invariant backend gives a token the same bits in any
pass, so all that it has computed can be kept. Another backend does so only in a pass of the same
shape, so `prefiller.py` keeps only what one such pass made of a prompt by itself.

A decoder-only model's keys and values are kept in blocks of a few tokens, as in vLLM. A block is
named by a hash of all the text up to its end, so texts that begin alike share blocks. An encoder
attends in both directions, so its cross-attention cache is kept whole, for only the same prompt.
"""

import collections
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from spec_jax.hardware.traits import Traits
from spec_jax.runtime.requests import Prompt

BLOCK = 16  # Tokens, where whole rows are cached. Otherwise a block is a whole chunk.
# Starting from the cache takes programs of its own. Unless they are compiled beforehand, as a
# server's are, that is not worth it for fewer tokens than this.
WORTH_COMPILING = 64


class PrefixCache:
    """Drops what has gone unused for longest. Threads may share one.

    Args:
        most_bytes: Its size.
        has_encoder: As in the target's config.
        traits: Those of the target's backend. By default, one that `caches_whole_rows`.
    """

    def __init__(self, most_bytes: int, has_encoder: bool, traits: Traits | None = None) -> None:
        self.most_bytes, self.has_encoder = most_bytes, has_encoder
        self.block = BLOCK if traits is None or traits.caches_whole_rows else traits.chunk_tokens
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
        return len(found) * (len(prompt) if self.has_encoder else self.block), found

    def opening(self, prompt: Prompt, tokens: int) -> Prompt | None:
        """What another prompt must have in common with this one, to save `tokens` tokens."""
        tokens = tokens if self.has_encoder else max(tokens, self.block)
        if len(prompt) < tokens + (not self.has_encoder):
            return None
        return prompt if self.has_encoder else Prompt(prompt.ids[:tokens], prompt.cache_key)

    def add_row(self, text: Prompt, cache: Any, row: int) -> None:
        """Copies what is new from one row of a cache that lies in the host's memory.

        Args:
            text: An encoder's prompt, or else the text, of which the cache holds all but the end.
            cache: A `CausalCache` or an `EncoderDecoderCache`.
            row: Of the batch.
        """
        held = cache.cross_attention if self.has_encoder else cache.self_attention
        # These are views, of the shape [heads, slots, size].
        arrays = functools.cache(lambda: jax.tree.map(lambda whole: np.asarray(whole)[row], held))

        def copy(index: int) -> Any:
            if self.has_encoder:
                return jax.tree.map(lambda each: each[:, : len(text)].copy(), arrays())
            slots = slice(index * self.block, (index + 1) * self.block)
            return np.stack([each[:, slots] for each in jax.tree.leaves(arrays())])

        self.add(text, copy)

    def add(self, text: Prompt, copy: Callable[[int], Any]) -> None:
        """Keeps the parts of the text that are new. `copy` makes the one with a given index."""
        names = list(self._names(text, len(text) - 1))
        with self._lock:
            for index, name in enumerate(names):
                if name not in self._parts:
                    part = copy(index)
                    if (index + 1) * _bytes_of(part) > self.most_bytes:
                        break
                    self._parts[name] = part
                    self.bytes += _bytes_of(part)
            # A block is of no use without those before it, so a text's end is dropped first.
            for name in filter(self._parts.__contains__, reversed(names)):
                self._parts.move_to_end(name)
            while self.bytes > self.most_bytes:
                self.bytes -= _bytes_of(self._parts.popitem(last=False)[1])

    def _names(self, text: Prompt, length: int) -> Iterator[bytes]:
        hashed = hashlib.sha256(hashlib.sha256(ascii(text.cache_key).encode()).digest())
        size, length = (len(text), len(text)) if self.has_encoder else (self.block, length)
        for end in range(size, length + 1, size):
            hashed.update(np.array(text.ids[end - size : end], np.int32).tobytes())
            yield hashed.digest()


def in_runs(blocks: list[Any], tokens: int) -> Iterator[tuple[int, Any]]:
    """The blocks joined in runs of `tokens`, each with its first slot. The last is padded.

    A block has the shape [keys and values of each layer, heads, slots, size].
    """
    count = tokens // (size := blocks[0].shape[2])
    for first in range(0, len(blocks), count):
        run = blocks[first : first + count]
        run += run[-1:] * (count - len(run))
        yield first * size, np.concatenate(run, axis=2) if count > 1 else run[0]


def padded_encoding(encoding: Any, slots: int) -> Any:
    """What `add_row` kept of an encoder's prompt, as the cross-attention cache of one row."""
    return jax.tree.map(
        lambda x: np.pad(x, ((0, 0), (0, slots - x.shape[1]), (0, 0)))[None], encoding
    )


def _bytes_of(part: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(part))
