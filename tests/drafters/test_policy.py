import dataclasses
import math
import re

import numpy as np
import pytest

from spec_jax.core.loop import Parts
from spec_jax.core.verifiers import TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.drafters.records import NO_DRAFT, Acceptance, DraftShape, Load, Reason, RoundCosts
from spec_jax.drafters.summary import Counts, DraftSummary
from spec_jax.hardware.costs import PassCost
from spec_jax.hardware.kernel.calls import KERNEL
from spec_jax.hardware.traits import ACCELERATOR, XLA_ON_CPU
from tests.tables import Table, naive_greedy, near, rows, run, table

TARGET = Table(4 * table(vocab=20).logits)
UNSEEN, MISSED = Acceptance(), Acceptance(10, 1000)


def policy(free_tokens, traits=KERNEL, gamma=11, guess=0.05, prefill=0.0, **fields):
    """A pass over `free_tokens` tokens is as much arithmetic as reading."""
    target, step = PassCost(1, 1 / free_tokens), PassCost(guess, guess / free_tokens)
    costs = RoundCosts(target, step, prefill=PassCost(0, prefill))
    return DraftPolicy(traits, DraftShape(gamma), costs, gamma, **fields)


def drafts(policy, running, rows=None):
    return policy.choose(Load(rows or running, running), UNSEEN).shape.steps > 0


def test_drafting_stops_where_arithmetic_sets_the_pace():
    assert [drafts(policy(8), rows) for rows in (1, 2, 4, 12, 32)] == [1, 1, 1, 0, 0]
    assert [drafts(policy(8), running, 32) for running in (1, 2, 8)] == [1, 1, 0]
    assert drafts(policy(240), 32)


def test_where_padding_is_computed_the_rows_count_and_not_the_load():
    assert not drafts(policy(8, XLA_ON_CPU), 1, 32)
    widths = [policy(240, XLA_ON_CPU).usual_shape(Load(rows)).steps for rows in (1, 32, 128)]
    assert widths[0] == 11 > widths[1] > widths[2]


def test_each_row_guesses_less_in_a_fuller_batch():
    parts = Parts(TARGET, Chain(ModelGuesser(near(TARGET)), 11, 0.1, policy(12)), TokenVerifier())
    drafted = []
    for load in (1, 4, 8):
        output = run(parts, [3] * 8, np.where(np.arange(8) < load, 200, 0), capacity=200)
        assert rows(output)[0] == naive_greedy(TARGET, 3, 200)
        drafted.append(output.drafted[0] / output.rounds[0])
    assert drafted[0] > drafted[1] > drafted[2] > 0


def test_a_scan_follows_the_record_but_not_for_a_small_gain():
    def steps(record, **load):
        return policy(240, ACCELERATOR).choose(Load(**load), Acceptance(*record)).shape.steps

    assert [steps(each) for each in [(55, 300), (150, 300), (0, 0), (295, 300)]] == [1, 3, 7, 11]
    assert (steps((195, 300)), steps((195, 300), current=DraftShape(3))) == (7, 3)
    assert steps((295, 300), one_shape=True) == steps((150, 300), one_shape=True) == 7


def test_rows_whose_text_could_change_go_by_typical_rates_alone():
    typical = policy(240, ACCELERATOR).costs
    slow = policy(2, ACCELERATOR, guess=0.9, typical_costs=typical)
    decision = slow.choose(Load(32, 32, deterministic=False), MISSED)
    assert decision[:2] == (DraftShape(7), Reason.REPRODUCIBLE)
    assert slow.typical().min_chance(1) == policy(240, ACCELERATOR).min_chance(1)


def test_a_forest_is_as_large_as_pays():
    def shape(free_tokens, rows=1):
        return policy(free_tokens, forest_depth=5).usual_shape(Load(rows, rows, beams=4))

    assert [shape(240), shape(240, rows=64), shape(4)] == [
        DraftShape(5, 64, 25),
        NO_DRAFT,
        NO_DRAFT,
    ]
    shapes = [DraftShape.forest(nodes, 4)[:3] for nodes in (2, 16, 32)]
    assert shapes == [(1, 2, 2), (3, 16, 10), (5, 32, 12)]


