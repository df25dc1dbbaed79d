"""The library copies what a caller hands it, and checks it on entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spec_jax import InputError, Request, RowOptions, Session
from tests.conftest import WORDS


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"ids": [1.5]}, "an id in the prompt"),
        ({"ids": np.ones(2)}, "an id in the prompt"),
        ({"ids": [True]}, "an id in the prompt"),
        ({"ids": [-1]}, "an id in the prompt"),
        ({"ids": "text"}, "must be a list"),
        ({"ids": [[1]]}, "an id in the prompt"),
        ({"ids": [1], "prefix": [2.0]}, "an id in prefix"),
        ({"ids": [1], "options": {"max_new_tokens": 3}}, "RowOptions"),
    ],
)
def test_a_request_is_checked(fields, message):
    with pytest.raises(InputError, match=message):
        Request(**fields)


def test_a_session_is_checked(tiny):
    for ends in ([64], [-2], [1.0], 1, "1"):
        with pytest.raises(InputError, match=r"end.token"):
            Session(tiny.engine, ends, 1)
    session = Session(tiny.engine, [1], 1)
    with pytest.raises(InputError, match="takes a Request"):
        session.submit([5])
    for rounds in (0, -1, 1.5):
        with pytest.raises(InputError, match="rounds"):
            session.step(rounds)


def test_a_session_is_not_changed_through_the_callers_lists(tiny):
    def tokens(spoil):
        ids, prefix, ends = np.array([5, 6, 1]), [7, 8], [1]
        session = Session(tiny.engine, ends, 1)
        session.submit(Request(ids, RowOptions(6), prefix=prefix))
        if spoil:
            ids[:], prefix[:], ends[:] = 9, [3], [7]
        return [token for _ in range(6) for update in session.step() for token in update.tokens]

    assert tokens(spoil=True) == tokens(spoil=False)


def test_lazy_results_are_not_changed_through_the_callers_lists(tiny):
    def favour(bias, logits, text, generated):
        return logits + jnp.asarray(bias)

    def results(spoil):
        prompts, sample_ids, stop, bias = WORDS[:3], [4, 5, 6], ["\n"], np.zeros(64, np.float32)
        pending = tiny.results(
            prompts, sample_ids=sample_ids, stop=stop, temperature=1.0, seed=0, max_new_tokens=6,
            logits_fn=jax.tree_util.Partial(favour, bias),
        )  # fmt: skip
        if spoil:
            prompts[:], sample_ids[:], stop[:], bias[7] = ["a"] * 3, [0] * 3, list("aeiou "), 99
        return [result.tokens for result in pending]

    assert results(spoil=True) == results(spoil=False)
