"""Puts a drafter together for a target, and works out what its guesses cost."""

import dataclasses
import math
from typing import Any

import jax
from flax import struct, traverse_util

from spec_jax.core.protocols import Drafter, Guesser, Model
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.head import HeadGuesser
from spec_jax.drafters.lookup import LookupGuesser
from spec_jax.drafters.model import READ_WIDTH, ModelGuesser
from spec_jax.drafters.ngram import NgramGuesser
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.drafters.records import GOOD_ALPHA, DraftShape, RoundCosts
from spec_jax.drafters.self_draft import AGREEMENT, SelfGuesser
from spec_jax.drafters.shaping import guesser_of, with_shape
from spec_jax.drafters.theory import tree_breadth
from spec_jax.drafters.tree import Tree
from spec_jax.errors import InputError
from spec_jax.hardware.choice import backend_of
from spec_jax.hardware.costs import OPERATIONS_PER_LAYER, PassCost, Rates
from spec_jax.models.head import Head
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import config_of, step_cost, step_matrices, weight_bytes

TREE_DEPTH, OFFLOADED_TREE_DEPTH = 16, 24  # The most passes for a tree, unless γ is given.
LONGEST_BLOCK = 32  # Of a chain, even when it is free.
COPIES = 8  # The most tokens that lookup adds to a model's guesses.
HEAD_ALPHA = 0.55  # A head is right less often than a good small model.
BRANCHING_OPERATIONS = 12  # What a tree's search adds to each step of the draft, like a layer.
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
        """`gamma` and `tree` are as for `load`, and `rates` are the machine's, if known."""
        if tree is not None:
            check_tree_source((self.model or self.head) is not None and not self.lookup)
        guesser, traits = self._guesser(target), backend_of(target).traits
        adds_copies = self.lookup and not isinstance(guesser, LookupGuesser)
        if self.head:
            most = self.head.config.block
        else:  # What a pass scores while it waits for offloaded weights is free.
            free = step_cost(target, traits.typical_rates).free_tokens * traits.skips_padding
            most = max(min(free, LONGEST_BLOCK), traits.widest_block) - 1
        if self.head and not isinstance(gamma, str) and gamma > most:
            raise InputError(f"the head proposes {most} tokens a round, so gamma cannot be {gamma}")
        if adds_copies and traits.static_loops:  # So that the copies fit in the same block.
            most = min(most, traits.widest_block - 1 - COPIES)

        chain = Chain(guesser, most if isinstance(gamma, str) else int(gamma))
        policy = dataclasses.replace(policy_of(target, chain, rates), gamma=chain.gamma)
        if tree is not None:
            fixed = DraftShape(min(chain.gamma, tree), tree)
            shape = policy.tree(tree) if gamma == "auto" else fixed
            return with_shape(chain, shape, traits.static_loops)
        # Under the token and block rules, a draft's length changes what a seed gives.
        typical = policy.typical()
        if gamma == "auto":
            if adds_copies:
                given = DraftShape(chain.gamma + COPIES)
                policy = dataclasses.replace(policy, given=given, tree_depth=0)
            chain = chain.replace(min_chance=typical.min_chance(1), policy=policy)
        if not adds_copies:
            return chain
        copier = LookupGuesser(target.vocab_size)
        return ChainWithLookup(chain, copier, COPIES, typical.min_chance(1, copying=True))

    def _guesser(self, target: LinenModel) -> Guesser:
        if self.exit_layer is not None:
            check_exit_layer(self.exit_layer, target.module.config.decoder_layers)
            return EarlyExitGuesser.of(target, self.exit_layer)
        if self.rounded is not None:
            return SelfGuesser.of(target, self.rounded)
        if self.head is not None:
            return HeadGuesser(self.head.sharing(target.params))
        if self.model is not None:
            return ModelGuesser(self.model, READ_WIDTH + self.lookup * COPIES)
        return self.table or LookupGuesser(target.vocab_size)


