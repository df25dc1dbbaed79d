"""Every kind of program is lowered for a TPU, with the backend's TPU branches. It needs no libtpu.

This finds what cannot be lowered, and says nothing of speed.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

import spec_jax
from spec_jax import Parts, Request, RowOptions
from spec_jax.core.verifiers import BlockVerifier, CoupledVerifier, LossyVerifier, TokenVerifier
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.ngram import NgramGuesser
from spec_jax.drafters.records import Load
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.hardware.costs import Rates
from spec_jax.hardware.mesh import make_mesh
from spec_jax.models.head import Head
from spec_jax.models.head_config import HeadConfig
from spec_jax.models.sizes import step_matrices
from spec_jax.models.synthetic import abstract_model, abstract_parameters, for_platform, on_host
from spec_jax.models.whisper import WhisperConfig
from spec_jax.runtime.alignment import alignment_programs
from spec_jax.runtime.batch import state_shape
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.features import Features
from spec_jax.runtime.fixed_shapes import FixedShapes
from spec_jax.runtime.logits_functions import LogitsFunction
from spec_jax.runtime.loops import Loop
from spec_jax.runtime.prefiller import prefill_programs
from spec_jax.runtime.prefix_cache import PrefixCache
from spec_jax.runtime.programs import Program
from spec_jax.runtime.requests import Prediction, TimestampIds
from spec_jax.runtime.row_programs import PrefillPrompts
from spec_jax.runtime.scoring import ScoreAnswer
from spec_jax.runtime.shapes import BeamKind, Shape
from spec_jax.t5x import beams, sampling
from tests import tiny

VOCAB_SIZE, PROMPT, CAPACITY = 64, 32, 16
# At these rates, with a draft much narrower than its target, the policy chooses trees and forests.
RATES, DRAFT_WIDTH = Rates(memory=1e6, arithmetic=1e12, operation=1e-9, offload=1e5), 8
T5 = dataclasses.replace(tiny.T5, vocab_size=VOCAB_SIZE, width=256, decoder_layers=1)
CAUSAL = dataclasses.replace(tiny.CAUSAL, vocab_size=VOCAB_SIZE, decoder_layers=1)
WHISPER = WhisperConfig(VOCAB_SIZE, 256, 2, 8, 1, 1, 10, 64, "gelu", 0)
GREEDY, SAMPLED = Request([0]), Request([0], RowOptions(temperature=1.0))
SEARCH = Request([0], RowOptions(num_beams=2))
FILTERED = RowOptions(temperature=0.7, top_k=9, top_p=0.9, min_p=0.1, no_repeat_ngram_size=3)


def placement(draft=False, mesh=None):
    return for_platform(accelerator_placement("auto", draft=draft, mesh=mesh), "tpu")


def head():
    config, placed = HeadConfig(T5, (0,), (0,), 4, 4, None), placement(draft=True)
    params = traverse_util.unflatten_dict(abstract_parameters(config, placed), sep="/")
    return Head(config, placed.backend, params, None)


def rounded():
    params = abstract_parameters(T5, dataclasses.replace(placement(), storage="int8"))
    return {name: params[name] for name in step_matrices(T5)}


# By the fields of `GuessSource`. A small model is the draft wherever none is named.
SOURCES = {
    "head": head,
    "table": lambda: NgramGuesser.count([[0, 1, 2, 1]], 2, VOCAB_SIZE),
    "rounded": rounded,
    "lookup": lambda: True,
    "exit_layer": lambda: 1,
}


def engine(config=T5, source=None, gamma=3, tree=None, rule=None, mesh=None, **options):
    target = abstract_model(config, placement(mesh=mesh))
    if options.pop("offloaded", False):
        target = on_host(target, step_matrices(config))
    fields = {source: SOURCES[source]()} if source else {}
    if not source or options.pop("with_model", False):
        narrow = dataclasses.replace(config, width=DRAFT_WIDTH)
        fields["model"] = abstract_model(narrow, placement(True, mesh))
    drafter = GuessSource(**fields).drafter(target, gamma, tree, RATES)
    parts = Parts(target, drafter, rule or CoupledVerifier())
    return Engine(parts, mesh, PROMPT, CAPACITY, rates=RATES, **options)


def server(own, rows=1, kinds=(), usual=None):
    return FixedShapes(own, [1], rows, PROMPT, CAPACITY, kinds, usual)


def all_served():
    own = engine(gamma="auto")
    assert own.policy.usual_shape(Load()).nodes
    return own, server(own, 2, [BeamKind(2, "t5x")]).programs()


def with_a_prefix_cache():
    own = engine(CAUSAL, prefix_cache=PrefixCache(10**6, False, placement().backend.traits))
    long = Shape(1, 2 * own.traits.chunk_tokens, CAPACITY)  # So that it is read in chunks.
    return own, prefill_programs(own, state_shape(own, long, True)) + fitted(own, GREEDY)[1]


def fitted(own, *requests, rows=1):
    """The prefill and the loop that `generate` runs for each request."""
    programs = []
    for request in requests:
        shape = Shape(rows, PROMPT, CAPACITY, request.options.beams)
        state = state_shape(own, shape, drafting=True)
        features = Features.needed_by([request], shape, 2, own.traits.static_loops)
        if function := request.options.logits_fn:
            code = LogitsFunction.of(function, state.abstract(own).text, VOCAB_SIZE).code
            features = dataclasses.replace(features, logits_fn=code)
        load = Load(rows, rows, request.options.num_beams)
        draft = own.policy.usual_shape(load)
        assert state.drafting and draft.steps
        programs += [PrefillPrompts(state), Loop.of(state, draft, features, shape.beams)]
    return own, list(dict.fromkeys(programs))


def with_options():
    own = RowOptions(record_rounds=True, logits_fn=lambda logits, text, generated: 2 * logits)
    scored = Request([0], RowOptions(2, top_logprobs=5), prefix=[1, 2])
    predicted = Request([0], prediction=Prediction([1, 2], np.ones(VOCAB_SIZE, bool)))
    grammar = Request([0], matcher=object())
    return fitted(engine(), Request([0], own), scored, predicted, grammar)


def speech():
    timed = Request([0], timestamps=TimestampIds(32, 1, 10))
    own = engine(WHISPER)
    served = server(own, usual=timed).programs_for(timed)
    return own, [*served, *fitted(own, SEARCH)[1], *alignment_programs(own, ((0, 1),))]


def on_a_mesh():
    mesh = make_mesh("data=2,model=2")
    return fitted(engine(mesh=mesh, tree=7), SAMPLED, SEARCH, rows=2)


# Each gives an engine and its programs.
CASES = {
    "a server": all_served,
    "a prefix cache": with_a_prefix_cache,
    "options": with_options,
    "a chain": lambda: fitted(engine(), GREEDY, Request([0], FILTERED), rows=2),
    "speech": speech,
    "a head": lambda: fitted(engine(source="head"), SAMPLED),
    "a head's tree": lambda: fitted(engine(source="head", tree=7), GREEDY, SEARCH),
    "a table": lambda: fitted(engine(source="table", rule=BlockVerifier()), SAMPLED),
    "itself": lambda: fitted(engine(source="rounded", rule=TokenVerifier()), SAMPLED),
    "lookup": lambda: fitted(engine(source="lookup", rule=LossyVerifier(0.5)), SAMPLED),
    "lookup and a model": lambda: fitted(engine(source="lookup", with_model=True), GREEDY),
    "an early exit": lambda: fitted(
        engine(dataclasses.replace(T5, decoder_layers=2), "exit_layer", bitwise=False), GREEDY
    ),
    "offloading": lambda: fitted(engine(mesh=make_mesh(1), offloaded=True), GREEDY),
    "an answer's distribution": lambda: (engine(), [ScoreAnswer(64, 64)]),
}


@functools.cache
def case(name):
    return CASES[name]()


def export(function, *arguments, donated=()):
    """It raises if the function has a host callback, which only a real TPU client can lower."""
    exported = jax.export.export(jax.jit(function, donate_argnums=donated), platforms=["tpu"])
    assert exported(*arguments).platforms == ("tpu",)


def lower(own, programs):
    assert own.traits.static_loops and not own.traits.on_host
    for program in programs:
        print("Lowering the program for", program)  # Shown if it fails.
        function, donated = program.function(own), (1,) * program.donates(own)
        arguments = own.parts, *program.arguments(own)
        if not (isinstance(program, Loop) and program.features.grammar):
            export(function, *arguments, donated=donated)
            continue
        with mock.patch("jax.pure_callback") as callback:  # All the rest of it is lowered.
            callback.side_effect = lambda _, like, *__, **___: jnp.zeros(like.shape, like.dtype)
            export(function, *arguments, donated=donated)
        assert callback.called


def test_a_host_callback_is_noticed():
    with pytest.raises((ValueError, NotImplementedError), match=r"platform|callback"):
        export(lambda x: jax.pure_callback(np.sin, x, x), np.float32(1))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_program_is_lowered_and_only_a_grammar_calls_the_host(name):
    lower(*case(name))


@pytest.mark.slow
@pytest.mark.parametrize("tree", [None, 7])
@pytest.mark.parametrize("decode", [sampling.temperature_sample, beams.beam_search])
def test_the_plug_ins_decoders(decode, tree):
    options = {"topk": 5} if decode is sampling.temperature_sample else {}
    function = functools.partial(decode, eos_id=1, num_decodes=2, **options)
    ids = np.ones((1, PROMPT), np.int32), np.ones((1, CAPACITY), np.int32)
    export(function, engine(tree=tree).parts, *ids)


@pytest.mark.slow
def test_a_mesh():
    """In a process of its own, since the number of devices is fixed at start-up."""
    code = f"from {__name__} import *; lower(*on_a_mesh())"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, check=True)


def program_classes():
    """The source says which modules define any, since some modules cannot be imported here."""
    root, definitions = Path(spec_jax.__file__).parent, []
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                bases = {ast.unparse(base).rpartition(".")[2] for base in node.bases}
                definitions.append((module, bases))
    found, unread = set(), [Program]
    while unread:
        found.add(base := unread.pop())
        for module in (module for module, bases in definitions if base.__name__ in bases):
            importlib.import_module(module)
        unread += base.__subclasses__()
    own = {each for each in found if each.__module__.startswith("spec_jax.")}
    return {each for each in own if not inspect.isabstract(each)}


@pytest.mark.slow
def test_nothing_is_left_out():
    """If this fails, give `CASES` a program of the new kind."""
    programs = [program for name in CASES for program in case(name)[1]]
    assert set(map(type, programs)) == program_classes()
    features = [each.features for each in programs if isinstance(each, Loop)]
    unused = {
        field.name
        for field in dataclasses.fields(Features)
        if all(getattr(each, field.name) == field.default for each in features)
    }
    assert unused == {"skippable"}  # A branch, which an accelerator's round may not have.
    assert {field.name for field in dataclasses.fields(GuessSource)} == {"model", *SOURCES}
