"""A caller's `logits_fn`, known by what it computes and not by which object it is.

JAX knows a function by its identity. A new lambda on every call would then compile every time,
and an object whose list of banned tokens has changed would go on banning the old ones.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array

from spec_jax.core.protocols import Tokens, run_processor


@dataclasses.dataclass(frozen=True)
class Code:
    """The part of a `logits_fn` that is compiled."""

    identity: Hashable
    data: tuple[tuple[int, tuple[int, ...], str], ...]  # The key, shape and type of each array.
    call: Callable[..., Array] = dataclasses.field(compare=False)  # Takes the data first.

    def __reduce__(self) -> tuple[Any, ...]:
        """A program on disk needs only to know it again, and a closure cannot be pickled."""
        return Code, (self.identity, self.data, None)

    def with_blank_data(self) -> "LogitsFunction":
        """To compile for."""
        return LogitsFunction({key: np.zeros(shape, kind) for key, shape, kind in self.data}, self)


class LogitsFunction(struct.PyTreeNode):
    """A logits processor whose `data` can change without a compilation."""

    data: dict[int, Any]
    code: Code = struct.field(pytree_node=False)

    def __call__(self, logits: Array, text: Tokens, generated: Array) -> Array:
        return self.code.call(self.data, logits, text, generated)

    @classmethod
    def of(cls, function: Callable[..., Any], text: Tokens, vocab_size: int) -> "LogitsFunction":
        """The arrays of a pytree, such as a `jax.tree_util.Partial`, become the data.

        Only the shape of `text` matters.
        """
        leaves, structure = jax.tree.flatten(function)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | Array)}

        def call(data: dict[int, Any], *arguments: Any) -> Array:
            whole = jax.tree.unflatten(structure, [data.get(i, x) for i, x in enumerate(leaves)])
            return run_processor(whole, *arguments)

        def lower(data: dict[int, Any]) -> str:
            logits = jax.ShapeDtypeStruct((len(text.lengths), vocab_size), jnp.float32)
            return jax.jit(call).lower(data, logits, text, text.lengths).as_text()

        try:
            lowered = lower(arrays)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            arrays = {}  # It needs their values while it is traced, so they are constants.
            lowered = lower(arrays)
        # The text shows that a Python callback is made, but not to which function.
        constants = tuple(id(leaf) for i, leaf in enumerate(leaves) if i not in arrays)
        hidden = (structure, constants) if "callback" in lowered else None
        forms = tuple((key, array.shape, array.dtype.name) for key, array in arrays.items())
        return cls(arrays, Code((hashlib.sha256(lowered.encode()).digest(), hidden), forms, call))


def with_own_data(function: Any) -> Any:
    """A `logits_fn` with copies of its NumPy arrays, which a caller could change under it."""
    if not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(function)):
        return function
    return jax.tree.map(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, function
    )
