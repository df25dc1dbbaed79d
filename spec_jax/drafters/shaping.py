"""Builds the drafter that a `DraftShape` stands for, from the one that was loaded."""

from typing import Any

from spec_jax.core.loop import NoDraft
from spec_jax.core.protocols import Drafter
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.forest import BeamDrafter
from spec_jax.drafters.forest_guessers import HeadForestGuesser, ModelForestGuesser
from spec_jax.drafters.head import HeadGuesser
from spec_jax.drafters.records import DraftShape
from spec_jax.drafters.tree import READ_WIDTH, ModelTreeGuesser, Tree


def guesser_of(drafter: Drafter) -> Any:
    """What makes its first guesses. None for a kind of drafter that the caller wrote."""
    if isinstance(drafter, ChainWithLookup):
        return drafter.chain.guesser
    return drafter.guesser if isinstance(drafter, Chain | Tree) else None


def with_shape(drafter: Drafter, shape: DraftShape, static_loops: bool) -> Drafter:
    """A shorter chain can carry on from the drafter's state. A tree has a state of its own.

    `static_loops` is the target's trait.
    """
    if not shape.steps:
        return NoDraft()
    if not isinstance(drafter, Chain | ChainWithLookup):
        return drafter
    if not shape.nodes:
        return drafter.shortened(shape.steps)
    guesser = guesser_of(drafter)
    if not isinstance(guesser, HeadGuesser):
        # With static loops, one pass must read the whole of the path that was accepted.
        guesser = ModelTreeGuesser(guesser.model, shape.steps + 1 if static_loops else READ_WIDTH)
    return Tree(guesser, shape.nodes, shape.steps, shape.min_chance)


def forest_with_shape(drafter: Drafter, shape: DraftShape) -> BeamDrafter | None:
    """The drafter's source of guesses, made to grow a beam search's forests."""
    if not shape.steps:
        return None
    guesser, sizes = guesser_of(drafter), (shape.nodes, shape.width, shape.steps)
    if isinstance(guesser, HeadGuesser):
        return BeamDrafter(HeadForestGuesser(guesser.head), *sizes)
    return BeamDrafter(ModelForestGuesser(guesser), *sizes)
