import dataclasses

import jax
import numpy as np
import pytest

from spec_jax import InputError, Parts, Request, RowOptions, Session
from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.drafters.guess_costs import GuessCosts
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware import costs
from spec_jax.hardware.choice import accelerator_placement, choose_placement
from spec_jax.runtime import batch, memory_plan
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.policies import FixedShapes
from spec_jax.runtime.shapes import BeamKind
from spec_jax.runtime.warm_up import warm_up
from tests import tiny

GREEDY = RowOptions(24)
SAMPLED = RowOptions(24, temperature=1.0, top_p=0.9, seed=2)


def engine_for(placement, config=tiny.T5):
    def model(seed):
        tensors = jax.tree.map(np.asarray, tiny.random_tensors(config, seed))
        return load_model(Checkpoint("tiny", config, (), tensors.__getitem__), placement)

    drafter = GuessSource(model(1)).drafter(target := model(0), "auto")
    return Engine(Parts(target, drafter), capacity=24)


def warm_session(engine, prompt):
    policy = FixedShapes(engine, 4, prompt, 24)
    for shape in policy.shapes:
        list(warm_up(engine, [-1], policy, shape))
    return Session(engine, [-1], 4, policy)


def decode(session, arrivals):
    """`arrivals` are requests by the step before which they come. Also gives each step's plans."""
    tokens, plans, admit = {}, [], session.admit
    session.admit = lambda: plans.append(admit()) or plans[-1]
    for step in range(200):
        for request in arrivals.get(step, ()):
            tokens[session.submit(request)] = []
        for update in session.step(1):
            tokens[update.handle] += update.tokens
    return list(tokens.values()), plans


@pytest.mark.parametrize(
    "kind", ["kernel", pytest.param("accelerator", marks=pytest.mark.exhaustive)]
)
@pytest.mark.slow
def test_the_draft_starts_and_stops_with_the_load_and_nothing_compiles(kind, monkeypatch, caplog):
    monkeypatch.setattr(GuessCosts, "saving", lambda self, load, *_: 1.0 if load == 1 else -1.0)
    monkeypatch.setattr(batch, "LOAD_FADING", 0.9)
    emulated = accelerator_placement("bfloat16", draft=False, mesh=None)
    engine = engine_for(choose_placement("auto") if kind == "kernel" else emulated)
    session = warm_session(engine, 16)
    short = dataclasses.replace(GREEDY, max_new_tokens=3, repetition_penalty=1.5)
    first = [Request([1, 2], GREEDY), Request([3], short)]
    later = [Request([2, 2, 1], GREEDY), Request([1], GREEDY)]
    arrivals = {0: first, 100: later, 102: [Request([3, 1], SAMPLED)], 160: later[:1]}
    with jax.log_compiles():
        found, plans = decode(session, arrivals)
    assert "Compiling" not in caplog.text
    # Three rounds of two rows, and then the memory of that load fades.
    assert [plan.drafting for (plan,) in plans[:7]] == [False] * 6 + [True]
    assert [plan.shape.rows for plan in plans[160] if plan.readings] == [1]
    assert list(map(len, found)) == [24, 3, 24, 24, 24, 24]
    if kind == "kernel":
        alone = {0: [request for each in arrivals.values() for request in each]}
        assert found == decode(Session(engine, [-1], 1), alone)[0]
    with pytest.raises(InputError, match="the limit here is 16"):
        session.submit(Request([1] * 17, GREEDY))


@pytest.mark.slow
def test_a_stream_goes_on_while_a_long_prompt_is_read(monkeypatch, caplog):
    monkeypatch.setattr(costs, "chunk_tokens", lambda: 8)
    engine = engine_for(choose_placement("auto"), tiny.CAUSAL)
    engine = engine.with_parts(Parts(engine.parts.target))
    session, long = warm_session(engine, 32), np.random.default_rng(0).integers(4, size=30).tolist()
    samples = [Request(long, SAMPLED, sample_id=n) for n in range(3)]
    arrivals = {0: [Request([1], GREEDY)], 2: samples}
    with jax.log_compiles():
        found, plans = decode(session, arrivals)
    assert "Compiling" not in caplog.text
    readings = [(step, each) for step in range(2, 200) for p in plans[step] for each in p.readings]
    assert [(step, each.resumes, len(each.joining)) for step, each in readings] == [
        (2, 1, 0), (3, 1, 0), (4, 1, 0), (5, 1, 3)
    ]  # fmt: skip
    alone = {0: [*arrivals[0], *samples]}
    assert found == decode(Session(engine, [-1], 1), alone)[0]
    assert len(set(map(tuple, found))) == 4


def test_the_batches_share_one_memory_budget(monkeypatch):
    monkeypatch.setattr(memory_plan, "pass_bytes", lambda *_: 0)  # Only the rows count, then.
    engine = Engine(Parts(tiny.tiny_model(tiny.T5)))
    roomy = FixedShapes(engine, 16, 16, 24, [BeamKind(2, "transformers")]).shapes
    assert [shape.rows for shape in roomy] == [16, 8, 1]
    plans = [engine.plan(shape) for shape in roomy]
    together = sum(shape.rows * plan.row for shape, plan in zip(roomy, plans, strict=True))
    memory = plans[0].weights + 0.9 * together / memory_plan.ROWS_SHARE
    monkeypatch.setattr(memory_plan, "device_bytes", lambda: memory)
    tight = FixedShapes(engine, 16, 16, 24, [BeamKind(2, "transformers")]).shapes
    rows = sum(shape.rows * plan.row for shape, plan in zip(tight, plans, strict=True))
    assert tight != roomy and rows <= min(plan.budget for plan in plans)
