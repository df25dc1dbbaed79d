import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import spec_jax
from tests.conftest import PROMPTS, T5_SMALL

SAMPLING = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "max_new_tokens": 20}


def test_a_draft_changes_neither_tokens_nor_a_bit_of_their_logprobs(decoder):
    for prompt in PROMPTS:
        fast, plain = decoder.generate(prompt), decoder.without_draft().generate(prompt)
        assert (fast.text, fast.tokens, fast.logprobs) == (plain.text, plain.tokens, plain.logprobs)
        assert (fast.finish_reason, fast.tokens[-1]) == ("stop", 1)
        assert plain.stats == spec_jax.Stats(len(plain.tokens), rounds=len(plain.tokens))
        assert 0 < fast.stats.accepted == fast.sources.count("draft") <= fast.stats.drafted
        assert fast.stats.tokens_per_round == len(fast.tokens) / fast.stats.rounds > 1


def test_the_token_limit_gives_a_prefix(decoder):
    short = decoder.generate(PROMPTS[0], max_new_tokens=4)
    assert (short.tokens, short.finish_reason) == (
        decoder.generate(PROMPTS[0]).tokens[:4],
        "length",
    )


@pytest.mark.slow
def test_a_sample_depends_on_its_seed_and_id_and_not_on_its_batch(decoder):
    prompts = [*PROMPTS, PROMPTS[2]]
    together = [result.tokens for result in decoder.generate(prompts, seed=1, **SAMPLING)]
    apart = decoder.generate(prompts, seed=1, batch_size=1, **SAMPLING)
    assert [result.tokens for result in apart] == together
    assert together[2] != together[3]
    assert (
        decoder.generate(prompts[3:], seed=1, sample_ids=[3], **SAMPLING)[0].tokens == together[3]
    )
    assert (
        decoder.generate(prompts[3:], seed=1 + 2**32, sample_ids=[3], **SAMPLING)[0].tokens
        != together[3]
    )


def test_an_unseeded_result_says_how_to_repeat_it(decoder):
    first, second = (decoder.generate(PROMPTS[2], **SAMPLING) for _ in range(2))
    assert first.seed != second.seed
    assert decoder.generate(PROMPTS[2], seed=first.seed, **SAMPLING) == first


@pytest.mark.parametrize("options", [{}, SAMPLING | {"seed": 3}])
def test_streamed_pieces_join_to_the_result(decoder, options):
    next(decoder.stream(PROMPTS[0]))  # An abandoned stream does no harm.
    stream = decoder.stream(PROMPTS[1], **options)
    pieces, result = list(stream), decoder.generate(PROMPTS[1], **options)
    assert len(pieces) > 2
    assert ("".join(pieces), stream.result) == (result.text, result)


def test_threads_can_share_a_decoder(decoder):
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(decoder.generate, PROMPTS)) == list(map(decoder.generate, PROMPTS))


@pytest.mark.slow
def test_only_a_new_shape_is_traced(tiny_folder, empty_program_cache):
    decoder, traces = spec_jax.load(tiny_folder, draft=tiny_folder, gamma=3), []

    def listener(event, duration, **_):
        if event.endswith("jaxpr_trace_duration"):
            traces.append(event)

    for temperature in (0, 0.7):  # Greedy decoding has a program of its own.
        decoder.generate("Hello", temperature=temperature, max_new_tokens=2)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        decoder.generate("A longer prompt, in the same bucket", max_new_tokens=400)
        decoder.generate("Hello", temperature=1, seed=2**40, max_new_tokens=3)
        decoder.generate(
            ["Hello"], temperature=np.float64(0.5), top_k=5, top_p=0.5, max_new_tokens=3
        )
        list(decoder.stream("Hello", max_new_tokens=3))
        assert not traces
        decoder.generate("word " * 70, max_new_tokens=2)
        assert traces
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_a_long_answer_gets_the_room_it_needs(tiny_folder):
    result = spec_jax.load(tiny_folder).generate("Hello", max_new_tokens=600)
    assert (len(result.tokens), result.finish_reason) == (600, "length")


