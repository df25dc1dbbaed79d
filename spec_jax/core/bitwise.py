"""The same bits from the target, whatever the draft.

XLA chooses kernels, and the order of their sums, by shape. So a token scored alone and the same
token in a block of eight round differently, and a near tie can fall either way. A target that sets
`block_width` is only ever run on blocks of that width and on a cache of one size.

In a tree, a token's ancestors lie in other slots than plain decoding would give them, and a sum
over slots would meet them in another order. So attention adds up each token's most recent ancestors
by their distance from it, wherever they lie. The earlier ones are committed text, which is in the
same slots whatever is guessed. Plain decoding and chains do the same.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from spec_jax.core import optional
from spec_jax.core.protocols import Block, Model, Proposal, Scores
from spec_jax.core.trees import Nodes
from spec_jax.errors import InputError

# What follows the output in the cache, whatever γ is: room for the longest chain that `load` makes,
# in whole blocks.
SPARE_SLOTS = 80
LEAST_SPARE_SLOTS = 16  # So that guesses which need no draft can join any batch.
RECENT = 16  # The length of `Block.recent`, and so the greatest depth of a tree's accepted guess.


def spare_slots(target: Model, gamma: int) -> int:
    """The slots past the output's end that a full row's block is written to."""
    if (width := optional.block_width(target)) is None:
        return max(gamma + 1, LEAST_SPARE_SLOTS)
    if gamma >= (most := SPARE_SLOTS // width * width):
        raise InputError(
            f"with bitwise, gamma and tree must be below {most}; lower them, or turn bitwise off"
        )
    return SPARE_SLOTS


def score(target: Model, cache: Any, block: Block) -> Scores:
    """`target.score`, in as many passes of the target's own width as the block needs."""
    if (width := optional.block_width(target)) is None:
        return target.score(cache, block)

    def one_pass(cache: Any, part: tuple[Array, ...]) -> tuple[Any, Any]:
        offset, tokens, mask, valid = part
        own = Block(tokens, block.start + offset, block.slot_positions, mask, valid)
        own = own._replace(recent=_recent_slots(own))
        logits, cache, hidden = _in_isolation(target.score, cache, own)
        return cache, (logits, hidden)

    size = block.tokens.shape[1]
    parts = (_split(each, width) for each in (block.tokens, block.mask, block.valid))
    cache, results = lax.scan(one_pass, cache, (jnp.arange(0, size, width), *parts))
    logits, hidden = jax.tree.map(lambda each: _join(each, size), results)
    return Scores(logits, cache, hidden)


def without_deep_guesses(target: Model, proposal: Proposal) -> Proposal:
    """For the verifier: the guesses of a tree that `Block.recent` cannot cover match no token."""
    is_shallow = proposal.parents is None or proposal.tokens.shape[1] <= RECENT
    if is_shallow or optional.block_width(target) is None:
        return proposal
    depths = Nodes.of_proposal(proposal).depths[:, 1:]
    return proposal._replace(tokens=jnp.where(depths > RECENT, -1, proposal.tokens))


def in_blocks(function: Callable[[Array], Array], values: Array, width: int | None) -> Array:
    """Applies a function of [batch, tokens, ...] to `width` tokens at a time, or else to all."""
    if width is None:
        return function(values)
    results = lax.map(lambda part: _in_isolation(function, part), _split(values, width))
    return _join(results, values.shape[1])


def one_at_a_time(function: Callable[[Array], Array], values: Array, wanted: Array) -> Array:
    """Applies a function of [vocab] to the `wanted` tokens of [batch, tokens, vocab], in a loop.

    The order of its sums then depends on neither of the first two sizes. Other tokens get 0.
    """
    rows, places = values.reshape(-1, values.shape[2]), jnp.flatnonzero(wanted, size=wanted.size)

    def apply(index: Array, results: Array) -> Array:
        return results.at[places[index]].set(_in_isolation(function, rows[places[index]]))

    results: Array = lax.fori_loop(0, wanted.sum(), apply, jnp.zeros(len(rows), values.dtype))
    return results.reshape(wanted.shape)


def _recent_slots(block: Block) -> Array:
    wanted = block.positions[..., None] - jnp.arange(RECENT)
    holds = block.mask[:, :, None] & (block.slot_positions[:, None, None] == wanted[..., None])
    slots = holds.shape[-1]
    return jnp.where(holds, jnp.arange(slots), slots - 1).min(-1)


def _in_isolation(function: Callable[..., Any], *arguments: Any) -> Any:
    """Hides from the compiler which rows are padding, or it would narrow the block again."""
    return lax.optimization_barrier(function(*lax.optimization_barrier(arguments)))


def _split(values: Array, width: int) -> Array:
    """From [batch, tokens, ...] to [passes, batch, width, ...], padded with zeros."""
    batch, size, *rest = values.shape
    padded = jnp.pad(values, [(0, 0), (0, -size % width), *[(0, 0)] * len(rest)])
    return padded.reshape(batch, -1, width, *rest).swapaxes(0, 1)


def _join(parts: Array, size: int) -> Array:
    passes, batch, width, *rest = parts.shape
    return parts.swapaxes(0, 1).reshape(batch, passes * width, *rest)[:, :size]