def test_a_tree_fills_the_time_that_offloaded_weights_take():
    costs = RoundCosts(PassCost(1, 1 / 200, fetching=0.9), PassCost(0.01))
    offloaded = dataclasses.replace(policy(200), costs=costs, tree_depth=24)
    shapes = [offloaded.choose(Load(rows, rows), UNSEEN).shape for rows in (1, 4, 16)]
    assert [each.nodes for each in shapes] == [128, 32, 0]


@pytest.mark.parametrize(
    "own, load, seen, reason, words",
    [
        (policy(8), Load(32, 32), UNSEEN, Reason.FULL_BATCH, "batch of 32 .* up to 7"),
        (policy(8), Load(), MISSED, Reason.LOW_ACCEPTANCE, r"α = 0.03\); it pays from about 0.20"),
        (policy(8, guess=0.9), Load(), UNSEEN, Reason.SLOW_DRAFT, "90% of the target's"),
        (
            policy(8, prefill=1),
            Load(1, 1, 1, 0, 1, 9, 99),
            UNSEEN,
            Reason.SHORT_ANSWERS,
            "longer an",
        ),
        (policy(8), Load(tokens_to_come=0), UNSEEN, Reason.NOTHING_TO_GUESS, "nothing to guess"),
        (policy(8), Load(beams=4), UNSEEN, Reason.NO_FOREST, "cannot guess for a beam search"),
        (policy(4, forest_depth=5), Load(beams=4), UNSEEN, Reason.COSTLY_FOREST, "for 4 beams"),
        (policy(1, forest_depth=5), Load(one_beam=True), UNSEEN, Reason.COSTLY_FOREST, "; a small"),
    ],
)
def test_a_draft_that_is_off_says_why_and_what_would_help(own, load, seen, reason, words):
    decision, summary = own.choose(load, seen), DraftSummary(own)
    assert decision[:2] == (NO_DRAFT, reason)
    summary.add(decision, Counts(tokens=100, rounds=100))
    assert re.fullmatch(rf"The draft was off, because [^\n]*{words}[^\n]*\.", summary.sentence())


def test_the_saving_comes_from_the_counts_and_the_costs():
    own = policy(math.inf, guess=0.1)
    summary, decision = DraftSummary(own), own.choose(Load(), UNSEEN)
    summary.add(decision, Counts(tokens=300, rounds=100, drafted=500, agreed=200, judged=250))
    # 300 plain steps, against 100 rounds of one step and five guesses of a tenth each.
    assert summary.sentence() == (
        "The draft made decoding an estimated 2.0× as fast, which saved about 2 minutes "
        "(3.0 tokens a round, α = 0.80)."
    )
    summary.add(own.choose(Load(64, 64), MISSED), Counts(tokens=900, rounds=900))
    assert summary.sentence().startswith("The draft was off for 75% of the tokens, because few")


def test_a_fixed_draft_that_loses_says_so():
    fixed = dataclasses.replace(policy(math.inf, guess=0.5), gamma=0)
    summary = DraftSummary(fixed)
    summary.add(fixed.choose(Load(), UNSEEN), Counts(10, 10, 40, 0, 10))
    assert "0.3× as fast, which cost about 20 s" in summary.sentence()
    assert "leave gamma and tree out" in summary.sentence()


def test_a_tree_is_chosen_while_its_tokens_are_cheap_and_its_branches_are_of_use():
    own = policy(200, ACCELERATOR, gamma=15, tree_depth=16, bitwise_rows=4)

    def shape(rows, alpha):
        return own.choose(Load(rows, rows), Acceptance(1e6 * alpha, 1e6)).shape[:2]

    assert [shape(rows, 0.75) for rows in (1, 4)] == [(7, 15)] * 2
    assert shape(16, 0.75)[1] == 7 and shape(64, 0.75) == (3, 0) and shape(512, 0.75) == (0, 0)
    assert shape(1, 0.3) == (3, 15) and shape(1, 0.99)[0] == 15
    assert own.choose(Load(deterministic=False), UNSEEN).shape == DraftShape(7)
    assert policy(7, tree_depth=16).choose(Load(), UNSEEN).shape == DraftShape(11)  # A CPU.
