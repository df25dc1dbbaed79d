import dataclasses
import types

import jax
import numpy as np
import pytest

from spec_jax import InputError, Parts, Request, RowOptions, Session, TokenVerifier
from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.hardware import host
from spec_jax.hardware.choice import accelerator_placement, choose_placement
from spec_jax.runtime import batch, memory_plan
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.fixed_shapes import FixedShapes
from spec_jax.runtime.loops import Loop
from spec_jax.runtime.plans import BatchView, Entry, History
from spec_jax.runtime.programs import prepare
from spec_jax.runtime.scheduler import schedule
from spec_jax.runtime.shapes import BeamKind
from tests import tiny

GREEDY = RowOptions(24)
SAMPLED = RowOptions(24, temperature=1.0, top_p=0.9, seed=2)


def engine_for(placement, config=tiny.T5, *verifier):
    def model(seed):
        tensors = jax.tree.map(np.asarray, tiny.random_tensors(config, seed))
        return load_model(Checkpoint("tiny", config, (), tensors.__getitem__), placement)

    drafter = GuessSource(model(1)).drafter(target := model(0), "auto")
    return Engine(Parts(target, drafter, *verifier), capacity=24)


def warm_session(engine, prompt):
    """With every program but the loops for known text, which these tests do not need."""
    policy = FixedShapes(engine, [-1], 4, prompt, 24)
    rare = (
        each for each in policy.programs() if isinstance(each, Loop) and each.features.known_text
    )
    policy.pending = frozenset(rare)
    prepare(engine, [each for each in policy.programs() if each not in policy.pending])
    return Session(engine, [-1], 4, policy)


def decode(session, arrivals):
    """`arrivals` are requests, each alone or with its group, by the step before which they come."""
    tokens = {}
    for step in range(200):
        for each in arrivals.get(step, ()):
            tokens[session.submit(*each if isinstance(each, tuple) else (each,))] = []
        for update in session.step(1):
            tokens[update.handle] += update.tokens
    return list(tokens.values())


@pytest.mark.parametrize(
    "kind", ["kernel", pytest.param("accelerator", marks=pytest.mark.exhaustive)]
)
@pytest.mark.slow
def test_the_draft_starts_and_stops_with_the_load_and_nothing_compiles(
    kind, monkeypatch, compilations, plans
):
    monkeypatch.setattr(
        DraftPolicy, "saving", lambda self, load, *_: 1.0 if load.running == 1 else -1.0
    )
    monkeypatch.setattr(batch, "LOAD_FADING", 0.9)
    emulated = accelerator_placement("bfloat16", draft=False, mesh=None)
    engine = engine_for(choose_placement("auto") if kind == "kernel" else emulated)
    session = warm_session(engine, 16)
    short = dataclasses.replace(GREEDY, max_new_tokens=3, repetition_penalty=1.5)
    first = [Request([1, 2], GREEDY), Request([3], short)]
    later = [Request([2, 2, 1], GREEDY), Request([1], GREEDY)]
    arrivals = {0: first, 100: later, 102: [Request([3, 1], SAMPLED)], 160: later[:1]}
    compilations.clear()
    found = decode(session, arrivals)
    assert not compilations
    # Three rounds of two rows, and then the memory of that load fades.
    assert [plan.decision.shape.steps > 0 for (plan,) in plans[:7]] == [False] * 6 + [True]
    assert [plan.shape.rows for plan in plans[160] if plan.prefills] == [1]
    assert list(map(len, found)) == [24, 3, 24, 24, 24, 24]
    if kind == "kernel":
        alone = {0: [request for each in arrivals.values() for request in each]}
        assert found == decode(Session(engine, [-1], 1), alone)
    with pytest.raises(InputError, match="the limit here is 16"):
        session.submit(Request([1] * 17, GREEDY))


@pytest.mark.slow
def test_a_stream_goes_on_while_a_long_prompt_is_prefilled(compilations, plans):
    engine = engine_for(choose_placement("auto"), tiny.CAUSAL)
    engine = engine.with_parts(Parts(engine.parts.target))
    engine.traits = dataclasses.replace(engine.traits, chunk_tokens=8)
    session, long = warm_session(engine, 32), np.random.default_rng(0).integers(4, size=30).tolist()
    samples = [Request(long, SAMPLED, sample_id=n) for n in range(3)]
    arrivals = {0: [Request([1], GREEDY)], 2: samples}
    compilations.clear()
    found = decode(session, arrivals)
    assert not compilations
    prefills = [(step, each) for step in range(2, 200) for p in plans[step] for each in p.prefills]
    assert [(step, each.resumes, len(each.joining)) for step, each in prefills] == [
        (2, 1, 0), (3, 1, 0), (4, 1, 0), (5, 1, 3)
    ]  # fmt: skip
    alone = {0: [*arrivals[0], *samples]}
    assert found == decode(Session(engine, [-1], 1), alone)
    assert len(set(map(tuple, found))) == 4


