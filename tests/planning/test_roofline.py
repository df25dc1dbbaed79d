import dataclasses
import json
import re

import jax
import pytest

from spec_jax.checkpoints.checkpoint import load_model
from spec_jax.checkpoints.formats import locate
from spec_jax.cli.main import main
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.drafters.records import Decision, DraftShape, Reason
from spec_jax.drafters.theory import tree_tokens_per_round
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.models.synthetic import abstract_model
from spec_jax.planning.chips import Slice
from spec_jax.planning.programs import Programs
from spec_jax.planning.question import Question
from tests import tiny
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
    assert row["fits"] and row["verification_cost"] == pytest.approx(1, rel=0.001)
    assert row["plain_tokens_per_second"] == pytest.approx(1 / 9.6e-3, rel=0.01)
    assert row["tokens_per_second"] == pytest.approx(row["speedup"] / 9.6e-3, rel=0.01)
    assert row["speedup"] == pytest.approx(3.6 / (7 * row["c"] + 1), rel=0.001)
    printed = capsys.readouterr().out
    assert "ESTIMATES" in printed
    assert "roofline alone" in printed


def test_what_does_not_fit_one_chip_fits_a_slice(plan):
    assert not plan("--chip=v5e")["fits"]
    assert plan("--chip=v5e-4")["fits"]
    assert not plan("--chip=v5e-4", "--mesh=data=4")["fits"]


@pytest.mark.parametrize(
    "name, chips", [("v5litepod-8", 8), ("v5e-8", 8), ("v6e-1", 1), ("v4-128", 64), ("v5p-8", 4)]
)
def test_slices_go_by_cloud_tpus_names(name, chips):
    assert Slice.named(name).chips == chips


def test_a_v3_chip_is_two_devices(plan):
    assert [Slice.named(name).devices for name in ("v3", "v3-8", "v3-2048")] == [2, 8, 2048]
    one, four = plan("--chip=v3"), plan("--chip=v3-8")
    # Each device reads half of the layers, and all of the output matrix, at half of 900 GB/s.
    assert one["passes"]["plain step"]["seconds"] == pytest.approx(5.9e9 / 450e9, rel=0.01)
    assert one["fits"] and four["tokens_per_second"] > 2 * one["tokens_per_second"]
    assert not plan("--chip=v3-8", "--mesh=data=8")["fits"]


def test_a_slice_with_more_chips_than_heads_holds_several_copies(plan):
    assert plan("--chip=v4-256")["memory_bytes"] == plan("--chip=v4-128")["memory_bytes"]


def test_the_round_is_the_one_that_the_policy_chooses(plan, monkeypatch):
    asked = []

    def choose(policy, load, seen):
        asked.append((load.rows, seen.alpha(policy.alpha), policy.costs.target.fixed))
        return Decision(DraftShape(3, 11, 4), Reason.PROFITABLE, load)

    monkeypatch.setattr(DraftPolicy, "choose", choose)
    row = plan("--chip=h100", "--alpha=0.6", "--batch_size=3")
    assert asked == [pytest.approx((4, 0.6, 11.1e9 / 3.35e12 + 24 * 24 * 2e-6), rel=0.01)]
    assert (row["gamma"], row["tree"]) == (3, 11)
    assert row["tokens_per_round"] == tree_tokens_per_round(0.6, 11, 3)
    assert row["tokens_per_second"] == pytest.approx(3 / row["seconds_per_token"])

    monkeypatch.setattr("spec_jax.planning.programs.absent_devices", lambda _: jax.devices())
    tree = Programs(Question(), tiny.T5).parts(tiny.T5).drafter
    assert (tree.depth, tree.gamma) == (3, 11)


def test_a_useless_draft_is_off(plan, capsys):
    row = plan("--alpha=0", "--chip=t4", "--target=large")
    assert (row["gamma"], row["tokens_per_round"]) == (0, 1)
    assert "no draft" in capsys.readouterr().out


def test_a_bitwise_tree_that_fills_two_blocks_takes_two_passes(plan):
    assert plan("--tree=31")["verification_cost"] == pytest.approx(2, rel=0.001)
    assert plan("--tree=31", "--batch_size=8")["verification_cost"] < 1.5


def test_beams(plan):
    row = plan("--num_beams=4", "--tree=32")
    assert (row["tree"], row["gamma"]) == (32, 5)
    assert row["passes"]["plain step"]["bytes"] > plan()["passes"]["plain step"]["bytes"]
    assert row["speedup"] == pytest.approx(3.3 / (1 + 5 * row["c"]), rel=0.01)
    assert plan("--num_beams=4")["speedup"] >= row["speedup"]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "tree": 16}], ids=["chain", "beams"])
def test_a_compiled_round_counts_every_step_of_the_draft(monkeypatch, options):
    """Compiled for the CPU, with matrix products counted in place of a TPU's cycles."""

    def products(compiled):
        return len(re.findall(r" dot\(", compiled.as_text()))

    monkeypatch.setattr("spec_jax.planning.programs.absent_devices", lambda _: jax.devices())
    monkeypatch.setattr("spec_jax.planning.compiler.estimated_cycles", products)
    config = dataclasses.replace(tiny.T5, decoder_layers=1)
    programs = Programs(Question(input_length=8, gamma=3, **options), config)
    least = programs.target_cycles(16) + 3 * (programs.draft_cycles(config) - 1)
    assert programs.round_cycles(config) >= least > 20


def test_a_tree_of_models_given_by_name(plan):
    models = ["--target=google/flan-t5-small", f"--draft={T5_SMALL}", "--gamma=7"]
    assert plan(*models, "--tree=32")["tokens_per_round"] > plan(*models)["tokens_per_round"]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--chip=v9"], "unknown chip"),
        (["--chip=v4-12"], "unknown slice"),
        (["--chip=v3", "--memory_limit=8GiB"], "one device"),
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


def test_xxl_fits_a_v5e_by_offloading(plan):
    assert not plan("--chip=v5e")["fits"]
    ample, tight = (plan("--chip=v5e", f"--memory_limit={size}GiB") for size in (14, 6))
    assert ample["fits"] and 13 * 2**30 < ample["memory_bytes"]["weights"] < 14 * 2**30
    # Only the encoder is offloaded at first. Then a step fetches 11.5 GB less what stays.
    assert ample["passes"]["plain step"]["seconds"] == pytest.approx(11.5e9 / 0.819e12, rel=0.01)
    assert tight["passes"]["plain step"]["seconds"] == pytest.approx(5.7e9 / 16e9, rel=0.1)
    assert tight["tree"] == 128 and tight["speedup"] > ample["speedup"]
