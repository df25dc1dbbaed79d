"""The target's own weights, rounded to fewer bits, as its draft (SubSpec, arXiv 2509.18344)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct, traverse_util
from jaxtyping import Array, Bool

from spec_jax.core.protocols import Block, Guess, Outcome, Prefill, Tokens
from spec_jax.models.linen import LinenModel

# How often int8 weights agree with their originals. It holds where the target itself is unsure,
# so the draft's probability for a token would be a poor guide.
AGREEMENT = 0.99


class SelfGuesser(struct.PyTreeNode):
    """Works in the target's own cache, so it reads no prompt and keeps no state.

    It writes to the slots from the last committed token on, and the target overwrites them.
    """

    model: LinenModel
    step_bytes: int = struct.field(pytree_node=False)  # Those of its rounded matrices.
    shares_cache = True
    supports_refill = True
    prior_guesses = 300.0  # Its rare misses should not shorten the next drafts.

    @classmethod
    def of(cls, target: LinenModel, rounded: Mapping[str, Any]) -> "SelfGuesser":
        """`rounded` has the matrices of a decoding step. Other parameters are the target's."""
        shared = {
            name: part
            for name, part in traverse_util.flatten_dict(target.params, sep="/").items()
            if not name.startswith("encoder/") and not name.endswith("/kernel")
        }
        params = traverse_util.unflatten_dict({**shared, **rounded}, "/")
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(rounded))
        return cls(target.replace(params=params), int(size))

    def init(self, prompts: Tokens, target: Prefill, room: int) -> None:
        return None

    def guess(self, cache: Any, text: Tokens, wanted: Bool[Array, " batch"]) -> tuple[Guess, Any]:
        last = text.lengths - 1
        block = Block.chain(text.window(last, 1), last, wanted.astype(jnp.int32), text.ids.shape[1])
        scores, ones = self.model.score(cache, block), jnp.ones(len(wanted), jnp.float32)
        return Guess(scores.logits[:, 0], ones, AGREEMENT * ones), scores.cache

    def update(self, state: None, outcome: Outcome) -> None:
        return None
