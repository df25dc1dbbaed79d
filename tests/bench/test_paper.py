"""`spec-jax paper`. Its default models are in a bucket, so every test names others."""

import json
import shutil
import types

import numpy as np
import pytest

from spec_jax.bench import paper, paper_checks
from spec_jax.bench.machine import describe_machine
from spec_jax.checkpoints.repository import Repository
from spec_jax.cli.main import main
from spec_jax.loading.loader import prepare
from tests.conftest import T5_SMALL
from tests.data.local_tfds import PAIRS, serve_downloads, use_fresh_tasks
from tests.jobs.object_store import ObjectStore

ENDE, CNNDM = "translate English to German: one two", "summarize: three four"
BOTH = "--rows=ende_small_t0,cnndm_small_t0"
RELEASED = (
    "{'load': {'target': '%(model)s', 'draft': '%(model)s', 'tokenizer': 'google-t5/t5-small', "
    "'architecture': None, 'verifier': 'token', 'draft_dtype': 'bfloat16', 'gamma': 7}, "
    "'generate': {'temperature': %(temperature)s, 'max_new_tokens': 8}, 'data': {'input': "
    "'in.txt', 'task': 'spec_jax_wmt14_ende', 'module': 'spec_jax.t5x.tasks', 'feature_lengths': "
    "{'inputs': 256, 'targets': 256}, 'cut_to': 256, 'limit': 100}, 'bench': {'batch_size': 1, "
    "'xla_baseline': False}}"
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ende.txt").write_text(ENDE)
    (tmp_path / "cnndm.txt").write_text(f"{CNNDM}\n{CNNDM} five")


@pytest.fixture
def command(tiny_folder):
    return ["paper", "--output_dir=out", f"--target={tiny_folder}", f"--draft={tiny_folder}"]


@pytest.fixture(scope="module")
def fetched_gpt2():
    """Vocabularies are compared up front only once no weights are left to download."""
    prepare("distilbert/distilgpt2")


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(paper, "run_experiment", lambda *_, **__: pytest.fail("it went on"))


@pytest.fixture
def untimed(monkeypatch):
    """Loads as a benchmark does, and compiles nothing. Gains each row's prompts and mesh."""
    seen = []

    def run_experiment(experiment, encode, loading, decoding, load_target):
        loader = prepare(**loading)
        prompts = list(map(loader.encoder.tokenizer.decode, encode(loader.encoder)))
        load_target(loader)
        seen.append((prompts, loader.mesh))
        row = {"draft": loading["draft"], "gamma": loading["gamma"], "alpha": 0, "c": 0}
        row |= {key: {"overall": 0} for key in ("decoding_speedup", "end_to_end_speedup")}
        report = {"format_version": 1, "prompts": len(prompts), "machine": describe_machine()}
        return report | {"speculative": [row]}

    monkeypatch.setattr(paper, "run_experiment", run_experiment)
    monkeypatch.setattr(paper.Paper, "_why_no_t5x", lambda self: "not timed")
    return seen


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


@pytest.mark.slow
def test_the_released_flags_run_and_resume(tiny_folder, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("one two")
    (tmp_path / "tiny.gin").write_text(
        f"CHECKPOINT_PATH = '{tiny_folder}'\nDRAFT_CHECKPOINT_PATH = '{tiny_folder}'\n"
        "spec_jax.load.architecture = None\nspec_jax.generate.max_new_tokens = 8\n"
        "spec_jax.bench.xla_baseline = False"
    )
    arguments = [
        "paper", "--gin_file=tiny.gin", "--input=in.txt", "--output_dir=.",
        "--rows=ende_small_t0,ende_small_t1",
    ]  # fmt: skip
    assert main(arguments) == 0
    first, notes = capsys.readouterr()
    assert "3.4×" in first.splitlines()[2]
    assert "1 of 1 ende prompts do not begin with 'translate English to German:'" in notes
    assert main([*arguments, "--repeats=1"]) == 2
    assert "other settings" in capsys.readouterr().err
    (tmp_path / "in.txt").write_text("three")
    assert main(arguments) == 2
    assert "other prompts" in capsys.readouterr().err

    # Release 3780c2b stored these bindings for the same flags, and no digest.
    for temperature in (0.0, 1.0):
        path = tmp_path / f"ende_small_t{temperature:g}.json"
        report = json.loads(path.read_text())
        del report["prompts_digest"]
        report["bindings"] = RELEASED % {"model": tiny_folder, "temperature": temperature}
        path.write_text(json.dumps(report))
    assert main(arguments) == 0
    assert capsys.readouterr().out == first


def test_a_prompt_file_in_a_bucket_may_not_change_between_runs(command, tmp_path, capsys, untimed):
    source = f"--input={ObjectStore.protocol}://{tmp_path}/ende.txt"
    arguments = [*command, "--rows=ende_small_t0", source]
    assert main(arguments) == main(arguments) == 0
    (tmp_path / "ende.txt").write_text(f"{ENDE} three")
    assert main(arguments) == 2
    assert "other prompts" in capsys.readouterr().err


def test_each_task_has_its_own_models_and_prompts(
    t5x_models, tiny_spiece, tmp_path, capsys, untimed
):
    for name in ("ende", "cnndm"):
        shutil.copytree(t5x_models / "v1_1-legacy", f"models/{name}")
    shutil.copytree(t5x_models / "v1_0-orbax", "models/small")
    arguments = [
        "paper", "--output_dir=out", BOTH, "--target=models/{task}", "--draft=models/{size}",
        f"--tokenizer={tiny_spiece}", "--ende_input=ende.txt", "--cnndm_input=cnndm.txt",
        "--mesh=1", "--dtype=float32",
    ]  # fmt: skip
    assert main(arguments) == 0
    printed, notes = capsys.readouterr()
    assert (tmp_path / "out/table.md").read_text(encoding="utf-8") == printed
    assert [cells(line)[1:] for line in printed.splitlines()[-2:]] == [
        [f"models/{task} (float32)", "models/small (bfloat16)", f"{task}.txt", count, "cpu, mesh 1"]
        for task, count in [("ende", "1"), ("cnndm", "2")]
    ]
    assert notes.index("memory  ") < notes.index("Loading models/ende")
    assert "Loading models/cnndm" in notes
    assert [(len(prompts), mesh.size) for prompts, mesh in untimed] == [(1, 1), (2, 1)]


@pytest.mark.slow
def test_the_papers_data_is_announced_then_prepared(
    command, tmp_path, monkeypatch, capsys, untimed, fetched_gpt2
):
    use_fresh_tasks(monkeypatch)
    asked = serve_downloads(monkeypatch, tmp_path / "served")
    arguments = [*command, BOTH, "--tfds_data_dir=tfds", "--limit=2"]
    assert main([*arguments, "--dry_run"]) == 0
    printed = capsys.readouterr().out
    assert "wmt14_translate/de-en:1.0.0: about 1.7 GB to fetch" in printed
    assert "cnn_dailymail:3.4.0: about 0.6 GB to fetch" in printed
    assert not asked
    assert not (tmp_path / "out").exists()

    assert main(arguments) == 0
    assert [cells(line)[3:5] for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["spec_jax_wmt14_ende (test)", "2"],
        ["spec_jax_cnn_dailymail (test)", "2"],
    ]
    for (prompts, _), prefix in zip(
        untimed, ["translate English to German", "summarize"], strict=True
    ):
        assert set(prompts) < {f"{prefix}: {english}" for english, _ in PAIRS}
    assert main([*arguments, "--dry_run", "--rows=ende_small_t0,ende_small_t1"]) == 0
    printed = capsys.readouterr().out
    assert "1 to measure, 1 kept" in printed
    assert "spec_jax_wmt14_ende (test): 2 prompts" in printed

    other = [
        "--dry_run",
        "--rows=ende_small_t1",
        "--target=distilbert/distilgpt2",
        "--draft=lookup",
    ]
    assert main([*arguments, *other]) == 2
    assert "does not share the target's vocabulary" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_download_stops_the_run_before_any_row(command, monkeypatch, capsys, no_loading):
    def refuse(*_):
        raise ConnectionError("quota exceeded\nand more")

    use_fresh_tasks(monkeypatch)
    manager = "tensorflow_datasets.core.download.DownloadManager"
    monkeypatch.setattr(f"{manager}.download_and_extract", refuse)
    assert main([*command, BOTH, "--ende_input=ende.txt", "--tfds_data_dir=tfds"]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert "could not prepare cnn_dailymail:3.4.0 (ConnectionError: quota exceeded)" in last


@pytest.mark.parametrize(
    "flags, message",
    [
        ([BOTH, "--input=ende.txt"], "ende.txt would be the data of both tasks"),
        ([BOTH, "--gin.INPUT_FILE='ende.txt'"], "ende.txt would be the data of both tasks"),
        (["--rows=cnndm_small_t0", "--input=ende.txt"], "ende.txt, line 1 begins with 'translate'"),
        (["--ende_input=cnndm.txt"], "cnndm.txt, line 1 begins with 'summarize:'"),
        (["--gin.MIXTURE_OR_TASK_NAME='spec_jax_cnn_dailymail'"], "not the task of ende_small_t0"),
        (["--cnndm_input=cnndm.txt"], "none of --rows would read --cnndm_input"),
        (["--ende_input=ende.txt", "--input=ende.txt"], "--input is for every row"),
        (["--ende_input="], "--ende_input is empty"),
        (["--ende_input=absent.txt"], "cannot read absent.txt"),
        (["--rows=ende_small_t0,ende_base_t0"], "put {size} in it"),
        (["--input=ende.txt", "--draft=auto"], "no smaller sibling of"),
        (["--input=ende.txt", "--draft=auto", "--rows=ende_base_t0"], "rows of the small draft"),
        (["--rows=ende_huge_t0"], "unknown row"),
        (["--input=ende.txt", "--draft=./absent"], "./absent does not exist"),
        (["--input=ende.txt", "--draft=distilbert/distilgpt2"], "does not share the target's"),
        (["--input=ende.txt", "--mesh=64"], "has 64 devices"),
        (["--input=ende.txt", "--gin_file=gin/models/t5_1_1_xxl.gin"], "architecture says"),
        (["--input=ende.txt", "--output_dir=ende.txt"], "ende.txt is a file"),
    ],
)
def test_mistakes(command, flags, message, capsys, no_loading, fetched_gpt2):
    assert main([*command, "--rows=ende_small_t0", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def unfetched(monkeypatch, no_loading):
    """A dry run of t5-small, as if its weights were 3 GB that are still on the hub."""
    find = Repository.find

    def small_files_only(self, name):
        assert not name.endswith(".safetensors")
        return find(self, name)

    monkeypatch.setattr(Repository, "find", small_files_only)
    monkeypatch.setattr(Repository, "bytes_to_download", lambda self, name: 3 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=4e9))
    return [
        "paper", "--output_dir=out", "--rows=ende_small_t0", "--input=ende.txt",
        f"--target={T5_SMALL}", "--draft=lookup", "--dry_run",
    ]  # fmt: skip


def test_weights_are_sized_and_not_fetched(unfetched, monkeypatch, capsys):
    assert main(unfetched) == 0
    assert f"{T5_SMALL}: 61 M parameters, 3.0 GB to fetch" in capsys.readouterr().out
    assert main([*unfetched, "--draft=google/flan-t5-small"]) == 2
    assert "the downloads need 6.0 GB" in capsys.readouterr().err


def test_auto_is_the_targets_small_sibling(unfetched, monkeypatch, capsys):
    monkeypatch.setattr(Repository, "bytes_to_download", lambda self, name: 10**9)
    assert main([*unfetched, "--target=google/flan-t5-base", "--draft=auto"]) == 0
    assert "model   google/flan-t5-small: 77 M parameters" in capsys.readouterr().out


def test_memory_counts_the_baselines_copy(unfetched, monkeypatch, capsys):
    monkeypatch.setattr(paper_checks, "available_bytes", lambda: 3e8)
    assert main([*unfetched, "--dtype=float32"]) == 2
    assert "take at least 0.5 GB, and 0.3 GB are available" in capsys.readouterr().err
    assert main([*unfetched, "--dtype=float32", "--gin.spec_jax.bench.xla_baseline=False"]) == 0


def test_a_mesh_shares_out_the_target_on_an_accelerator(unfetched, monkeypatch, capsys):
    def make_mesh(option):
        if not option:
            return None
        devices = np.full(int(option), types.SimpleNamespace(platform="tpu"))
        return types.SimpleNamespace(
            shape={"model": len(devices)}, size=len(devices), devices=devices
        )

    monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    monkeypatch.setattr(paper_checks, "make_mesh", make_mesh)
    monkeypatch.setattr(paper_checks, "device_bytes", lambda: 1e8)
    arguments = [*unfetched, "--dtype=bfloat16"]
    assert main(arguments) == 2
    assert "split it with --mesh" in capsys.readouterr().err
    assert main([*arguments, "--mesh=4"]) == 0
    # Two bytes for each of 16.4 M in the embedding, and for a quarter of the layers' 44.0 M.
    assert "at least 54.9 MB on each device" in capsys.readouterr().out
    assert main([*arguments, "--mesh=3"]) == 2
    assert "does not divide" in capsys.readouterr().err
