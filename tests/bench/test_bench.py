import itertools
import json
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import spec_jax
from spec_jax.bench import timing
from spec_jax.bench.loop_cases import Timing
from spec_jax.bench.summary import Case, predict, summarize
from spec_jax.bench.timing import Pass, interleave
from spec_jax.cli.main import main
from spec_jax.text.result import Stats


@pytest.fixture
def ticks(monkeypatch):
    """A clock that goes on by a second for each entry."""
    ticks = []
    clock = types.SimpleNamespace(
        perf_counter=lambda: len(ticks), sleep=lambda _: ticks.append("-")
    )
    monkeypatch.setattr(timing, "time", clock)
    return ticks


def test_contenders_take_turns_and_count_only_their_own(ticks):
    def job(name, steps):
        return lambda: (ticks.append(name) or step for step in range(steps))

    assert interleave({"a": job("a", 4), "b": job("b", 2)}, 2) == {
        "a": [Pass([0, 1, 2, 3], 4)] * 2,
        "b": [Pass([0, 1], 2)] * 2,
    }
    assert "".join(ticks) == "abbaaa" + "baabaa"


def test_work_before_the_first_value_and_after_the_last_is_timed_and_a_rest_is_not(ticks):
    def closing():
        yield 1
        ticks.extend("ccc")

    timed = interleave({"eager": lambda: ticks.extend("ee") or [1], "closing": closing}, rest=0.1)
    assert timed == {"eager": [Pass([1], 2)], "closing": [Pass([1], 3)]}
    assert "".join(ticks).startswith("-ee-")


def test_a_median_is_by_the_unit(ticks):
    seconds = iter([2, 8, 4])
    assert timing.median_seconds({"a": lambda: ticks.extend("a" * next(seconds)) or [2]}, 3) == {
        "a": 2
    }


def load_program():
    jax.monitoring.record_event_duration_secs("/spec_jax/program_loaded", 0.1)


def trace():
    jax.jit(lambda x: x).trace(1)


def compile_in_a_thread():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(jax.jit(lambda x: x + 1), 1).result()


@pytest.mark.parametrize("prepare", [load_program, trace, compile_in_a_thread])
@pytest.mark.parametrize("when", [0, 1])
def test_a_pass_that_compiled_is_no_sample_for_any_contender(ticks, prepare, when):
    own, others = itertools.count(), itertools.count()

    def work():
        yield (number := next(own))
        ticks.extend("w" * (100 if number == when else 1))
        if number == when:
            prepare()

    timed = interleave({"work": work, "other": lambda: [next(others)]}, 2)
    kept = [number for number in range(3) if number != when]
    assert timed == {"work": [Pass([n], 1) for n in kept], "other": [Pass([n], 0) for n in kept]}


def test_tracing_in_every_call_is_timed_and_compiling_in_every_call_is_refused():
    assert len(interleave({"a": lambda: [trace()]}, 2)["a"]) == 2
    with pytest.raises(spec_jax.InputError, match="cannot be timed"):
        interleave({"a": lambda: [load_program()]})


def test_speed_is_by_the_token_and_against_the_fastest_baseline():
    def runs(tokens, *totals):
        stats = Stats(tokens=len(tokens), rounds=1, drafted=1, accepted=1)
        return [Timing((tokens,), (), stats, 1.0, 1.5, total, batches=1) for total in totals]

    case = Case("draft", 1, 0.0)
    measured = {
        Case(None, "kernel", 0.0): runs([1, 2], 21, 21),
        Case(None, "xla", 0.0): runs([1, 2], 9, 13),
        case: runs([1, 2, 3, 4], 5, 5),
    }
    row = summarize(case, measured) | predict(case, measured[case][0].stats, 0.25, 1.75)
    assert row["decoding_speedup"] == {"overall": 5, "least": 4, "most": 6}
    assert row["end_to_end_speedup"]["overall"] == pytest.approx(4.4)
    assert (row["expected_speedup"], row["expected_with_verification"]) == (1.6, 1)
    assert row["identical"] == 0


