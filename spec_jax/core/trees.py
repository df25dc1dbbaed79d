"""The one layout for guesses that branch.

Guesses descend from roots, which are committed tokens. A beam search has a root for each live
hypothesis, and so a forest. Other decoding has one root, and so a tree, or most often a chain.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from spec_jax.core.protocols import Block, Model, Proposal, Scores, Verdict, write_rows


class Forest(NamedTuple):
    """Guesses at the hypotheses that the next steps will keep alive."""

    tokens: Int[Array, "batch size"]
    # What each follows: below `beams` a live hypothesis, and otherwise guess `parent - beams`,
    # which must be valid and come earlier.
    parents: Int[Array, "batch size"]
    valid: Bool[Array, "batch size"]


class Nodes(NamedTuple):
    """Roots and guesses, in the block's order: valid ones first, parents before children."""

    tokens: Int[Array, "*batch width"]
    parents: Int[Array, "*batch width"]  # A root is its own parent.
    valid: Bool[Array, "*batch width"]
    sees: Bool[Array, "*batch width width"]  # [i, j]: j is i, or one of its ancestors.
    depths: Int[Array, "*batch width"]

    @classmethod
    def of_parents(cls, tokens: Array, parents: Array, valid: Array) -> "Nodes":
        """Works out each node's ancestors and depth."""
        places = jnp.arange(parents.shape[-1])
        sees = (parents[..., None] == places) | (places[:, None] == places)
        for _ in range((len(places) - 1).bit_length()):  # Each squaring reaches twice as far up.
            sees = sees.astype(jnp.float32) @ sees.astype(jnp.float32) > 0
        return cls(tokens, parents, valid, sees, sees.sum(-1, dtype=jnp.int32) - 1)

    @classmethod
    def of_proposal(cls, proposal: Proposal, root: Array | int = 0) -> "Nodes":
        """The token `root`, which is the last committed one, and then the proposal's guesses."""
        *batch, gamma = proposal.tokens.shape
        first = jnp.broadcast_to(root, (*batch, 1)).astype(proposal.tokens.dtype)
        tokens, places = jnp.concatenate([first, proposal.tokens], -1), jnp.arange(gamma + 1)
        valid = places <= proposal.lengths[..., None]
        if proposal.parents is not None:
            parents = jnp.pad(proposal.parents, [(0, 0)] * len(batch) + [(1, 0)])
            return cls.of_parents(tokens, parents, valid)
        depths = jnp.broadcast_to(places, tokens.shape)
        sees = depths[..., None] >= places
        return cls(tokens, jnp.maximum(depths - 1, 0), valid, sees, depths)

    @classmethod
    def of_roots(cls, roots: Block) -> "Nodes":
        """Roots with no guesses."""
        parents = jnp.broadcast_to(jnp.arange(roots.tokens.shape[1]), roots.tokens.shape)
        sees = parents[:, :, None] == parents[:, None, :]
        return cls(roots.tokens, parents, roots.valid, sees, jnp.zeros_like(parents))

    @classmethod
    def of_forest(cls, roots: Block, forest: Forest) -> "Nodes":
        """The live hypotheses of a beam search, and then the guesses that follow them."""
        own = cls.of_roots(roots)[:3]
        tokens, parents, valid = (
            jnp.concatenate(pair, 1) for pair in zip(own, forest, strict=True)
        )
        order, places = _set_first(valid)
        parents = gather(places, gather(parents, order))
        return cls.of_parents(gather(tokens, order), parents, gather(valid, order))

    @property
    def paths(self) -> Int[Array, "*batch width width"]:
        """[i, d] is the ancestor of node i at depth d, or 0 below i's own depth."""
        at_depth = self.depths[..., None, :] == jnp.arange(self.depths.shape[-1])[:, None]
        return jnp.argmax(self.sees[..., :, None, :] & at_depth[..., None, :, :], -1)

    def block(self, roots: Block) -> Block:
        """The block that scores all the nodes, given the block of the roots alone."""
        # A node's first ancestor is its root, and live roots have kept their places.
        root = jnp.argmax(self.sees, -1).clip(max=roots.tokens.shape[1] - 1)
        positions = roots.positions[:, :1] + self.depths
        return block_of_nodes(roots, self.tokens, self.valid, root, self.sees, positions)

    def find(self, parents: Array, tokens: Array) -> Array:
        """The place of the guess with each parent and token, or -1 if there is none."""
        same = (self.parents[:, None] == parents[..., None]) & (
            self.tokens[:, None] == tokens[..., None]
        )
        same &= (self.valid & (self.depths > 0))[:, None]
        return jnp.where(same.any(-1), jnp.argmax(same, -1), -1).astype(jnp.int32)

    def ancestors(self, block: Block, ends: Array, wanted: Array) -> tuple[Array, Block, Array]:
        """Packs the `wanted` of the nodes `ends` [batch, beams], and their ancestors, at the front.

        Returns:
            The path for `Model.keep_path`, the block as it then lies, and the new places of `ends`.
        """
        keep = (gather(self.sees, ends) & wanted[..., None]).any(1)
        path, places = _set_first(keep)
        sees = gather(gather(self.sees, path).swapaxes(1, 2), path).swapaxes(1, 2)
        tokens, valid, positions = (
            gather(each, path) for each in (self.tokens, keep, block.positions)
        )
        return (
            path,
            block_of_nodes(block, tokens, valid, path, sees, positions),
            gather(places, ends),
        )


