import dataclasses
import gc
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import traverse_util

import spec_jax
from spec_jax import InputError, Parts, Request, RowOptions, Session, Settings, Tokens
from spec_jax.checkpoints import converted
from spec_jax.checkpoints.checkpoint import Checkpoint, load_model
from spec_jax.checkpoints.offloading import Offloading, load_within
from spec_jax.core import loop
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.records import Load
from spec_jax.durable import writing_alone
from spec_jax.hardware import host
from spec_jax.hardware.choice import accelerator_placement, choose_placement
from spec_jax.hardware.kernel import on_disk
from spec_jax.hardware.kernel.build import load_kernel
from spec_jax.limits import parse_size
from spec_jax.models.sizes import bytes_of, offloaded_step_bytes
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.scoring import answer_log_probs
from tests import tiny
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL

SIZES = {"vocab_size": 150, "width": 72, "mlp_width": 330}
T5 = dataclasses.replace(tiny.T5, **SIZES)
CAUSAL = dataclasses.replace(tiny.CAUSAL, **SIZES, input_biases=True, mlp_biases=True, tied=True)
ROOM = 260_000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    load_kernel()
    monkeypatch.setattr(host, "wanted_cache_folder", lambda: tmp_path)
    return tmp_path / converted.FOLDER


def checkpoint(config=T5, seed=0):
    tensors = jax.tree.map(np.asarray, tiny.random_tensors(config, seed))
    return Checkpoint("tiny", config, (1,), tensors.__getitem__)


def log_probs(model):
    return answer_log_probs(model, range(3, 40), range(9, 29))


@pytest.mark.parametrize(("config", "dtype"), [(T5, "float32"), (T5, "int8"), (CAUSAL, "bfloat16")])
def test_the_bits_are_the_resident_models(config, dtype, monkeypatch):
    monkeypatch.setattr(on_disk, "PIECE_BYTES", 1)  # So that a matrix comes in several pieces.
    placement = choose_placement(dtype)
    plan = Offloading.uniform(config, dtype, to_disk=True)
    room = int(0.7 * plan.total)
    model = load_within(checkpoint(config), placement, room)
    handles = 4 * len(plan.offloaded(room))
    assert offloaded_step_bytes(model) > 0
    assert bytes_of(model) - handles + plan.buffers(room).bytes <= room
    expected = log_probs(load_model(checkpoint(config), placement))
    with ThreadPoolExecutor(3) as threads:
        for found in threads.map(log_probs, [model] * 6):
            np.testing.assert_array_equal(found, expected)


def test_what_every_step_reads_stays_before_the_encoder():
    plan = Offloading.uniform(dataclasses.replace(T5, encoder_layers=4), "float32", to_disk=True)
    offloaded = plan.offloaded(int(0.6 * plan.total))
    assert any(name.startswith("encoder/") for name in offloaded)
    assert not any(re.match(r"decoder/.*(mlp|self_attention|logits)", name) for name in offloaded)
    assert plan.offloaded(plan.total) == []


def test_an_accelerator_fetches_from_the_host_inside_the_loop():
    placement = accelerator_placement("bfloat16", draft=False, mesh=None)
    model = load_within(checkpoint(), placement, ROOM)
    parts = traverse_util.flatten_dict(model.params).values()
    pinned = [p for p in parts if jax.tree.leaves(p)[0].sharding.memory_kind == "pinned_host"]
    assert pinned and bytes_of(model) <= ROOM
    np.testing.assert_allclose(
        log_probs(model), log_probs(load_model(checkpoint(), placement)), atol=1e-4
    )
    prompts, settings = Tokens(np.ones((1, 8), np.int32), np.array([8])), Settings(4, np.array([1]))
    state = jax.eval_shape(lambda m: loop.start(Parts(m), prompts, settings, 8), model)
    traced = jax.jit(loop.advance).trace(Parts(model), state, settings, 4)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("optimization_barrier") >= text.count("@annotate_device_placement") > 0


