"""A Linen module and its parameters, as one model for the loop."""

from typing import Any, cast

import flax.linen as nn
from flax import struct
from jaxtyping import Array

from spec_jax.core.protocols import Block, Prefill, Scores, Tokens


class LinenModel(struct.PyTreeNode):
    """Binds a module to its parameters.

    Attributes:
        module: A Linen module with the methods of `core.protocols.Model`.
        params: Its "params" collection.
        vocab_size: The length of its logits.
        block_width: As a target, it decodes only in blocks this wide; see `core.bitwise`.
    """

    module: nn.Module = struct.field(pytree_node=False)
    params: Any
    vocab_size: int = struct.field(pytree_node=False)
    block_width: int | None = struct.field(pytree_node=False, default=None)

    @property
    def supports_refill(self) -> bool:
        return getattr(self.module, "supports_refill", False)

    def prefill(self, prompts: Tokens, room: int, *precomputed: Any) -> Prefill:
        return cast(Prefill, self.apply("prefill", prompts, room, *precomputed))

    def score(self, cache: Any, block: Block) -> Scores:
        return cast(Scores, self.apply("score", cache, block))

    def keep_path(self, cache: Any, start: Array, path: Array) -> Any:
        return self.apply("keep_path", cache, start, path)

    def apply(self, method: str, *args: Any) -> Any:
        """Calls any method of the module."""
        return self.module.apply({"params": self.params}, *args, method=method)
