"""What a process that decodes for months needs."""

import dataclasses
import gc
import json
import multiprocessing
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import spec_jax
from spec_jax.cli.main import main
from spec_jax.runtime import programs
from spec_jax.runtime.engine import Engine
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer_files import find_tokenizer
from tests.tables import table


@pytest.fixture(scope="module")
def quick(tiny_spiece):
    """Its programs compile in a moment."""
    engine = Engine(spec_jax.Parts(table(vocab=64)), capacity=16)
    return spec_jax.Decoder(
        engine, PromptEncoder(find_tokenizer(tiny_spiece), 64, has_encoder=True), ()
    )


def only(logits, allowed):
    return jnp.where(jnp.isin(jnp.arange(64), jnp.asarray(allowed)), logits, -jnp.inf)


def tokens(decoder, **options):
    return decoder.generate([[3]], max_new_tokens=2, **options)[0].tokens


def live_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.slow
def test_old_programs_are_freed(quick, monkeypatch, empty_program_cache):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 2)
    counts = []
    for token in range(4):
        assert tokens(quick, logits_fn=lambda logits, *_, t=token: only(logits, t)) == [token] * 2
        counts.append(live_programs())
    assert counts[-1] <= counts[0]


@pytest.mark.slow
def test_a_new_lambda_new_data_and_new_sizes_compile_nothing(quick):
    def allow(allowed, logits, text, generated):
        return only(logits, allowed)

    counts = []
    for n in range(1, 4):
        assert tokens(quick, logits_fn=lambda logits, *_: only(logits, 7)) == [7, 7]
        assert tokens(quick, logits_fn=jax.tree_util.Partial(allow, np.array([n]))) == [n, n]
        option = ("no_repeat_ngram_size", "repetition_penalty", "no_repeat_ngram_size")[n - 1]
        assert tokens(quick, prefix=[n], **{option: n + 1})[0] == n
        counts.append(live_programs())
    assert counts[-1] <= counts[0]


def test_greedy_decoding_traces_no_sampling_and_all_sampling_shares_a_program(
    quick, monkeypatch, empty_program_cache
):
    with monkeypatch.context() as patch:
        patch.delattr(spec_jax.Sampler, "log_probs")
        tokens(quick)
    tokens(quick, temperature=1)
    before = set(programs._recent)
    tokens(quick, temperature=0.5, top_k=3, top_p=0.9)
    assert set(programs._recent) == before


def test_a_function_whose_data_has_changed_is_obeyed(quick):
    @dataclasses.dataclass(eq=False)
    class Allow:
        allowed: list

        def __call__(self, logits, text, generated):
            return only(logits, self.allowed)

    def with_numpy(allowed, logits, text, generated):
        return only(logits, np.sort(allowed))

    same = Allow([])
    for token in (5, 6):
        same.allowed[:] = [token]
        assert tokens(quick, logits_fn=same) == [token] * 2
        assert (
            tokens(quick, logits_fn=jax.tree_util.Partial(with_numpy, np.array([token])))
            == [token] * 2
        )


def test_callbacks_that_look_alike_are_told_apart_and_compile_once(quick):
    def calling(token):
        def mask():
            return np.arange(64) == token

        def processor(logits, text, generated):
            return jnp.where(jax.pure_callback(mask, np.zeros(64, bool)), logits, -jnp.inf)

        return processor

    first, second = calling(5), calling(6)
    assert (tokens(quick, logits_fn=first), tokens(quick, logits_fn=second)) == ([5, 5], [6, 6])
    before = set(programs._recent)
    tokens(quick, logits_fn=first)
    assert set(programs._recent) == before


@pytest.mark.parametrize("closing", [True, False])
def test_a_stream_that_is_left_is_freed_without_the_collector(quick, closing):
    assert "".join(quick.stream([3], max_new_tokens=16))  # Compiles.
    gc.disable()
    try:
        before, stream = len(jax.live_arrays()), quick.stream([3], max_new_tokens=16)
        next(stream)
        assert len(jax.live_arrays()) > before
        if closing:
            stream.close()
            assert (list(stream), stream.result) == ([], None)
        else:
            del stream
        assert len(jax.live_arrays()) == before
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(quick):
    def child():
        with pytest.raises(spec_jax.InputError, match="spawn"):
            tokens(quick)
        sys.exit(7)

    tokens(quick)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 7


def test_empty_options_and_numpys_numbers(quick):
    assert tokens(quick, stop=None, prefix=None) == tokens(quick, prefix=[]) == tokens(quick)
    (result,) = quick.generate([[3]], max_new_tokens=2, temperature=np.float16(1), seed=np.int64(3))
    assert json.dumps(result.seed) == "3"


@pytest.mark.parametrize("command", ["generate", "infer"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(
    command, t5x_models, tiny_spiece, tmp_path, monkeypatch, peak_memory
):
    monkeypatch.setattr("spec_jax.data.examples.SENTENCES_AT_ONCE", 10)

    def peak(count):
        source, target = tmp_path / f"{count}.json", t5x_models / "v1_1-legacy"
        # Spaces make a prompt large, and no slower to decode.
        source.write_text(json.dumps([{"inputs": "a" + " " * 20_000, "targets": "b"}] * count))
        arguments = [f"--target={target}", f"--tokenizer={tiny_spiece}", "--max_new_tokens=1"]
        arguments += [f"--output={tmp_path / str(count)}", "--batch_size=1"]
        if command == "infer":
            arguments = [
                "--gin_file=gin/runs/infer.gin", f"--gin.CHECKPOINT_PATH='{target}'",
                f"--gin.TOKENIZER='{tiny_spiece}'", f"--gin.INFER_OUTPUT_DIR='{tmp_path}'",
                "--gin.spec_jax.generate.max_new_tokens=1", "--gin.spec_jax.infer.batch_size=1",
            ]  # fmt: skip
        status, most = peak_memory(main, [command, f"--input={source}", *arguments])
        assert status == 0
        return most

    peak(1)
    small, large = peak(100), peak(400)
    assert large - small < 0.25 * 300 * 20_000
