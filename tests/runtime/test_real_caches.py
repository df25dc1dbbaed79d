"""Refills and a late draft with the real architectures, against the same requests one at a time."""

import dataclasses

import jax
import numpy as np
import pytest

from spec_jax import CoupledVerifier, Parts, Request, RowOptions, Session, Source
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import choose_placement
from spec_jax.hardware.kernel.calls import KERNEL
from spec_jax.models.assembly import assemble
from spec_jax.runtime.engine import Engine
from tests.runtime.test_session import COSTS, finish
from tests.tiny import CAUSAL, T5, random_head, random_tensors


def confident(head):
    """A random head doubts its guesses, and would make none."""
    confidence = head.params["confidence"] | {"bias": np.full(3, 9, np.float32)}
    return head.replace(params=head.params | {"confidence": jax.device_put(confidence)})


@pytest.mark.parametrize(
    "config, kernel, source",
    [(T5, True, "model"), (CAUSAL, True, "exit"), (CAUSAL, False, "model"), (T5, False, "head")],
    ids=["t5-kernel", "causal-kernel-exit", "causal-xla", "t5-xla-head"],
)
@pytest.mark.slow
def test_a_row_gives_the_same_text_whoever_held_it_before(config, kernel, source):
    placement = choose_placement("float32", kernel=kernel)
    tensors = random_tensors(config, 0)
    params = {name: placement.place(name, np.asarray(each)) for name, each in tensors.items()}
    target = assemble(config, placement.backend, params)
    guesses = {
        "model": lambda: GuessSource(target),
        "exit": lambda: GuessSource(exit_layer=1, lookup=True),
        "head": lambda: GuessSource(head=confident(random_head(target, sources=(1,)))),
    }[source]()
    drafter = guesses.drafter(target, "auto")
    chain = drafter.chain if source == "exit" else drafter
    chain = chain.replace(policy=dataclasses.replace(chain.policy, costs=COSTS, traits=KERNEL))
    drafter = drafter.replace(chain=chain) if source == "exit" else chain

    random = np.random.default_rng(0)
    prompts = [random.integers(4, size=16 - n // 2).tolist() for n in range(28)]
    limits = [50 if n == 27 else 36 + n % 3 if n > 19 else 1 + n % 4 for n in range(28)]
    requests = [
        Request(ids, RowOptions(limit, temperature=1.5), sample_id=n)
        for n, (ids, limit) in enumerate(zip(prompts, limits, strict=True))
    ]
    engine = Engine(Parts(target, drafter, CoupledVerifier()), shortest_bucket=8, capacity=50)
    together = finish(Session(engine, [-1], 8), requests, rounds=1)
    alone = finish(
        Session(Engine(Parts(target), shortest_bucket=16, capacity=50), [-1], 1), requests
    )
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    assert not together[0].drafted and together[-1].drafted
    if source == "model":  # It is the target, so it is wrong only if its cache is.
        assert Source.CORRECTED not in together[-1].sources
