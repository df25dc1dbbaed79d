"""A tree of the likeliest continuations under a draft (SpecExec, arXiv 2406.02532).

The coupled rule takes only what the target itself chose, so no way of growing it can bias output.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from spec_jax.core import optional
from spec_jax.core.drafting import begin_guessing, fit_vocabulary, repeat
from spec_jax.core.protocols import Block, Guesser, Outcome, Prefill, Proposal, Round, Tokens
from spec_jax.core.sampling import perturb, top_tokens
from spec_jax.core.trees import block_of_nodes
from spec_jax.drafters.model import ModelGuesser, ModelState
from spec_jax.drafters.theory import tree_breadth

READ_WIDTH = 8  # The accepted path is read again, which saves rearranging the draft's cache.
SHARPNESS = 1.5  # The draft's favourite is the target's more often than the draft believes.
DECAY = 0.999  # Keeps a child's chance below its parent's.


class TreeGuesser(Guesser, Protocol):
    """A guesser that can continue several guesses at once."""

    @property
    def spare_slots(self) -> int:
        """What its blocks must span beyond the text."""

    def branch(self, state: Any, block: Block) -> tuple[Float[Array, "batch width vocab"], Any]:
        """The logits after each token of the block, which is part of a tree."""


class ModelTreeGuesser(ModelGuesser):
    read_width: int = struct.field(pytree_node=False, default=READ_WIDTH)

    def branch(self, state: ModelState, block: Block) -> tuple[Array, ModelState]:
        known = block.tokens.clip(max=self.model.vocab_size - 1)
        scores = self.model.score(state.cache, block._replace(tokens=known))
        return scores.logits, state._replace(cache=scores.cache)

    def update(self, state: ModelState, outcome: Outcome) -> ModelState:
        return state._replace(cached=jnp.minimum(state.cached, outcome.start + 1))


class _Search(NamedTuple):
    """The tokens that the draft has read, the root first, and the candidates that follow each."""

    origins: Int[Array, "batch read"]  # Which candidate each was, counted through; -1 for the root.
    depths: Int[Array, "batch read"]
    sees: Bool[Array, "batch read slots"]
    paths: Int[Array, "batch read depth"]  # The guesses that lead to each.
    tokens: Int[Array, "batch read breadth"]
    chances: Float[Array, "batch read breadth"]  # That the path to a candidate is accepted.


class Tree(struct.PyTreeNode):
    """Proposes `gamma` tokens, found in at most `depth` passes of the draft.

    Each pass reads the likeliest unread candidates. Growing stops when those could not make the
    tree, or their chances add up to less than `min_chance`.
    """

    guesser: TreeGuesser
    gamma: int = struct.field(pytree_node=False)
    depth: int = struct.field(pytree_node=False)
    min_chance: float = 0.0

    @property
    def breadth(self) -> int:
        return tree_breadth(self.gamma)

    @property
    def supports_refill(self) -> bool:
        return optional.supports_refill(self.guesser)

    @property
    def _size(self) -> int:
        return 1 + self.depth * self.breadth

    def init(self, prompts: Tokens, target: Prefill, room: int) -> Any:
        return self.guesser.init(prompts, target, room + self._size)

    def update(self, state: Any, outcome: Outcome) -> Any:
        return self.guesser.update(state, outcome)

    def propose(self, state: Any, now: Round) -> tuple[Proposal, Any]:
        text = now.text._replace(ids=jnp.pad(now.text.ids, ((0, 0), (0, self._size))))
        first_guess, state = begin_guessing(self.guesser, state, now)
        guess, state = first_guess(state, text, now.budget > 0)
        slots = text.ids.shape[1] + self.guesser.spare_slots

        def growing(carry: tuple[Array, _Search, Any]) -> Array:
            return (self._frontier(carry[1], now)[0] > 0).any()

        def grow(carry: tuple[Array, _Search, Any]) -> tuple[Array, _Search, Any]:
            step, search, state = carry
            return step + 1, *self._grow(search, state, now, 1 + step * self.breadth, slots)

        first = (jnp.int32(0), self._plant(guess.logits, now), state)
        _, search, state = repeat(grow, first, self.depth - 1, growing, now.settings.fixed_length)
        return self._best(search, now), state

    def _plant(self, logits: Array, now: Round) -> _Search:
        batch = len(now.budget)
        zeros = jnp.zeros((batch, 1), jnp.int32)
        paths = jnp.zeros((batch, 1, self.depth), jnp.int32)
        tokens, chances = self._children(logits[:, None], paths, zeros, now)
        sees = jnp.broadcast_to(jnp.arange(self._size) == 0, (batch, 1, self._size))
        chances = jnp.where(now.budget[:, None, None] > 0, chances, 0)
        root = _Search(zeros - 1, zeros, sees, paths, tokens, chances)
        blank = _Search(zeros - 1, *map(jnp.zeros_like, root[1:]))
        return _Search(
            *(
                jnp.concatenate([own, jnp.repeat(rest, self._size - 1, 1)], 1)
                for own, rest in zip(root, blank, strict=True)
            )
        )

    def _frontier(self, search: _Search, now: Round) -> tuple[Array, Array]:
        """The chances and numbers of the candidates to read next; 0 where there is none."""
        chances, tokens = _flat(search.chances), _flat(search.tokens)
        read = (search.origins[:, :, None] == jnp.arange(chances.shape[1])).any(1)
        depths = jnp.repeat(search.depths, self.breadth, 1) + 1
        last = now.settings.ends(tokens)
        last |= depths >= now.budget[:, None]
        bar = lax.top_k(chances, min(self.gamma, chances.shape[1]))[0][:, -1:]
        best, chosen = lax.top_k(
            jnp.where(read | last | (chances <= bar), 0, chances), self.breadth
        )
        return jnp.where(best.sum(1, keepdims=True) >= self.min_chance, best, 0), chosen

    def _grow(
        self, search: _Search, state: Any, now: Round, first: Array, slots: int
    ) -> tuple[_Search, Any]:
        """Reads the frontier as the nodes from `first` on."""
        chances, chosen = self._frontier(search, now)
        parent = jax.vmap(lambda row, at: jax.tree.map(lambda x: x[at], row))(
            search, chosen // self.breadth
        )
        tokens = jnp.take_along_axis(_flat(search.tokens), chosen, 1)
        depths = parent.depths + 1
        sees = parent.sees | (jnp.arange(self._size) == first + jnp.arange(self.breadth)[:, None])
        newest = jnp.arange(self.depth) == parent.depths[..., None]
        paths = jnp.where(newest, tokens[..., None], parent.paths)

        def add(old: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(old, new, first, 1)

        start = now.text.lengths - 1
        root = Block.chain(tokens[:, :1], start, jnp.ones_like(start), slots)
        positions = start[:, None] + add(search.depths, depths)
        block = block_of_nodes(root, tokens, chances > 0, 0 * tokens, sees, positions, first)
        logits, state = self.guesser.branch(state, block)
        children, shares = self._children(logits, paths, depths, now)
        origins = jnp.where(chances > 0, chosen, -1)
        new = _Search(origins, depths, sees, paths, children, chances[..., None] * shares)
        return jax.tree.map(add, search, new), state

    def _children(
        self, logits: Array, paths: Array, depths: Array, now: Round
    ) -> tuple[Array, Array]:
        """The likeliest tokens after each node, and the chance that the target picks each."""
        sampler = now.settings.sampler

        def after(logits: Array, path: Array, depth: Array) -> tuple[Array, Array]:
            text = now.text.append(path, depth)
            logits = fit_vocabulary(logits, now.vocab_size)
            logits = now.settings.process_logits(logits, text, now.noise.generated + depth)

            def with_noise() -> Array:  # The very noise that the target will use at this place.
                keys = jax.vmap(lambda noise, at: noise.at_position(at))(now.noise, depth)
                noisy = jax.vmap(perturb)(keys, sampler.log_probs(logits))
                return jnp.where(sampler.greedy[..., None], logits, noisy)

            ranking = sampler.branch(with_noise, lambda: logits)
            shares = jnp.nan_to_num(jax.nn.softmax(SHARPNESS * ranking))
            tokens, best = top_tokens(DECAY * shares, self.breadth)
            return tokens, jnp.maximum(best, 0)

        return jax.vmap(after, 1, 1)(logits, paths, depths)

    def _best(self, search: _Search, now: Round) -> Proposal:
        """Ordered by chance, so every parent comes before its children."""
        spare = ((0, 0), (0, self.gamma))  # A shallow tree has fewer candidates than that.
        chances, chosen = lax.top_k(jnp.pad(_flat(search.chances), spare), self.gamma)
        tokens = jnp.take_along_axis(_flat(search.tokens), chosen, 1, mode="clip")
        origins = jnp.take_along_axis(search.origins, chosen // self.breadth, 1, mode="clip")
        is_parent = origins[:, :, None] == chosen[:, None, :]
        parents = jnp.where(is_parent.any(2) & (chances > 0), is_parent.argmax(2) + 1, 0)
        no_q = jnp.zeros((len(tokens), 0, now.vocab_size), jnp.float32)
        return Proposal(tokens, (chances > 0).sum(1), no_q, parents)


def _flat(candidates: Array) -> Array:
    return candidates.reshape(len(candidates), -1)
