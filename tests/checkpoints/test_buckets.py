"""Buckets that are slow, silent or broken."""

import threading
from concurrent.futures import Future

import pytest

from spec_jax.checkpoints import network
from spec_jax.jobs.bucket import Bucket
from tests.checkpoints.mock_gcs import MockStorage
from tests.jobs.object_store import ObjectStore

PATIENCE = """
from spec_jax.checkpoints import network
network.ANSWER_SECONDS, network.PROBE_EVERY_SECONDS = {}, 0.1
"""


@pytest.fixture
def storage(tmp_path):
    with MockStorage(tmp_path) as storage:
        yield storage


def test_a_bucket_that_cannot_be_reached_gives_one_line_with_its_path(
    storage, t5x_models, tiny_spiece, tmp_path
):
    pytest.importorskip("gcsfs")
    (source := tmp_path / "in.txt").write_text("translate English to German: one\n")
    target, tokenizer = t5x_models / "v1_1-legacy", tiny_spiece
    model = [f"--target={target}", f"--tokenizer={tokenizer}"]
    paper = [
        "paper",
        "--dry_run",
        "--rows=ende_small_t0",
        f"--output_dir={tmp_path}",
        "--draft=lookup",
    ]
    infer = [
        "infer", f"--gin.spec_jax.load.target='{target}'", f"--input={source}",
        f"--gin.spec_jax.load.tokenizer='{tokenizer}'",
    ]  # fmt: skip
    cases = [
        ("gs://silent/model", ["generate", f"--tokenizer={tokenizer}", "--target={}", "one"]),
        ("gs://broken/model", [*paper, f"--input={source}", "--target={}"]),
        ("gs://t5-data/", paper),
        ("gs://silent/spiece.model", ["generate", f"--target={target}", "--tokenizer={}", "one"]),
        ("gs://broken/in.txt", ["generate", *model, "--input={}"]),
        ("gs://silent/out", [*infer, "--gin.spec_jax.infer.output_dir='{}'"]),
    ]
    commands = [[word.replace("{}", path) for word in command] for path, command in cases]
    outcomes = storage.commands(commands, PATIENCE.format(1))
    for (path, _), (status, said) in zip(cases, outcomes, strict=True):
        assert (status, said.count("\n")) == (2, 1)
        assert path in said and "connection" in said


def test_a_slow_read_is_awaited_while_the_bucket_answers(storage):
    code = "from spec_jax.checkpoints.store import Store; print(Store('gs://slow').read('file'))"
    done = storage.python(PATIENCE.format(60) + code)
    assert (done.stdout, done.stderr) == ("b'content'\n", "")


def test_a_transfer_may_outlast_the_wait_for_an_answer(monkeypatch):
    monkeypatch.setattr(network, "ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(network, "PROBE_EVERY_SECONDS", 0.01)
    request, probes = Future(), []

    def probe():
        probes.append(None)
        if len(probes) == 5:
            request.set_result("all of it")

    assert network.transfer(request, probe) == "all of it"
    with pytest.raises(TimeoutError):
        network.transfer(Future(), lambda: network.answer(Future()))


def test_an_output_folder_that_falls_silent_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "PROBE_EVERY_SECONDS", 0.01)
    (local := tmp_path / "local").mkdir()
    (local / "answers").write_text("one")
    bucket, over = Bucket(f"store://{tmp_path}/out", local, ("answers",)), threading.Event()
    monkeypatch.setattr(network, "ANSWER_SECONDS", 0.1)
    for method in "makedirs", "info":
        monkeypatch.setattr(ObjectStore, method, lambda *_, **__: over.wait())
    with pytest.raises(OSError, match=f"store://{tmp_path}/out: .*no answer"):
        bucket.upload()
    over.set()
