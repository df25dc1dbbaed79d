"""How much to guess: nothing, a chain, a tree or, for beams, a forest, and of what size.

One row leaves the arithmetic units idle while the weights are read, so its guesses are nearly
free. In a full batch they are busy, and a rejected guess costs as much as a token.

Everything here is a pure function of the costs, the acceptance so far and the load. It is plain
Python. `records.py` has its types, and `shaping.py` builds the drafter for a `DraftShape`.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

from spec_jax.drafters import theory
from spec_jax.drafters.records import (
    GOOD_ALPHA,
    NO_DRAFT,
    Acceptance,
    Decision,
    DraftShape,
    Load,
    Reason,
    RoundCosts,
)
from spec_jax.hardware.costs import PassCost
from spec_jax.hardware.traits import Traits

LEAST_GAIN = 1.1  # The estimates are rough, so a draft is started only for this speed-up or more.
HIGHEST_MIN_CHANCE = 0.9  # A draft that is surer than this always goes on.
# The logits of each place in a block, padding or not, take as long as this many multiply-adds for
# each token of the vocabulary: to write them, and to choose greedily or by sampling.
GREEDY_WORK, SAMPLING_WORK = 600, 1500
# So the blocks of all rows together are held to this many tokens, unless γ would be below that.
BLOCK_TOKENS, SHORTEST_GAMMA = 16, 3
SCAN_LENGTHS = (1, 3, 7, 15)  # With static loops. Each is a program of its own.
WORTH_COMPILING = 1.05  # The least gain for which a batch changes its shape.

# With its root, each of these fills a power of two. A tree is compared with a chain at each depth.
TREE_SIZES, TREE_DEPTHS = (7, 15, 31, 63), (1, 3, 7, 15)
# A chain that stops by itself does better than its formula, so a tree must beat that by this much.
LEAST_TREE_GAIN = 1.25
OFFLOADED_TREE_SIZES = (128, 64, 32, 16)  # A smaller tree yields no more than a chain.
HIDDEN_SHARE = 0.8  # Fetching takes some of the processor too, so arithmetic cannot use all of it.
# A forest's yield was counted for a good draft, and it has a prefill and upkeep to pay for.
LEAST_FOREST_GAIN = 1.25


@dataclasses.dataclass(frozen=True)
class DraftPolicy:
    """Decides for one target and one drafter. `guess_source.policy_of` makes it.

    Attributes:
        traits: Those of the target's backend.
        given: The drafter's own shape, which is the most that a chain may have.
        costs: At this machine's rates. None if a model is the caller's own.
        gamma: The most steps of a chain's model, if the policy may choose them. Otherwise 0.
        alpha: The acceptance rate to assume at first.
        typical_costs: At typical rates, for the rows whose text depends on what is guessed. Their
            text is then the same on every machine.
        tree_depth: The most passes for a tree. 0 if no tree may take the chain's place.
        forest_depth: Likewise for a beam search's forest.
        data_shares: The devices that a batch is split over.
        bitwise_rows: In a batch of up to this many rows, the target's passes are whole blocks.
    """

    traits: Traits
    given: DraftShape = NO_DRAFT
    costs: RoundCosts | None = None
    gamma: int = 0
    alpha: float = GOOD_ALPHA
    typical_costs: RoundCosts | None = None
    tree_depth: int = 0
    forest_depth: int = 0
    data_shares: int = 1
    bitwise_rows: int = 0

    def choose(self, load: Load, seen: Acceptance) -> Decision:
        """What to guess in the next rounds, and why."""
        if not self.given.steps:
            return Decision(NO_DRAFT, Reason.NO_DRAFT, load)
        if load.searches:
            shape = self.usual_shape(load)
            failure = Reason.COSTLY_FOREST if self.forest_depth else Reason.NO_FOREST
            success = Reason.GIVEN if self.given.nodes else Reason.PROFITABLE
            return Decision(shape, success if shape.steps else failure, load)
        if not self.gamma or not load.deterministic:
            reason = Reason.REPRODUCIBLE if self.gamma else Reason.GIVEN
            return Decision(self.usual_shape(load), reason, load)
        alpha = seen.alpha(self.alpha)
        if (reason := self._profitability(load, alpha)) != Reason.PROFITABLE:
            return Decision(NO_DRAFT, reason, load, alpha)
        shape = self.usual_shape(load) if load.one_shape else self._best_shape(load, alpha)
        return Decision(shape, reason, load, alpha)

    def usual_shape(self, load: Load) -> DraftShape:
        """The shape for a batch that drafts, before any guesses have been counted."""
        if load.searches:
            return self.forest(load.beams, load.rows)
        if not self.gamma:
            return self.given
        if not load.deterministic:
            fixed = self.traits.static_loops
            return DraftShape(self.typical()._scan_length(1, self.alpha)) if fixed else self.given
        return self._best_shape(Load(load.rows, load.rows), self.alpha)

    def most_guesses(self, rows: int) -> int:
        """The most that any shape has in a batch of this size, whose cache must have room."""
        nodes = self._tree_sizes(rows) if self.gamma else []
        return max([self.given.guesses, *nodes])

    def typical(self) -> "DraftPolicy":
        """The same policy at typical rates, which is the same on every machine."""
        return dataclasses.replace(self, costs=self.typical_costs or self.costs)

    def tree(self, nodes: int, depth: int | None = None) -> DraftShape:
        """A tree of this size, with when to stop growing it.

        With static loops every pass is made, so it has `depth` passes, or by default as many as
        pay best. Otherwise it may have as many as it can use.
        """
        most, width = min(self.tree_depth, nodes), theory.tree_breadth(nodes)
        trees = [DraftShape(min(steps, most), nodes, width) for steps in TREE_DEPTHS]
        best = min(trees, key=lambda tree: self._seconds_per_token(tree, Load(), self.alpha))
        if self.traits.static_loops:
            return best._replace(steps=min(depth or best.steps, most))
        rate = 1 / self._seconds_per_token(best, Load(), self.alpha)
        return DraftShape(most, nodes, width, _break_even(self._costs.guess(width), rate))

    def forest(self, beams: int, rows: int) -> DraftShape:
        """The shape for a batch of `rows` searches, each with this many beams.

        A tree that the caller asked for gives its size. Otherwise it is what pays best.
        """
        rows //= self.data_shares
        if not self.forest_depth:
            return NO_DRAFT
        if self.given.nodes:
            return DraftShape.forest(self.given.nodes, beams, self.forest_depth)

        def gain(shape: DraftShape) -> float:
            seconds = self._costs.round(rows, beams - 1 + shape.nodes, shape.steps, shape.width)
            steps = theory.forest_steps_per_round(shape.nodes, shape.steps, beams)
            return steps * self._costs.target(rows * beams) / seconds

        sizes = (each * beams for each in theory.FOREST_STEPS)
        best = max((DraftShape.forest(size, beams, self.forest_depth) for size in sizes), key=gain)
        return best if gain(best) >= LEAST_FOREST_GAIN else NO_DRAFT

    def min_chance(self, running: int, rows: int = 1, copying: bool = False) -> float:
        """A chain goes on while the chance that all its guesses are accepted is above this.

        Args:
            running: The rows that are in use.
            rows: Those of the batch.
            copying: The next guess is copied from earlier text, and so takes no step of a model.
        """
        costs = dataclasses.replace(self._costs, guess=PassCost()) if copying else self._costs
        policy, count = dataclasses.replace(self, costs=costs), self._computed(running, rows)
        gamma = policy._best_gamma(count)
        seconds, tokens = costs.guess(count) / count, count * (gamma + 1)
        if self.traits.skips_padding:  # The slope of the target's cost, for one token.
            seconds += (costs.target(tokens + count) - costs.target(tokens - count)) / (2 * count)
        # If the guesses so far are all accepted, the next one yields `alpha` tokens.
        return _break_even(seconds, policy._rate(count, gamma, self.alpha) / self.alpha)

    def saving(self, load: Load, alpha: float, margin: float = LEAST_GAIN) -> float:
        """The seconds that the draft saves for each token. It is negative if drafting loses.

        Drafting is taken to be `margin` times slower than estimated.
        """
        rows, count = load.rows, self._computed(load.running, load.rows)
        widest = min(self._widest(rows), self.gamma)
        place = self._costs.logits * (SAMPLING_WORK if load.sampled else GREEDY_WORK)

        def seconds_per_token(gamma: int) -> float:
            places = rows * ((widest if gamma and self.traits.skips_padding else gamma) + 1)
            seconds = self._costs.round(count, gamma, gamma) + place * (places + rows * gamma)
            return seconds / (load.running * theory.tokens_per_round(alpha, gamma))

        drafting = min(map(seconds_per_token, range(1, widest + 1)))
        return seconds_per_token(0) - margin * drafting / max(self._best_tree(load, alpha)[0], 1)

    def round_seconds(self, shape: DraftShape, load: Load, guesses: float) -> float:
        """The time of a round in which each running row put `guesses` guesses to the target."""
        costs, count = self._costs, self._computed(load.running, load.rows)
        steps = shape.steps if self.traits.static_loops else min(shape.steps, guesses)
        guesses, width = guesses if self.traits.skips_padding else shape.guesses, shape.width or 1
        if load.rows > self.bitwise_rows or load.searches:
            return costs.round(count, guesses + load.beams - 1, steps, width)
        block = self.traits.widest_block
        further = math.ceil((guesses + 1) / block) - 1
        return costs.round(count, block - 1, steps, width) + further * costs.target(count * block)

    def _best_shape(self, load: Load, alpha: float) -> DraftShape:
        if offloaded := self._offloaded_tree_size(load.rows):
            return self.tree(offloaded)
        gain, tree = self._best_tree(load, alpha)
        # The kind that is in use is kept unless the other is clearly better.
        favour = WORTH_COMPILING if load.current.nodes else 1 / WORTH_COMPILING
        if gain * (favour if load.current.steps else 1) > 1:
            return self.tree(tree.nodes, tree.steps)
        if self.traits.static_loops:
            current = 0 if load.current.nodes else load.current.steps
            return DraftShape(self._scan_length(load.rows, alpha, current))
        return DraftShape(min(self._widest(load.rows), self.given.steps))

    def _best_tree(self, load: Load, alpha: float) -> tuple[float, DraftShape]:
        """The best tree, after its speed over the best chain's. That is divided by any margin."""
        trees = {
            DraftShape(min(steps, self.tree_depth, nodes), nodes, theory.tree_breadth(nodes))
            for nodes in self._tree_sizes(load.rows)
            for steps in TREE_DEPTHS
        }
        if not trees:
            return 0.0, NO_DRAFT

        def seconds(shape: DraftShape) -> float:
            return self._seconds_per_token(shape, load, alpha)

        def cost(tree: DraftShape) -> float:
            is_current = tree.nodes == load.current.nodes and (
                tree.steps == load.current.steps or not self.traits.static_loops
            )
            return seconds(tree) / (WORTH_COMPILING if is_current else 1)

        best, margin = min(sorted(trees), key=cost), 1.0
        lengths: Iterable[int] = (min(length, self.gamma) for length in SCAN_LENGTHS)
        if not self.traits.static_loops:
            lengths, margin = range(1, self.gamma + 1), LEAST_TREE_GAIN
        chain = min(seconds(DraftShape(length)) for length in lengths)
        return chain / seconds(best) / margin, best

    def _tree_sizes(self, rows: int) -> list[int]:
        """Those that could pay in a batch of this size."""
        if not self.tree_depth:
            return []
        if offloaded := self._offloaded_tree_size(rows):
            return [offloaded]
        target = self._costs.target
        most = 2 * target.fixed / target.per_token if target.per_token else math.inf
        if self.traits.on_host and not self.traits.static_loops:  # See `BLOCK_TOKENS`.
            most = min(most, BLOCK_TOKENS)
        return [nodes for nodes in TREE_SIZES if rows * (nodes + 1) <= most]

    def _offloaded_tree_size(self, rows: int) -> int:
        """While a pass waits for offloaded weights, it can score a whole tree. 0 if it cannot."""
        free = HIDDEN_SHARE * self._costs.target.free_tokens if self.tree_depth else 0
        return next((nodes for nodes in OFFLOADED_TREE_SIZES if rows * (nodes + 1) <= free), 0)

    def _seconds_per_token(self, shape: DraftShape, load: Load, alpha: float) -> float:
        """Of one row, on real text. It is for comparing a tree with a chain."""
        alpha = round(alpha, 2)  # A tree's tokens take some time to work out, and are remembered.
        tokens = theory.chain_tokens_per_round(alpha, shape.steps)
        if shape.nodes:
            tokens = _tree_tokens(alpha, shape.nodes, shape.steps)
        place = self._costs.logits * (SAMPLING_WORK if load.sampled else GREEDY_WORK)
        places = load.rows * (shape.guesses + 1 + shape.steps * (shape.width or 1))
        return (self.round_seconds(shape, load, shape.guesses) + place * places) / tokens

    def _profitability(self, load: Load, alpha: float) -> Reason:
        """Whether the draft saves more time on these answers than its prefill takes."""
        if not load.tokens_to_come:
            return Reason.NOTHING_TO_GUESS
        # A row that drafts by itself already guesses less when it misses, so it needs no margin.
        margin = 1 if load.current.steps and load.running == 1 else LEAST_GAIN
        if (saving := self.saving(load, alpha, margin)) > 0:
            prefill = self._costs.prefill(load.tokens_to_prefill) if load.tokens_to_prefill else 0
            repaid = saving * load.tokens_to_come > prefill
            return Reason.PROFITABLE if repaid else Reason.SHORT_ANSWERS
        alone = load._replace(rows=1, running=1)
        if self.saving(alone, alpha) > 0:
            return Reason.FULL_BATCH
        return Reason.LOW_ACCEPTANCE if self.saving(alone, self.alpha) > 0 else Reason.SLOW_DRAFT

    def _widest(self, rows: int) -> int:
        """The γ to compile for a batch whose chains stop by themselves."""
        if self.traits.skips_padding:
            tokens = max(BLOCK_TOKENS, self._costs.target.free_tokens)
            return max(tokens // rows - 1, SHORTEST_GAMMA)
        return self.gamma if rows == 1 else self._best_gamma(rows)

    def _scan_length(self, rows: int, alpha: float, current: int = 0) -> int:
        """The γ of a round whose every step is made. `current` stays unless it is clearly worse."""

        def merit(length: int) -> float:
            return (WORTH_COMPILING if length == current else 1) * self._rate(rows, length, alpha)

        return max((min(length, self.gamma) for length in SCAN_LENGTHS), key=merit)

    def _best_gamma(self, rows: int) -> int:
        return max(range(1, self.gamma + 1), key=lambda gamma: self._rate(rows, gamma, self.alpha))

    def _rate(self, rows: int, gamma: int, alpha: float) -> float:
        """The tokens a second that a chain gives, over all the rows."""
        return rows * theory.tokens_per_round(alpha, gamma) / self._costs.round(rows, gamma, gamma)

    def _computed(self, running: int, rows: int) -> int:
        """The rows that a pass has to compute."""
        return running if self.traits.skips_padding else rows

    @property
    def _costs(self) -> RoundCosts:
        assert self.costs is not None, "only a drafter with known costs is adapted"
        return self.costs


_tree_tokens = functools.cache(theory.tree_tokens_per_round)


def _break_even(seconds: float, tokens_per_second: float) -> float:
    """The stopping rule: a step pays if it yields more tokens than its time otherwise would."""
    return min(seconds * tokens_per_second, HIGHEST_MIN_CHANCE)
