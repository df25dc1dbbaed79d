import json

import pytest

from spec_jax.bench.summary import Case, summarize
from spec_jax.bench.timing import Timing, interleave
from spec_jax.cli.main import main
from spec_jax.text.result import Stats


def test_contenders_take_turns_and_rotate():
    calls = []
    contenders = {name: lambda item, name=name: calls.append(name) or item for name in "ab"}
    assert interleave(contenders, [1, 2], 2) == {name: [[1, 2], [1, 2]] for name in "ab"}
    assert "".join(calls) == "abbaabba"


def test_speed_is_by_the_token_and_against_the_fastest_baseline():
    def runs(tokens, *totals):
        stats = Stats(tokens=len(tokens), rounds=1, drafted=1, accepted=1)
        return [[Timing([tokens], stats, 1.0, 1.5, total)] for total in totals]

    case = Case("draft", 1, 0.0)
    measured = {
        Case(None, "kernel", 0.0): runs([1, 2], 21, 21),
        Case(None, "xla", 0.0): runs([1, 2], 9, 13),
        case: runs([1, 2, 3, 4], 5, 5),
    }
    row = summarize(case, measured, {case: (0.25, 1.75)})
    assert row["decoding_speedup"] == {"overall": 5, "least": 4, "most": 6}
    assert row["end_to_end_speedup"]["overall"] == pytest.approx(4.4)
    assert (row["expected_speedup"], row["expected_with_verification"]) == (1.6, 1)
    assert row["identical"] == 0


def test_a_sweep_from_a_shipped_config(tiny_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("one two three four five\nsix\nseven")
    arguments = [
        "bench", "--gin_file=configs/cpu/translation.gin", f"--gin.CHECKPOINT_PATH='{tiny_folder}'",
        f"--draft={tiny_folder}", "--draft_dtype=float32", "--gamma=4,auto", "--temperature=0",
        "--temperature=1", "--input=in.txt", "--limit=2", "--cut_to=4", "--max_new_tokens=10",
        "--repeats=2", "--output=report.json", "--plot=plot.png",
    ]  # fmt: skip
    assert main(arguments) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["prompts"], report["prompt_tokens"]) == (2, 6)
    assert [row["backend"] for row in report["plain"]] == ["kernel", "kernel", "xla", "xla"]
    rows = {(row["gamma"], row["temperature"]): row for row in report["speculative"]}
    assert (rows[4, 0]["alpha"], rows[4, 0]["tokens_per_round"]) == (1, 5)
    assert [row["identical"] for row in rows.values()] == [2, None, 2, None]
    assert "2/2" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
