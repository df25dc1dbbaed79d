"""The members that a model, a guesser or a drafter may have, beyond what its protocol requires.

Each function here reads the member of the same name, and gives the default for an object that
lacks it. So no other code has to ask which members an object has.
"""

from typing import Any

from jaxtyping import Array, Bool

from spec_jax.core.protocols import Drafter, Guess, Guesser, Model, Prefill, Proposal, Round, Tokens


def supports_refill(part: Model | Guesser | Drafter) -> bool:
    """Whether a session may put new prompts into the free rows of a running batch.

    Otherwise the session waits for the whole batch. A part that sets this promises:

    - every array of its cache or state has the batch as its first axis;
    - a row that was made for a narrower prompt or less room is still valid when padded with zeros;
    - it takes a `Sampler` with one value for each row.
    """
    return bool(getattr(part, "supports_refill", False))


def block_width(target: Model) -> int | None:
    """If it is set, the target only ever scores blocks of this width; see `core.bitwise`."""
    return getattr(target, "block_width", None)


def prefill(model: Model, prompts: Tokens, room: int, precomputed: Any) -> Prefill:
    """`model.prefill`, which need not take a third argument unless there is one to give it."""
    given = () if precomputed is None else (precomputed,)
    return model.prefill(prompts, room, *given)


def shares_cache(guesser: Guesser) -> bool:
    """Whether it works in the target's cache, which `guess` then takes and returns as its state.

    It may write to the slots from the last committed token's on.
    """
    return bool(getattr(guesser, "shares_cache", False))


def prior_guesses(guesser: Guesser) -> float:
    """`Chain` corrects a guesser's confidence by each row's record.

    That record starts as if this many guesses had been well calibrated.
    """
    return float(getattr(guesser, "prior_guesses", 12))


def begin_round(guesser: Guesser, state: Any, text: Tokens, wanted: Bool[Array, " batch"]) -> Any:
    """Returns the state for the first `guess_once` of a round. The arguments are `guess`'s."""
    begin = getattr(guesser, "begin_round", None)
    return begin(state, text, wanted) if begin else state


def guess_once(
    guesser: Guesser, state: Any, text: Tokens, wanted: Bool[Array, " batch"]
) -> tuple[Guess, Any]:
    """Stands in for `guess` with `Settings.fixed_length`, and takes the same arguments.

    A guesser whose `guess` has a loop of unknown length should have this, with no such loop.
    """
    return getattr(guesser, "guess_once", guesser.guess)(state, text, wanted)


def propose_in_cache(
    drafter: Drafter, state: Any, now: Round, cache: Any
) -> tuple[Proposal, Any, Any]:
    """Stands in for `propose`, for a drafter that borrows the target's `cache`.

    It may write to the slots from the last committed token's on.

    Returns:
        The proposal, the drafter's new state, and the target's cache.
    """
    borrowing = getattr(drafter, "propose_in_cache", None)
    return borrowing(state, now, cache) if borrowing else (*drafter.propose(state, now), cache)
