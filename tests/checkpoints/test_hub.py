"""Against a mock hub on loopback."""

import hashlib
import http.server
import json
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load, save

from spec_jax import InputError, Result, Stats
from spec_jax.checkpoints import network
from spec_jax.checkpoints.formats import locate
from spec_jax.checkpoints.repository import Commits
from spec_jax.cli.main import main
from spec_jax.hardware.costs import TYPICAL_CPU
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
        revision, _, name = self.path.partition("?")[0].partition("/resolve/")[2].partition("/")
        hub.requests.append(name)
        if hub.mode in ("silent", f"silent on {self.command}") or name in hub.silent_files:
            return hub.closing.wait()
        if hub.mode == "web page":
            return self.answer(200, {}, b"<html>Please sign in</html>")
        if isinstance(hub.mode, int) or not name:  # It has no API, and so lists no files.
            return self.answer(hub.mode if name else 404, {})
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits or (hub.mode == "branches only" and commit == revision):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit] if "/o/model/" in self.path else hub.adapter
        if hub.failures.get(name):
            status = hub.failures[name].pop()
            return status == DROP or self.answer(status, {})
        if name in files:
            etag = f'"{hashlib.sha1(files[name]).hexdigest()}"'
            return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, files[name])
        headers = {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        return self.answer(404, {} if hub.mode == "bare 404" else headers)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for pair in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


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
        "model.safetensors": save({name: np.ones(2, np.float32) for name in names}),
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
    server.failures, server.requests, server.silent_files = {}, [], ()
    server.mode, server.closing = "works", threading.Event()
    settings = {"peft_type": "LORA", "base_model_name_or_path": "o/model"}
    server.adapter = {
        "adapter_config.json": json.dumps(settings).encode(),
        "adapter_model.safetensors": save({}),
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    changes = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,  # As some mirrors tell their users to set it.
    }
    for name, value in changes.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client's waits between tries.
    yield server
    server.closing.set(), server.shutdown(), server.server_close()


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
    assert hub.requests == ["config.json"] and not capfd.readouterr().err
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
        return SimpleNamespace(
            as_finished=as_finished, engine=engine, with_seed=lambda x, _: x, draft_summary=str
        )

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


def shard(files):
    """Splits the weights in two, and returns their size."""
    tensors = load(files.pop("model.safetensors"))
    places = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(places.values()):
        files[file] = save({name: tensors[name] for name in tensors if places[name] == file})
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    return sum(len(files[file]) for file in set(places.values()))


@pytest.fixture
def hasten(monkeypatch):
    """Call it once the hub is silent, so that no answer has to come in time."""

    def shorten(*names):
        for name in names:
            monkeypatch.setattr(f"spec_jax.checkpoints.{name}", 0.2)

    return shorten


@pytest.mark.parametrize(
    "mirror, failure",
    [
        *(("works", each) for each in ("silent", "web page", 401, 404, 429)),
        *(("bare 404", each) for each in ("silent", 503)),
        ("branches only", "web page"),
    ],
)
def test_any_mirror_serves_a_model_and_no_failure_holds_up_a_cached_one(
    hub, mirror, failure, hasten
):
    hub.mode, size = mirror, shard(hub.commits[FIRST])
    assert locate("o/model").download_size() == size

    def check():
        loader = prepare("o/adapter", "o/model", draft_revision="v2", tokenizer="o/model")
        assert (loader.target.end_tokens, facts(loader.draft.checkpoint)) == (OLD[1], NEW)
        assert locate("o/model").download_size() == 0

    check()
    hub.mode = failure
    hasten("hub.CACHED_SECONDS")
    with mock.patch.object(network, "answer", wraps=network.answer) as answer:
        check()
    assert {call.args[1] for call in answer.call_args_list} == {0.2}


@pytest.mark.parametrize(
    "failure, reason",
    [
        ("silent", "no answer"),
        ("silent on GET", "no answer"),
        ("web page", "web page"),
        (503, "503"),
        (404, "neither a folder"),
    ],
)
def test_a_hub_that_fails_gives_one_line_with_the_name(hub, failure, reason, hasten, capfd):
    hub.mode = failure
    if reason == "no answer":
        hasten("network.ANSWER_SECONDS")
    assert main(["generate", "--target=o/model", "a"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "o/model" in line and reason in line


def test_a_cached_model_loads_when_the_hub_falls_silent_halfway(hub, hasten):
    hub.mode = "bare 404"  # So the cache cannot know which files there are not.
    prepare("o/model")
    hub.silent_files = ["adapter_config.json"]
    hasten("hub.CACHED_SECONDS")
    assert facts(prepare("o/model").target) == OLD


@pytest.mark.parametrize("name", ["tokenizer.json", "model-00002-of-00002.safetensors"])
def test_what_is_not_cached_is_blamed_on_the_hub(hub, name, tmp_path):
    shard(hub.commits[FIRST])
    prepare("o/model")
    (tmp_path / "models--o--model/snapshots" / FIRST / name).unlink()
    hub.mode = 503
    with pytest.raises(InputError, match=r"could not be fetched.*503"):
        prepare("o/model")


def test_part_of_a_newer_commit_does_not_displace_a_cached_model(hub):
    prepare("o/model")
    hub.branches["main"] = SECOND
    locate("o/model").download_size()
    hub.mode = 503
    assert facts(prepare("o/model").target) == OLD
