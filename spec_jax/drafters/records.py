"""What the policy in `policy.py` goes by, and what it decides."""

import dataclasses
import enum
import math
from typing import NamedTuple

from spec_jax.hardware.costs import PassCost

GOOD_ALPHA = 0.8  # That of a good small model, which is assumed until guesses have been counted.
PRIOR_GUESSES = 32  # The assumed rate counts as this many guesses.
FADING = 0.997  # What a past guess weighs after each later token.
FOREST_DEPTH = 5  # Guesses further ahead seldom hold all the hypotheses of a step.


class DraftShape(NamedTuple):
    """What is guessed in a round. With the defaults, that is nothing."""

    steps: int = 0  # The most passes of the draft.
    nodes: int = 0  # The guesses in a tree or a forest. 0 is a chain.
    width: int = 0  # Those that each pass reads, in a tree or a forest.
    min_chance: float = 0.0  # A tree stops growing when a pass is expected to add fewer tokens.

    @property
    def guesses(self) -> int:
        """The most that are put to the target."""
        return self.nodes or self.steps

    def shares_state_with(self, other: "DraftShape") -> bool:
        """Whether a draft of either shape can carry on from the other's state, as chains can."""
        return self == other or (self.steps * other.steps > 0 and not self.nodes + other.nodes)

    @classmethod
    def forest(cls, nodes: int, beams: int, deepest: int = FOREST_DEPTH) -> "DraftShape":
        """A step takes about 1.25 guesses for each beam, chosen from twice as many as are kept."""
        steps = max(min(4 * nodes // (5 * beams), deepest, FOREST_DEPTH), 1)
        return cls(steps, nodes, min(2 * nodes // steps, nodes))


NO_DRAFT = DraftShape()


class Acceptance(NamedTuple):
    """A count of recent guesses, in which older ones have faded."""

    accepted: float = 0
    judged: float = 0  # Those, and the ones that the target corrected.

    def after(self, accepted: int, judged: int, tokens: int) -> "Acceptance":
        """It fades with every token, so that a draft which was turned off is tried again."""
        fading = FADING**tokens
        return Acceptance(self.accepted * fading + accepted, self.judged * fading + judged)

    def alpha(self, assumed: float) -> float:
        return (self.accepted + assumed * PRIOR_GUESSES) / (self.judged + PRIOR_GUESSES)


class Load(NamedTuple):
    """What a batch is about to decode. The defaults are one greedy row with a long answer."""

    rows: int = 1
    running: int = 1  # The rows that are in use.
    beams: int = 1
    sampled: bool = False  # Whether any row samples.
    deterministic: bool = True  # Whether every row has the same text whatever is guessed.
    tokens_to_come: float = math.inf  # Those that the answers are still expected to take.
    tokens_to_prefill: int = 0  # Those that the draft must prefill before it can guess.
    current: DraftShape = NO_DRAFT  # The batch's shape so far.
    one_shape: bool = False  # Its programs were compiled ahead, so it has `usual_shape` or none.
    one_beam: bool = False  # It is a beam search, though `beams` is 1. T5X's default is.

    @property
    def searches(self) -> bool:
        return self.beams > 1 or self.one_beam


class Reason(enum.Enum):
    """Why a shape was chosen. `summary.py` puts these into words."""

    PROFITABLE = enum.auto()
    GIVEN = enum.auto()  # The caller fixed γ or a tree, or brought a drafter.
    REPRODUCIBLE = enum.auto()  # Another shape would change what a seed gives.
    NO_DRAFT = enum.auto()
    SLOW_DRAFT = enum.auto()
    LOW_ACCEPTANCE = enum.auto()
    FULL_BATCH = enum.auto()
    SHORT_ANSWERS = enum.auto()
    NOTHING_TO_GUESS = enum.auto()
    NO_FOREST = enum.auto()  # The draft cannot guess for a beam search.
    COSTLY_FOREST = enum.auto()


class Decision(NamedTuple):
    shape: DraftShape
    reason: Reason
    load: Load
    alpha: float = GOOD_ALPHA  # The acceptance rate that it went by.


@dataclasses.dataclass(frozen=True)
class RoundCosts:
    """The seconds that the parts of a round take.

    Attributes:
        target: One pass of the target.
        guess: One step of the draft.
        proposal: Making any guesses at all, as a head's one pass does.
        prefill: The draft's prefill of the prompts.
        logits: One multiply-add with each token of the vocabulary.
        branching: What a tree adds to a step of the draft, to choose which guesses to follow.
    """

    target: PassCost
    guess: PassCost
    proposal: PassCost = dataclasses.field(default_factory=PassCost)
    prefill: PassCost = dataclasses.field(default_factory=PassCost)
    logits: float = 0.0
    branching: float = 0.0

    def round(self, rows: float, guesses: float, steps: float, width: int = 1) -> float:
        """With `guesses` for each row, from `steps` passes of the draft over `width` tokens."""
        step = self.guess(rows * width) + self.branching * (width > 1)
        drafting = self.proposal(rows) + steps * step if steps else 0.0
        return self.target(rows * (guesses + 1)) + drafting
