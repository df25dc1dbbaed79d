import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import spec_jax
from spec_jax.core import loop
from spec_jax.core.loop import Parts, Source, Status
from spec_jax.core.protocols import Settings, Tokens
from tests.tables import Table, naive_greedy, near, rows, run, speculate, table

TARGET = table(vocab=12)
PROMPTS = list(range(16))


@pytest.mark.parametrize("gamma", [0, 1, 4, 7])
def test_greedy_output_equals_the_naive_decoders(gamma):
    parts = speculate(TARGET, near(TARGET, 0.3), gamma) if gamma else Parts(TARGET)
    output = run(parts, PROMPTS, 30, ends=(3, 5))
    expected = [naive_greedy(TARGET, prompt, 30, (3, 5)) for prompt in PROMPTS]
    assert rows(output) == expected
    assert output.status.tolist() == [
        Status.STOP if tokens[-1] in (3, 5) else Status.LENGTH for tokens in expected
    ]
    assert not (output.tokens * (np.arange(32) >= output.lengths[:, None])).any()


def test_an_end_token_anywhere_in_an_accepted_block_stops_the_row():
    whole = naive_greedy(TARGET, 0, 30)
    for end in set(whole):
        output = run(speculate(TARGET, TARGET, 7), [0], 30, ends=(end,))
        assert rows(output) == [whole[: whole.index(end) + 1]]
        assert output.status == Status.STOP


def test_every_limit_is_met_exactly():
    limits = np.arange(0, 17)
    output = run(speculate(TARGET, TARGET, 7), [2] * 17, limits)
    assert rows(output) == [naive_greedy(TARGET, 2, limit) for limit in limits]


def test_a_limit_above_the_capacity_is_reported():
    output = run(speculate(TARGET, TARGET, 7), [2, 2], np.array([9, 10]), capacity=9)
    assert rows(output) == [naive_greedy(TARGET, 2, 9)] * 2
    assert output.status.tolist() == [Status.LENGTH, Status.NO_ROOM]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_perfect_draft_is_accepted_round_after_round(temperature):
    output = run(speculate(TARGET, TARGET, 4), PROMPTS, 30, temperature=temperature)
    assert set(output.rounds) == {6}
    assert set(output.drafted) == {24}
    assert (output.sources[:, :30] == ([Source.DRAFT] * 4 + [Source.TARGET]) * 6).all()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_each_row_of_a_batch_equals_its_solo_run(temperature):
    parts = speculate(TARGET, near(TARGET, 0.4), 4, min_chance=0.01)
    together = run(parts, PROMPTS, 30, ends=(3,), temperature=temperature)
    assert {0, 1, 2} <= {int(np.argmax(row != Source.DRAFT)) for row in together.sources}
    for row in PROMPTS:
        alone = run(parts, [row], 30, (3,), sample_ids=np.array([row]), temperature=temperature)
        for ours, theirs in zip(*map(jax.tree.leaves, (alone, together)), strict=True):
            np.testing.assert_allclose(ours[0], theirs[row], rtol=1e-5)


def test_logprobs_are_the_targets_own():
    output = run(speculate(TARGET, near(TARGET), 4), [1], 20, temperature=0.6, top_k=3)
    (tokens,) = rows(output)
    expected = [log_softmax(TARGET.after([1], tokens[:i]))[token] for i, token in enumerate(tokens)]
    np.testing.assert_allclose(output.logprobs[0, :20], expected, atol=1e-5)


@pytest.mark.parametrize("size", [9, 15])
def test_the_draft_may_have_a_smaller_or_larger_vocabulary(size):
    draft = Table(np.pad(TARGET.logits, ((0, 0), (0, 3)), constant_values=9)[:, :size])
    output = run(speculate(TARGET, draft, 4), PROMPTS, 30)
    assert rows(output) == [naive_greedy(TARGET, prompt, 30) for prompt in PROMPTS]
    assert (output.sources == Source.DRAFT).any()


def spoil(model, value):
    logits = model.logits.copy()
    logits[::3, 1:] = value
    logits[::6, 0] = value
    return Table(logits)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_draft_logits_cannot_change_the_output(value):
    parts = speculate(TARGET, spoil(TARGET, value), 4)
    assert rows(run(parts, PROMPTS, 30)) == [naive_greedy(TARGET, p, 30) for p in PROMPTS]
    only_the_best = run(parts, PROMPTS, 30, temperature=1.0, top_k=1)
    assert rows(only_the_best) == [naive_greedy(TARGET, p, 30) for p in PROMPTS]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_target_logits_are_reported(value, temperature):
    output = run(speculate(spoil(TARGET, value), TARGET, 4), PROMPTS, 30, temperature=temperature)
    assert set(output.status) == {Status.NOT_FINITE}


def arguments():
    prompts = Tokens(np.array([[1], [2]]), np.array([1, 1]))
    return speculate(TARGET, near(TARGET), 3), prompts, Settings(12, np.array([-1]))


def test_rounds_run_a_few_at_a_time_give_the_same_output():
    parts, prompts, settings = arguments()
    state, step = loop.start(parts, prompts, settings, 12), jax.jit(loop.advance)
    for done in range(1, 13):
        state = step(parts, state, settings, 1)
        assert state.output.rounds.max() <= done
    assert rows(state.output) == [naive_greedy(TARGET, prompt, 12) for prompt in (1, 2)]


def test_the_two_halves_of_a_round_can_be_jitted_alone():
    parts, prompts, settings = arguments()
    state = loop.start(parts, prompts, settings, 12)
    now, guesser = loop.describe_round(parts, state, settings), parts.drafter.guesser
    scan = jax.jit(spec_jax.draft_scan, static_argnames="gamma")
    proposal = scan(guesser, state.draft_state.guesser, now, gamma=3).proposal
    verdict, _ = jax.jit(spec_jax.verify_step)(TARGET, parts.verifier, state.cache, now, proposal)
    for row, prompt in enumerate((1, 2)):
        guesses, accepted = proposal.tokens[row].tolist(), int(verdict.accepted[row])
        assert guesses == naive_greedy(guesser.model, prompt, 3)
        committed = [*guesses[:accepted], int(verdict.token[row])]
        assert committed == naive_greedy(TARGET, prompt, accepted + 1)


def test_a_generation_is_one_loop_that_never_calls_the_host():
    program = jax.make_jaxpr(spec_jax.decode, static_argnums=3)(*arguments(), 12)
    assert [equation.primitive.name for equation in program.eqns].count("while") == 1
    assert "callback" not in str(program)


def test_prompts_of_the_wrong_shape_are_refused():
    parts, _, settings = arguments()
    with pytest.raises(spec_jax.InputError, match="batch, length"):
        spec_jax.decode(parts, Tokens(np.array([1, 2]), np.array([2])), settings, 12)
