"""Puts a drafter together for a target, with what its guesses cost on this machine."""

import dataclasses
import functools
import math
from typing import Any, cast

import jax
from flax import struct

from spec_jax.core.drafting import Guesser
from spec_jax.core.protocols import Drafter
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.guess_costs import GuessCosts
from spec_jax.drafters.head import HeadGuesser
from spec_jax.drafters.lookup import LookupGuesser
from spec_jax.drafters.model import READ_WIDTH, ModelGuesser
from spec_jax.drafters.ngram import NgramGuesser
from spec_jax.drafters.self_draft import AGREEMENT, SelfGuesser
from spec_jax.drafters.tree import READ_WIDTH as TREE_READ_WIDTH
from spec_jax.drafters.tree import ModelTreeGuesser, Tree, tree_breadth
from spec_jax.errors import InputError
from spec_jax.hardware.costs import (
    SMALL_MODEL_OVERHEAD,
    PassCost,
    block_costs,
    computes_as_accelerator,
    pass_cost,
    typical_rates,
)
from spec_jax.hardware.rates import Rates
from spec_jax.models.head import Head
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import offloaded_step_bytes, step_cost, weight_bytes

AUTO_TREE_DEPTH = 16
# With an offloaded target: how deep a tree may grow, and about how many tokens it then yields.
OFFLOADED_TREE_DEPTH, OFFLOADED_TREE_TOKENS = 24, 8
COPIES = 8  # After a model's guesses. It then has as many more tokens to read.
HEAD_ALPHA = 0.55  # A head is right less often than a good small model.
SEARCH_COST = 0.005  # Of a guess that needs no model, in steps of the target.