def test_the_batches_share_one_memory_budget(monkeypatch):
    monkeypatch.setattr(memory_plan, "pass_bytes", lambda *_: 0)  # Only the rows count, then.
    engine = Engine(Parts(tiny.tiny_model(tiny.T5)))
    roomy = FixedShapes(engine, [-1], 16, 16, 24, [BeamKind(2, "transformers")]).shapes
    assert [shape.rows for shape in roomy] == [16, 8, 1]
    plans = [memory_plan.plan(engine, shape) for shape in roomy]
    together = sum(shape.rows * plan.row for shape, plan in zip(roomy, plans, strict=True))
    memory = plans[0].weights + 0.9 * together / memory_plan.ROWS_SHARE
    monkeypatch.setattr(memory_plan, "device_bytes", lambda: memory)
    tight = FixedShapes(engine, [-1], 16, 16, 24, [BeamKind(2, "transformers")]).shapes
    rows = sum(shape.rows * plan.row for shape, plan in zip(tight, plans, strict=True))
    assert tight != roomy and rows <= min(plan.budget for plan in plans)


@pytest.mark.parametrize("config, verifier", [(tiny.T5, ()), (tiny.CAUSAL, (TokenVerifier(),))])
@pytest.mark.slow
def test_a_newcomer_takes_a_row_from_a_request_that_fills_the_batch(
    config, verifier, compilations, plans
):
    engine = engine_for(choose_placement("auto"), config, *verifier)
    session = warm_session(engine, 16)
    many = [(Request([1, 2], SAMPLED, sample_id=n), "many") for n in range(4)]
    short = Request([3], RowOptions(1))
    compilations.clear()
    found = decode(session, {0: many, 2: [(short, "short")]})
    assert not compilations
    steps = [(len(p.preempting), len(p.returning), len(p.joining)) for (p,) in plans[2:4]]
    assert steps == [(1, 0, 1), (0, 1, 1)]
    assert found == decode(Session(engine, [-1], 1), {0: [*many, short]})


def entry(handle, group, options=GREEDY, **more):
    request = Request([1], options, **more)
    return Entry(handle, request, request.prompt, group)


def first_plans(policy, engine, waiting, batches=()):
    queue = {}
    for each in waiting:
        queue.setdefault(each.group, {})[each.handle] = each
    return schedule(engine, policy, queue, {view.shape: view for view in batches}, History())


def test_only_a_group_with_no_row_preempts_and_only_so_many():
    engine = Engine(Parts(tiny.tiny_model(tiny.T5)))
    policy = FixedShapes(engine, [-1], 8, 16, 24)

    def preempted(groups, newcomers):
        full = BatchView(policy.shapes[0], [entry(n, group) for n, group in enumerate(groups)])
        waiting = [entry(8 + n, group) for n, group in enumerate(newcomers)]
        return [each.handle for each in first_plans(policy, engine, waiting, [full])[0].preempting]

    assert preempted("aaaaaabb", "cc") == [5]
    assert preempted("aaaaaabb", "cde") == [5, 4]
    assert preempted("aaaaaabb", "b") == preempted("abcdefgh", "i") == []


def test_a_request_waits_for_its_own_programs_and_holds_nobody_up():
    engine = engine_for(choose_placement("auto"))
    policy, (plain, rare) = (
        FixedShapes(engine, [-1], 4, 16, 24),
        (GREEDY, RowOptions(9, top_logprobs=1)),
    )
    policy.pending = frozenset(policy.programs()) - set(policy.programs_for(Request([1], plain)))
    (plan,) = first_plans(policy, engine, [entry(0, "a", rare), entry(1, "b", plain)])
    assert (plan.shape.rows, [each.handle for each in plan.joining]) == (1, [1])
    # There is nothing to guess in one token, but the loop without the draft is not there yet.
    (plan,) = first_plans(policy, engine, [entry(0, "a", RowOptions(1))])
    assert plan.decision.shape.steps
    policy.pending -= set(policy.programs_for(Request([1], rare), alone=False))
    (plan,) = first_plans(policy, engine, [entry(0, "a", rare), entry(1, "b", rare)])
    assert (plan.shape.rows, len(plan.joining)) == (4, 2)
    # By itself it would have the single row, but need not wait for that row's programs.
    (plan,) = first_plans(policy, engine, [entry(0, "a", rare)])
    assert (plan.shape.rows, len(plan.joining)) == (4, 1)


def test_with_no_cpu_device_only_a_grammar_is_refused(monkeypatch):
    """As under JAX_PLATFORMS=cuda."""

    def no_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    engine = Engine(Parts(tiny.tiny_model(tiny.T5)))
    assert any(
        getattr(p, "features", None) and p.features.grammar
        for p in FixedShapes(engine, [-1], 2, 16, 24).programs()
    )
    monkeypatch.setattr(host, "jax", types.SimpleNamespace(local_devices=no_cpu))
    policy = FixedShapes(engine, [-1], 2, 16, 24)
    fullest = [each for each in policy.programs() if isinstance(each, Loop)][-1]
    assert fullest.features.top_logprobs and "callback" not in fullest.lower(engine).as_text()
    with pytest.raises(InputError, match="JAX_PLATFORMS=cuda,cpu"):
        Session(engine, [-1], 2, policy).submit(Request([1], GREEDY, matcher=object()))
