"""Small forms of every program, through XLA's real GPU compiler. Run by scripts/test-gpu."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from spec_jax import Parts, Request, RowOptions, Sampler, Tokens, TransformersRules
from spec_jax.cli.main import main
from spec_jax.cli.model_sizes import find_config
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.mesh import make_mesh, sharding
from spec_jax.models.causal import CausalConfig
from spec_jax.models.head import Head
from spec_jax.models.head_config import HeadConfig
from spec_jax.models.synthetic import abstract_model, abstract_parameters
from spec_jax.models.t5 import T5Config
from spec_jax.planning.chips import CHIPS, Slice
from spec_jax.planning.compiler import GREEDY, Compiler
from spec_jax.planning.devices import absent_devices, can_compile
from spec_jax.planning.hlo import Program
from spec_jax.runtime.batch import state_shape
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.features import Features
from spec_jax.runtime.fixed_shapes import FixedShapes
from spec_jax.runtime.loops import Loop
from spec_jax.runtime.parts_variants import parts_for
from spec_jax.runtime.requests import Prediction
from spec_jax.runtime.shapes import BeamKind, Shape
from spec_jax.t5x import beams, sampling

pytestmark = pytest.mark.skipif(
    not can_compile(CHIPS["h100"]), reason="needs XLA's GPU compiler: use scripts/test-gpu"
)

# No activation has as many numbers as a cache or a matrix has, so a copy is known by its size.
SIZES = {"vocab_size": 1184, "width": 384, "heads": 6, "head_size": 64, "mlp_width": 640}
T5 = T5Config(**SIZES, encoder_layers=1, decoder_layers=1)
LLAMA = CausalConfig(**SIZES, cached_heads=2, decoder_layers=1, context_length=4096)
GPT2 = dataclasses.replace(
    LLAMA, cached_heads=6, rotary_theta=None, layer_norms=True, gated=False, tied=True
)
FAMILIES = {"t5": T5, "llama": LLAMA, "gpt2": GPT2}
PROMPT, CAPACITY = 448, 832
SAMPLED = Sampler(np.float32(1), np.int32(40), np.float32(0.9))
HOST = {"send", "recv", "infeed", "outfeed"}


@functools.cache
def cards(name):
    return make_mesh(Slice.named(name).chips, absent_devices(Slice.named(name)))


def placement(card, dtype="auto", draft=False):
    return accelerator_placement(
        dtype, draft=draft, mesh=cards(card), device=Slice.named(card).chip
    )


def engine(config=T5, card="h100", draft_dtype="auto", tree=None, source=None):
    target = abstract_model(config, placement(card))
    source = source or GuessSource(abstract_model(config, placement(card, draft_dtype, True)))
    return Engine(Parts(target, source.drafter(target, 3, tree)), cards(card))


def generation(engine, sampler=GREEDY, rows=1, num_beams=1):
    kind = BeamKind(num_beams, "transformers") if num_beams > 1 else None
    parts = parts_for(engine, Shape(rows, PROMPT, CAPACITY, kind))
    parts = parts._replace(rules=TransformersRules(num_beams)) if kind else parts
    return Compiler(engine.mesh, rows, PROMPT, CAPACITY, num_beams).generation(parts, sampler)


def on_card(tree):
    whole = sharding(cards("h100"))

    def like(leaf):
        kind = leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=whole)

    return jax.tree.map(like, tree)


def size_of(kind):
    return math.prod(map(int, re.findall(r"\d+", re.search(r"\[(.*?)\]", kind)[1])))


def large_copies(program, loop):
    """The kernels of a round whose result is a cache or a matrix that was copied or transposed."""
    held = re.findall(r"(?:bf16|s8|f32)\[\d+(?:,\d+)+\]", loop.type)
    is_cache = re.compile(r",\d{3,},64\]")
    sizes = {size_of(kind) for kind in held if is_cache.search(kind) or "f32" not in kind}
    sizes = {size for size in sizes if size >= 64 * PROMPT}

    def moves(kernel):
        steps = [kernel, *program.inside(kernel)]
        copies = any(
            each.operation in ("copy", "transpose") and size_of(each.type) in sizes
            for each in steps
        )
        return copies and size_of(kernel.type) in sizes

    return [kernel.name for kernel in program.kernels(loop) if "[" in kernel.type and moves(kernel)]


def assert_lean(compiled):
    program = Program(compiled.as_text())
    inside = list(program.inside(program.round))
    assert len(program.kernels(program.round)) > 20
    assert not [each.name for each in inside if each.operation == "while" and each.trips is None]
    assert not [each.name for each in inside if each.operation in {"conditional", *HOST}]
    assert "callback" not in compiled.as_text()
    assert not large_copies(program, program.round)
    return program


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_greedy(family):
    step, rest = assert_lean(generation(engine(FAMILIES[family]))).kernel_counts()
    assert 0 < step < rest


def test_a_sampled_batch():
    assert_lean(generation(engine(), SAMPLED, rows=2))


def test_a_tree():
    assert_lean(generation(engine(tree=7)))


def test_the_kernels_of_a_tree_for_xxl():
    """Kernels are linear in the layers, so two of each model stand for them all."""
    layers = 2

    def model(name, draft):
        config = dataclasses.replace(find_config(name), encoder_layers=1, decoder_layers=layers)
        return abstract_model(config, placement("h100", draft=draft))

    target = model("xxl", draft=False)
    drafter = GuessSource(model("small", draft=True)).drafter(target, 7, 15)
    parts = parts_for(Engine(Parts(target, drafter), cards("h100")), Shape(1, 512, 512))
    assert parts.target.block_width == 16
    compiled = Compiler(cards("h100"), 1, 512, 512).generation(parts)
    step, rest = Program(compiled.as_text()).kernel_counts()
    assert 0 < step <= 13 * layers + 20
    assert rest <= 27 * layers + 61


def test_beams():
    assert_lean(generation(engine(), num_beams=2))


def test_an_int8_draft_on_a_card_without_bfloat16():
    assert_lean(generation(engine(card="t4", draft_dtype="int8")))


def test_a_head():
    config, placed = HeadConfig(T5, (0,), (0,), 4, 16, None), placement("h100", draft=True)
    params = traverse_util.unflatten_dict(abstract_parameters(config, placed), sep="/")
    assert_lean(
        generation(engine(source=GuessSource(head=Head(config, placed.backend, params, None))))
    )


def test_two_cards():
    program = assert_lean(generation(engine(card="h100-2")))
    operations = {each.operation.removesuffix("-start") for each in program.inside(program.round)}
    assert "all-reduce" in operations and "all-gather" not in operations


@pytest.mark.parametrize(
    "request_, is_served",
    [
        (Request([0]), True),
        (Request([0], RowOptions(temperature=1.0)), True),
        (Request([0], RowOptions(2, top_logprobs=5), prefix=[1, 2]), False),
        (Request([0], RowOptions(2, top_logprobs=5), prefix=[1, 2]), True),
        (Request([0], prediction=Prediction([1, 2], np.ones(LLAMA.vocab_size, bool))), False),
    ],
    ids=["a server, greedy", "a server, sampled", "scoring", "a server, scoring", "a prediction"],
)
def test_a_sessions_programs(request_, is_served, monkeypatch):
    """A grammar is left out: its matcher runs on the host."""
    for module in ("loops", "row_programs"):  # Nothing can be put on a card that is not there.
        monkeypatch.setattr(f"spec_jax.runtime.{module}.put", lambda array, *_: on_card(array))
    own, shape = engine(LLAMA), Shape(2, 512, CAPACITY)
    features = Features.needed_by([request_], shape, 1, static_loops=True)
    if is_served:
        features = FixedShapes(own, [1], *shape[:3]).features(shape, [request_])
    program = Loop.of(state_shape(own, shape, True), own.policy.given, features, None)
    assert_lean(program.lower(own).compile())


@pytest.mark.parametrize("decode", [sampling.temperature_sample, beams.beam_search])
def test_the_plug_ins_programs(decode):
    ids = on_card((np.ones((1, PROMPT), np.int32), np.ones((1, CAPACITY), np.int32)))
    program = jax.jit(functools.partial(decode, eos_id=1, num_decodes=2))
    assert_lean(program.lower(engine().parts, *ids).compile())


def test_a_long_prompts_temporaries_grow_linearly():
    """A layer's temporaries are freed before the next, so two layers stand for all of XXL's."""
    config = dataclasses.replace(find_config("xxl"), encoder_layers=2, decoder_layers=1)
    prompts = on_card(Tokens(np.ones((1, 8192), np.int32), np.ones(1, np.int32)))
    prefill = jax.jit(lambda model, prompts: model.prefill(prompts, 16).cache)
    compiled = prefill.lower(abstract_model(config, placement("h100")), prompts).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 2**30


def test_the_reader_finds_a_copied_cache():
    def step(carry):
        count, first, second = carry
        return (
            count + first[0, 0, 0, 0],
            second.at[0, 0, 0, 0].add(1),
            first[:, ::-1].swapaxes(0, 1),
        )

    cache = jnp.zeros((2, 2, PROMPT, 64), jnp.bfloat16)
    rounds = jax.jit(lambda carry: jax.lax.while_loop(lambda carry: carry[0] < 9, step, carry))
    program = Program(rounds.lower(on_card((jnp.bfloat16(0), cache, cache))).compile().as_text())
    assert large_copies(program, program.loops[0])


def test_the_command(capsys, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5", "num_layers": 1}')
    assert main(["plan", f"--target={tmp_path}", f"--draft={tmp_path}", "--chip=l4"]) == 0
    printed = capsys.readouterr().out
    assert "the GPU compiler's figures" in printed and "A time is an estimate" in printed
    assert re.search(r"one step +\|( [\d.]+ +\|){5}", printed)