def policy_of(target: Model, drafter: Drafter, rates: Rates | None = None) -> DraftPolicy:
    """The drafter's policy. Unless it is a chain with `gamma="auto"`, that keeps its shape.

    Without `rates`, the costs are a typical machine's.
    """
    chain = drafter.chain if isinstance(drafter, ChainWithLookup) else drafter
    if isinstance(chain, Chain) and chain.policy:
        return chain.policy
    traits, guesser = backend_of(target).traits, guesser_of(drafter)
    given = DraftShape(drafter.gamma)
    if isinstance(drafter, Tree):
        given = DraftShape(drafter.depth, drafter.gamma, tree_breadth(drafter.gamma))
    rates, operations = rates or traits.typical_rates, traits.target_operations
    # CPU devices share one memory and its cores, so a split over them saves no time.
    costs = round_costs(target, guesser, rates, operations, split=not traits.on_host)
    alpha, tree_depth, forest_depth = GOOD_ALPHA, 0, 0
    if isinstance(guesser, SelfGuesser):
        alpha = AGREEMENT
    elif isinstance(guesser, HeadGuesser):
        alpha, tree_depth = HEAD_ALPHA, guesser.head.config.block
        # It guesses too poorly for the rates that a forest's size is chosen by.
        forest_depth = min(given.steps, tree_depth) if given.nodes else 0
    elif isinstance(guesser, ModelGuesser):
        if costs and not isinstance(guesser, EarlyExitGuesser):
            tree_depth = OFFLOADED_TREE_DEPTH if costs.target.fetching else TREE_DEPTH
        forest_depth = given.steps if given.nodes else chain.gamma * bool(costs)
    if not hasattr(target, "keep_path"):
        tree_depth = forest_depth = 0
    # These decide what a seed gives under the token and block rules, so no mesh may change them.
    typical = round_costs(target, guesser, traits.typical_rates, operations)
    return DraftPolicy(traits, given, costs, 0, alpha, typical, tree_depth, forest_depth)


def round_costs(
    target: Any, guesser: Any, rates: Rates, operations: int, split: bool = False
) -> RoundCosts | None:
    """The costs of a round, or None if the target or the guesser is the caller's own.

    Args:
        target: The model that checks the guesses.
        guesser: What makes them.
        rates: Those of one device.
        operations: Those that a layer of the target starts.
        split: Charge for only one device's part of the weights that a mesh splits.
    """
    if config_of(target) is None:
        return None

    def rates_for(model: LinenModel) -> Rates:
        return rates.for_share(_device_share(model)) if split else rates

    checking = step_cost(target, rates_for(target), operations=operations)
    search = PassCost(SEARCH_COST * checking.fixed)
    costs = RoundCosts(
        checking,
        search,
        logits=target.vocab_size / rates.arithmetic,
        branching=BRANCHING_OPERATIONS * rates.operation,
    )
    if isinstance(guesser, LookupGuesser | NgramGuesser):
        return costs
    if isinstance(guesser, HeadGuesser):  # Its one pass is made however few guesses are taken.
        head = guesser.head.config
        weights = sum(map(math.prod, head.parameter_shapes().values()))
        weights += 0 if head.shortlist else head.target.width * head.target.vocab_size
        started = OPERATIONS_PER_LAYER * len(head.sources)
        proposal = PassCost.of(rates, weights * head.block, weights, started)
        return dataclasses.replace(costs, proposal=proposal)
    if isinstance(guesser, SelfGuesser):
        config = target.module.config
        started = operations * config.decoder_layers
        own = rates_for(guesser.model).for_weights(guesser.step_bytes / config.step_parameters)
        step = PassCost.of(own, config.step_parameters, guesser.step_bytes, started)
        return dataclasses.replace(costs, guess=step)
    if isinstance(guesser, EarlyExitGuesser):  # It has the target's weights, and uses only some.
        step = step_cost(guesser.model, rates_for(guesser.model), weight_bytes(target), operations)
        return dataclasses.replace(costs, guess=step)
    model: Any = guesser.model if isinstance(guesser, ModelGuesser) else None
    if (config := config_of(model)) is None:
        return None
    step = step_cost(model, rates)
    per_token = step.per_token * config.prompt_parameters / config.step_parameters
    prefill = dataclasses.replace(step, per_token=per_token)
    return dataclasses.replace(costs, guess=step, prefill=prefill)


def _device_share(model: LinenModel) -> float:
    """The fraction of a decoding step's weights that each device holds. With no mesh it is 1."""
    params = traverse_util.flatten_dict(model.params, sep="/")
    arrays = jax.tree.leaves([params.get(name) for name in step_matrices(model.module.config)])
    # An array that is being traced has no sharding.
    placed = [each for each in arrays if getattr(each, "sharding", None) is not None]
    held = sum(math.prod(each.sharding.shard_shape(each.shape)) for each in placed)
    return held / sum(each.size for each in placed) if placed else 1.0


def check_tree_source(can_branch: bool) -> None:
    if not can_branch:
        raise InputError("a tree is grown by a small model or a head alone; give one as the draft")


def check_exit_layer(layer: int, layers: int) -> None:
    if not 0 < layer < layers:
        raise InputError(f"the target has {layers} layers, so it can exit after 1 to {layers - 1}")
