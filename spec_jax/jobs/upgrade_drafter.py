"""Makes a drafter guess as it did when an earlier release began the run."""

import dataclasses
from typing import Any

import jax

from spec_jax.core.protocols import Drafter, Verifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.early_exit import EarlyExitGuesser
from spec_jax.drafters.guess_source import round_costs
from spec_jax.drafters.head import HeadGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.self_draft import SelfGuesser
from spec_jax.hardware.choice import backend_of
from spec_jax.hardware.kernel.panels import Panels
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import step_cost, weight_bytes


def as_before_version_4(verifier: Verifier, target: LinenModel, drafter: Drafter) -> Drafter:
    """The drafter for a run that was begun before version 4, under this rule.

    Except under the coupled rule, what a seed gives depends on the draft's own probabilities. So
    an int8 draft is multiplied in float32, as it was then, which takes twice its memory. With an
    int8 target that would not help, since the target's own logits have changed.
    """
    drafter = with_earlier_stopping(target, drafter)
    own = filter(_is_panels, jax.tree.leaves(target, is_leaf=_is_panels))
    if verifier.coupled or any(panels.is_int8 for panels in own):
        return drafter
    widened: Drafter = jax.tree.map(
        lambda part: part.widened() if _is_panels(part) else part, drafter, is_leaf=_is_panels
    )
    return widened


def _is_panels(part: Any) -> bool:
    return isinstance(part, Panels)


def with_earlier_stopping(target: LinenModel, drafter: Drafter) -> Drafter:
    """The drafter, with the `min_chance` and the scan length that runs had before version 4.

    Under the token and block rules those decide what a seed gives, so such a run must keep them.
    The numbers here are part of the format, and are never tuned.
    """
    chain: Any = drafter.chain if isinstance(drafter, ChainWithLookup) else drafter
    traits, search, row = backend_of(target).traits, 0.005, 0.0  # In steps of the target.
    if traits.name == "kernel" and step_cost(target, traits.typical_rates).free_tokens <= 12:
        by_bytes = {4: 0.03, 2: 0.10, 1: 0.25}
        row = by_bytes[min(by_bytes, key=lambda size: abs(size - weight_bytes(target)))]

    def min_chance(cost: float) -> float:
        return min(3 * (cost + row) / (1 + 2 * (cost + row)), 0.9)

    def reading_time(model: Any) -> float:
        return step_cost(model, backend_of(model).traits.typical_rates._replace(operation=0)).fixed

    def guess_cost(guesser: Any) -> float:
        if isinstance(guesser, EarlyExitGuesser):
            layers = guesser.model.module.config.decoder_layers
            return float(layers / target.module.config.decoder_layers)
        if isinstance(guesser, ModelGuesser):
            return 1.3 * reading_time(guesser.model) / reading_time(target)
        if isinstance(guesser, SelfGuesser):
            each = guesser.step_bytes / target.module.config.step_parameters
            rates = traits.typical_rates
            return step_cost(guesser.model, rates, each)(1) / step_cost(target, rates)(1)
        return search

    if isinstance(chain, Chain) and chain.policy:  # A scan's length follows the typical costs.
        costs = round_costs(target, chain.guesser, traits.typical_rates, operations=12)
        chain = chain.replace(policy=dataclasses.replace(chain.policy, typical_costs=costs))
        if not isinstance(chain.guesser, HeadGuesser):
            chain = chain.replace(min_chance=min_chance(guess_cost(chain.guesser)))
    if isinstance(drafter, ChainWithLookup):
        return drafter.replace(chain=chain, min_chance=min_chance(search))
    return chain
