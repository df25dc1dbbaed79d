"""What goes wrong around a run."""

import json
import resource
import signal
import subprocess
import sys
import time

import pytest

import spec_jax
from spec_jax.durable import append_line
from spec_jax.hardware import memory


@pytest.fixture
def long_run(t5x_models, tiny_spiece, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    (tmp_path / "in.txt").write_text("a ferry\n" * 20_000)
    return [
        sys.executable, "-m", "spec_jax", "generate", f"--target={t5x_models / 'v1_1-orbax'}",
        f"--tokenizer={tiny_spiece}", f"--input={tmp_path / 'in.txt'}", "--quiet",
    ]  # fmt: skip


@pytest.mark.slow
def test_ctrl_c_keeps_whole_lines(long_run, tmp_path):
    output = tmp_path / "out.jsonl"
    with subprocess.Popen([*long_run, f"--output={output}"], stderr=subprocess.PIPE) as run:
        while run.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        assert run.stderr.read().split() == [b"spec-jax:", b"interrupted"]
    assert run.returncode == 130
    lines = [json.loads(line)["line"] for line in output.read_text().splitlines()]
    assert lines and lines == list(range(1, len(lines) + 1))


def test_ctrl_c_is_heard_where_python_is_not_listening():
    program = (
        "import hashlib, os, signal, threading\n"
        "from spec_jax.cli.interrupts import watch_for_interrupts\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "watch_for_interrupts()\n"
        "threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 130


@pytest.mark.slow
def test_a_closed_pipe_ends_the_run_quietly(long_run):
    with subprocess.Popen(long_run, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert json.loads(run.stdout.readline())["line"] == 1
        run.stdout.close()
        assert run.stderr.read() == b""
    assert run.returncode == 141


def test_a_full_disk_leaves_no_half_line(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (tmp_path / "out").open("wb", 0) as file, pytest.raises(OSError, match="out"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, usual[1]))
        try:
            append_line(file, b"first\n")
            append_line(file, b"second\n")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (tmp_path / "out").read_text() == "first\n"


def test_a_model_too_large_for_its_container_is_refused(tmp_path, monkeypatch):
    files = {"max": 10**9, "current": 10**9, "stat": "active_file 0\ninactive_file 100000000"}
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(str(content))
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    with pytest.raises(spec_jax.InputError, match=r"needs 0\.3 GB of memory, and 0\.1 GB"):
        spec_jax.load("google-t5/t5-small", dtype="float32")
