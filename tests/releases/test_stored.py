"""What each release stored opens whole, and its runs carry on."""

import json
import tarfile
from pathlib import Path

import pytest

import spec_jax
from spec_jax.cli.main import main
from spec_jax.jobs.manifest import Manifest
from spec_jax.jobs.resumable import open_models
from spec_jax.jobs.upgrades import AUTO_VERIFIER
from spec_jax.loading.options import LoadOptions

OUTPUT = "prompts-predict.jsonl-00000-of-00001"
EXPECTED = Path("expected.jsonl")


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / "stored"


@pytest.fixture(autouse=True, params=[1, 2, 3])
def version(request, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(f"stored-v{request.param}", tmp_path))
    return request.param


def assert_migrated(manifest):
    stored = json.loads(Path(manifest).read_text())
    assert stored["format_version"] == 4 and len(stored["models"]["target"]) == 64


def test_another_target_is_refused_by_the_digest_that_the_run_has(capsys):
    assert main(["infer", "--gin_file=infer.gin", "--gin.spec_jax.load.target='small'"]) == 2
    assert "was begun with the target's digest" in capsys.readouterr().err


@pytest.mark.parametrize("gin_file", ["infer.gin", "run/config.gin"])
def test_a_sampled_run_resumes_to_the_file_that_it_would_have_been(gin_file, version):
    assert main(["infer", f"--gin_file={gin_file}"]) == 0
    assert Path("run", OUTPUT).read_text() == EXPECTED.read_text()
    assert_migrated(manifest := f"run/.spec_jax/{OUTPUT}.json")
    # So that it has the token rule again if it is stopped once more.
    rule = Manifest.read(Path(manifest)).models.get(AUTO_VERIFIER)
    assert rule == ("token" if version < 3 else None)


def test_a_draft_that_decides_the_samples_is_multiplied_as_it_was(version):
    stored = Manifest.read(Path(f"run/.spec_jax/{OUTPUT}.json"))
    loader = open_models(LoadOptions("target", "small", tokenizer="spiece.model"), stored)
    draft = loader.load().engine.parts.drafter.guesser.model
    table = draft.params["token_embedder"]["embedding"]
    assert table.scales is not None and table.is_int8 == (version == 3)


def test_a_run_with_an_int8_target_keeps_its_records_and_finishes():
    manifest = Path(f"run/.spec_jax/{OUTPUT}.json")
    manifest.write_text(manifest.read_text().replace('load.dtype": "auto"', 'load.dtype": "int8"'))
    assert main(["infer", "--gin_file=infer.gin", "--gin.spec_jax.load.dtype='int8'"]) == 0
    ours, exact = (path.read_text().splitlines() for path in (Path("run", OUTPUT), EXPECTED))
    assert sum(a == b for a, b in zip(ours, exact, strict=True)) >= 19  # Those that were stored.


@pytest.mark.parametrize("draft", ["head", "distilled"])
def test_a_trained_draft_drafts(draft):
    decoder = spec_jax.load("target", draft, tokenizer="spiece.model", gamma=2)
    prompts = Path("prompts.txt").read_text().splitlines()
    answers = Path(draft, "training/answers.jsonl").read_text().splitlines()
    results = decoder.generate(prompts, max_new_tokens=12)
    assert {tuple(r.tokens) for r in results} >= {tuple(json.loads(a)["tokens"]) for a in answers}
    assert sum(result.stats.accepted for result in results) > 0


@pytest.mark.parametrize("folder, flags", [("head", []), ("distilled", ["--draft=small"])])
@pytest.mark.slow
def test_a_training_run_carries_on(folder, flags, capsys):
    command = [
        "train", "--target=target", "--tokenizer=spiece.model", "--input=prompts.txt",
        "--max_new_tokens=12", "--steps=7", "--checkpoint_every=3", f"--output_dir={folder}",
    ]  # fmt: skip
    assert main([*command, *flags]) == 0
    printed = capsys.readouterr()
    assert "Carrying on from step 6" in printed.err
    assert "after 7 steps" in printed.out
    assert_migrated(f"{folder}/training/run.json")
    assert_migrated(f"{folder}/training/.spec_jax/answers.jsonl.json")


def test_an_option_newer_than_a_run_resumes_only_at_its_default(capsys):
    assert (
        main(["infer", "--gin_file=infer.gin", "--gin.spec_jax.generate.num_return_sequences=2"])
        == 2
    )
    assert "begun with spec_jax.generate.num_return_sequences = 1" in capsys.readouterr().err
