"""Against a mock hub on loopback."""

import hashlib
import http.server
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save

from spec_jax import InputError, Result, Stats
from spec_jax.checkpoints.repository import Commits
from spec_jax.cli.main import main
from spec_jax.hardware.rates import TYPICAL_CPU
from spec_jax.loading.loader import Loader, prepare
from spec_jax.loading.options import LoadOptions
from spec_jax.models import gpt2

FIRST, SECOND = "a" * 40, "b" * 40
DROP = 0


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        if self.path.startswith("/api/"):
            return self.describe(*self.path.partition("?")[0].split("/")[5:7])
        revision, _, name = self.path.partition("?")[0].partition("/resolve/")[2].partition("/")
        commit = hub.branches.get(revision, revision)
        content = hub.commits.get(commit, {}).get(name)
        hub.requests.append(name)
        status = hub.failures[name].pop() if hub.failures.get(name) else 200 if content else 404
        if status == DROP:
            return
        body = content if status == 200 else b""
        self.send_response(status)
        if commit in hub.commits and status in (200, 404):
            self.send_header("X-Repo-Commit", commit)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def describe(self, kind, revision):
        hub = self.server
        commit = hub.branches.get(revision, revision)
        files = [
            {"type": "file", "path": name, "size": len(each), "oid": hashlib.sha1(each).hexdigest()}
            for name, each in hub.commits.get(commit, {}).items()
        ]
        body = json.dumps(files if kind == "tree" else {"id": "o/model", "sha": commit}).encode()
        self.send_response(hub.failures.get("api") or (200 if files else 404))
        if not files:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def model_files():
    """Its weights are never read."""
    config = {"model_type": "gpt2", "vocab_size": 2, "n_embd": 2, "n_head": 1, "n_layer": 1}
    config |= {"n_positions": 8, "layer_norm_epsilon": 1e-6}
    names = {source.name for source in gpt2.layout(gpt2.DEFAULTS | config, {}).sources.values()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "PreTrainedTokenizerFast"}',
        "model.safetensors": save({name: np.ones(1, np.float32) for name in names}),
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A model whose second commit has another epsilon and end token, and a copy in a subfolder."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    first = model_files()
    first["generation_config.json"] = b'{"eos_token_id": [1, 7]}'
    config = json.loads(first["config.json"]) | {"layer_norm_epsilon": 0.5}
    second = first | {"config.json": json.dumps(config).encode()}
    second["generation_config.json"] = b'{"eos_token_id": 9}'
    first |= {f"later/{name}": each for name, each in second.items() if "tokenizer" not in name}
    server.commits, server.branches = {FIRST: first, SECOND: second}, {"main": FIRST, "v2": SECOND}
    server.failures, server.requests = {}, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    changes = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
    }
    for name, value in changes.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client's waits between tries.
    yield server
    server.shutdown(), server.server_close()


def facts(checkpoint):
    return checkpoint.config.epsilon, checkpoint.end_tokens


OLD, NEW = (1e-6, (1, 7)), (0.5, (9,))


@pytest.mark.parametrize("status, message", [(503, "503"), (429, "429"), (DROP, "disconnected")])
@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.json", "model.safetensors"])
def test_a_failure_is_reported_and_not_taken_for_an_absent_file(hub, name, status, message):
    hub.failures[name] = [status] * 50
    with pytest.raises(InputError, match=message) as caught:
        prepare("o/model")
    assert name in str(caught.value)
    hub.failures[name] = [status] * 2 if status else []
    assert facts(prepare("o/model").target) == OLD


def test_a_branch_is_its_newest_commit_and_a_cached_model_needs_no_hub(hub, capfd):
    assert facts(prepare("o/model").target) == OLD
    hub.branches["main"] = SECOND
    assert facts(prepare("o/model").target) == NEW
    hub.requests.clear(), capfd.readouterr()
    assert facts(prepare("o/model", revision=FIRST).target) == OLD
    assert facts(prepare("o/model").target) == NEW
    assert not hub.requests and not capfd.readouterr().err
    hub.failures["api"] = 503
    assert facts(prepare("o/model").target) == NEW
    hub.shutdown(), hub.server_close()
    assert facts(prepare("o/model").target) == NEW


def test_recorded_commits_hold_for_every_name_after_a_push(hub):
    options = LoadOptions("o/model", "o/model", tokenizer="o/model")
    recorded = Loader.of(options).commits
    assert recorded == {"o/model@main": FIRST}
    hub.branches["main"] = SECOND
    for commits in Commits(prefer_cached=True), Commits(recorded):
        loader = Loader.of(options, commits)
        assert facts(loader.target) == facts(loader.draft.checkpoint) == OLD
        assert facts(prepare("o/model").target) == NEW


@pytest.mark.parametrize("kind", ["infer", "infer of version 2", "generate"])
def test_a_stored_run_resumes_on_its_commit(hub, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("a\nb\n")
    loaded, limits = [], iter([1, 2])

    def load(loader):
        loaded.append(facts(loader.target))
        limit = next(limits)

        def as_finished(*_, is_done, **__):
            result = Result("text", [1], "stop", Stats(), [0.0], ["target"], None)
            yield from ((index, result) for index in range(limit) if not is_done(index))
            if limit == 1:
                raise KeyboardInterrupt

        engine = SimpleNamespace(mesh=None, rates=TYPICAL_CPU)
        return SimpleNamespace(as_finished=as_finished, engine=engine, with_seed=lambda x, _: x)

    monkeypatch.setattr(Loader, "load", load)  # The weights here could not decode.
    command = [
        "infer",
        "--gin.spec_jax.load.target='o/model'",
        "--gin.spec_jax.infer.output_dir='o'",
    ]
    command = ["generate", "--target=o/model", "--output=out"] if kind == "generate" else command
    assert main([*command, "--input=in.txt"]) == 130
    hub.branches["main"] = SECOND
    if kind == "infer of version 2":
        (path,) = Path("o/.spec_jax").glob("*.json")
        stored = json.loads(path.read_text()) | {"format_version": 2}
        path.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"commits"}}))
    else:
        assert facts(prepare("o/model").target) == NEW
    assert main([*command, "--input=in.txt"]) == 0
    assert loaded == [OLD, OLD]


def test_a_cache_with_only_small_files_is_not_mixed_with_a_later_commit(hub):
    huggingface_hub.hf_hub_download("o/model", "config.json")
    hub.branches["main"] = SECOND
    assert facts(prepare("o/model").target) == NEW


@pytest.mark.parametrize("flagged", [True, False])
def test_another_programs_cache_works_offline(hub, flagged, monkeypatch):
    for name in hub.commits[SECOND]:
        huggingface_hub.hf_hub_download("o/model", name)
    hub.shutdown(), hub.server_close()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", flagged)
    assert facts(prepare("o/model").target) == OLD


def test_revisions_and_subfolders(hub, tmp_path):
    loader = prepare("o/model", "o/model", revision="v2", draft_revision=FIRST)
    assert (facts(loader.target), facts(loader.draft.checkpoint)) == (NEW, OLD)
    loader = prepare("o/model", "o/model", draft_subfolder="later")
    assert (facts(loader.target), facts(loader.draft.checkpoint)) == (OLD, NEW)
    assert facts(prepare("o/model", subfolder="later").target) == NEW
    folder = tmp_path / "models--o--model/snapshots" / FIRST
    assert facts(prepare(folder, subfolder="later").target) == NEW
    with pytest.raises(InputError, match="no revision v3"):
        prepare("o/model", revision="v3")
    with pytest.raises(InputError, match="has no revisions"):
        prepare(folder, revision="main")
