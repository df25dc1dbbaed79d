"""A NaN matters only if the target's own output meets it."""

import dataclasses

import numpy as np
import pytest

from spec_jax import Chain, ModelGuesser, Parts, Request, RowOptions, Session, Status
from spec_jax.core.verifiers import BlockVerifier, TokenVerifier
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import choose_placement
from spec_jax.models.assembly import assemble
from spec_jax.runtime.engine import Engine
from tests import tiny
from tests.text.test_beams import searches

BROKEN = 3


def model(config, kernel, nan):
    """The target has a NaN embedding for a token that it never gives, and the draft loves it."""
    config = dataclasses.replace(config, tied=False)
    tensors = {name: np.array(each) for name, each in tiny.random_tensors(config, 0).items()}
    embedding, output = tensors["token_embedder/embedding"], tensors["decoder/logits_dense/kernel"]
    embedding[:, 0] = 9  # So that the first feature is always large and positive.
    output[0, BROKEN] = -30 if nan else 30
    embedding[BROKEN] *= np.nan if nan else 1
    placement = choose_placement("float32", kernel=kernel)
    placed = {name: placement.place(name, each) for name, each in tensors.items()}
    return assemble(config, placement.backend, placed)


def last_update(parts, options, prompt=(1, 2), prefix=()):
    session = Session(Engine(parts, None, 4, 16), [-1], 1)
    handle, tokens = session.submit(Request(prompt, options, prefix=prefix)), []
    while len(session):
        (update,) = session.step()
        tokens += update.tokens
    assert update.handle == handle
    return update._replace(tokens=tokens)


@pytest.mark.parametrize("config, kernel", [(tiny.T5, True), (tiny.CAUSAL, False)])
@pytest.mark.slow
def test_a_nan_that_only_a_rejected_guess_meets(config, kernel):
    target, draft = model(config, kernel, nan=True), model(config, kernel, nan=False)
    plain = last_update(Parts(target), RowOptions(9))
    chain = Chain(ModelGuesser(draft), 3)
    fast = last_update(Parts(target, chain, TokenVerifier()), RowOptions(9))
    assert (fast.status, fast.tokens) == (Status.LENGTH, plain.tokens) and fast.drafted
    if kernel:
        for rule in (TokenVerifier(), BlockVerifier()):
            sampled = last_update(Parts(target, chain, rule), RowOptions(9, temperature=1.0))
            assert sampled.status == Status.LENGTH and BROKEN not in sampled.tokens
        tree = Engine(Parts(target, GuessSource(draft).drafter(target, 2, 6)), None, 4, 16)
        (search,) = searches(Session(tree, [-1], 1), [Request([1], RowOptions(5, num_beams=2))])
        assert search.status != Status.NOT_FINITE and search.drafted
    assert last_update(Parts(target), RowOptions(9), (BROKEN, 2)).status == Status.NOT_FINITE