def test_a_copy_is_made_once_for_each_checkpoint_and_dtype(folder):
    def files():
        return {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)
    first = files()
    load_within(checkpoint(), choose_placement("float32"), 3 * ROOM)
    assert files() == first and len(first) == 2
    load_within(checkpoint(seed=1), choose_placement("float32"), 2 * ROOM)
    load_within(checkpoint(), choose_placement("bfloat16"), ROOM)
    assert len(files()) == 6


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "index", "offset"])
def test_a_damaged_copy_is_made_again(damage, folder, caplog):
    load = lambda: load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)  # noqa: E731
    expected = log_probs(load())
    (index,), (path,) = folder.glob("*.json"), folder.glob("*.weights")
    whole, stored = path.read_bytes(), json.loads(index.read_text())
    stored["matrices"]["token_embedder/embedding"][0] -= 4096
    {
        "flipped": lambda: path.write_bytes(whole[:70] + bytes([whole[70] ^ 1]) + whole[71:]),
        "cut": lambda: path.write_bytes(whole[:-5000]),
        "missing": path.unlink,
        "index": lambda: index.write_text("{"),
        "offset": lambda: index.write_text(json.dumps(stored)),
    }[damage]()
    np.testing.assert_array_equal(log_probs(load()), expected)
    assert "is damaged" in caplog.text


def test_a_conversion_that_fails_leaves_nothing(folder, monkeypatch):
    calls = iter(range(5))
    crc32 = converted.zlib.crc32

    def failing(*arguments):
        if next(calls, None) is None:
            raise OSError(28, "No space left on device")
        return crc32(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*\.weights"):
        patch.setattr(converted.zlib, "crc32", failing)
        load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)
    assert not list(folder.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    with pytest.raises(InputError, match="SPEC_JAX_CACHE"):
        load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)


def test_killed_conversions_and_older_copies_are_removed_by_any_load(
    folder, t5x_models, tiny_spiece
):
    load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)
    whole = set(folder.iterdir())
    for name in (".killed.weights.unfinished", "no_index.weights", ".running.weights.unfinished"):
        (folder / name).write_bytes(b"gigabytes")
    for name, change in {"older": -1, "newer": 1}.items():
        (folder / f"{name}.weights").write_bytes(b"gigabytes")
        version = converted.FORMAT_VERSION + change
        (folder / f"{name}.json").write_text(f'{{"format_version": {version}}}')
    with writing_alone(folder / "running.weights"):
        spec_jax.load(t5x_models / "v1_1-legacy", tokenizer=tiny_spiece)
    kept = ".running.weights.unfinished", "newer.weights", "newer.json"
    assert set(folder.iterdir()) == whole | {folder / name for name in kept}


def test_a_read_only_cache_serves_its_copies_and_others_have_no_name(folder, monkeypatch):
    placement = choose_placement("int8")
    room = int(0.7 * Offloading.uniform(T5, "int8", to_disk=True).total)
    expected = log_probs(load_within(checkpoint(), placement, room))
    files = set(folder.iterdir())
    monkeypatch.setattr(host, "why_unwritable", lambda _: "Read-only file system")
    monkeypatch.setattr(converted, "writing_alone", None)
    with monkeypatch.context() as patch:
        patch.setattr(converted, "_convert", None)
        np.testing.assert_array_equal(
            log_probs(load_within(checkpoint(), placement, room)), expected
        )
    (scratch := folder.parent / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    model = load_within(checkpoint(seed=1), placement, room)
    gc.collect()
    np.testing.assert_array_equal(
        log_probs(model), log_probs(load_model(checkpoint(seed=1), placement))
    )
    assert set(folder.iterdir()) == files and not list(scratch.iterdir())


def test_a_folder_that_is_deleted_during_a_conversion_is_one_line(folder, monkeypatch):
    crc32 = converted.zlib.crc32

    def deleting(*arguments):
        shutil.rmtree(folder, ignore_errors=True)
        return crc32(*arguments)

    monkeypatch.setattr(converted.zlib, "crc32", deleting)
    with pytest.raises(InputError, match="was deleted during loading; load again"):
        load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)


