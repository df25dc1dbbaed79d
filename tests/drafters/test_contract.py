"""Every drafter with every verifier that it may have gives the target's own output."""

import types

import numpy as np
import pytest

import spec_jax
from spec_jax.core.logits_processors import NoRepeatedNgrams, RepetitionPenalty
from spec_jax.core.loop import Parts
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.lookup import LookupGuesser
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.ngram import NgramGuesser
from spec_jax.drafters.tree import ModelTreeGuesser, Tree
from spec_jax.loading.loader import prepare
from spec_jax.loading.rules import VERIFIERS
from spec_jax.runtime.scoring import answer_log_probs
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL
from tests.tables import goodness_of_fit, naive_greedy, naive_law, near, rows, run, table
from tests.tiny import CAUSAL, random_head, tiny_model

TARGET = table(4)
PROMPT = [0, 1, 2, 1, 1, 0, 2]
TEXTS = [[0, 1, 2, 2, 1, 3], [0, 2, 1, 1]]
GUESSERS = {
    "model": ModelGuesser(near(TARGET)),
    "lookup": LookupGuesser(4),
    "unigram": NgramGuesser.count(TEXTS, 1, 4),
    "bigram": NgramGuesser.count(TEXTS, 2, 4),
}
CHAINS = {name: Chain(guesser, 3, min_chance=0.2) for name, guesser in GUESSERS.items()}
CHAINS["lookup+model"] = ChainWithLookup(
    Chain(ModelGuesser(near(TARGET), 4), 2, 0.7), LookupGuesser(4), 2, 0.1
)
PAIRS = {
    f"{name}-{rule}": Parts(TARGET, drafter, VERIFIERS[rule])
    for name, drafter in CHAINS.items()
    for rule in VERIFIERS
} | {
    "tree-coupled": Parts(TARGET, Tree(ModelTreeGuesser(near(TARGET)), 5, 3), VERIFIERS["coupled"])
}


@pytest.mark.parametrize(
    "pair",
    [p if p.startswith("model") else pytest.param(p, marks=pytest.mark.slow) for p in PAIRS],
)
@pytest.mark.optimized
def test_the_distribution_of_whole_sequences_and_the_greedy_path(pair):
    sampling = {"temperature": 0.8, "top_p": 0.95}
    output = run(PAIRS[pair], [PROMPT] * 30_000, 5, ends=(3,), capacity=5, **sampling)
    assert goodness_of_fit(rows(output), naive_law(TARGET, PROMPT, 5, (3,), **sampling)) > 1e-3
    assert 0 < (output.sources == 1).sum() < output.drafted.sum()

    prompts = np.random.default_rng(0).integers(4, size=(30_000, 7))
    output = run(PAIRS[pair], prompts, 5, ends=(3,), capacity=5, temperature=0.0, top_p=0.95)
    assert rows(output)[:200] == [naive_greedy(TARGET, each, 5, (3,)) for each in prompts[:200]]


@pytest.mark.parametrize(
    "rule, tree, lookup, design",
    [
        ("token", None, True, {"sources": (1,), "rank": 2, "shortlist": [0, 2, 3]}),
        ("block", None, False, {"sources": (1,), "rank": 2}),
        ("coupled", 5, False, {}),
    ],
    ids=["dspark+lookup", "dspark", "medusa-tree"],
)
@pytest.mark.optimized
@pytest.mark.slow
def test_the_distribution_of_whole_sequences_with_a_head(rule, tree, lookup, design):
    target = tiny_model(CAUSAL)
    drafter = GuessSource(head=random_head(target, **design), lookup=lookup).drafter(
        target, "auto", tree
    )
    if not (tree or lookup):
        drafter = drafter.replace(min_chance=0.2)  # So that its confidence cuts some blocks short.

    def after(prompt, tokens):
        return np.float64(answer_log_probs(target, prompt, [*tokens, 0])[-1])

    output = run(
        Parts(target, drafter, VERIFIERS[rule]),
        [PROMPT] * 8000,
        4,
        (3,),
        capacity=4,
        temperature=0.8,
    )
    law = naive_law(types.SimpleNamespace(after=after), PROMPT, 4, (3,), temperature=0.8)
    assert goodness_of_fit(rows(output), law) > 1e-3
    assert 0 < (output.sources == 1).sum() < output.drafted.sum()


@pytest.mark.parametrize("pair", ["lookup+model-coupled", "tree-coupled"])
def test_controls_hold_at_every_place_of_a_block_up_to_the_last_slot(pair):
    options = {"controls": (RepetitionPenalty(1.5), NoRepeatedNgrams(5)), "temperature": 0.3}
    fast, plain = (run(each, range(16), 32, **options) for each in (PAIRS[pair], Parts(TARGET)))
    assert rows(fast) == rows(plain)
    assert fast.lengths.max() == 32


@pytest.fixture(scope="module")
def plain():
    return spec_jax.load(T5_SMALL)


@pytest.mark.parametrize(
    "draft, tree",
    [
        ("lookup", None),
        pytest.param(f"lookup+{FLAN_SMALL}", None, marks=pytest.mark.exhaustive),
        pytest.param("unigram:{}", None, marks=pytest.mark.exhaustive),
        pytest.param("bigram:{}", None, marks=pytest.mark.exhaustive),
        ("layers:5", None),
        (FLAN_SMALL, 16),
    ],
)
@pytest.mark.slow
def test_real_weights_give_the_same_tokens_and_bits(plain, tmp_path, draft, tree):
    """When greedy, the three rules are one; coupled sampling is compared token for token."""
    (tmp_path / "text.txt").write_text("\n".join(r.text for r in plain.generate(PROMPTS)))
    gamma = 3 if draft == "layers:5" else "auto"  # It is so slow that "auto" would turn it off.
    loader = prepare(T5_SMALL, draft.format(tmp_path / "text.txt"), tree=tree, gamma=gamma)
    engine = loader.engine(plain.engine.parts.target, loader.load_draft())
    fast = spec_jax.Decoder(engine, plain.encoder, plain.end_tokens)
    accepted = 0
    for options in ({}, {"temperature": 0.7, "seed": 2, "max_new_tokens": 40}):
        results, expected = (each.generate(PROMPTS, **options) for each in (fast, plain))
        assert [(r.tokens, r.logprobs) for r in results] == [
            (r.tokens, r.logprobs) for r in expected
        ]
        accepted += sum(result.stats.accepted for result in results)
    assert accepted > 0


def test_a_tree_with_a_chains_rule_is_refused_by_the_loop_too():
    with pytest.raises(spec_jax.InputError, match="coupled"):
        run(PAIRS["tree-coupled"]._replace(verifier=VERIFIERS["token"]), [1], 4)
