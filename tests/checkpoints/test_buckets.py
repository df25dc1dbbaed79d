"""Against a mock of Google Cloud Storage on loopback.

The clients read their endpoints once in a process, so each test starts one.
"""

import http.server
import json
import os
import subprocess
import sys
import threading
import time
import urllib.parse
from concurrent.futures import Future

import pytest

from spec_jax.checkpoints import network
from spec_jax.jobs.bucket import Bucket
from tests.jobs.object_store import ObjectStore

PATIENCE = """
from spec_jax.checkpoints import network
network.ANSWER_SECONDS, network.PROBE_EVERY_SECONDS = {}, 0.1
"""
COMMANDS = """
import json, sys
from spec_jax.cli.main import main
print([main(each) for each in json.loads(sys.argv[1])])
"""


class Storage(http.server.BaseHTTPRequestHandler):
    """The bucket "silent" never answers, "broken" and "t5-data" fail, and "slow" is slow."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        path = urllib.parse.unquote(self.path)
        if "silent" in path:
            return self.server.closing.wait()
        found = "/slow/o/file" in path
        time.sleep(found)
        body = b"content" if found else b"{}"
        self.send_response(200 if found else 503 if "broken" in path or "t5-data" in path else 404)
        self.send_header("x-goog-generation", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def python(tmp_path):
    """Runs code whose every endpoint is the mock, and which finds no credentials."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage)
    server.closing, host = threading.Event(), f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GOOGLE_") and not name.lower().endswith("_proxy")
    }
    environment |= dict.fromkeys(
        ("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), host
    )
    environment |= {
        "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
        "STORAGE_EMULATOR_HOST": f"http://{host}",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It has an endpoint of its own, for gRPC.
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CONFIG": str(tmp_path),
        "HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
    }

    def run(code, *arguments):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    yield run
    server.closing.set(), server.shutdown(), server.server_close()


def test_a_bucket_that_cannot_be_reached_gives_one_line_with_its_path(
    python, t5x_models, tiny_spiece, tmp_path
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
    done = python(PATIENCE.format(1) + COMMANDS, json.dumps(commands))
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, str([2] * len(cases)))
    for (path, _), line in zip(cases, done.stderr.splitlines(), strict=True):
        assert path in line and "connection" in line


def test_a_slow_read_is_awaited_while_the_bucket_answers(python):
    code = "from spec_jax.checkpoints.store import Store; print(Store('gs://slow').read('file'))"
    done = python(PATIENCE.format(60) + code)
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