class GuessSource(struct.PyTreeNode):
    """Where guesses come from: one of these, or `lookup` with `model` or `head`."""

    model: LinenModel | None = None
    head: Head | None = None
    table: NgramGuesser | None = None
    rounded: dict[str, Any] | None = None  # The target's own step matrices, in fewer bits.
    lookup: bool = struct.field(pytree_node=False, default=False)
    exit_layer: int | None = struct.field(pytree_node=False, default=None)

    def drafter(
        self,
        target: LinenModel,
        gamma: int | str,
        tree: int | None = None,
        rates: Rates | None = None,
    ) -> Drafter:
        """`gamma` and `tree` are as for `load`, and `rates` are the machine's, if they are known.

        Under the token and block rules a draft's length changes what a seed gives. For such rows
        it is set by typical rates, so that their text is the same on every machine.
        """
        guesser, cost = self._guesser(target)
        typical = typical_rates(target.module.backend)
        costs = block_costs(target.module.backend, weight_bytes(target), step_cost(target, typical))
        if tree is not None:
            check_tree_source((self.model or self.head) is not None and not self.lookup)
        deepest = OFFLOADED_TREE_DEPTH if offloaded_step_bytes(target) else AUTO_TREE_DEPTH
        usual = costs.widest - 1 if tree is None else deepest
        most = self.head.config.block if self.head else usual
        if self.head and not isinstance(gamma, str) and gamma > most:
            raise InputError(f"the head proposes {most} tokens a round, so gamma cannot be {gamma}")
        steps = most if isinstance(gamma, str) else int(gamma)
        if tree is not None:
            return self._tree(
                target, rates or typical, tree, min(steps, tree), adapts=gamma == "auto"
            )
        lengthens = self.lookup and not isinstance(guesser, LookupGuesser)
        if lengthens and gamma == "auto" and computes_as_accelerator(target.module.backend):
            steps = min(steps, usual - COPIES)  # So that the copies fit in the same block.
        chain = Chain(guesser, steps)
        if gamma == "auto":
            usually = self._guess_costs(target, typical, guesser, steps)
            guess_costs = self._guess_costs(target, rates or typical, guesser, steps)
            guess_costs = dataclasses.replace(guess_costs, fixed_gamma=usually.scan_length(1))
            # `_paying_chance` expects a speed-up of 3, and would cut a head's blocks too short.
            alone = (
                usually.min_chance_at(1) if self.head else _paying_chance(cost + costs.extra_row)
            )
            chain = Chain(guesser, steps, alone, guess_costs)
        if not lengthens:
            return chain
        copier = LookupGuesser(target.vocab_size)
        return ChainWithLookup(chain, copier, COPIES, _paying_chance(SEARCH_COST + costs.extra_row))

    def _tree(self, target: LinenModel, rates: Rates, size: int, depth: int, adapts: bool) -> Tree:
        guesser, cost = self._guesser(target)
        read_width = TREE_READ_WIDTH
        if computes_as_accelerator(target.module.backend):
            # Every pass is made, and the first must read the whole of the path that was accepted.
            depth = (
                self._guess_costs(target, rates, guesser, depth).scan_length(1) if adapts else depth
            )
            read_width = depth + 1
        branching: Any = ModelTreeGuesser(self.model, read_width) if self.model else guesser
        min_chance = _paying_chance(cost)
        if self.model and offloaded_step_bytes(target):  # A pass pays if it adds tokens as quickly.
            one_pass = SMALL_MODEL_OVERHEAD * step_cost(self.model, rates)(tree_breadth(size))
            min_chance = OFFLOADED_TREE_TOKENS * one_pass / step_cost(target, rates)(size)
        return Tree(branching, size, depth, min_chance if adapts else 0.0)

    def _guess_costs(
        self, target: LinenModel, rates: Rates, guesser: Guesser, gamma: int
    ) -> GuessCosts:
        checking, free = step_cost(target, rates), PassCost()
        guess_costs = functools.partial(
            GuessCosts, checking, gamma=gamma, logits=target.vocab_size / rates.arithmetic
        )
        if isinstance(guesser, SelfGuesser):
            return guess_costs(self._rounded_cost(target, rates), free, alpha=AGREEMENT)
        if isinstance(guesser, ModelGuesser):
            # An early exit has the target's weights, of which it uses only some.
            each = weight_bytes(self.model or target)
            step = step_cost(cast(LinenModel, guesser.model), rates, each)
            if self.model is None:
                return guess_costs(step, free)
            arithmetic = self.model.module.config.prompt_parameters / rates.arithmetic
            return guess_costs(step, free, reading=dataclasses.replace(step, arithmetic=arithmetic))
        search = PassCost(SEARCH_COST * checking.reading)
        if self.head is None:
            return guess_costs(search, free)
        config, backend = self.head.config, self.head.backend
        weights = sum(map(math.prod, config.parameter_shapes().values()))
        weights += 0 if config.shortlist else config.target.width * config.target.vocab_size
        head = pass_cost(backend, rates, weights, 1, len(config.sources))
        block = dataclasses.replace(head, arithmetic=head.arithmetic * config.block)
        return guess_costs(search, block, alpha=HEAD_ALPHA)

    def _guesser(self, target: LinenModel) -> tuple[Guesser, float]:
        """With the cost of a guess, in steps of the target."""
        if self.exit_layer is not None:
            layers = target.module.config.decoder_layers
            check_exit_layer(self.exit_layer, layers)
            return EarlyExitGuesser.of(target, self.exit_layer), self.exit_layer / layers
        if self.rounded is not None:
            typical = typical_rates(target.module.backend)
            cost = self._rounded_cost(target, typical)(1) / step_cost(target, typical)(1)
            return SelfGuesser.of(target, self.rounded), cost
        if self.head is not None:  # Its pass is made however few guesses are then taken.
            return HeadGuesser(self.head.sharing(target.params)), SEARCH_COST
        if self.model is None:
            return self.table or LookupGuesser(target.vocab_size), SEARCH_COST
        cost = SMALL_MODEL_OVERHEAD * _reading_time(self.model) / _reading_time(target)
        return ModelGuesser(self.model, READ_WIDTH + self.lookup * COPIES), cost

    def _rounded_cost(self, target: LinenModel, rates: Rates) -> PassCost:
        config, leaves = target.module.config, jax.tree.leaves(self.rounded)
        each = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) / config.step_parameters
        return pass_cost(
            target.module.backend, rates, config.step_parameters, each, config.decoder_layers
        )


def check_tree_source(can_branch: bool) -> None:
    if not can_branch:
        raise InputError("a tree is grown by a small model or a head alone; give one as the draft")


def check_exit_layer(layer: int, layers: int) -> None:
    if not 0 < layer < layers:
        raise InputError(f"the target has {layers} layers, so it can exit after 1 to {layers - 1}")


def _paying_chance(cost: float) -> float:
    """A guess pays if its chance of acceptance is above its cost times the speed-up, which itself
    falls from about 3 as the cost grows. This is for rows that `GuessCosts` may not steer."""
    return min(3 * cost / (1 + 2 * cost), 0.9)


def _reading_time(model: LinenModel) -> float:
    """The seconds that a typical machine takes just to read the weights of a step."""
    return step_cost(model, typical_rates(model.module.backend)._replace(operation=0)).reading