@pytest.mark.slow
def test_a_sweep_from_a_shipped_config(tiny_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("one two three four five\nsix\nseven")
    arguments = [
        "bench", "--gin_file=configs/cpu/translation.gin", f"--gin.CHECKPOINT_PATH='{tiny_folder}'",
        f"--draft={tiny_folder}", "--draft_dtype=float32", "--gamma=4,auto", "--temperature=0",
        "--temperature=1", "--input=in.txt", "--limit=2", "--cut_to=4", "--max_new_tokens=10",
        "--repeats=2", "--output=report.json", "--plot=plot.png", "--verifier=token",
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


@pytest.mark.parametrize(
    "flags, expected",
    [
        pytest.param(
            ["--tree=0,4", "--draft={}"],
            [(None, "coupled", 1), (4, "coupled", 1)],
            marks=pytest.mark.exhaustive,
        ),
        (["--lenience=0.001", "--draft=layers:1"], [(None, "lossy 0.001", 0)]),
    ],
)
@pytest.mark.slow
def test_trees_and_lossy_rules_are_named(tiny_folder, tmp_path, capsys, flags, expected):
    source, output = tmp_path / "in.jsonl", tmp_path / "report.json"
    source.write_text('{"inputs": "one two", "targets": "eins zwei"}')
    arguments = [
        "bench", f"--target={tiny_folder}", f"--input={source}", f"--output={output}",
        "--max_new_tokens=20", "--repeats=1", "--noxla_baseline", "--gamma=2",
    ]  # fmt: skip
    assert main(arguments + [flag.format(tiny_folder) for flag in flags]) == 0
    rows = json.loads(output.read_text())["speculative"]
    assert [(row["tree"], row["verifier"], row["identical"]) for row in rows] == expected
    printed = capsys.readouterr().out
    assert expected[-1][1] in printed
    assert "BLEU" in printed
    assert [line.split(":")[0] for line in printed.splitlines()[:3]] == ["Speed-up", "Text", "Use"]


@pytest.mark.slow
def test_files_and_streams(t5x_models, tiny_spiece, tmp_path, capsys):
    source, output = tmp_path / "in.txt", tmp_path / "report.json"
    source.write_text("one two\nthree\nfour")
    arguments = [
        "bench", f"--target={t5x_models}/v1_1-legacy", f"--draft={t5x_models}/v1_0-orbax",
        f"--tokenizer={tiny_spiece}", f"--input={source}", f"--output={output}", "--repeats=1",
        "--max_new_tokens=5", "--streaming",
    ]  # fmt: skip
    assert main([*arguments, "--file_batch_sizes=none"]) == 2
    assert main([*arguments, "--file_batch_sizes=2"]) == 0
    rows = json.loads(output.read_text())["jobs"]
    assert [row["job"] for row in rows] == [
        "no draft",
        "draft",
        *["whole", "streamed", "stop string"] * 2,
    ]
    assert [(row["identical"], row["drafted"] > 0) for row in rows[2:]] == [(3, False)] * 3 + [
        (3, True)
    ] * 3
    printed = capsys.readouterr().out
    assert "3/3" in printed and printed.startswith("Speed-up") and "for a stream" in printed


@pytest.mark.exhaustive
@pytest.mark.parametrize("beams", [1, 2])
def test_a_file_beside_another_checkout(tiny_folder, tmp_path, beams):
    source, output = tmp_path / "in.txt", tmp_path / "report.json"
    source.write_text("one two\nthree")
    arguments = [
        "peers", f"--target={tiny_folder}", "--draft=lookup", f"--input={source}", "--dtype=auto",
        f"--output={output}", "--max_new_tokens=5", "--peers=", "--file_batch_sizes=2",
        f"--checkout={Path(spec_jax.__file__).parent.parent}", f"--num_beams={beams}",
    ]  # fmt: skip
    assert main(arguments) == 0
    rows = json.loads(output.read_text())["rows"]
    assert [(row["tokens"], row["identical"]) for row in rows] == [(10, 2)] * 3


@pytest.mark.slow
def test_the_servers_load_test(t5x_models, tiny_spiece, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "report.json"
    source.write_text("one two\nthree\nfour")
    arguments = [
        "bench", f"--target={t5x_models}/v1_1-legacy", "--draft=lookup", "--gamma=2",
        f"--tokenizer={tiny_spiece}", f"--input={source}", f"--output={output}", "--repeats=1",
        "--max_new_tokens=5", "--temperature=1", "--verifier=coupled",
    ]  # fmt: skip
    assert main([*arguments, "--clients=0"]) == 2
    assert main([*arguments, "--clients=3"]) == 0
    assert [(row["job"], row["identical"]) for row in json.loads(output.read_text())["jobs"]] == [
        ("generate", 3), ("server, no draft", 3), ("server", 3)
    ]  # fmt: skip
