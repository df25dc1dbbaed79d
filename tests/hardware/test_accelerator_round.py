"""The programs that an accelerator gets, with its bfloat16 products emulated on the CPU."""

import dataclasses
import functools
import re
import types

import jax
import numpy as np
import pytest

import spec_jax
from spec_jax import Chain, InputError, ModelGuesser, Parts, Request, RowOptions, Session, Source
from spec_jax.core import loop
from spec_jax.core.verifiers import TokenVerifier
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.records import Load
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.traits import ACCELERATOR
from spec_jax.hardware.xla import XlaBackend
from spec_jax.models.assembly import assemble
from spec_jax.runtime.batch import state_shape
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.features import Features
from spec_jax.runtime.loops import Loop
from spec_jax.runtime.parts_variants import is_bitwise, parts_for
from spec_jax.runtime.scoring import read_answers
from spec_jax.runtime.shapes import Shape
from tests import tiny
from tests.drafters.test_policy import policy
from tests.runtime.test_session import TARGET, Refillable, finish
from tests.tables import table

SHAPE = {"vocab_size": 300, "width": 64, "heads": 2, "head_size": 32, "mlp_width": 128}
T5 = dataclasses.replace(tiny.T5, **SHAPE)
CAUSAL = dataclasses.replace(tiny.CAUSAL, **SHAPE, context_length=256)
PROMPT = list(range(3, 14))


@functools.cache
def model(config, draft=False):
    """The draft has the target's weights, in int8."""
    placement = accelerator_placement("auto", draft=draft, mesh=None)
    tensors = tiny.random_tensors(config, 0)
    params = {name: placement.place(name, np.asarray(each)) for name, each in tensors.items()}
    return assemble(config, placement.backend, placement.fuse(params))


def decode(parts, requests, rows=1, **engine_options):
    """The tokens and log-probabilities of each request."""
    session = Session(Engine(parts, None, 8, 40, **engine_options), [-1], rows)
    outputs = {session.submit(request): [] for request in requests}
    while len(session):
        for update in session.step():
            outputs[update.handle] += zip(update.tokens, update.logprobs, strict=True)
    return list(outputs.values())


@pytest.mark.optimized
@pytest.mark.parametrize("config, gamma", [(T5, 3), (T5, 20), (CAUSAL, 7)])
def test_any_chain_gives_the_bits_of_plain_decoding(config, gamma):
    target, requests = model(config), [Request(PROMPT, RowOptions(40))]
    parts = Parts(target, Chain(ModelGuesser(target), gamma))
    assert decode(parts, requests) == decode(Parts(target), requests)


@pytest.mark.optimized
@pytest.mark.slow
def test_a_batch_changes_its_tree_and_no_bit_changes(plans):
    """The draft is the target, so once its record is known, a deeper tree pays."""
    target = model(T5)
    chain = GuessSource(target).drafter(target, "auto")
    cheap = policy(200, ACCELERATOR, gamma=15, tree_depth=16)
    parts, requests = (
        Parts(target, chain.replace(policy=cheap)),
        [Request(PROMPT, RowOptions(40))] * 6,
    )
    found = decode(parts, requests)
    shapes = [plan.decision.shape for step in plans for plan in step]
    assert (shapes[0][:2], shapes[-1][:2]) == ((7, 15), (15, 15))
    assert found == decode(Parts(target), requests)


@pytest.mark.optimized
def test_without_bitwise_they_differ():
    target, requests = model(T5), [Request(PROMPT, RowOptions(40))]
    parts = Parts(target, Chain(ModelGuesser(target), 3))
    assert decode(parts, requests, bitwise=False) != decode(Parts(target), requests, bitwise=False)


@pytest.mark.optimized
@pytest.mark.slow
def test_a_refilled_batch_is_bitwise_although_its_rows_finish_at_other_times():
    """Without a draft the first two finish apart. With one, they finish in the same round."""
    target, sizes = model(T5), [(16, 5), (12, 7), (7, 30), (3, 30)]
    requests = [Request([*PROMPT, *PROMPT][:size], RowOptions(limit)) for size, limit in sizes]
    parts = Parts(target, Chain(ModelGuesser(target), 7))
    assert decode(parts, requests, rows=2) == decode(Parts(target), requests, rows=2)


