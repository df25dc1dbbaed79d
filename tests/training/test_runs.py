"""`spec-jax train` from end to end, on tiny random models."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import spec_jax
from spec_jax.cli.gin_files import read_gin
from spec_jax.cli.main import main
from spec_jax.training.settings import Training

LIMIT = 8
PROMPTS = [
    " ".join(letters) for letters in np.random.default_rng(0).choice([*"aeinorst"], (320, 4))
]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "prompts.csv").write_text("\n".join(["Prompt", *PROMPTS]))
    return folder


@pytest.fixture(scope="module")
def load(t5x_models, tiny_spiece):
    def load(draft, target="v1_1-orbax", **options):
        return spec_jax.load(t5x_models / target, draft, tokenizer=tiny_spiece, **options)

    return load


@pytest.fixture(scope="module")
def command(work, t5x_models, tiny_spiece):
    def command(output, *flags):
        return [
            "train", f"--target={t5x_models / 'v1_1-orbax'}", f"--tokenizer={tiny_spiece}",
            f"--input={work / 'prompts.csv'}", f"--output_dir={output}", "--steps=60",
            f"--max_new_tokens={LIMIT}", "--checkpoint_every=20", "--batch_size=32", *flags,
        ]  # fmt: skip

    return command


HEAD = ("--layers=1", "--rank=8", "--shortlist=48", "--learning_rate=0.05")


@pytest.fixture(scope="module")
def head(command, work):
    assert main(command(work / "head", *HEAD)) == 0
    return work / "head"


@pytest.fixture(scope="module")
def distilled(command, work, t5x_models):
    flags = [f"--draft={t5x_models / 'v1_0-orbax'}", "--learning_rate=0.05"]
    assert main(command(work / "distilled", *flags)) == 0
    return work / "distilled"


def curves(folder):
    with (folder / "curves.csv").open() as file:
        return list(csv.DictReader(file))


def same_weights(first, second):
    ours, theirs = (load_file(folder / "weights.safetensors") for folder in (first, second))
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


@pytest.mark.parametrize("kind, options", [("head", {}), ("head", {"tree": 6}), ("distilled", {})])
def test_alpha_rises_and_the_draft_changes_no_output(kind, options, load, request):
    folder = request.getfixturevalue(kind)
    points = curves(folder)
    assert [point["step"] for point in points] == ["0", "20", "40", "60"]
    assert float(points[-1]["held_out_alpha"]) > float(points[0]["held_out_alpha"]) + 0.1

    decoder = load(folder, verifier="coupled", **options)
    for sampling in ({"temperature": 0.7, "seed": 1}, {}):
        fast, plain = (
            each.generate(PROMPTS[-8:], max_new_tokens=LIMIT, **sampling)
            for each in (decoder, decoder.without_draft())
        )
        assert [result.tokens for result in fast] == [result.tokens for result in plain]
        assert fast[0].logprobs == pytest.approx(plain[0].logprobs, abs=1e-6)
    assert sum((result.stats for result in fast), spec_jax.Stats()).tokens_per_round > 1.2


@pytest.mark.exhaustive
def test_a_mesh_trains_the_same_head_and_decodes_with_it(command, head, tmp_path, load):
    training = command(tmp_path / "head", *HEAD, "--mesh=data=2,model=2")
    decoding = ["generate", *training[1:3], f"--draft={tmp_path / 'head'}", training[-1]]
    decoding += [f"--max_new_tokens={LIMIT}", PROMPTS[0]]
    program = f"from spec_jax.cli.main import main; exit(main({training}) or main({decoding}))"
    devices = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=devices, text=True)
    ours, alone = (
        [float(p["held_out_loss"]) for p in curves(f)] for f in (tmp_path / "head", head)
    )
    assert ours == pytest.approx(alone, rel=0.02)
    assert printed.splitlines()[-1] == load(None).generate(PROMPTS[0], max_new_tokens=LIMIT).text


@pytest.mark.slow
def test_a_killed_run_carries_on_to_the_same_weights(command, head, tmp_path, load):
    arguments = command(tmp_path, *HEAD)
    with subprocess.Popen([sys.executable, "-m", "spec_jax", *arguments]) as run:
        while run.poll() is None and not (tmp_path / "training/checkpoints/20").exists():
            time.sleep(0.005)
        run.kill()
    assert run.returncode == -signal.SIGKILL
    with pytest.raises(spec_jax.InputError, match="has not finished"):
        load(tmp_path)
    assert main([*arguments, "--rank=4"]) == 2
    assert main(arguments) == 0
    assert same_weights(tmp_path, head)
    assert len(curves(tmp_path)) == 4


@pytest.mark.slow
def test_ctrl_c_saves_the_step_it_is_on(command, head, tmp_path, monkeypatch):
    from spec_jax.training.batches import Batches

    def at(self, step, usual=Batches.at):
        if step == 32:
            signal.raise_signal(signal.SIGINT)
        return usual(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "at", at)
        assert main(command(tmp_path, *HEAD)) == 130
    assert [path.name for path in (tmp_path / "training/checkpoints").iterdir()] == ["33"]
    assert main(command(tmp_path, *HEAD)) == 0
    assert same_weights(tmp_path, head)


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(command, head, tmp_path, capsys):
    shutil.copytree(head, tmp_path, dirs_exist_ok=True)
    assert main(command(tmp_path, *HEAD, "--steps=100", "--learning_rate=1e30")) == 1
    assert "not finite" in capsys.readouterr().err
    (tmp_path / "weights.safetensors").unlink()
    assert main(command(tmp_path, *HEAD)) == 0
    assert same_weights(tmp_path, head)


def test_a_time_budget_ends_a_run(command, head, tmp_path, capsys):
    shutil.copytree(head, tmp_path, dirs_exist_ok=True)
    assert main(command(tmp_path, *HEAD, "--steps=1000000", "--minutes=0.0001")) == 0
    assert "after 60 steps" in capsys.readouterr().out


def test_a_head_is_for_its_own_target_and_a_model_for_any(head, distilled, load):
    with pytest.raises(spec_jax.InputError, match=r"was trained for .*v1_1-orbax"):
        load(head, "v1_0-orbax")
    with pytest.raises(spec_jax.InputError, match="proposes 3 tokens"):
        load(head, gamma=4)
    assert load(distilled, "v1_0-orbax").engine.parts.drafter.gamma > 0
    with pytest.raises(spec_jax.InputError, match="does not share the target's vocabulary"):
        spec_jax.load("google-t5/t5-small", distilled)


def test_a_damaged_or_newer_folder_is_refused(head, tmp_path, load):
    shutil.copytree(head, tmp_path, dirs_exist_ok=True)
    (tmp_path / "weights.safetensors").write_bytes((head / "weights.safetensors").read_bytes()[:-9])
    with pytest.raises(spec_jax.InputError, match="damaged"):
        load(tmp_path)
    (tmp_path / "draft.json").write_text('{"format_version": 2}')
    with pytest.raises(spec_jax.InputError, match="newer spec_jax"):
        load(tmp_path)


def test_what_version_1_stores(head):
    """A change here needs a new version, and a migration from this one."""
    stored = json.loads((head / "draft.json").read_text())
    assert (stored["format_version"], stored["target"]["digest"]) == (1, "2b81407295011dd2")
    assert stored["config"].pop("target")["kind"] == "t5"
    assert stored["config"] == {
        "kind": "head", "sources": [1], "taps": [0, 1], "block": 3, "rank": 8, "shortlist": 48,
    }  # fmt: skip
    assert {n for n in load_file(head / "weights.safetensors") if not n.startswith("decoder/")} == {
        "fixed/taps/mean", "fixed/taps/spread", "fixed/stream/mean", "fixed/stream/spread",
        "fixed/output/kernel", "shortlist", "context/kernel", "token/kernel", "slots/kernel",
        "masks/table", "previous/embedding", "previous_out/kernel", "confidence/weights",
        "confidence/bias",
    }  # fmt: skip


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--method=eagle", "method must be"),
        ("--method=distill", "give one as the draft"),
        ("--draft=lookup", "only a small model"),
        ("--divergence=kl", "forward_kl"),
        ("--minutes=0", "positive"),
        ("--layers=9", "layers must be"),
        ("--shortlist=65", "vocabulary of 64"),
        ("--holdout=320", "no other prompt"),
        ("--gin.spec_jax.generate.stop='a'", "no meaning in training"),
        ("--output_dir=.", "holds no training run"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(command, tmp_path, capsys, flag, message):
    assert main(command(tmp_path / "out", flag)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_config_for_a_tpu_is_whole():
    bound = read_gin(["train", "load"], ["configs/tpu/ende_head.gin"], ["MODEL_DIR = 'head'"])
    assert Training(**bound["train"]).settled(has_draft=False).block == 3
    assert bound["load"]["mesh"] == "model=4"


@pytest.mark.slow
def test_long_prompts_get_smaller_batches_or_are_refused_first(
    command, t5x_models, tmp_path, monkeypatch, capsys
):
    (source := tmp_path / "long.txt").write_text("\n".join(["a " * 200, *PROMPTS[:20]]))
    flags = [f"--draft={t5x_models / 'v1_0-orbax'}", f"--input={source}", "--steps=2"]
    monkeypatch.setattr("spec_jax.training.memory.device_bytes", lambda: 1e7)
    assert main(command(tmp_path / "draft", *flags)) == 2
    printed = capsys.readouterr().err
    assert "a prompt of 401 tokens" in printed and "--cut_to" in printed and "Step" not in printed
    monkeypatch.setattr("spec_jax.training.memory.device_bytes", lambda: 2e8)
    assert main(command(tmp_path / "draft", *flags)) == 0
    assert "Prompts of up to 401 tokens go in batches of" in capsys.readouterr().err
