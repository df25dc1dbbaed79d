"""A model and a drafter written as docs/core.md and docs/drafts.md describe.

Neither keeps the batch as the first axis of its state, and both hold a number that all rows share.
The drafter branches on `sampler.greedy`, which is then one flag for the whole batch.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import spec_jax
from spec_jax import (
    Chain,
    Guess,
    ModelGuesser,
    Prefill,
    Proposal,
    Scores,
    Settings,
    Tokens,
    TokenVerifier,
)
from spec_jax.core import loop

VOCAB = 64
PROMPTS = [[3 + row, 5, 7][: 1 + row % 3] for row in range(7)]


class Counter(struct.PyTreeNode):
    """Follows each token with the one that is its prompt's first id further on."""

    vocab_size = VOCAB

    def prefill(self, prompts, room):
        ones = jnp.ones_like(prompts.lengths)
        cache = {"by column": prompts.ids.T, "passes": jnp.int32(0)}
        return Prefill(Tokens(0 * ones[:, None], ones), cache)

    def score(self, cache, block):
        following = (block.tokens + cache["by column"][0][:, None]) % VOCAB
        return Scores(9 * jax.nn.one_hot(following, VOCAB), cache | {"passes": cache["passes"] + 1})


class Uniform(struct.PyTreeNode):
    gamma = 1

    def init(self, prompts, target, room):
        return jnp.int32(0)

    def propose(self, state, now):
        batch, sampler = len(now.budget), now.settings.sampler
        logits = now.settings.process_logits(
            jnp.zeros((batch, VOCAB)), now.text, now.noise.generated
        )
        log_q = sampler.log_probs(logits / (1 + sampler.temperature))

        def draw(noise, row):
            return jax.random.categorical(noise.for_draft(0), row)

        token = jax.lax.cond(
            sampler.greedy, lambda: log_q.argmax(1), lambda: jax.vmap(draw)(now.noise, log_q)
        )
        return Proposal(token[:, None], jnp.ones(batch, jnp.int32), jnp.exp(log_q)[:, None]), state

    def update(self, state, outcome):
        return state + outcome.start.sum()


class Repeater(struct.PyTreeNode):
    def init(self, prompts, target, room):
        return jnp.int32(0)

    def guess(self, state, text, wanted):
        last = text.window(text.lengths - 1, 1)[:, 0]
        return Guess(jax.nn.one_hot(last, VOCAB), jnp.ones(len(wanted))), state + 1

    def update(self, state, outcome):
        return state


def test_a_model_runs_in_the_loop_in_steps():
    parts = loop.Parts(Counter(), Chain(ModelGuesser(Counter()), 3), TokenVerifier())
    prompts, settings = Tokens(np.array([[3], [5]]), np.ones(2, int)), Settings(6, np.array([-1]))
    state = loop.advance(parts, loop.start(parts, prompts, settings, 8), settings, 1)
    assert state.output.lengths.tolist() == [4, 4]
    output = loop.advance(parts, state, settings, 9).output
    assert output.tokens[:, :6].tolist() == [[3, 6, 9, 12, 15, 18], [5, 10, 15, 20, 25, 30]]
    assert output.lengths.tolist() == [6, 6]


@pytest.mark.parametrize(
    "drafter",
    [Uniform(), Chain(Repeater(), 2), Chain(ModelGuesser(Counter()), 2)],
    ids=["drafter", "guesser", "model"],
)
def test_a_draft_runs_a_list_longer_than_its_batch(t5x_models, tiny_spiece, drafter):
    target = t5x_models / "v1_1-legacy"
    decoder = spec_jax.load(target, drafter, tokenizer=tiny_spiece, verifier="coupled")
    for temperature in (0, 1):
        options = {"max_new_tokens": 9, "batch_size": 2, "temperature": temperature, "seed": 1}
        fast, plain = (d.generate(PROMPTS, **options) for d in (decoder, decoder.without_draft()))
        assert [result.tokens for result in fast] == [result.tokens for result in plain]
        assert all(result.stats.drafted for result in fast)
