"""The form that an engine's parts take in a batch of some shape."""

from typing import Any, NamedTuple

from spec_jax.core.beam_rules import TransformersRules
from spec_jax.core.beams import BeamParts
from spec_jax.core.bitwise import SPARE_SLOTS
from spec_jax.core.loop import Parts
from spec_jax.drafters.records import NO_DRAFT, DraftShape, Load
from spec_jax.drafters.shaping import forest_with_shape, with_shape
from spec_jax.hardware.choice import backend_of
from spec_jax.models.linen import LinenModel
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.shapes import Shape


class PartsVariant(NamedTuple):
    """With the sizes of its arrays, this fixes the form of a batch's state."""

    draft: DraftShape  # For a chain, the longest. Shorter ones share its state.
    most_guesses: int  # Of any shape that the draft may take later.
    beams: int = 1
    block_width: int | None = None  # See `core.bitwise`.
    searches: bool = False  # Whether it is a beam search. T5X's may have a single beam.

    @classmethod
    def of(cls, engine: Engine, shape: Shape, draft: DraftShape = NO_DRAFT) -> "PartsVariant":
        """For a batch whose draft has this shape or, if it has none just now, its usual one."""
        policy = engine.policy
        draft = draft if draft.steps else policy.usual_shape(full_load(shape))
        if shape.beams:
            return cls(draft, draft.guesses, shape.beams.beams, searches=True)
        width = engine.traits.widest_block if is_bitwise(engine, shape.rows) else None
        most = policy.most_guesses(shape.rows)
        return cls(draft if draft.nodes else policy.given, most, block_width=width)

    def apply(self, parts: Parts) -> Any:
        """`Parts` or, for beams, `BeamParts` whose rules give only the number of beams."""
        target, drafter, verifier = parts
        if self.searches:
            forest = forest_with_shape(drafter, self.draft)
            return BeamParts(target, TransformersRules(self.beams), forest)
        if self.block_width and isinstance(target, LinenModel):
            target = target.replace(block_width=self.block_width)
        static_loops = backend_of(target).traits.static_loops
        return Parts(target, with_shape(drafter, self.draft, static_loops), verifier)


def full_load(shape: Shape) -> Load:
    """That of a batch with every row in use."""
    beams = shape.beams.beams if shape.beams else 0
    return Load(shape.rows, shape.rows, max(beams, 1), one_beam=beams == 1)


def parts_for(engine: Engine, shape: Shape) -> Any:
    """The `Parts` or `BeamParts` that a batch of this shape runs."""
    return PartsVariant.of(engine, shape).apply(engine.parts)


def is_bitwise(engine: Engine, rows: int) -> bool:
    """Whether a batch of this many rows runs the target on blocks of one width."""
    fits = engine.policy.most_guesses(rows) < SPARE_SLOTS or engine.bitwise != "auto"
    return (
        isinstance(engine.parts.target, LinenModel) and rows <= engine.policy.bitwise_rows and fits
    )
