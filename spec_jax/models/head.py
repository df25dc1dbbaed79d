"""A draft head, after DSpark: a block of guesses from the target's hidden states, in one pass.

An anchor is a committed token that the target has not read yet. Its context is the target's hidden
states at the places before it. The head's layers have the form of the target's own, and see the
prompt through the keys and values that the target made of it, so nothing reads the prompt twice.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from spec_jax.core.protocols import Block, Prefill
from spec_jax.hardware.backend import Backend, Norm, Projection, Rows
from spec_jax.hardware.xla import normalize
from spec_jax.models.head_config import HeadConfig
from spec_jax.models.layers import Live


class Head(struct.PyTreeNode):
    config: HeadConfig = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    params: Any
    shortlist: Int[Array, " choices"] | None  # The token that each logit stands for.
    embedding: Any = None  # The target's.
    output: Any = None  # The target's, unless it is tied to the embedding.

    def sharing(self, target_params: Any) -> "Head":
        output = target_params.get("decoder", {}).get("logits_dense", {}).get("kernel")
        return self.replace(embedding=target_params["token_embedder"]["embedding"], output=output)

    def new_cache(self, target: Prefill, spare: int) -> Any:
        """The target's cache of the prompt, with `spare` more slots."""
        cache, filled = target.cache.of_layers(self.config.sources), target.text.lengths - 1

        def extend(part: Array) -> Array:
            # Unwritten slots may hold anything, which masking by products would not hide.
            written = jnp.arange(part.shape[2])[:, None] < filled[:, None, None, None]
            return jnp.pad(jnp.where(written, part, 0), ((0, 0), (0, 0), (0, spare), (0, 0)))

        return cache._replace(self_attention=jax.tree.map(extend, cache.self_attention))

    def context(self, hidden: Sequence[Rows], live: Live) -> Rows:
        """What the head keeps of each place that the target has read."""
        usual = self.params["fixed"]["taps"]
        tapped = jnp.concatenate([unit_length(hidden[tap]) for tap in self.config.taps], -1)
        return self._project("context", (tapped - usual["mean"]) / usual["spread"], live)

    def store_context(self, cache: Any, context: Rows, block: Block) -> Any:
        return self._stack("store_context", self._to_stream(context), cache, block)

    def read(
        self, cache: Any, anchors: Int[Array, "batch anchors"], latest: Rows, block: Block
    ) -> tuple[Rows, Any]:
        """A row for each slot of each anchor's block. `latest` is the context just before each."""
        config, live = self.config, block.valid[:, :: self.config.block]
        ahead = jax.nn.silu(self._project("slots", latest, live))
        if config.sources:
            embedded = unit_length(self.backend.embed(self.embedding, anchors))
            latest += self._project("token", embedded, live)
        x = latest[:, :, None] + ahead.reshape(*live.shape, config.block, -1)
        x = self._to_stream(x + self.params["masks"]["table"]).reshape(*block.valid.shape, -1)
        if not config.sources:
            return x, cache
        hidden, cache = self._stack("run_decoder", x, cache, block)
        return hidden[-1], cache

    def logits(self, rows: Rows, live: Live) -> Float[Array, "batch width choices"]:
        if self.config.shortlist:
            output = Projection(self.params["fixed"]["output"]["kernel"])
        elif self.config.target.tied:
            output = Projection(self.embedding, transposed=True)
        else:
            output = Projection(self.output)
        norm = self._stack("final_norm", "decoder")
        return self.backend.project(rows, live, [output], norm=norm)[0]

    def follow(
        self, rows: Rows, logits: Array, previous: Array, slots: Array, live: Live
    ) -> tuple[Array, Float[Array, "batch width"]]:
        """Given the token before each slot: its logits, and the log-odds of acceptance."""
        features = [unit_length(rows) * rows.shape[-1] ** -0.5]
        if self.config.rank:
            code = self.backend.embed(self.params["previous"]["embedding"], previous)
            logits += self._project("previous_out", code, live)
            features.append(code * self.config.rank**-0.5)
        # The favourite's log-odds tell much, and do not depend on which token is then drawn.
        favourite = jax.lax.stop_gradient(jax.nn.softmax(logits).max(-1)).clip(1e-3, 1 - 1e-3)
        features.append(jax.scipy.special.logit(favourite)[..., None])
        confidence = self.params["confidence"]
        odds = jnp.concatenate(features, -1) @ confidence["weights"] + confidence["bias"][slots]
        return logits, odds

    def _to_stream(self, x: Array) -> Array:
        """From features near 1 to the sizes that the target's layers are used to."""
        usual = self.params["fixed"]["stream"]
        return usual["mean"] + usual["spread"] * x

    def _project(self, name: str, x: Rows, live: Live) -> Rows:
        return self.backend.project(x, live, [Projection(self.params[name]["kernel"])])[0]

    def _stack(self, method: str, *args: Any) -> Any:
        """Calls a method of the `Transformer` whose decoder is the head's layers."""
        stack = self.config.stack.module(self.backend)
        return stack.apply({"params": self.params}, *args, method=method)


def unit_length(x: Array) -> Array:
    """With a root mean square of 1."""
    return normalize(x, Norm(jnp.ones(()), 1e-6))
