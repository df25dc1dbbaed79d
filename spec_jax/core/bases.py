"""Base classes that add, with defaults, what models, guessers and drafters may optionally do.

An object need not inherit from them. `as_model`, `as_guesser` and `as_drafter` wrap one that only
follows its protocol, so no other code has to ask which members an object has.

A model, a guesser or a drafter that sets `supports_refill = True` lets a session put new prompts
into the free rows of a running batch; otherwise the session waits for the whole batch. It promises:

- every array of its cache or state has the batch as its first axis;
- a row that was made for a narrower prompt or less room is still valid when padded with zeros;
- it takes a `Sampler` with one value for each row.
"""

import dataclasses
from typing import Any, cast

import jax
from jaxtyping import Array, Bool

from spec_jax.core.protocols import Drafter, Guess, Guesser, Model, Proposal, Round, Tokens


class BaseModel:
    """The optional attributes of a `Model`."""

    @property
    def supports_refill(self) -> bool:
        return False

    @property
    def block_width(self) -> int | None:
        """If set, a target only ever scores blocks of this width; see `core.bitwise`."""
        return None


class BaseGuesser:
    """The optional members of a `Guesser`.

    Attributes:
        shares_cache: It works in the target's cache, which `guess` then takes and returns as its
            state. It may write to the slots from the last committed token's on.
        prior_guesses: `Chain` corrects its confidence by each row's record, which starts as if
            this many guesses had been well calibrated.
    """

    shares_cache = False
    prior_guesses = 12.0

    @property
    def supports_refill(self) -> bool:
        return False

    def begin_round(self, state: Any, text: Tokens, wanted: Bool[Array, " batch"]) -> Any:
        """Returns the state for the first `guess_once` of a round. The arguments are `guess`'s."""
        return state

    def guess_once(
        self, state: Any, text: Tokens, wanted: Bool[Array, " batch"]
    ) -> tuple[Guess, Any]:
        """Stands in for `guess` with `Settings.fixed_length`, and takes the same arguments.

        A guesser whose `guess` has a loop of unknown length should override it to have none.
        """
        return cast(Guesser, self).guess(state, text, wanted)


class BaseDrafter:
    """The optional members of a `Drafter`."""

    @property
    def supports_refill(self) -> bool:
        return False

    @property
    def guess_costs(self) -> Any:
        """What its guesses cost, for one that the scheduler may shorten or stop. See `Chain`."""
        return None

    def propose_in_cache(self, state: Any, now: Round, cache: Any) -> tuple[Proposal, Any, Any]:
        """`propose`, for a drafter that may borrow the target's `cache`. The loop calls this one.

        It may write to the slots from the last committed token's on.

        Returns:
            The proposal, the drafter's new state, and the target's cache.
        """
        return *cast(Drafter, self).propose(state, now), cache


@dataclasses.dataclass(frozen=True)
class _Adapter:
    """Has the members of the object that it wraps, and a base class's in place of the rest."""

    wrapped: Any

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls)

    def __getattribute__(self, name: str) -> Any:
        if name != "wrapped" and not name.startswith("_") and hasattr(self.wrapped, name):
            return getattr(self.wrapped, name)
        return object.__getattribute__(self, name)


class _AdaptedModel(_Adapter, BaseModel): ...


class _AdaptedGuesser(_Adapter, BaseGuesser): ...


class _AdaptedDrafter(_Adapter, BaseDrafter): ...


def as_model(model: Model) -> Any:
    """The model, with every member of `BaseModel`."""
    return model if isinstance(model, BaseModel) else _AdaptedModel(model)


def as_guesser(guesser: Guesser) -> Any:
    """The guesser, with every member of `BaseGuesser`."""
    return guesser if isinstance(guesser, BaseGuesser) else _AdaptedGuesser(guesser)


def as_drafter(drafter: Drafter) -> Any:
    """The drafter, with every member of `BaseDrafter`."""
    return drafter if isinstance(drafter, BaseDrafter) else _AdaptedDrafter(drafter)
