"""The form that an engine's parts take in a batch of some shape."""

from typing import Any, NamedTuple

from spec_jax.core.beam_rules import TransformersRules
from spec_jax.core.beams import BeamParts
from spec_jax.core.bitwise import SPARE_SLOTS
from spec_jax.core.loop import Parts
from spec_jax.drafters.policy import DraftShape, Load
from spec_jax.drafters.shaping import forest_with_shape, with_shape
from spec_jax.hardware.choice import backend_of
from spec_jax.models.linen import LinenModel
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.shapes import Shape


class PartsVariant(NamedTuple):
    """With the sizes of its arrays, this fixes the form of a batch's state."""

    draft: DraftShape  # For a chain, the longest. Shorter ones share its state.
    beams: int = 1
    block_width: int | None = None  # See `core.bitwise`.

    @classmethod
    def of(cls, engine: Engine, shape: Shape) -> "PartsVariant":
        beams = shape.beams.beams if shape.beams else 1
        draft = engine.policy.usual_shape(Load(shape.rows, shape.rows, beams))
        if shape.beams:
            return cls(draft, beams)
        width = engine.traits.widest_block if is_bitwise(engine, shape.rows) else None
        return cls(draft if draft.nodes else engine.policy.given, block_width=width)

    def apply(self, parts: Parts) -> Any:
        """`Parts` or, for beams, `BeamParts` whose rules give only the number of beams."""
        target, drafter, verifier = parts
        if self.beams > 1:
            forest = forest_with_shape(drafter, self.draft)
            return BeamParts(target, TransformersRules(self.beams), forest)
        if self.block_width and isinstance(target, LinenModel):
            target = target.replace(block_width=self.block_width)
        static_loops = backend_of(target).traits.static_loops
        return Parts(target, with_shape(drafter, self.draft, static_loops), verifier)


def parts_for(engine: Engine, shape: Shape) -> Any:
    """The `Parts` or `BeamParts` that a batch of this shape runs."""
    return PartsVariant.of(engine, shape).apply(engine.parts)


def is_bitwise(engine: Engine, rows: int) -> bool:
    """Whether a batch of this many rows runs the target on blocks of one width."""
    given, usual = engine.policy.given, engine.policy.usual_shape(Load(rows, rows))
    if not isinstance(engine.parts.target, LinenModel):
        return False
    if usual.nodes and engine.traits.batch_invariant:  # It gives the same bits in one pass.
        return False
    if engine.bitwise != "auto":
        return bool(engine.bitwise)
    if usual.nodes and engine.fetches_weights:  # Each block of the tree would fetch them again.
        return False
    fits = max(given.guesses, usual.guesses) < SPARE_SLOTS
    return rows <= engine.data_shares * engine.traits.bitwise_rows and fits
