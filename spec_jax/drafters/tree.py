"""A tree of the likeliest continuations under a draft (SpecExec, arXiv 2406.02532).

The coupled rule takes only what the target itself chose, so no way of growing it can bias output.
"""

import functools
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
from spec_jax.core.trees import block_of_nodes, gather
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

    def unread(
        self, state: ModelState, text: Tokens, wanted: Bool[Array, " batch"], breadth: int
    ) -> tuple[Block, ModelState]:
        """The block that `guess_once` would read, and the state that counts it as read.

        The block is at least `breadth` wide, so that `_either` can put a frontier in its place.
        """
        width = max(self.read_width, breadth)
        count = jnp.minimum(jnp.where(wanted, text.lengths - state.cached, 0), width)
        block = self._block(text, state.cached, count, width)
        return block, state._replace(cached=state.cached + count)

    def update(self, state: ModelState, outcome: Outcome) -> ModelState:
        return state._replace(cached=jnp.minimum(state.cached, outcome.start + 1))


class _Search(NamedTuple):
    """The nodes that the draft has read, the root first, and then the frontier that it reads next.

    A node that has been read has `breadth` candidates, so candidate i follows node i // breadth.
    """

    # The candidate that each node was, then the one that its parent was, and so on. The rest is -1.
    lineages: Int[Array, "batch nodes depth"]
    tokens: Int[Array, "batch candidates"]
    chances: Float[Array, "batch candidates"]  # That the path to each is accepted.
    passes: Int[Array, ""]  # Those that the draft has made.


