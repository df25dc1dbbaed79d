"""`infer` as a pod runs it: in several processes, and with its files in a bucket."""

import itertools
import socket
import subprocess
import sys
import time

import pytest

from spec_jax.cli.main import main
from spec_jax.jobs import bucket, infer
from tests.conftest import LINES
from tests.hardware.test_mesh import devices
from tests.jobs.object_store import ObjectStore
from tests.jobs.test_infer import OUTPUT, SAMPLED, command, read_lines, write_lines  # noqa: F401


@pytest.fixture
def in_bucket(command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(bucket, "UPLOAD_SECONDS", 0)

    def arguments(folder):
        source = f"--gin.INPUT_FILE='store://{tmp_path}/news.jsonl'"
        return [*command, SAMPLED, source, f"--gin.INFER_OUTPUT_DIR='store://{tmp_path}/{folder}'"]

    assert main([*command, SAMPLED]) == 0
    return arguments


def names(folder):
    return {str(p.relative_to(folder)) for p in folder.rglob("*") if p.suffix != ".lock"}


def test_a_bucket_gets_a_local_runs_files(in_bucket, tmp_path, capsys):
    assert main(in_bucket("remote")) == 0
    assert f"Wrote store://{tmp_path}/remote/{OUTPUT}" in capsys.readouterr().err
    assert names(tmp_path / "remote") == names(tmp_path / "out")
    assert (tmp_path / "remote" / OUTPUT).read_bytes() == (tmp_path / "out" / OUTPUT).read_bytes()
    assert f"store://{tmp_path}/remote" in (tmp_path / "remote/config.gin").read_text()
    assert main([*in_bucket("remote"), "--gin.spec_jax.generate.seed=5"]) == 2
    assert f"store://{tmp_path}/remote/{OUTPUT} was begun with" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [1, 6, 12, 13, 14, 16])
def test_a_run_that_loses_its_bucket_carries_on(in_bucket, tmp_path, monkeypatch, changes):
    count, decoded, prediction = itertools.count(), [], infer._Task._record

    def fail(path):
        if next(count) >= changes:
            raise ConnectionError("the network is down")

    with monkeypatch.context() as patch:
        patch.setattr(ObjectStore, "before_change", staticmethod(fail))
        assert main(in_bucket("remote")) == 1
    stored = len(list((tmp_path / "remote").glob(".spec_jax/*.partial.*")))
    assert (tmp_path / "remote" / OUTPUT).exists() or not list(tmp_path.glob("remote/*.COMPLETED"))
    monkeypatch.setattr(infer._Task, "_record", lambda *a: decoded.append(1) or prediction(*a))
    assert main(in_bucket("remote")) == 0
    assert len(decoded) == len(LINES) - stored
    assert names(tmp_path / "remote") == names(tmp_path / "out")
    assert (tmp_path / "remote" / OUTPUT).read_bytes() == (tmp_path / "out" / OUTPUT).read_bytes()


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--gin.INFER_OUTPUT_DIR='nowhere://a'", "cannot open nowhere://a: Protocol not known"),
        ("--gin.INPUT_FILE='store:///absent.txt'", "cannot read store:///absent.txt: FileNotFound"),
        ("--find_hosts", "several processes need --mesh"),
    ],
)
def test_mistakes(command, capsys, flag, message):  # noqa: F811
    assert main([*command, flag]) == 2
    assert message in capsys.readouterr().err


def test_hosts_are_looked_for_only_when_asked(command, monkeypatch):  # noqa: F811
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *a, **k: calls.append((a, k)))
    assert main([*command, "--mesh=1"]) == 0 and not calls
    assert main([*command, "--mesh=1", "--find_hosts"]) == 0 and calls == [((), {})]


@pytest.mark.slow
def test_two_processes_of_which_one_is_killed(command, tmp_path):  # noqa: F811
    """Process 1 has a folder of its own, as on another host, and must write nothing there."""
    lines = [{"inputs": f"{a['inputs']} {b['inputs']}"} for a in LINES for b in LINES] * 8
    (other := tmp_path / "other").mkdir()
    for folder in (tmp_path, other):
        write_lines(folder / "news.jsonl", lines)
    job = [*command, SAMPLED, "--gin.TASK_FEATURE_LENGTHS={'inputs': 60, 'targets': 12}"]

    def start():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = ["--mesh=data=2", f"--coordinator={address}", "--num_processes=2"]
        return [
            subprocess.Popen(
                [sys.executable, "-m", "spec_jax", *job, *flags, f"--process_id={n}"],
                cwd=folder, env=devices(1), stderr=subprocess.PIPE, text=True,
            )
            for n, folder in enumerate((tmp_path, other))
        ]  # fmt: skip

    journal = tmp_path / f"out/.spec_jax/{OUTPUT}.partial"
    first, second = processes = start()
    try:
        while not (journal.exists() and journal.stat().st_size):
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.01)
        second.kill()
        assert "start them all again" in first.communicate(timeout=200)[1]
        assert first.returncode == 1 and not (tmp_path / "out" / OUTPUT).exists()
        processes = start()
        logs = [process.communicate(timeout=300)[1] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], logs
    finally:
        for process in processes:
            process.kill()
    assert names(other) == {"news.jsonl"}
    assert main([*job, "--gin.INFER_OUTPUT_DIR='alone'"]) == 0
    assert read_lines(tmp_path / "out" / OUTPUT) == read_lines(tmp_path / "alone" / OUTPUT)