def test_lists_and_ids(decoder):
    assert decoder.generate([]) == []
    assert decoder.generate([decoder.encode(PROMPTS[0])]) == [decoder.generate(PROMPTS[0])]


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        ([[5], []], {}, r"prompts\[1\].*empty"),
        pytest.param("word " * 9000, {}, "too long: 9001 tokens", id="long"),
        ("\ud800", {}, "Unicode"),
        (None, {}, "list of strings"),
        ([3], {}, "not int"),
        ([[1, 40000]], {}, "40000"),
        ("hi", {"temperature": -1}, "temperature"),
        ("hi", {"temperature": float("nan")}, "temperature"),
        ("hi", {"temperature": "1"}, "temperature"),
        ("hi", {"top_p": 0}, "top_p"),
        ("hi", {"top_k": 1.5}, "top_k"),
        ("hi", {"max_new_tokens": 0}, "max_new_tokens"),
        ("hi", {"seed": -1}, "seed"),
        ("hi", {"ignore_eos": 1}, "ignore_eos must be True or False"),
        ("hi", {"prompt_prefix": None}, "prompt_prefix must be a string"),
        ("hi", {"batch_size": 0}, "batch_size"),
        ("hi", {"sample_ids": [1, 2]}, "sample_ids"),
        ("hi", {"sample_ids": {1}}, "sample_ids"),
        ("hi", {"temperature": np.float16("inf")}, "temperature"),
        ("hi", {"stop": "x" * 40_000}, "stop string has 40,000"),
        ("hi", {"min_new_tokens": 300}, "min_new_tokens"),
        ("hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("hi", {"stop": ""}, "stop"),
        ("hi", {"prefix": "far too long", "max_new_tokens": 2}, "prefix"),
        ("hi", {"prefix": [40000]}, "prefix.*40000"),
        ("hi", {"logits_fn": 3}, "logits_fn"),
        ("hi", {"logits_fn": lambda logits, text, generated: logits[0]}, "shape"),
        ("hi", {"chat": True}, "no chat template"),
        ([{"role": "user", "content": "hi"}], {}, "chat=True"),
        ("hi", {"typical_p": 0.5}, "unknown option 'typical_p'"),
    ],
)
def test_bad_calls(decoder, prompts, options, message):
    with pytest.raises(spec_jax.InputError, match=message):
        decoder.generate(prompts, **options)


@pytest.mark.parametrize(
    "options, message",
    [
        *[({"gamma": gamma}, "gamma") for gamma in (0, -1, 2.5, True, "many", 65)],
        ({"dtype": "float16"}, "overflow"),
        ({"dtype": np.float16}, "overflow"),
        ({"draft_dtype": "int4"}, "unknown dtype"),
        ({"verifier": "lucky"}, "unknown verifier"),
        ({"draft": "distilbert/distilgpt2"}, "vocabulary.*lookup"),
        ({"tree": 8, "verifier": "block"}, "coupled"),
        ({"tree": 8, "lenience": 0.5}, "coupled"),
        ({"tree": 8, "draft": "lookup"}, "small model"),
        ({"tree": 8, "draft": None}, "small model"),
        ({"tree": 129}, "tree must be"),
        ({"kernel": "false"}, "kernel must be True or False"),
        ({"prefix_cache": "1GB", "memory_limit": "1GB"}, "cannot go with memory_limit"),
        ({"gama": 3}, "unknown option 'gama'"),
        ({"lenience": 0}, "lossy"),
        ({"lenience": 0.5, "verifier": "coupled"}, "lossy"),
        ({"lenience": 0.5, "draft": None}, "no draft"),
        ({"draft": "layers:6"}, "1 to 5"),
        ({"draft": "layers:some"}, "number of layers"),
        ({"draft": "bigram:absent.txt"}, "cannot read"),
        ({"mesh": 2}, "2 devices, but there are 1"),
        ({"mesh": "rows=1"}, "axes data and model"),
        ({"mesh": "model=1,model=1"}, "each axis once"),
        ({"mesh": {"data": 0}}, "whole number"),
    ],
)
def test_bad_loads(options, message):
    with pytest.raises(spec_jax.InputError, match=message):
        spec_jax.load(T5_SMALL, **{"draft": T5_SMALL} | options)


def test_every_export_resolves_and_load_documents_its_arguments():
    assert [getattr(spec_jax, name).__name__ for name in spec_jax.__all__] == spec_jax.__all__
    assert all(
        f"    {name}: " in spec_jax.load.__doc__
        for name in inspect.signature(spec_jax.load).parameters
    )


def test_a_drafter_object_is_accepted(decoder):
    again = spec_jax.load(T5_SMALL, draft=decoder.engine.parts.drafter)
    assert again.generate(PROMPTS[0]) == decoder.generate(PROMPTS[0])


def test_decoding_imports_no_other_framework(tiny_folder):
    program = (
        "import sys, spec_jax;"
        f"spec_jax.load({str(tiny_folder)!r}).generate('Hi', max_new_tokens=1);"
        "print({'torch', 'tensorflow', 'transformers', 'seqio', 't5x'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
