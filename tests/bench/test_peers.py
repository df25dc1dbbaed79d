"""A peer must be run as well as its own users would run it."""

import contextlib
import json
import os
from unittest import mock

import pytest

from spec_jax.bench.peers.peer import PEER_DTYPES, Job
from spec_jax.bench.timing import interleave
from spec_jax.cli.main import main
from tests.conftest import T5_SMALL
from tests.speech.conftest import TINY, speech  # noqa: F401

# Stands in for the package in the workers. It records its calls, and answers with the prompt.
RECORDING_CTRANSLATE2 = """
import json, os, pathlib, types

print("A library may print.")
converter = types.SimpleNamespace(convert=lambda folder: folder)
converters = types.SimpleNamespace(TransformersConverter=lambda target: converter)

class Translator:
    def __init__(self, folder, **settings):
        self.settings = settings

    def translate_batch(self, prompts, **options):
        call = {"process": os.getpid(), "prompts": len(prompts), **self.settings, **options}
        with pathlib.Path(__file__).with_name("calls.jsonl").open("a") as calls:
            print(json.dumps(call), file=calls)
        return [types.SimpleNamespace(hypotheses=[prompt]) for prompt in prompts]
"""
# It answers with the number of the call, and compiles in the second.
COMPILING_CHECKOUT = """
import itertools, types, jax

calls = itertools.count()

def generate(prompts):
    if (call := next(calls)) == 1:
        jax.jit(lambda x: x + 1)(1)
    return [types.SimpleNamespace(tokens=call)]

def load():
    return types.SimpleNamespace(generate=generate, without_draft=lambda: None)
"""


@pytest.fixture
def command(tiny_folder, tmp_path, monkeypatch):
    """Its workers import packages from `tmp_path` first."""
    (tmp_path / "in.txt").write_text("one\ntwo\nthree")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return [
        "peers", f"--target={tiny_folder}", "--draft=lookup", f"--input={tmp_path / 'in.txt'}",
        "--dtype=auto", "--max_new_tokens=5", "--peers=ctranslate2", "--file_batch_sizes=32",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "package, status, message",
    [
        ("import absent_package", 0, "Skipping ctranslate2: No module named 'absent_package'"),
        ("raise SystemExit(3)", 1, "stopped with status 3"),
    ],
)
def test_a_missing_peer_is_skipped_and_a_dying_one_is_an_error(
    command, tmp_path, capsys, package, status, message
):
    (tmp_path / "ctranslate2.py").write_text(package)
    assert main(command) == status
    assert message in capsys.readouterr().err


def test_ctranslate2_gets_processes_of_its_own_and_work_for_every_thread(
    command, tmp_path, monkeypatch
):
    (tmp_path / "ctranslate2.py").write_text(RECORDING_CTRANSLATE2)
    monkeypatch.setattr("spec_jax.bench.peers.peer.host", mock.Mock(thread_count=lambda: 2))
    assert main(command) == 0

    calls = map(json.loads, (tmp_path / "calls.jsonl").read_text().splitlines())
    timed = [call for call in calls if call["prompts"] == 3]
    keys = "compute_type", "inter_threads", "intra_threads", "max_batch_size"
    shares = {tuple(call[key] for key in keys) for call in timed}
    assert shares == {(kind, *each) for kind in PEER_DTYPES for each in [(1, 2, 3), (2, 1, 2)]}
    assert len({os.getpid(), *(call["process"] for call in timed)}) == 5


def test_outputs_are_scored_against_our_own_and_against_the_targets(command, tmp_path, monkeypatch):
    monkeypatch.setattr("spec_jax.bench.peers.peer.host", mock.Mock(thread_count=lambda: 2))
    (tmp_path / "ctranslate2.py").write_text(RECORDING_CTRANSLATE2)
    text = "one two three four five"
    (tmp_path / "in.jsonl").write_text(json.dumps({"inputs": text, "targets": text}))
    flags = f"--input={tmp_path}/in.jsonl", "--file_batch_sizes=", "--peer_dtype=int8"
    assert main([*command, *flags, f"--output={tmp_path}/report.json"]) == 0
    ours, _, peer, alone = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert (peer["name"], alone["name"]) == ("CTranslate2, int8", "CTranslate2, int8, one thread")
    assert ours["chrf"] == pytest.approx(peer["bleu"]) == 100
    assert ours["bleu"] < 50 and peer["chrf"] < 50


def test_a_call_in_which_a_peer_compiled_is_no_sample(tmp_path):
    (tmp_path / "spec_jax.py").write_text(COMPILING_CHECKOUT)
    with contextlib.ExitStack() as cleanup:
        job = Job(*[None] * 8, cleanup)
        ask = job.start_worker("checkout", folder=str(tmp_path), models=[], options={})
        timed = interleave({"peer": lambda: ask([], drafting=True)}, 2)
    assert [each.values for each in timed["peer"]] == [[0], [2]]


@pytest.mark.slow
def test_a_draft_that_is_no_model_is_not_given_to_a_peer(command, tmp_path):
    output = tmp_path / "report.json"
    flags = [
        f"--target={T5_SMALL}",
        "--peers=transformers",
        "--file_batch_sizes=",
        f"--output={output}",
    ]
    assert main([*command, *flags]) == 0
    rows = json.loads(output.read_text())["rows"]
    assert [(row["name"], row["identical"]) for row in rows[2:]] == [("transformers, float32", 3)]


@pytest.mark.exhaustive
def test_whole_subtitling_jobs_have_their_word_errors(speech, tmp_path):  # noqa: F811
    for name in ("faster_whisper", "jiwer"):
        pytest.importorskip(name)
    # The recording has neither "dear" nor "Canadians".
    said = "And so my dear fellow Canadians, ask not what your country can do for you, "
    (tmp_path / "said.txt").write_text(said + "ask what you can do for your country.")
    command = ["peers", f"--target={TINY}", "--subtitles", "--peers=ctranslate2", "--dtype=auto"]
    command += [f"--input={speech['jfk'][0]}", f"--reference={tmp_path}/said.txt"]
    assert main([*command, f"--output={tmp_path}/report.json"]) == 0
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert [(row["word_errors"], row["words"]) for row in rows] == [(2, 23)] * 3
