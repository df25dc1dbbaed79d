"""Objects that inherit from none of the base classes get their defaults."""

import jax
import numpy as np
import pytest

from spec_jax import Chain, ModelGuesser, NoDraft, Parts
from spec_jax.core.bases import as_drafter, as_guesser, as_model
from tests.releases.test_protocols import Counter, Repeater, Uniform
from tests.tables import table


@pytest.mark.parametrize(
    "adapt, kind", [(as_model, Counter), (as_guesser, Repeater), (as_drafter, Uniform)]
)
def test_an_objects_own_members_come_before_the_defaults(adapt, kind):
    class Refillable(kind):
        supports_refill = True

    adapted = adapt(Refillable())
    assert adapted.supports_refill is True
    assert adapt(kind()).supports_refill is False
    assert adapt(adapted) is adapted


def test_an_adapted_object_is_a_pytree_of_the_same_weights():
    model = table()
    doubled = jax.jit(lambda each: jax.tree.map(lambda x: 2 * x, each))(as_model(model))
    np.testing.assert_array_equal(doubled.logits, 2 * model.logits)
    assert (doubled.vocab_size, doubled.block_width) == (model.vocab_size, None)


def test_a_batch_is_refilled_only_if_every_part_allows_it():
    class Refillable(Counter):
        supports_refill = True

    assert Parts(Refillable(), Chain(ModelGuesser(Refillable()), 2)).supports_refill
    assert not Parts(Counter(), NoDraft()).supports_refill
    for drafter in (Uniform(), Chain(Repeater(), 2), Chain(ModelGuesser(Counter()), 2)):
        assert not Parts(Refillable(), drafter).supports_refill
