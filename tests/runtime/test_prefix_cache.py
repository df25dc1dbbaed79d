import dataclasses

import jax
import numpy as np
import pytest

import spec_jax
from spec_jax import Parts, Request, RowOptions, Session
from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.hardware.choice import choose_placement
from spec_jax.runtime.batch import prefill_shape, state_shape
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.prefiller import Prefiller
from spec_jax.runtime.prefix_cache import PrefixCache
from spec_jax.runtime.shapes import Shape
from tests import tiny

CAUSAL = dataclasses.replace(tiny.CAUSAL, context_length=400)
OPTIONS = RowOptions(20, temperature=1.5)
TEXT = np.random.default_rng(0).integers(4, size=300).tolist()
BLOCK_BYTES = 2 * 2 * 16 * 4 * 4


def engines(config, size=10**6, dtype="auto"):
    """With a cache and a draft, and with neither."""
    tensors = jax.tree.map(np.asarray, tiny.random_tensors(config, 0))
    target = load_model(Checkpoint("", config, (), tensors.__getitem__), choose_placement(dtype))
    parts, cache = (
        Parts(target, GuessSource(target).drafter(target, 2)),
        PrefixCache(size, config.has_encoder),
    )
    return Engine(parts, capacity=20, prefix_cache=cache), Engine(Parts(target), capacity=20)


def decode(engine, *prompts, key=None):
    """Each prompt's tokens with their log-probabilities, and how many tokens were cached."""
    session, options = (
        Session(engine, [-1], len(prompts)),
        dataclasses.replace(OPTIONS, prompt_cache_key=key),
    )
    found, cached = {session.submit(Request(ids, options)): [] for ids in prompts}, {}
    while len(session):
        for update in session.step():
            found[update.handle] += zip(update.tokens, update.logprobs, strict=True)
            cached[update.handle] = update.cached_tokens
    return list(found.values()), [cached[handle] for handle in found]


@pytest.mark.parametrize("dtype", ["auto", "int8"])  # The second has a bfloat16 cache.
def test_a_later_turn_reads_only_what_is_new_and_keeps_every_bit(dtype):
    caching, plain = engines(CAUSAL, dtype=dtype)
    (answer,), cached = decode(caching, TEXT[:140])
    assert cached == [0]
    turn = [*TEXT[:140], *(token for token, _ in answer), 1, 2, 3]
    edited = [*TEXT[:100], 3 - TEXT[100], *TEXT[101:140]]
    for prompt, key, count in [
        (turn, None, 144),
        (edited, None, 96),
        (TEXT[:256], None, 128),
        (TEXT[:256], None, 192),
        (turn, "own", 0),
    ]:
        assert decode(caching, prompt, key=key) == (decode(plain, prompt)[0], [count])


@pytest.mark.slow
def test_the_prompts_of_one_list_share_their_opening():
    caching, plain = engines(CAUSAL)
    prompts = [[*TEXT[:90], last] for last in range(3)]
    assert decode(caching, *prompts) == (decode(plain, *prompts)[0], [0, 80, 80])


def test_an_encoder_does_not_read_the_same_input_again():
    caching, plain = engines(tiny.T5)
    for prompt, key, count in [
        (TEXT[:70], None, 0),
        (TEXT[:70], None, 70),
        (TEXT[:71], None, 0),
        (TEXT[:70], "own", 0),
    ]:
        assert decode(caching, prompt, key=key) == (decode(plain, prompt)[0], [count])


def test_it_keeps_to_its_size_by_dropping_the_ends_of_old_texts():
    caching, _ = engines(CAUSAL, 14 * BLOCK_BYTES)
    first, second = TEXT[:140], TEXT[150:290]  # With its answer, each has 9 blocks.
    assert [decode(caching, each)[1] for each in (first, second, first)] == [[0], [0], [80]]
    assert caching.prefix_cache.bytes == 14 * BLOCK_BYTES


def test_it_is_on_unless_it_is_turned_off(decoder, t5x_models, tiny_spiece):
    assert decoder.without_draft().engine.prefix_cache is decoder.engine.prefix_cache is not None
    for options, is_on in [({"kernel": False}, True), ({"prefix_cache": 0}, False)]:
        loaded = spec_jax.load(t5x_models / "v1_1-legacy", tokenizer=tiny_spiece, **options)
        assert (loaded.engine.prefix_cache is not None) == is_on


@pytest.mark.parametrize(
    "config, turns",
    [
        (tiny.T5, [(TEXT[:70], 0), (TEXT[:70], 70), (TEXT[:71], 0), (TEXT[:70], 70)]),
        # Whole chunks of 128 tokens are kept, for prompts that are padded to the same width.
        (CAUSAL, [(TEXT[:140], 0), (TEXT[:200], 128), (TEXT[:290], 0), (TEXT[:299], 256)]),
    ],
)
@pytest.mark.optimized
def test_through_xla_it_serves_a_prompt_by_itself_and_changes_no_bit(config, turns):
    wide = dataclasses.replace(config, width=64, head_size=32)
    parts = Parts(target := tiny.tiny_model(wide))
    cache = PrefixCache(10**7, config.has_encoder, target.module.backend.traits)
    caching, plain = Engine(parts, capacity=20, prefix_cache=cache), Engine(parts, capacity=20)
    for prompt, count in turns:
        assert decode(caching, prompt) == (decode(plain, prompt)[0], [count])
    # Beside another prompt, it meets other shapes.
    assert decode(caching, prompt, TEXT[1:71])[1] == [0, 0]


def test_a_chunk_stops_at_the_prompts_end_if_the_cache_has_gained_it_meanwhile():
    caching, _ = engines(CAUSAL)
    decode(caching, TEXT[:250])
    prefiller, prompt = Prefiller(caching), Request(TEXT[:250]).prompt
    shape = prefill_shape(state_shape(caching, Shape(1, 256, 20), False), 1, 256)
    assert prefiller.resume(prompt, shape, to_end=False) is None
    assert prefiller.partial == (prompt, 256)
