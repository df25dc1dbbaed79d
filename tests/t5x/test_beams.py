"""The stand-in for `beam_search`, against what T5X cc342d4 returned for the same table models.

With T5X on the path, `python -m tests.t5x.test_beams` records those values again.
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spec_jax import Chain, InputError, ModelGuesser, Parts
from spec_jax.drafters.tree import ModelTreeGuesser, Tree
from spec_jax.t5x.beams import beam_search
from tests.tables import STATES, Table, constant, near, table

RECORDED = Path(__file__).with_name("beam_search.json")
END, PROMPTS, FREE = 1, range(1, 9), [0] * 8
RANDOM = table(vocab=9)
SELDOM_ENDS = Table(RANDOM.logits - 3.2 * (np.arange(9) == END).astype(np.float32))
CASES = {
    "defaults": (RANDOM, FREE, {}),
    "one beam": (RANDOM, FREE, {"num_decodes": 1}),
    "few finish": (SELDOM_ENDS, FREE, {"alpha": 2.0}),
    "ties": (constant(*[1 / 8] * 8), FREE, {"num_decodes": 2}),
    "a prefix with a gap": (RANDOM, [0, 4, 5, 0, 3, 0, 0, 0], {"num_decodes": 3}),
    "a full last column": (RANDOM, [0, 0, 0, 7], {"num_decodes": 2, "max_decode_len": 6}),
    "early stops": (RANDOM, FREE, {"max_decode_step": 4, "min_log_prob": -3.5}),
}


@pytest.mark.parametrize("name", CASES)
def test_each_row_is_what_t5x_gives_it_alone(name):
    target, prefix, options = CASES[name]
    parts = Parts(target, Tree(ModelTreeGuesser(near(target, 0.3)), 16, 4))
    ids, prefixes = np.array([[prompt, 0] for prompt in PROMPTS]), np.array([prefix] * len(PROMPTS))
    decodes = jax.jit(functools.partial(beam_search, eos_id=END, **options))(parts, ids, prefixes)
    tokens, scores = map(np.array, json.loads(RECORDED.read_text())[name])
    real = scores > -1e4  # After a forced token, T5X can fill spare places with junk.
    np.testing.assert_array_equal(decodes.scores > -1e4, real)
    np.testing.assert_array_equal(decodes.tokens[real], tokens[real])
    np.testing.assert_allclose(decodes.scores[real], scores[real], atol=1e-4)
    if prefix == FREE:
        np.testing.assert_array_equal(decodes.tokens, tokens)
    assert decodes.counts["drafted"].all()


def test_one_beam_takes_a_chain_too():
    """That is T5X's default search, with the plug-in's default drafter."""
    parts = Parts(RANDOM, Chain(ModelGuesser(near(RANDOM, 0.3)), 3))
    ids, prefixes = np.array([[prompt, 0] for prompt in PROMPTS]), np.array([FREE] * len(PROMPTS))
    decodes = beam_search(parts, ids, prefixes, END, num_decodes=1)
    np.testing.assert_array_equal(decodes.tokens, json.loads(RECORDED.read_text())["one beam"][0])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"alpha": -1}, "negative alpha"),
        ({"num_decodes": 65}, "64"),
        ({"initial_index": 1}, "initial_index"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        beam_search(Parts(RANDOM), np.ones((1, 1), int), np.array([FREE]), END, **options)


def from_t5x(target, prefix, options):
    from t5x import decoding

    @jax.jit
    def search(prompt):
        def next_logits(state):
            places = jnp.arange(state.sequences.shape[1])
            terms = (state.sequences + 1) * (places**2 * 7 + 3) * (places <= state.cur_index)
            return jnp.asarray(target.logits)[(prompt + terms.sum(1)) % STATES], state.cache

        return decoding.beam_search(jnp.array([prefix]), {}, next_logits, END, **options)

    tokens, scores = map(np.concatenate, zip(*map(search, PROMPTS), strict=True))
    return tokens.tolist(), scores.astype(float).round(5).tolist()


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(from_t5x(*case))}" for name, case in CASES.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
