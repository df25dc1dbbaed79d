"""Sessions on table models, against the naive decoder and against the loop on one row."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spec_jax import InputError, Parts, Request, RowOptions, Session, Source, Stats, Status
from spec_jax.core import logits_processors
from spec_jax.core.verifiers import CoupledVerifier, LossyVerifier, TokenVerifier
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.model import ModelGuesser
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.drafters.records import Decision, DraftShape, Reason, RoundCosts
from spec_jax.drafters.tree import ModelTreeGuesser, Tree
from spec_jax.hardware.choice import choose_placement
from spec_jax.hardware.costs import PassCost
from spec_jax.hardware.kernel.calls import KERNEL
from spec_jax.models.assembly import assemble
from spec_jax.runtime import memory_plan
from spec_jax.runtime.engine import Engine
from tests import tiny
from tests.tables import Table, naive_greedy, near, rows, run, table


class Refillable(Table):
    supports_refill = True


TARGET = Refillable(2 * table(vocab=12).logits)
DRAFT = Refillable(near(TARGET).logits)
# A pass over 5 tokens is as much arithmetic as reading.
COSTS = RoundCosts(PassCost(5, 1), PassCost(0.3, 0.02))
POLICY = DraftPolicy(KERNEL, DraftShape(5), COSTS, gamma=5)
END = 11


class Done(NamedTuple):
    tokens: list
    sources: list
    status: Status
    drafted: int
    steps: range  # Those in which it ran.


def engine(verifier=None, target=TARGET, draft=DRAFT):
    drafter = Chain(ModelGuesser(draft), 5, 0.3, POLICY)
    return Engine(
        Parts(target, drafter, verifier or TokenVerifier()), shortest_bucket=4, capacity=48
    )


def finish(session, requests, rounds=99):
    handles = [session.submit(request) for request in requests]
    updates = {handle: [] for handle in handles}
    for step in itertools.count():
        if not len(session):
            break
        for update in session.step(rounds):
            updates[update.handle].append((step, update))
    return [
        Done(
            [token for _, update in own for token in update.tokens],
            [source for _, update in own for source in update.sources],
            own[-1][1].status,
            own[-1][1].drafted,
            range(own[0][0], own[-1][0] + 1),
        )
        for own in updates.values()
    ]


def prefills(plans):
    return [prefill for step in plans for plan in step for prefill in plan.prefills]


def most_at_once(results):
    return np.bincount([step for each in results for step in each.steps]).max()


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_rows_are_refilled_and_each_request_gets_its_own_output(batch_size):
    prompts = [[1 + n % 9] * (8 - n // 6) for n in range(40)]  # In two buckets.
    limits = [40 if n == 1 else 1 + n % 7 for n in range(40)]
    requests = [Request(ids, RowOptions(limit)) for ids, limit in zip(prompts, limits, strict=True)]
    results = finish(Session(engine(), [-1], batch_size), requests, rounds=1)
    assert [each.tokens for each in results] == list(
        map(naive_greedy, [TARGET] * 40, prompts, limits)
    )
    assert most_at_once(results) == batch_size
    # Later requests did not wait for the slow one, unless it had the only row.
    assert (results[batch_size + 1].steps.start in results[1].steps) == (batch_size > 1)


def test_each_row_has_its_own_options():
    choices = [
        {},
        {"temperature": 1.0, "seed": 1},
        {"temperature": 2.0, "top_k": 3, "seed": 2**40},
        {"temperature": 1.5, "top_p": 0.6, "seed": 1},
        {"repetition_penalty": 3.0, "min_new_tokens": 9},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 12},
        {"no_repeat_ngram_size": 1, "temperature": 1.0},
    ]
    requests = [
        Request([3], RowOptions(14 + n, **choice), sample_id=n, prefix=[4, 4, 7][: n % 2 * 3])
        for n, choice in enumerate(choices * 2)
    ]
    results = finish(Session(engine(CoupledVerifier()), [END], 4), requests)

    def alone(request):
        options, forced = request.options, [*request.prefix, -1, -1, -1][:3]
        processors = (
            logits_processors.RepetitionPenalty(float(options.repetition_penalty)),
            logits_processors.NoRepeatedNgrams(options.no_repeat_ngram_size),
            logits_processors.MinimumLength(options.min_new_tokens, np.array([END])),
            logits_processors.ForcedTokens(np.array([forced])),
        )
        words = np.array(divmod(options.seed or 0, 2**32), np.uint32)
        sampling = {"top_k": options.top_k or 0, "top_p": options.top_p or 1.0}
        output = run(
            Parts(TARGET), [3], options.max_new_tokens, [END], jax.random.wrap_key_data(words),
            np.array([request.sample_id]), controls=processors, temperature=options.temperature,
            **sampling,
        )  # fmt: skip
        return rows(output)[0]

    assert [each.tokens for each in results] == list(map(alone, requests))
    assert len({tuple(each.tokens) for each in results}) == len(requests)


def test_a_full_batch_does_not_draft_and_a_draining_one_does():
    requests = [Request([n % 11], RowOptions(40 if n == 0 else 6)) for n in range(16)]
    session = Session(engine(draft=TARGET), [-1], 16)
    slow, *quick = finish(session, requests, rounds=1)
    assert not any(each.drafted for each in quick)
    assert slow.tokens == naive_greedy(TARGET, 0, 40)
    # The draft is the target, so a guess is wrong only if it did not catch up with the text.
    assert set(slow.sources[:6]) == {0}
    assert set(slow.sources[6:]) == {0, 1}

    session.submit(requests[0])
    session.step(1)
    assert session.batch.rows.state.draft_state is not None
    for request in requests[1:]:
        session.submit(request)
    session.step(1)
    assert session.batch.rows.state.draft_state is None


@pytest.mark.parametrize(
    "verifier, temperature",
    [(TokenVerifier(), 1.0), (LossyVerifier(0.3), 0.0)],
    ids=["token", "lossy"],
)
@pytest.mark.slow
def test_the_load_never_adapts_a_row_whose_text_it_could_change(verifier, temperature):
    requests = [Request([n % 11], RowOptions(20, temperature), sample_id=n) for n in range(24)]
    alone, crowded = (finish(Session(engine(verifier), [END], n), requests) for n in (1, 16))
    assert [each[:4] for each in alone] == [each[:4] for each in crowded]
    assert all(each.drafted for each in crowded)


def test_a_cancelled_request_gives_up_its_row_or_its_place_in_line():
    session = Session(engine(), [-1], 1)
    running, waiting = (session.submit(Request([n], RowOptions(40))) for n in (1, 2))
    assert [update.handle for update in session.step(1)] == [running]
    session.cancel(running)
    session.cancel(waiting)
    session.cancel(waiting)
    assert session.step() == []
    assert finish(session, [Request([3], RowOptions(9))])[0].tokens == naive_greedy(TARGET, 3, 9)


def test_broken_logits_end_only_their_own_row():
    logits = TARGET.logits.copy()
    logits[4 + 3] = np.nan  # The first state of the prompt [4].
    requests = [Request([n], RowOptions(2)) for n in (1, 4, 2, 5, 6)]
    results = finish(Session(engine(target=Refillable(logits)), [-1], 3), requests)
    assert results.pop(1).status == Status.NOT_FINITE
    assert [each.tokens for each in results] == [naive_greedy(TARGET, n, 2) for n in (1, 2, 5, 6)]


@pytest.mark.slow
def test_requests_that_cannot_share_rows_wait_their_turn():
    def only(token):
        return lambda logits, text, generated: jnp.where(jnp.arange(12) == token, logits, -jnp.inf)

    options = [RowOptions(3, logits_fn=only(5)), RowOptions(3, logits_fn=only(6)), RowOptions(60)]
    results = finish(
        Session(Engine(Parts(TARGET), capacity=48), [-1], 2),
        [Request([1], each) for each in options],
    )
    assert [each.tokens for each in results] == [[5] * 3, [6] * 3, naive_greedy(TARGET, 1, 60)]


def test_without_refills_a_batch_shares_its_sampler_and_waits_for_its_slowest_row():
    plain = Table(TARGET.logits)
    options = [RowOptions(9), RowOptions(2), RowOptions(2), RowOptions(9, temperature=5.0)]
    session = Session(Engine(Parts(plain), capacity=48), [-1], 2)
    results = finish(session, [Request([1], each) for each in options], rounds=1)
    assert [each.steps.start for each in results] == [0, 0, 9, 11]
    assert results[0].tokens == naive_greedy(plain, 1, 9) != results[3].tokens


def test_the_memory_plan_bounds_the_rows(monkeypatch):
    monkeypatch.setattr("spec_jax.runtime.memory_plan.most_guesses", lambda rows: 7)
    plain = Engine(Parts(TARGET), capacity=48)
    # The table's cache, the text and three output buffers, with a few counts; and a block's logits.
    row_bytes = 4 * (2 * (1 + 48 + 16) + 3 * 48 + 6) + 5 * 4 * 12 * 8
    for memory, expected in [
        (1.5 * row_bytes, 1),
        (2 * 3.9 * row_bytes, 2),
        (2 * 4.1 * row_bytes, 4),
        (1e9, 16),
    ]:
        monkeypatch.setattr(memory_plan, "device_bytes", lambda m=memory: m + TARGET.logits.nbytes)
        assert memory_plan.fitting(plain, memory_plan.shape_for(plain, 16, 5, 48)).rows == expected
    monkeypatch.setattr(memory_plan, "device_bytes", lambda: 4 * row_bytes + TARGET.logits.nbytes)
    assert most_at_once(finish(Session(plain, [-1], 16), [Request([1], RowOptions(3))] * 9)) == 2


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Request([]), "1 to 8192 ids"),
        (lambda: Request([1], RowOptions(1), prefix=[1, 2]), "prefix"),
        (lambda: Session(engine(), [1], 0), "batch_size"),
        (lambda: Session(engine(), [1], 1).submit(Request([12])), "0 to 11"),
        (lambda: Chain(ModelGuesser(DRAFT), gamma="auto"), "gamma"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("kernel, options", [(False, {}), (True, {"num_beams": 64})])
def test_a_request_that_cannot_fit_is_refused_at_once(monkeypatch, kernel, options):
    """Through XLA the prompt's attention is too large, and on the kernel the beams' cache."""
    backend = choose_placement("auto", kernel=kernel).backend
    placed = {
        n: choose_placement("auto", kernel=kernel).place(n, np.asarray(t))
        for n, t in tiny.random_tensors(tiny.T5, 0).items()
    }
    session = Session(Engine(Parts(assemble(tiny.T5, backend, placed))), [-1], 4)
    monkeypatch.setattr(memory_plan, "device_bytes", lambda: 1e8)
    session.submit(Request([1] * 2000 if kernel else [1], RowOptions(9)))
    with pytest.raises(InputError, match=r"needs \d\.\d GB .* has 0\.1 GB; lower max_new_tokens"):
        session.submit(Request([1] * 2000, RowOptions(16_000 if kernel else 9, **options)))


def test_a_short_request_does_not_wait_for_another_groups_whole_list():
    session = Session(engine(), [-1], 2)
    for _ in range(20):
        session.submit(Request([1], RowOptions(4)), group="list")
    session.step(1)
    short, finished = session.submit(Request([2], RowOptions(1)), group="short"), []
    while short not in finished:
        finished += [each.handle for each in session.step(1) if each.status != Status.RUNNING]
    assert len(finished) <= 3


def test_the_samples_of_a_prompt_share_one_prefill(plans):
    requests = [Request([n // 6], RowOptions(3, 2.0), sample_id=n) for n in range(12)]
    together = finish(Session(engine(CoupledVerifier()), [-1], 4), requests)
    assert [prompt.ids for each in prefills(plans) for prompt in each.prompts] == [(0,), (1,)]
    alone = finish(Session(Engine(Parts(TARGET), capacity=48), [-1], 1), requests)
    assert [each.tokens for each in together] == [each.tokens for each in alone]


def test_a_draft_that_keeps_missing_is_turned_off_for_a_single_row_too():
    wrong = Refillable(-TARGET.logits)
    slow = dataclasses.replace(POLICY, costs=dataclasses.replace(COSTS, guess=PassCost(2, 0.02)))
    parts = Parts(TARGET, Chain(ModelGuesser(wrong), 5, 0.3, slow))
    session = Session(Engine(parts, shortest_bucket=4, capacity=48), [-1], 1)
    results = finish(session, [Request([n], RowOptions(40)) for n in range(6)], rounds=4)
    # It is tried again now and then, as its misses fade from the count.
    assert 0 < sum(each.drafted for each in results[2:]) < 0.2 * 4 * 40
    assert [each.tokens for each in results] == [naive_greedy(TARGET, n, 40) for n in range(6)]


def test_a_running_row_changes_between_a_chain_and_a_tree(monkeypatch):
    """The draft is the target, so a guess is wrong only if its new state lacks some text."""
    shapes = itertools.cycle(
        [DraftShape(3), DraftShape(2, 7, 4), DraftShape(), DraftShape(3, 7, 4)]
    )
    monkeypatch.setattr(
        DraftPolicy, "choose", lambda _, load, seen: Decision(next(shapes), Reason.GIVEN, load)
    )
    own = engine(CoupledVerifier(), target := Refillable(9 * TARGET.logits), target)
    (done,) = finish(Session(own, [-1], 1), [Request([3], RowOptions(40))], rounds=1)
    assert done.tokens == naive_greedy(target, 3, 40) and Source.CORRECTED not in done.sources
    assert len(done.steps) < 16


def test_a_trees_other_guesses_do_not_count_towards_alpha():
    """The draft's second choice is always the target's, so a tree is right and α is 0."""
    logits = TARGET.logits.copy()
    logits[np.arange(len(logits)), logits.argmin(1)] = logits.max(1) + 0.1
    tree = Tree(ModelTreeGuesser(Refillable(logits)), gamma=4, depth=1)
    session = Session(own := Engine(Parts(TARGET, tree), None, 4, 48), [-1], 1)
    session.submit(Request([3], RowOptions(20)))
    updates = [update for _ in range(20) for update in session.step(1)]
    sources = [source for update in updates for source in update.sources]
    stats = Stats.of_sources(sources, updates[-1].drafted, updates[-1].alternatives)
    assert (stats.tokens_per_round, stats.alpha) == (2, 0)
    assert "2.0 tokens a round, α = 0.00" in own.summary.sentence()
    assert Stats.of_sources([0, 0], drafted=0).as_dict()["alpha"] is None