def test_auto_is_on_only_where_a_block_is_free():
    engine = Engine(Parts(model(T5)))
    assert [is_bitwise(engine, rows) for rows in (1, 4, 8)] == [True, True, False]
    assert not is_bitwise(Engine(Parts(tiny.tiny_model(tiny.T5))), 1)
    assert is_bitwise(Engine(Parts(tiny.tiny_model(tiny.T5)), bitwise=True), 32)


def test_load_takes_bitwise(tiny_folder):
    decoder = spec_jax.load(tiny_folder, tiny_folder, kernel=False, bitwise=True)
    assert is_bitwise(decoder.without_draft().engine, 1)
    branching = spec_jax.load(tiny_folder, tiny_folder, kernel=False, bitwise=True, tree=4).engine
    assert parts_for(branching, Shape(1, 16, 40)).target.block_width == 6
    with pytest.raises(InputError, match='True, False or "auto"'):
        spec_jax.load(tiny_folder, bitwise="yes")


def lowered_round(guesses, options, tree=None, platform="cuda"):
    target = model(T5)
    engine = Engine(Parts(target, guesses.drafter(target, "auto", tree)), None, 16, 40)
    shape = Shape(1, 16, 40, options.beams)
    draft = engine.policy.usual_shape(Load(beams=options.num_beams))
    features = Features.needed_by([Request(PROMPT, options)], shape, 1, engine.traits.static_loops)
    program = Loop.of(state_shape(engine, shape, True), draft, features, shape.beams)
    traced = jax.jit(program.function(engine)).trace(engine.parts, *program.arguments(engine))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def waits(text):
    """Loops that do not just count up to a constant, and conditionals."""
    conditions = re.findall(r"stablehlo\.while.*?cond \{(.*?)\} do \{", text, re.DOTALL)
    operations = [re.findall(r"(?:stablehlo|func)\.(\w+)", each) for each in conditions]
    loops = sum(each != ["constant", "compare", "return"] for each in operations)
    return loops, len(re.findall(r"stablehlo\.(case|if)\b", text))


EVERYTHING = RowOptions(40, temperature=0.7, top_k=9, top_p=0.9, no_repeat_ngram_size=3)


@pytest.mark.parametrize(
    "source, options, tree",
    [
        ("lookup+model", EVERYTHING, None),
        ("model", EVERYTHING, 8),
        ("head", RowOptions(40), None),
        ("model", RowOptions(40, num_beams=3), 12),
    ],
)
def test_only_the_outer_loop_waits_for_the_host(source, options, tree):
    if source == "head":
        guesses = GuessSource(head=tiny.random_head(model(T5), sources=(1,)))
    else:
        guesses = GuessSource(model(T5, draft=True), lookup="lookup" in source)
    assert waits(lowered_round(guesses, options, tree)) == (1, 0)


def test_the_count_finds_the_waits_of_a_cpus_round():
    target = tiny.tiny_model(tiny.T5)
    prompts, settings = (
        spec_jax.Tokens(np.ones((1, 4), int), np.array([4])),
        spec_jax.Settings(4, 1),
    )
    parts = Parts(target, Chain(ModelGuesser(target), 3))
    text = jax.jit(loop.decode, static_argnums=3).lower(parts, prompts, settings, 8).as_text()
    loops, branches = waits(text)
    assert loops >= 3 and branches >= 2


def test_a_greedy_round_draws_no_noise_and_keeps_no_q():
    guesses = GuessSource(model(T5, draft=True))
    greedy = lowered_round(guesses, RowOptions(40), platform="tpu")
    sampling = lowered_round(guesses, RowOptions(40, temperature=1), platform="tpu")
    # A row's key is made once, before the loop. Noise needs more keys.
    assert sampling.count("call @_threefry_fold_in") > greedy.count("call @_threefry_fold_in") == 1


