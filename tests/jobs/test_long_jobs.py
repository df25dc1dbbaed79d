"""A run mixes no two models, shares no output, and checks its examples first."""

import errno
import json
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from spec_jax.checkpoints.checkpoint import load_model
from spec_jax.checkpoints.formats import locate
from spec_jax.cli.main import main
from spec_jax.durable import writing_alone
from spec_jax.hardware.choice import choose_placement
from spec_jax.loading.loader import Loader
from tests.checkpoints.test_huggingface import edit_config
from tests.jobs.test_infer import OUTPUT, command, write_lines  # noqa: F401

MANIFEST = Path("out/.spec_jax", f"{OUTPUT}.json")


def change_one_weight(folder):
    name = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    path = next(path for path in folder.glob("*.safetensors") if name in load_file(path))
    tensors = load_file(path)
    tensors[name][3, 5] += 0.001
    save_file(tensors, path)


def change_one_piece(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"▁Kläger"', '"▁Kleger"'))


@pytest.mark.slow
def test_a_run_knows_all_of_its_models(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("news.txt").write_text("one\ntwo")
    run = ["infer", "--gin.spec_jax.load.target='target'", "--gin.spec_jax.load.draft='draft'"]
    run += ["--gin.spec_jax.infer.output_dir='out'", "--gin.spec_jax.generate.max_new_tokens=2"]
    run += ["--input=news.txt"]

    def restore():
        return [
            shutil.copytree(tiny_folder, Path(n), dirs_exist_ok=True) for n in ("target", "draft")
        ]

    target, draft = restore()
    assert main(run) == 0
    whole = Path("out", OUTPUT).read_text()
    Path("out", OUTPUT).unlink()
    MANIFEST.with_suffix(".partial").write_text(whole.splitlines(True)[0])  # As a kill leaves it.
    for name, change in [
        ("target", lambda: change_one_weight(target)),
        ("target", lambda: edit_config(target, layer_norm_epsilon=0.1)),
        ("draft", lambda: change_one_weight(draft)),
        ("tokenizer", lambda: list(map(change_one_piece, (target, draft)))),
    ]:
        change()
        assert main(run) == 2
        assert f"was begun with another {name}" in capsys.readouterr().err
        restore()
    assert main(run) == 0
    assert Path("out", OUTPUT).read_text() == whole


def test_loading_gives_the_fingerprint_without_a_second_reading(tiny_folder):
    checkpoint = locate(tiny_folder)().hashing()
    load_model(checkpoint, choose_placement("auto"))
    object.__setattr__(checkpoint, "read", None)
    assert checkpoint.fingerprint() == locate(tiny_folder)().fingerprint()


def test_a_setting_that_the_run_does_not_mention_resumes_only_at_its_default(command):  # noqa: F811
    assert main(command) == 0
    stored = json.loads(MANIFEST.read_text())
    del stored["settings"]["spec_jax.generate.min_new_tokens"]
    MANIFEST.write_text(json.dumps(stored))
    assert main([*command, "--gin.spec_jax.generate.min_new_tokens=2"]) == 2
    assert main(command) == 0


@pytest.mark.parametrize(
    "arguments",
    [["generate", "--target=absent", "hi"], ["plan"], ["checkup"], ["bench", "--target=absent"]],
)
def test_a_second_writer_is_refused(arguments, tmp_path, capsys):
    (link := tmp_path / "link").symlink_to(tmp_path / "out")
    with writing_alone(tmp_path / "out"):
        assert main([*arguments, f"--output={link}", "--overwrite"]) == 2
    assert "another run is writing" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [link]


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_write_names_its_file(command, failing, monkeypatch, capsys):  # noqa: F811
    """The manifest, config.gin, the manifest again, and the records."""
    calls = iter(range(99))

    def sync(_):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", sync)
    assert main(command) == 1
    assert "No space left on device: 'out/" in capsys.readouterr().err


def test_score_mode_checks_every_target_first(command, capsys):  # noqa: F811
    lines = [{"inputs": "a", "targets": "a"}] * 20 + [{"inputs": "a", "targets": "a " * 20}]
    write_lines(Path("news.jsonl"), lines)
    assert main([*command, "--gin.spec_jax.infer.mode='score'"]) == 2
    assert "line 21: the target has 41 tokens, where the limit is 12" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_config_that_is_anothers_survives(command):  # noqa: F811
    assert main(command) == 0
    edited = Path("out/config.gin").read_text() + "# Why I ran this.\n"
    for theirs in ("TRAIN_STEPS = 1020000\n", edited):
        Path("out/config.gin").write_text(theirs)
        assert main(command) == 0
        assert Path("out/config.gin").read_text() == theirs
    assert main(["infer", "--gin_file=out/spec_jax_config.gin"]) == 0


def test_metrics_that_are_anothers_survive(command, capsys):  # noqa: F811
    Path("out").mkdir()
    (metrics := Path("out/news-metrics.json-00000-of-00001")).write_text("mine")
    assert (main(command), main(command), metrics.read_text()) == (2, 2, "mine")
    assert "did not write" in capsys.readouterr().err


def test_a_run_begun_again_has_no_marker_or_metrics_until_it_ends(command, monkeypatch):  # noqa: F811
    assert main(command) == 0
    Path("out", OUTPUT).unlink()
    monkeypatch.setattr(Loader, "load", lambda _: signal.default_int_handler(2, None))
    assert main(command) == 130
    assert {path.name for path in Path("out").iterdir()} == {".spec_jax", "config.gin"}


def test_records_keep_their_other_fields(command):  # noqa: F811
    write_lines(Path("news.jsonl"), [{"id": 7, "inputs": "a"}])
    assert main(command) == 0
    assert json.loads(Path("out", OUTPUT).read_text())["inputs"]["id"] == 7
    write_lines(Path("news.jsonl"), [{"id": 8, "inputs": "a"}])
    assert main(command) == 2


def test_a_run_keeps_the_token_rules_that_it_was_begun_with(tiny_folder, tmp_path, monkeypatch):
    """As a run of version 2 was begun with none, whatever its checkpoint said."""
    monkeypatch.chdir(tmp_path)
    Path("news.txt").write_text("one\ntwo")
    target = shutil.copytree(tiny_folder, Path("target"))
    run = ["infer", "--gin.spec_jax.load.target='target'", "--input=news.txt"]
    run += ["--gin.spec_jax.generate.max_new_tokens=2", "--gin.spec_jax.infer.output_ids=True"]
    assert main([*run, "--gin.spec_jax.infer.output_dir='out'"]) == 0
    whole = Path("out", OUTPUT).read_text()
    Path("out", OUTPUT).unlink()
    MANIFEST.with_suffix(".partial").write_text(whole.splitlines(True)[0])
    tokens = json.loads(whole.splitlines()[1])["prediction_tokens"]
    (target / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens}))
    for folder, is_same in [("out", True), ("new", False)]:
        assert main([*run, f"--gin.spec_jax.infer.output_dir='{folder}'"]) == 0
        assert (Path(folder, OUTPUT).read_text() == whole) == is_same
