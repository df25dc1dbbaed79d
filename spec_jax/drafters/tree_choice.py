"""When a tree should take the place of the default chain: while a pass waits for its weights."""

from spec_jax.core.protocols import Drafter, Model
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.head import HeadGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.hardware.rates import Rates
from spec_jax.models.linen import LinenModel
from spec_jax.models.sizes import offloaded_step_bytes, step_cost

SIZES = (128, 64, 32, 16)  # A smaller tree yields no more than a chain.
HIDDEN_SHARE = 0.8  # Reading takes some of the processor too, so the two do not wholly overlap.


def paying_tree(target: Model, drafter: Drafter, rows: int, rates: Rates) -> Drafter | None:
    """The largest tree that an offloaded target can score for `rows` rows while it fetches.

    None if there is no such tree, the drafter cannot branch, or its γ was chosen by the caller.
    """
    if (
        not offloaded_step_bytes(target)
        or not isinstance(drafter, Chain)
        or not drafter.guess_costs
    ):
        return None
    assert isinstance(target, LinenModel)
    guesser = drafter.guesser
    if isinstance(guesser, HeadGuesser):
        source = GuessSource(head=guesser.head)
    elif type(guesser) is ModelGuesser and isinstance(guesser.model, LinenModel):
        source = GuessSource(model=guesser.model)
    else:
        return None
    free = step_cost(target, rates).free_tokens
    size = next((size for size in SIZES if rows * (size + 1) <= HIDDEN_SHARE * free), None)
    return None if size is None else source.drafter(target, "auto", size, rates)
