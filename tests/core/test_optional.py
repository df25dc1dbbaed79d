"""Objects that have only what their protocols require get the defaults for the rest."""

import pytest

from spec_jax import Chain, ModelGuesser, NoDraft, Parts
from spec_jax.core import optional
from tests.releases.test_protocols import Counter, Repeater, Uniform


@pytest.mark.parametrize("kind", [Counter, Repeater, Uniform])
def test_an_objects_own_members_come_before_the_defaults(kind):
    class Refillable(kind):
        supports_refill = True

    assert optional.supports_refill(Refillable()) and not optional.supports_refill(kind())


def test_a_batch_is_refilled_only_if_every_part_allows_it():
    class Refillable(Counter):
        supports_refill = True

    assert Parts(Refillable(), Chain(ModelGuesser(Refillable()), 2)).supports_refill
    assert not Parts(Counter(), NoDraft()).supports_refill
    for drafter in (Uniform(), Chain(Repeater(), 2), Chain(ModelGuesser(Counter()), 2)):
        assert not Parts(Refillable(), drafter).supports_refill
