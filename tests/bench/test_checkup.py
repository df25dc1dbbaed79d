"""On a CPU, the checkup runs an accelerator's programs, with bfloat16 products emulated."""

import dataclasses
import importlib.util
import json

import pytest

from spec_jax import Parts, RowOptions
from spec_jax.bench import feature_checks
from spec_jax.bench.checkup import Checkup, failures
from spec_jax.bench.checkup_report import format_checkup
from spec_jax.bench.feature_checks import CheckError, FeatureChecks
from spec_jax.bench.loop_cases import NO_END, time_requests
from spec_jax.bench.synthetic_pair import SyntheticPair
from spec_jax.cli.main import main
from spec_jax.core.verifiers import CoupledVerifier
from spec_jax.drafters.guess_source import GuessSource
from spec_jax.drafters.theory import RUNNERS_UP
from spec_jax.hardware.choice import accelerator_placement
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.scoring import answer_log_probs
from spec_jax.text.result import Stats
from tests import tiny

SIZES = {"vocab_size": 300, "width": 201, "heads": 1, "decoder_layers": 1}
T5 = dataclasses.replace(tiny.T5, **SIZES, tied=True, scale_logits=True)
GPT2 = dataclasses.replace(
    tiny.CAUSAL, **SIZES, context_length=512, rotary_theta=None, layer_norms=True, tied=True
)


def models(pair):
    target, draft = (accelerator_placement("auto", draft=x, mesh=None) for x in (False, True))
    return pair.target_model(target), pair.draft_model(draft)


@pytest.mark.parametrize("config, alpha", [(T5, 0.2), (GPT2, 0.6)])
def test_the_drafts_choices_are_right_as_often_as_a_real_ones(config, alpha):
    pair = SyntheticPair(config, config, alpha)
    answer = [*range(1, pair.cycle), 0]
    target, draft = (answer_log_probs(each, [9, 0], answer) for each in models(pair))
    assert target.argmax(1).tolist() == answer
    ranks = (draft > draft[range(pair.cycle), answer][:, None]).sum(1)
    shares = [alpha, *((1 - alpha) * share for share in RUNNERS_UP)]
    assert [(ranks == rank).mean() for rank in range(8)] == pytest.approx(shares, abs=0.006)


def test_a_chain_and_a_tree_measure_the_alpha_that_was_asked_for():
    pair = SyntheticPair(T5, T5, 0.6)
    (target, draft), counts = models(pair), []
    requests = [pair.request([9, 0], RowOptions(100), number) for number in range(2)]
    for tree in (None, 15):
        parts = Parts(target, GuessSource(draft).drafter(target, 5, tree), CoupledVerifier())
        run = time_requests(Engine(parts, None, 8, 100), NO_END, requests)
        assert [*run.tokens[0], *run.tokens[1]] == [*range(1, 200), 0]
        assert run.stats.alpha == pytest.approx(0.6, abs=0.04)
        pair.check_agreement(run.stats)
        counts.append(run.stats.tokens_per_round)
    assert counts[1] > 1.2 * counts[0]
    with pytest.raises(CheckError, match="the pair agreed at"):
        pair.check_agreement(Stats(accepted=10, corrected=90))


@pytest.mark.slow
def test_the_command_at_a_tiny_size(tmp_path):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_heads": 2, "vocab_size": 256}
    config = {"model_type": "t5", "num_layers": 1, "num_decoder_layers": 2, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = [f"--{role}={tmp_path}" for role in ("target", "draft", "reference")]
    arguments += ["--input_length=8", "--max_new_tokens=32", "--widest=2", "--repeats=2"]
    arguments += ["--alpha=0.6", "--num_beams=2", "--minutes=60"]
    assert main(["checkup", *arguments, f"--output={tmp_path / 'report.json'}"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["format_version"] == 1 and set(report["skipped"]) <= {"t5x"}
    for name in FeatureChecks().by_name:
        assert min(report[f"{name} check"].values()) > 0, "it compared too little"
    assert report["float32"]["differences"] == [] and report["float32"]["accepted"] > 0
    assert report["bitwise"]["same_bits"] == report["bitwise"]["prompts"]
    assert list(failures(report | {"bitwise": report["bitwise"] | {"same_bits": 0}})) == ["bitwise"]
    assert [row["pass"] for row in report["beams"]["loops"]] == [
        "plain beam step",
        "speculative beam round",
    ]
    assert [row["pass"] for row in report["passes"]][1:] == ["plain step", "verify 2"]
    assert report["simulated"]["measured_alpha"] == pytest.approx(0.6, abs=0.06)
    assert "SYNTHETIC" in format_checkup(report, "a", "b")


def test_a_part_that_fails_or_lacks_an_extra_hides_no_other(monkeypatch, tmp_path, capsys):
    def out_of_memory():
        raise RuntimeError("RESOURCE_EXHAUSTED")

    checks, find_spec = FeatureChecks(), importlib.util.find_spec
    parts = {"crashing": lambda: 1 / 0, "large": out_of_memory, "server check": checks.server}
    parts |= {"greedy check": checks.greedy, "scoring check": checks.scoring}
    monkeypatch.setattr(Checkup, "_parts", lambda self: parts)
    monkeypatch.setattr("importlib.util.find_spec", lambda x, *y: x != "uvicorn" and find_spec(x))
    # The single pass disagrees on answers of the greedy check's length.
    monkeypatch.setattr(
        feature_checks,
        "answer_log_probs",
        lambda *x: answer_log_probs(*x) - (len(x[2]) == feature_checks.TOKENS),
    )
    assert main(["checkup", f"--output={tmp_path / 'report.json'}"]) == 1
    report, printed = json.loads((tmp_path / "report.json").read_text()), capsys.readouterr()
    assert list(report["failed"]) == ["crashing", "greedy check"]
    assert list(report["skipped"]) == ["large", "server check"]
    assert report["scoring check"]["tokens"] > 0
    for words in ("ZeroDivisionError", "from a single pass's", '".[serve]"', "out of memory"):
        assert words in printed.out
    assert "failed in: crashing, greedy check" in printed.err


def test_a_checkup_saves_after_each_part_and_names_what_it_had_no_time_for():
    saved = []
    report = Checkup(tiny.T5, tiny.T5, tiny.T5, minutes=0).run(
        lambda r: saved.append(len(r["skipped"]))
    )
    assert saved == list(range(1, len(saved) + 1)) and len(saved) >= 5
    assert "Skipped bitwise: 0 minutes had passed" in format_checkup(report, "a", "b")