def test_a_copy_that_is_cut_while_in_use_is_an_error(folder):
    model = load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)
    os.truncate(next(folder.glob("*.weights")), 0)
    with pytest.raises(Exception, match=r"\.weights: the file has been cut short"):
        log_probs(model)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_closed_with_the_model(folder):
    def is_open():
        return any(str(folder) in os.path.realpath(fd.path) for fd in os.scandir("/proc/self/fd"))

    model = load_within(checkpoint(), choose_placement("float32"), 2 * ROOM)
    log_probs(model)
    assert is_open()
    del model
    gc.collect()
    assert not is_open()


@pytest.mark.slow
def test_a_real_pair_grows_a_tree_and_gives_the_same_bits(decoder):
    offloaded = spec_jax.load(T5_SMALL, FLAN_SMALL, memory_limit="130MB")
    assert bytes_of(offloaded.engine.parts) < 130e6
    assert offloaded.engine.policy.usual_shape(Load()).nodes >= 16
    assert offloaded.engine.policy.usual_shape(Load(1024)).nodes == 0
    for options in ({}, {"temperature": 1.0, "seed": 3}):
        ours = offloaded.generate(PROMPTS[0], max_new_tokens=24, **options)
        plain = decoder.without_draft().generate(PROMPTS[0], max_new_tokens=24, **options)
        assert (ours.tokens, ours.logprobs) == (plain.tokens, plain.logprobs)
        assert ours.stats.accepted > 0


@pytest.mark.slow
def test_a_full_batch_has_a_chain_and_the_same_bits():
    def run(parts):
        session, found = Session(Engine(parts, capacity=16), [-1], 16), {}
        for index in range(20):
            session.submit(Request(range(2, 5 + index), RowOptions(4 + index % 9)))
        while len(session):
            for update in session.step():
                found.setdefault(update.handle, []).extend(update.logprobs)
        return found

    placement = choose_placement("float32")
    target = load_within(checkpoint(), placement, 2 * ROOM)
    drafter = GuessSource(load_model(checkpoint(), choose_placement("int8"))).drafter(
        target, "auto"
    )
    assert run(Parts(target, drafter)) == run(Parts(load_model(checkpoint(), placement)))


@pytest.mark.slow
def test_the_least_limit_that_is_named_will_do(folder):
    with pytest.raises(InputError, match="for the draft") as refusal:
        spec_jax.load(T5_SMALL, FLAN_SMALL, memory_limit="50MB")
    assert not folder.exists()
    least = int(re.search(r"will do is (\d+)MB", str(refusal.value))[1])
    with pytest.raises(InputError, match="too small"):
        spec_jax.load(T5_SMALL, FLAN_SMALL, memory_limit=f"{least - 1}MB")
    parts = spec_jax.load(T5_SMALL, FLAN_SMALL, memory_limit=f"{least}MB").engine.parts
    assert (least - 2) * 1e6 < bytes_of(parts) + 4.2e6 <= least * 1e6  # With two buffers of 2 MiB.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": "lots"}, "a size such as"),
        ({"memory_limit": -5}, "a size such as"),
        ({"memory_limit": True}, "a size such as"),
        ({"memory_limit": "1GB", "mesh": 1}, "one device"),
        ({"memory_limit": "1GB", "kernel": False}, "needs the kernel"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        spec_jax.load(T5_SMALL, **options)


def test_sizes_as_people_write_them():
    written = ["700MB", "700 mb", "0.7GB", 700_000_000, 7e8, "700000000", "700000kB", "700M"]
    assert {parse_size("", size) for size in written} == {700_000_000}
    assert parse_size("", "1.5GiB") == 3 << 29


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_the_model_is_never_whole_in_memory(folder):
    """The peak of loading flan-t5-base, which takes 990 MB, over that of starting JAX."""
    program = """if True:
        import re, spec_jax.loading.loader, spec_jax.hardware.choice as choice
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        choice.choose_placement("auto")
        before = peak()
        spec_jax.load("google/flan-t5-base", dtype="float32", memory_limit="200MB")
        print(1024 * (peak() - before))
    """
    environment = os.environ | {"SPEC_JAX_CACHE": str(folder)}
    grown = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert int(grown) < 550e6