class Tree(struct.PyTreeNode):
    """Proposes `gamma` tokens, found in at most `depth` passes of the draft.

    Each pass reads the likeliest unread candidates. Growing stops when those could not make the
    tree, or their chances add up to less than `min_chance`, unless the round has a fixed length.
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
        guesser, fixed_length, wanted = self.guesser, now.settings.fixed_length, now.budget > 0
        slots = text.ids.shape[1] + guesser.spare_slots
        search, unread = self._plant(len(wanted)), None
        if fixed_length and isinstance(guesser, ModelTreeGuesser):
            # One pass reads all the new text. As the loop's first turn, it is not compiled twice.
            unread, state = guesser.unread(state, text, wanted, self.breadth)
        else:
            first_guess, state = begin_guessing(guesser, state, now)
            guess, state = first_guess(state, text, wanted)
            search = self._extend(search, guess.logits[:, None], now)

        def grow(carry: tuple[_Search, Any]) -> tuple[_Search, Any]:
            search, state = carry
            block = self._block(search, now, slots)
            if unread is None:
                logits, state = guesser.branch(state, block)
            else:
                is_first = search.passes == 0
                logits, state = guesser.branch(state, _either(is_first, unread, block))
                root = (text.lengths - 1 - unread.start).clip(0, logits.shape[1] - 1)[:, None]
                logits = gather(logits, jnp.where(is_first, root, jnp.arange(self.breadth)))
            return self._extend(search, logits, now), state

        def growing(carry: tuple[_Search, Any]) -> Array:
            return (self._frontier(carry[0], now)[1] > 0).any()

        passes = self.depth - (unread is None)
        search, state = repeat(grow, (search, state), passes, growing, fixed_length)
        return self._best(search, now), state

    def _plant(self, batch: int) -> _Search:
        return _Search(
            lineages=jnp.full((batch, self._size, self.depth), -1, jnp.int32),
            tokens=jnp.zeros((batch, self._size * self.breadth), jnp.int32),
            chances=jnp.zeros((batch, self._size * self.breadth), jnp.float32),
            passes=jnp.int32(0),
        )

    def _first_node(self, passes: Array) -> Array:
        """Of the frontier after this many passes. The first frontier is the root alone."""
        return jnp.maximum(1 + (passes - 1) * self.breadth, 0)

    def _frontier(self, search: _Search, now: Round) -> tuple[Array, Array]:
        """The lineages and the chances of the nodes to read next. A chance of 0 is no node."""
        first = self._first_node(search.passes)
        lineages = lax.dynamic_slice_in_dim(search.lineages, first, self.breadth, 1)
        is_root = (first + jnp.arange(self.breadth) == 0) & (now.budget[:, None] > 0)
        origins = lineages[..., 0]
        return lineages, jnp.where(origins >= 0, gather(search.chances, origins), is_root)

    def _block(self, search: _Search, now: Round, slots: int) -> Block:
        """The frontier, for the draft to read."""
        (lineages, chances), first = self._frontier(search, now), self._first_node(search.passes)
        tokens, nodes = gather(search.tokens, lineages[..., 0]), jnp.arange(self._size)
        ancestors = lineages // self.breadth  # A -1 stays, and matches no node.
        sees = (ancestors[..., None] == nodes).any(2)
        sees |= nodes == first + jnp.arange(self.breadth)[:, None]
        start = now.text.lengths - 1
        root = Block.chain(tokens[:, :1], start, jnp.ones_like(start), slots)
        positions = start[:, None] + _depths(search.lineages)
        return block_of_nodes(root, tokens, chances > 0, 0 * tokens, sees, positions, first)

    def _extend(self, search: _Search, logits: Array, now: Round) -> _Search:
        """Adds the candidates after the frontier, whose logits these are, and chooses the next."""
        write = functools.partial(lax.dynamic_update_slice_in_dim, axis=1)
        lineages, chances = (each[:, : logits.shape[1]] for each in self._frontier(search, now))
        depths = _depths(lineages)
        from_the_root = (depths[..., None] - 1 - jnp.arange(self.depth)).clip(0)
        paths = gather(search.tokens, jnp.take_along_axis(lineages, from_the_root, 2))
        children, shares = self._children(logits, paths, depths, now)
        place = self._first_node(search.passes) * self.breadth
        search = search._replace(
            tokens=write(search.tokens, _flat(children), place),
            chances=write(search.chances, _flat(chances[..., None] * shares), place),
            passes=search.passes + 1,
        )
        best, chosen = self._choose(search, now)
        earlier = gather(search.lineages, chosen // self.breadth)[..., :-1]
        frontier = jnp.concatenate([jnp.where(best > 0, chosen, -1)[..., None], earlier], 2)
        first = self._first_node(search.passes)
        return search._replace(lineages=write(search.lineages, frontier, first))

    def _choose(self, search: _Search, now: Round) -> tuple[Array, Array]:
        """The chances and numbers of the candidates to read next; 0 where there is none."""
        chances = search.chances
        read = (search.lineages[:, :, :1] == jnp.arange(chances.shape[1])).any(1)
        depths = jnp.repeat(_depths(search.lineages), self.breadth, 1) + 1
        last = now.settings.ends(search.tokens) | (depths >= now.budget[:, None])
        best, chosen = lax.top_k(jnp.where(read | last, 0, chances), self.breadth)
        if now.settings.fixed_length:  # The pass is paid for, whatever it reads.
            return best, chosen
        bar = lax.top_k(chances, min(self.gamma, chances.shape[1]))[0][:, -1:]
        best = jnp.where(best > bar, best, 0)
        return jnp.where(best.sum(1, keepdims=True) >= self.min_chance, best, 0), chosen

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
            tokens, best = top_tokens(ranking, self.breadth, ordered_ties=False)
            total = jnp.exp(SHARPNESS * (ranking - best[:, :1])).sum(1, keepdims=True)
            return tokens, jnp.nan_to_num(DECAY * jnp.exp(SHARPNESS * (best - best[:, :1])) / total)

        return jax.vmap(after, 1, 1)(logits, paths, depths)

    def _best(self, search: _Search, now: Round) -> Proposal:
        """Ordered by chance, so every parent comes before its children."""
        missing = max(self.gamma - search.chances.shape[1], 0)  # A shallow tree has few candidates.
        chances, chosen = lax.top_k(jnp.pad(search.chances, ((0, 0), (0, missing))), self.gamma)
        tokens = jnp.take_along_axis(search.tokens, chosen, 1, mode="clip")
        origins = jnp.take_along_axis(search.lineages[..., 0], chosen // self.breadth, 1, "clip")
        is_parent = (origins[:, :, None] == chosen[:, None, :]) & (chances[..., None] > 0)
        parents = jnp.where(is_parent, jnp.arange(1, self.gamma + 1), 0).max(2)
        no_q = jnp.zeros((len(tokens), 0, now.vocab_size), jnp.float32)
        return Proposal(tokens, (chances > 0).sum(1), no_q, parents)


def _depths(lineages: Array) -> Array:
    return (lineages >= 0).sum(-1, jnp.int32)


def _flat(candidates: Array) -> Array:
    return candidates.reshape(len(candidates), -1)


def _either(is_first: Array, unread: Block, frontier: Block) -> Block:
    """The block of text for the first pass, and for a later one the frontier, padded to match."""
    breadth, width = frontier.tokens.shape[1], unread.tokens.shape[1]

    def widen(array: Array) -> Array:
        return jnp.pad(array, [(0, 0), (0, width - breadth), (0, 0)][: array.ndim])

    wide = frontier._replace(
        tokens=widen(frontier.tokens), mask=widen(frontier.mask), valid=widen(frontier.valid)
    )
    block: Block = jax.tree.map(functools.partial(jnp.where, is_first), unread, wide)
    return block._replace(valid=block.mask[..., 0])  # The same flags, with no kernel of their own.
