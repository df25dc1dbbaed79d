import jax
import numpy as np
import pytest

import spec_jax
from spec_jax import InputError, Parts, Request, RowOptions, Session
from spec_jax.checkpoints.checkpoint import Checkpoint, load_model, load_parameters
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import Placement, accelerator_placement, choose_placement
from spec_jax.models.sizes import bytes_of, step_matrices
from spec_jax.runtime.batch import state_shape
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.shapes import Shape
from tests import tiny
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL


def test_it_is_nearly_always_right_and_takes_little_memory():
    decoder = spec_jax.load(FLAN_SMALL, "self")
    plain = decoder.without_draft()
    ours, theirs = (each.generate(PROMPTS[0], max_new_tokens=40) for each in (decoder, plain))
    assert (ours.tokens, ours.logprobs) == (theirs.tokens, theirs.logprobs)
    assert ours.stats.alpha > 0.85 and ours.stats.tokens_per_round > 3
    weights = decoder.engine.parts.target.module.config.step_parameters
    assert bytes_of(decoder.engine.parts) - bytes_of(plain.engine.parts) < 1.05 * weights
    assert (
        bytes_of(
            state_shape(decoder.engine, Shape(1, 64, 512), True)
            .abstract(decoder.engine)
            .draft_state
        )
        < 100
    )


@pytest.mark.parametrize(
    ("config", "on_accelerator"), [(tiny.CAUSAL, False), (tiny.T5, True)], ids=["kernel", "xla"]
)
@pytest.mark.slow
def test_wrong_guesses_leave_nothing_in_the_targets_cache(config, on_accelerator):
    def checkpoint(seed):
        tensors = jax.tree.map(np.asarray, tiny.random_tensors(config, seed))
        return Checkpoint("tiny", config, (), tensors.__getitem__)

    def run(parts):
        session, found, drafted = Session(Engine(parts, capacity=16), [-1], 2), {}, 0
        for index in range(5):  # Some fill their room, and others take their rows.
            options = RowOptions(16 - 3 * (index % 3), temperature=index % 2, seed=1)
            session.submit(Request([1, 2, 3, 1, 0][: index + 1], options, index))
        while len(session):
            for update in session.step():
                found.setdefault(update.handle, []).extend(zip(*update[1:3], strict=True))
                drafted += update.drafted
        return found, drafted

    placement = choose_placement("float32")
    if on_accelerator:
        placement = accelerator_placement("bfloat16", draft=False, mesh=None)
    target, rounding = load_model(checkpoint(0), placement), Placement(placement.backend, "int8")
    others = load_parameters(checkpoint(1), step_matrices(config), rounding.place)
    found, drafted = run(Parts(target, GuessSource(rounded=others).drafter(target, 5)))
    assert drafted > 50 and found == run(Parts(target))[0]


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"kernel": False}], ids=str)
def test_where_it_cannot_pay_it_says_so_and_sits_out(options, tiny_folder, caplog):
    assert spec_jax.load(tiny_folder, "self", **options).engine.parts.drafter.gamma == 0
    assert 'draft="self" cannot pay here' in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "self", "tree": 8}, "a tree is grown"),
        ({"draft": "lookup+self"}, "use it alone"),
        ({"draft": "self", "draft_revision": "main"}, "is no model"),
        ({"draft": "self", "memory_limit": "50MB"}, "39MB for the draft"),
    ],
)
def test_what_does_not_go_with_it_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        spec_jax.load(T5_SMALL, **options)
