"""Beam search on table models, against the naive searches."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_jax import ModelGuesser, Settings, Source, Status, Tokens
from spec_jax.core import logits_processors
from spec_jax.core.beam_rules import EarlyStopping, T5xRules, TransformersRules
from spec_jax.core.beams import BeamParts, _describe_round, beam_search, start
from spec_jax.drafters.forest import BeamDrafter
from spec_jax.drafters.forest_guessers import ModelForestGuesser
from tests.naive_beams import t5x_search, table_log_probs, transformers_search
from tests.tables import STATES, Table, constant, near, table

CAPACITY, VOCAB, PROMPTS = 12, 5, [1, 2, 3]
EARLY = {False: EarlyStopping.HEURISTIC, True: EarlyStopping.AT_ONCE, "never": EarlyStopping.NEVER}
_search = jax.jit(beam_search, static_argnames="capacity")


def search(target, rules, limits, ends, forest=None, draft=None, processors=(), fixed=False):
    """The output, and each row's (score, tokens)."""
    drafter = forest and BeamDrafter(
        ModelForestGuesser(ModelGuesser(draft or near(target, 0.3))), *forest
    )
    prompts = Tokens(np.array(PROMPTS)[:, None], np.ones(len(PROMPTS), int))
    limits = np.broadcast_to(limits, len(PROMPTS))
    options = Settings(limits, np.array(ends), controls=processors, fixed_length=fixed)
    output = jax.device_get(_search(BeamParts(target, rules, drafter), prompts, options, CAPACITY))
    found = [
        [(s, t[:n].tolist()) for t, _, n, s in zip(*row, strict=True) if s > -np.inf]
        for row in zip(*output.hypotheses, strict=True)
    ]
    return output, found


def assert_same(found, steps, expected):
    results, expected_steps = expected
    assert ([tokens for _, tokens in found], steps) == ([t for _, t in results], expected_steps)
    np.testing.assert_allclose([s for s, _ in found], [s for s, _ in results], rtol=1e-5, atol=1e-5)


