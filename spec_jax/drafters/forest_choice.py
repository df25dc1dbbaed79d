"""Which forest to draft for a beam search, if any."""

from typing import Any, NamedTuple

from spec_jax.core.protocols import Drafter, Model
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.forest import BeamDrafter, ForestGuesser
from spec_jax.drafters.forest_guessers import HeadForestGuesser, ModelForestGuesser
from spec_jax.drafters.head import HeadGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.tree import Tree
from spec_jax.hardware.costs import PassCost, backend_of
from spec_jax.hardware.rates import Rates
from spec_jax.models.sizes import step_cost

DEPTH = 5  # Guesses further ahead seldom hold all the hypotheses of a step.
# The steps that a pass yields, by the guesses for each beam. Counted with 4 beams, t5-large and
# t5-small, on news sentences into German.
STEPS = {2: 1.8, 4: 2.65, 8: 3.3, 16: 3.9}
COUNTED_BEAMS = 4
USUAL_GUESSES = 8  # For each beam, where a size must be assumed.
LEAST_GAIN = 1.25  # Those rates are a good pair's, and a forest has a prefill and upkeep to cover.


class ForestShape(NamedTuple):
    """As `BeamDrafter` has them."""

    size: int
    width: int
    depth: int

    @classmethod
    def of_size(cls, size: int, beams: int, deepest: int = DEPTH) -> "ForestShape":
        """A step takes about 1.25 guesses for each beam, chosen from twice as many as are kept."""
        depth = max(min(4 * size // (5 * beams), deepest, DEPTH), 1)
        return cls(size, min(2 * size // depth, size), depth)

    def steps_per_pass(self, beams: int) -> float:
        """An estimate from `STEPS`, as if each beam were missed independently of the others."""
        steps = max((n for each, n in STEPS.items() if each * beams <= self.size), default=1.0)
        covered = (1 - 1 / steps) ** (beams / COUNTED_BEAMS)
        return float(min(1 / (1 - covered), 1 + self.depth))


def forest_drafter(
    target: Model, drafter: Drafter, beams: int, rows: int, rates: Rates
) -> BeamDrafter | None:
    """The drafter's source of guesses, made to grow forests.

    A `Tree` gives its size. Otherwise the size is what pays best for this many rows, which may be
    none. A source that cannot branch, such as lookup, sits out.
    """
    source: Any = drafter.chain if isinstance(drafter, ChainWithLookup) else drafter
    if not isinstance(source, Chain | Tree) or not hasattr(target, "keep_path"):
        return None
    guesser: ForestGuesser
    deepest = source.depth if isinstance(source, Tree) else source.gamma
    if isinstance(source.guesser, HeadGuesser):
        guesser = HeadForestGuesser(source.guesser.head)
        deepest = min(deepest, source.guesser.head.config.block)
    elif isinstance(source.guesser, ModelGuesser):
        guesser = ModelForestGuesser(source.guesser)
    else:
        return None
    if isinstance(source, Tree):
        return BeamDrafter(guesser, *ForestShape.of_size(source.gamma, beams, deepest))
    # A head guesses too poorly for the rates above, and a caller's own model has no known cost.
    models: list[Any] = [target, getattr(source.guesser, "model", None)]
    if not all(map(backend_of, models)):
        return None
    target_cost, draft_cost = (step_cost(model, rates) for model in models)
    shape = paying_shape(target_cost, draft_cost, beams, rows, deepest)
    return BeamDrafter(guesser, *shape) if shape else None


def paying_shape(
    target: PassCost, draft: PassCost, beams: int, rows: int, deepest: int = DEPTH
) -> ForestShape | None:
    def gain(shape: ForestShape) -> float:
        cost = target(rows * (beams + shape.size)) + shape.depth * draft(rows * shape.width)
        return shape.steps_per_pass(beams) * target(rows * beams) / cost

    best = max((ForestShape.of_size(each * beams, beams, deepest) for each in STEPS), key=gain)
    return best if gain(best) >= LEAST_GAIN else None