def block_of_nodes(
    roots: Block,
    tokens: Int[Array, "batch width"],
    valid: Bool[Array, "batch width"],
    root: Int[Array, "batch width"],
    sees: Bool[Array, "batch width nodes"],
    positions: Int[Array, "batch nodes"],
    offset: Array | int = 0,
) -> Block:
    """A block of some of the nodes, all of which lie in the slots from `roots.start` on.

    Args:
        roots: The block whose tokens they descend from.
        tokens: Those of the nodes in this block.
        valid: Which of them are in use.
        root: The token of `roots` whose earlier slots each node sees.
        sees: The nodes that each sees.
        positions: Those of all the nodes, in this block or not.
        offset: The index of this block's first node among them all.
    """
    mask = write_rows(gather(roots.mask, root), sees, roots.start, axis=2)
    slot_positions = write_rows(roots.slot_positions, positions, roots.start)
    return Block(tokens, roots.start + offset, slot_positions, mask & valid[..., None], valid)


def straighten(target: Model, scores: Scores, start: Array, verdict: Verdict) -> Scores:
    """The scores and the cache as they would be had the accepted path been a chain."""
    if (path := verdict.path) is None:
        return scores
    logits, *hidden = (gather(each, path) for each in (scores.logits, *scores.hidden))
    return Scores(logits, target.keep_path(scores.cache, start, path), tuple(hidden))


def judged_chain(proposal: Proposal, verdict: Verdict) -> Proposal:
    """The accepted guesses and, if any guess that followed them was rejected, the first such."""
    if proposal.parents is None or verdict.path is None:
        return proposal
    places, accepted = jnp.arange(proposal.tokens.shape[1]), verdict.accepted[:, None]
    follows = (places < proposal.lengths[:, None]) & (
        proposal.parents == gather(verdict.path, accepted)
    )
    path = jnp.where(places == accepted, follows.argmax(1, keepdims=True), verdict.path[:, 1:] - 1)
    return Proposal(gather(proposal.tokens, path), verdict.accepted + follows.any(1), proposal.q)


def count_alternatives(proposal: Proposal, verdict: Verdict, kept: Array) -> Array | int:
    """How many of each row's first `kept` tokens are accepted guesses with an earlier sibling.

    A tree lists siblings in the order of their chances, so these were not the draft's first choice.
    """
    if proposal.parents is None or verdict.path is None:
        return 0
    places = jnp.arange(proposal.parents.shape[1])
    are_siblings = proposal.parents[:, :, None] == proposal.parents[:, None, :]
    is_alternative = (are_siblings & (places[:, None] > places)).any(2)
    on_path = places < jnp.minimum(verdict.accepted, kept)[:, None]
    return (gather(is_alternative, verdict.path[:, 1:] - 1) & on_path).sum(1, dtype=jnp.int32)


def gather(values: Array, places: Int[Array, "batch count"]) -> Array:
    """values[b, places[b]] for each row b."""
    return jax.vmap(lambda row, at: row[at])(values, places)


def _set_first(flags: Bool[Array, "batch width"]) -> tuple[Array, Array]:
    """The stable order that puts the set flags first, and each one's new place."""
    order = jnp.argsort(~flags, axis=1, stable=True)
    return order, jnp.argsort(order, axis=1)
