import jax
import numpy as np
import pytest

from spec_jax.core import loop
from spec_jax.core.protocols import Prefill, Settings, Tokens
from spec_jax.core.verifiers import CoupledVerifier, TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.lookup import TRUST, LookupGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.ngram import NgramGuesser
from spec_jax.drafters.tree import DECAY, SHARPNESS, ModelTreeGuesser, Tree
from tests.tables import Table, constant, naive_probabilities, near, run, speculate, table


def tokens(ids):
    return Tokens(jax.numpy.array([[*ids, 9, 9]]), jax.numpy.array([len(ids)]))


@pytest.mark.parametrize(
    "prompt, text, token, trust",
    [
        ([5, 2, 7, 1, 2, 3], [0, 1, 2], 3, TRUST[2]),  # The longest match wins.
        ([8], [0, 4, 6, 4], 6, TRUST[1]),  # The output is searched too.
        ([2, 5, 2, 6, 2, 6], [0, 2], 6, TRUST[1] * 2 / 3),
        ([1, 2], [0, 2], None, 0),  # Padding is not a continuation.
    ],
)
def test_lookup(prompt, text, token, trust):
    guess, _ = LookupGuesser(10).guess(tokens(prompt), tokens(text), np.array([True]))
    assert guess.trust[0] == pytest.approx(trust)
    assert token is None or np.flatnonzero(np.isfinite(guess.logits[0])).tolist() == [token]


@pytest.mark.parametrize(
    "order, last, counts", [(1, 1, [0, 3, 2, 1]), (2, 1, [0, 0, 2, 1]), (2, 3, [0, 3, 2, 1])]
)
def test_tables_count_and_fall_back_to_unigrams(order, last, counts):
    guesser = NgramGuesser.count([[0, 1, 2, 1, 2], [0, 1, 3]], order, 4)
    guess, _ = guesser.guess(None, tokens([0, last]), np.array([True]))
    np.testing.assert_allclose(np.exp(guess.logits[0]), counts, rtol=1e-6)


@pytest.mark.parametrize("fixed_length", [False, True])
def test_a_tree_holds_the_likeliest_prefixes(fixed_length):
    model, size = Table(2 * table(4).logits), 12
    chances, level = {}, {(): 1.0}
    for _ in range(7):
        level = {
            (*prefix, token): chance * DECAY * share
            for prefix, chance in level.items()
            for token, share in enumerate(naive_probabilities(SHARPNESS * model.after([1], prefix)))
        }
        chances |= level

    @jax.jit
    def propose(parts):
        settings = Settings(7, np.array([-1]), fixed_length=fixed_length)
        state = loop.start(parts, Tokens(np.array([[1]]), np.array([1])), settings, 7)
        return parts.drafter.propose(state.draft_state, loop.describe_round(parts, state, settings))

    proposal, _ = propose(loop.Parts(model, Tree(ModelTreeGuesser(model), size, size)))
    paths = [()]
    for token, parent in zip(
        proposal.tokens[0].tolist(), proposal.parents[0].tolist(), strict=True
    ):
        paths.append((*paths[parent], token))
    assert paths[1:] == sorted(chances, key=chances.get, reverse=True)[:size]


@pytest.mark.slow
def test_a_tree_accepts_more_than_a_chain_as_deep():
    target, draft = table(), near(table())
    tree = run(
        loop.Parts(target, Tree(ModelTreeGuesser(draft), 16, 4), CoupledVerifier()), range(40), 32
    )
    chain = run(speculate(target, draft, 4), range(40), 32)
    assert chain.rounds.sum() > 1.3 * tree.rounds.sum()


@pytest.mark.slow
def test_copies_lengthen_a_draft_without_sharing_its_noise():
    """The control makes every slot a coin toss, so shared noise would repeat the first token."""
    coin, tosses = constant(0.5, 0.5), jax.tree_util.Partial(lambda x, *_: jax.numpy.zeros_like(x))
    drafter = ChainWithLookup(Chain(ModelGuesser(coin), 1), LookupGuesser(2), 1)
    parts = loop.Parts(coin, drafter, TokenVerifier())
    output = run(parts, [[0, 1, 0]] * 1000, 2, capacity=2, controls=(tosses,), temperature=1.0)
    assert (output.sources == loop.Source.DRAFT).all()
    assert (output.tokens[:, 0] == output.tokens[:, 1]).mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("width", [6, 9, 13])
def test_a_model_reads_earlier_output_however_wide_the_texts_array_is(width):
    model, prompts, output = table(), tokens([1]), [0, 4, 2, 2, 1, 3]
    text = Tokens(np.array([output + [0] * (width - 6)]), np.array([6]))
    guesser = ModelGuesser(model)
    state = guesser.init(prompts, Prefill(text, None), 8)
    assert state.cached.tolist() == [5]
    text = Tokens(np.array([[*output, 0, 0, 0]]), text.lengths)
    guess, _ = guesser.guess_once(state, text, np.array([True]))
    np.testing.assert_allclose(guess.logits[0], model.after([1], output[1:]))
