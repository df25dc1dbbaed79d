"""Batches of every mix, against the naive decoder."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_jax.core import loop
from spec_jax.core.protocols import Settings, Tokens
from tests.tables import naive_greedy, near, rows, speculate, table

VOCAB, BATCH, WIDTH, CAPACITY = 9, 5, 6, 24
TOKEN = st.integers(0, VOCAB - 1)
ROW = st.tuples(st.lists(TOKEN, min_size=1, max_size=WIDTH), st.integers(0, CAPACITY))
decode = jax.jit(loop.decode, static_argnames="capacity")


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    batch=st.lists(ROW, min_size=BATCH, max_size=BATCH),
    gamma=st.sampled_from([1, 3, 8]),
    ends=st.tuples(*[st.integers(-VOCAB, VOCAB - 1)] * 2),
    seed=st.integers(0, 99),
    noise=st.sampled_from([0.0, 0.3, 3.0]),
    min_chance=st.sampled_from([0.0, 0.05, 0.5]),
    padding=TOKEN,
)
def test_any_batch_gives_the_naive_decoders_tokens(
    batch, gamma, ends, seed, noise, min_chance, padding
):
    target, (prompts, limits) = table(VOCAB, seed), zip(*batch, strict=True)
    parts = speculate(target, near(target, noise), gamma, min_chance=min_chance)
    ids = np.array([prompt + [padding] * (WIDTH - len(prompt)) for prompt in prompts])
    tokens = Tokens(ids, np.array([len(prompt) for prompt in prompts]))
    output = jax.device_get(
        decode(parts, tokens, Settings(np.array(limits), np.array(ends)), CAPACITY)
    )
    expected = [naive_greedy(target, prompt, limit, ends) for prompt, limit in batch]
    assert rows(output) == expected
    stopped = [bool(row) and row[-1] in ends for row in expected]
    assert list(output.status) == [loop.Status.STOP if s else loop.Status.LENGTH for s in stopped]