@st.composite
def tables(draw):
    """Some with impossible tokens, so that there are fewer candidates than beams."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    logits = draw(st.sampled_from([0.5, 2])) * random.normal(size=(STATES, VOCAB))
    banned = random.random(logits.shape) < draw(st.sampled_from([0, 0, 0.7]))
    banned[np.arange(STATES), random.integers(VOCAB, size=STATES)] = False
    return Table(np.where(banned, -np.inf, logits).astype(np.float32))


LIMITS = st.lists(st.integers(3, CAPACITY), min_size=3, max_size=3)
ENDS = st.lists(st.integers(-1, VOCAB - 1), min_size=2, max_size=2)
SHAPES = [(3, None, False), (3, (12, 6, 3), False), (1, (3, 2, 2), True), (7, (4, 4, 1), False)]


@pytest.mark.parametrize("beams, forest, fixed", SHAPES)
@settings(deadline=None, max_examples=60, derandomize=True)
@given(
    tables(),
    LIMITS,
    ENDS,
    st.sampled_from([-1.0, 0.0, 1.0, 2.0]),
    st.sampled_from(list(EARLY)),
    st.integers(0, 2),
    st.integers(0, 3),
)
def test_transformers_rules(
    beams, forest, fixed, target, limits, ends, penalty, early, prefixed, least
):
    prefix = [min(set(range(VOCAB)) - set(ends))] * prefixed
    forced = np.full((3, CAPACITY), -1)
    forced[:, :prefixed] = prefix
    processors = (
        logits_processors.MinimumLength(least, np.array(ends)),
        logits_processors.ForcedTokens(forced),
    )

    def edit(tokens, log_probs):
        return np.where(np.isin(range(VOCAB), ends) & (len(tokens) < least), -np.inf, log_probs)

    rules = TransformersRules(beams, penalty, int(EARLY[early]), prefixed)
    output, found = search(target, rules, limits, ends, forest, None, processors, fixed)
    for row, prompt in enumerate(PROMPTS):
        log_probs = table_log_probs(target, prompt, edit)
        expected = transformers_search(log_probs, beams, limits[row], ends, penalty, early, prefix)
        assert_same(found[row], output.steps[row], expected)
        assert (output.status[row] == Status.NOT_FINITE) == (not expected[0])


@pytest.mark.parametrize("beams, forest, fixed", SHAPES[:3])
@settings(deadline=None, max_examples=60, derandomize=True)
@given(
    tables(),
    LIMITS,
    st.sampled_from([0.0, 0.6, 2.0]),
    st.lists(st.sampled_from([-1, -1, 2, 3]), min_size=4, max_size=4),
    st.sampled_from([-np.inf, -3.0]),
)
def test_t5x_rules(beams, forest, fixed, target, limits, alpha, forced, min_sum):
    rules = T5xRules(beams, alpha, min_sum, forced=np.array([forced] * 3))
    output, found = search(target, rules, limits, [1], forest, fixed=fixed)
    for row, prompt in enumerate(PROMPTS):
        log_probs = table_log_probs(target, prompt)
        expected = t5x_search(log_probs, beams, limits[row], [1], alpha, forced, min_sum)
        assert_same(found[row], output.steps[row], expected)


@settings(deadline=None, max_examples=60, derandomize=True)
@given(tables(), st.sampled_from([0.0, 0.6, 2.0]), st.integers(1, 2))
def test_t5x_rules_may_stop_once_the_best_are_final(target, alpha, wanted):
    rules = T5xRules(3, alpha, forced=np.full((3, 4), -1))
    whole, expected = search(target, rules, CAPACITY, [1])
    early, found = search(target, rules.replace(wanted=wanted), CAPACITY, [1])
    assert [row[:wanted] for row in found] == [row[:wanted] for row in expected]
    assert (early.steps <= whole.steps).all()


def test_and_they_do_stop_sooner():
    ending = constant(0.05, 0.8, 0.07, 0.05, 0.03)
    rules = T5xRules(3, 0.0, forced=np.full((3, 4), -1))
    whole, early = (search(ending, rules.replace(wanted=n), CAPACITY, [1])[0] for n in (0, 1))
    assert (early.steps < whole.steps).all()


@pytest.mark.parametrize("forest", [None, (12, 6, 3)])
@pytest.mark.parametrize("end", range(VOCAB))
@pytest.mark.parametrize(
    "chances", [(0.2,) * 5, (0.41, 0.27, 0.17, 0.11, 0.04)], ids=["ties", "ranks"]
)
def test_an_end_token_at_every_rank_and_exact_ties(forest, end, chances):
    """Two steps only: after more, the order in which equal terms were added would break ties."""
    target, free = constant(*chances), np.full((3, 4), -1)
    limit = CAPACITY if len(set(chances)) == 1 else 2
    log_probs = table_log_probs(target, 1)
    output, found = search(target, T5xRules(3, forced=free), limit, [end], forest)
    assert_same(found[0], output.steps[0], t5x_search(log_probs, 3, limit, [end]))
    output, found = search(target, TransformersRules(3, 0.0), limit, [end], forest)
    assert_same(found[0], output.steps[0], transformers_search(log_probs, 3, limit, [end], 0.0))


def test_a_perfect_draft_serves_every_step_and_a_broken_one_none():
    target, rules = table(), TransformersRules(3, 0.0)
    plain, expected = search(target, rules, CAPACITY, [-1])
    perfect, found = search(target, rules, CAPACITY, [-1], (18, 6, 3), target)
    assert found == expected
    assert (plain.rounds == 12).all() and (perfect.rounds == 3).all()
    assert perfect.sources[0].tolist() == ([Source.DRAFT] * 3 + [Source.TARGET]) * 3
    broken, found = search(target, rules, CAPACITY, [-1], (12, 6, 3), Table(target.logits * np.nan))
    assert found == expected and not broken.drafted.any()


def test_a_forest_grows_from_the_targets_logits_where_it_has_them():
    """The draft gets the order of the two likeliest tokens wrong, and the third is never kept."""
    target, draft = constant(0.6, 0.3, 0.1), constant(0.3, 0.6, 0.1)
    parts = BeamParts(
        target, TransformersRules(1), BeamDrafter(ModelForestGuesser(ModelGuesser(draft)), 1, 1, 1)
    )
    state = start(parts, Tokens(np.array([[1]]), np.array([1])), CAPACITY)
    now = _describe_round(parts, state, Settings(np.array([5]), np.array([-1])))
    known = state.draft_state._replace(
        logits=np.log([[[0.6, 0.3, 0.1]] * 2], dtype=np.float32), places=np.array([[1]])
    )
    guesses = [
        parts.drafter.grow(each, now)[0].tokens.item() for each in (state.draft_state, known)
    ]
    assert guesses == [1, 0]


def test_nan_logits_and_a_limit_above_the_capacity_are_reported():
    rules = TransformersRules(3, 0.0)
    assert (
        search(Table(table().logits * np.nan), rules, 5, [1])[0].status == Status.NOT_FINITE
    ).all()
    assert (search(table(), rules, CAPACITY + 1, [-1])[0].status == Status.NO_ROOM).all()