@pytest.mark.slow
def test_a_fixed_round_keeps_the_drafts_cache_whole():
    """The draft is the target, so it is wrong only if one pass a guess is too few."""
    target = model(T5)
    for guesses, tree in [(GuessSource(target), None), (GuessSource(target), 8)]:
        drafter = guesses.drafter(target, 5, tree)
        (done,) = finish(
            Session(Engine(Parts(target, drafter), None, 16, 40), [-1], 1),
            [Request(PROMPT, RowOptions(40))],
        )
        assert done.sources.count(Source.DRAFT) >= (30 if tree is None else 20)


@pytest.mark.parametrize("temperature, adapts", [(0, True), (1, False)])
def test_a_failing_draft_gets_a_shorter_scan_unless_that_would_change_the_text(temperature, adapts):
    drafter = Chain(
        ModelGuesser(Refillable(9 * table(12, seed=5).logits)),
        15,
        0.3,
        policy(240, ACCELERATOR, 15),
    )
    engine = Engine(Parts(TARGET, drafter, TokenVerifier()), None, 4, 200)
    engine.traits = dataclasses.replace(ACCELERATOR, bitwise_rows=0)
    session = Session(engine, [-1], 1)
    session.submit(Request([3], RowOptions(200, temperature)))
    drafted = [session.step(rounds=8)[0].drafted for _ in range(9)]
    assert drafted[0] == 8 * 7
    assert (drafted[-1] - drafted[-2] < 8 * 7) == adapts


@pytest.mark.parametrize("config", [tiny.T5, dataclasses.replace(tiny.CAUSAL, input_biases=True)])
def test_fused_projections_give_the_same_logits_in_fewer_products(config):
    placement = accelerator_placement("float32", draft=True, mesh=None)
    tensors = tiny.random_tensors(config, 0)
    params = {name: placement.place(name, np.asarray(each)) for name, each in tensors.items()}

    def logits(params):
        draft = assemble(config, placement.backend, params)
        prompts = spec_jax.Tokens(np.array([[1, 2, 3]]), np.array([3]))
        return read_answers(draft, prompts, prompts).scores.logits

    apart, fused = (jax.jit(logits).lower(each) for each in (params, placement.fuse(params)))
    assert fused.as_text().count("dot_general") < apart.as_text().count("dot_general")
    np.testing.assert_allclose(
        fused.compile()(placement.fuse(params)), apart.compile()(params), atol=1e-5
    )


@pytest.mark.parametrize("config", [tiny.T5, tiny.CAUSAL], ids=["t5", "causal"])
def test_a_gpus_small_products_are_sums_with_the_same_logits(config):
    class OnGpu(XlaBackend):
        _platform, _may_be_split = "gpu", False

    usual = tiny.tiny_model(config)
    on_gpu = usual.replace(module=config.module(OnGpu()))
    prompts = spec_jax.Tokens(np.array([[1, 2, 3], [4, 5, 6]]), np.array([3, 3]))

    logits = jax.jit(lambda model: read_answers(model, prompts, prompts).scores.logits)
    products, sums = logits.lower(usual), logits.lower(on_gpu)
    assert "dot_general" in products.as_text() and "dot_general" not in sums.as_text()
    np.testing.assert_allclose(sums.compile()(on_gpu), products.compile()(usual), atol=1e-4)


@pytest.mark.parametrize(
    "device, target, draft, products",
    [
        ({"platform": "tpu"}, "bfloat16", "int8", "bfloat16"),
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32", "float32", "float32"),
        ({"platform": "gpu", "compute_capability": "8.0"}, "bfloat16", "bfloat16", "bfloat16"),
        ({"platform": "gpu", "compute_capability": "10.0"}, "bfloat16", "bfloat16", "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx90a"}, "bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_auto_goes_by_the_card(device, target, draft, products):
    place = functools.partial(
        accelerator_placement, mesh=None, device=types.SimpleNamespace(**device)
    )
    assert (place("auto", draft=False).storage, place("auto", draft=True).storage) == (
        target,
        draft,
    )
    assert place("int8", draft=False).backend.operands == products
