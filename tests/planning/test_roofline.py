import json

import jax
import pytest

from spec_jax.checkpoints.checkpoint import load_model
from spec_jax.checkpoints.formats import locate
from spec_jax.cli.main import main
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.models.synthetic import abstract_model
from tests.conftest import T5_SMALL


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr("spec_jax.cli.plan.NO_TPU_HERE", {})

    def run(*flags):
        path = tmp_path / "plan.json"
        assert main(["plan", "--nocompile", f"--output={path}", "--overwrite", *flags]) == 0
        return json.loads(path.read_text())["drafts"][0]

    return run


def test_xxl_on_one_v4(plan, capsys):
    row = plan("--gamma=7")
    step = row["passes"]["plain step"]
    assert step["bytes"] == pytest.approx(11.5e9, rel=0.01)
    assert step["seconds"] == pytest.approx(9.6e-3, rel=0.01)
    assert (row["fits"], row["verification_cost"]) == (True, 1)
    assert row["speedup"] == pytest.approx(3.6 / (7 * row["c"] + 1), rel=0.001)
    printed = capsys.readouterr().out
    assert "ESTIMATES" in printed
    assert "roofline alone" in printed


def test_what_does_not_fit_one_chip_fits_a_slice(plan):
    assert not plan("--chip=v5e")["fits"]
    assert plan("--chip=v5e-4")["fits"]
    assert not plan("--chip=v5e-4", "--mesh=data=4")["fits"]


def test_a_tree_of_models_given_by_name(plan):
    models = ["--target=google/flan-t5-small", f"--draft={T5_SMALL}", "--gamma=7"]
    assert plan(*models, "--tree=32")["tokens_per_round"] > plan(*models)["tokens_per_round"]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--chip=v9"], "unknown chip"),
        (["--chip=v4-12"], "unknown slice"),
        (["--alpha=2"], "probability"),
        (["--chip=v4-8", "--mesh=2"], "has 4"),
        (["--chip=v4-8", "--target=small"], "does not divide"),
        (["--draft=distilbert/distilgpt2"], "encoder"),
        (["--target=./huge"], "built-in sizes"),
    ],
)
def test_mistakes(plan, capsys, flags, message):
    assert main(["plan", "--nocompile", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_an_abstract_model_has_the_arrays_of_a_loaded_one(tiny_folder, dtype):
    checkpoint, placement = (
        locate(tiny_folder)(),
        accelerator_placement(dtype, draft=False, mesh=None),
    )
    models = abstract_model(checkpoint.config, placement), load_model(checkpoint, placement)
    abstract, loaded = (jax.tree.map(lambda x: (x.shape, x.dtype), m.params) for m in models)
    assert abstract == loaded
