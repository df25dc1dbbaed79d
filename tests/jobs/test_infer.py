import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import sacrebleu
from scipy.special import log_softmax

from spec_jax.cli.main import main
from spec_jax.data import examples
from tests.conftest import LINES, PROMPTS

OUTPUT = "news-predict.jsonl-00000-of-00001"
SAMPLED = "--gin.spec_jax.generate.temperature=1.0"


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def command(t5x_models, tiny_spiece, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "news.jsonl", LINES)
    return [
        "infer",
        "--gin_file=gin/runs/infer.gin",
        f"--gin.CHECKPOINT_PATH='{t5x_models}/v1_1-legacy'",
        f"--gin.DRAFT_CHECKPOINT_PATH='{t5x_models}/v1_0-orbax'",
        f"--gin.TOKENIZER='{tiny_spiece}'",
        "--gin.INPUT_FILE='news.jsonl'",
        "--gin.INFER_OUTPUT_DIR='out'",
        "--gin.TASK_FEATURE_LENGTHS={'inputs': 30, 'targets': 12}",
        "--gin.spec_jax.infer.batch_size=2",
    ]


def test_the_files_and_records_are_t5xs(command, tiny, tmp_path, capsys):
    mode = ["--gin.spec_jax.infer.mode='predict_with_aux'", "--gin.spec_jax.infer.output_ids=True"]
    assert main([*command, *mode]) == 0
    output = tmp_path / "out/news-predict_with_aux.jsonl-00000-of-00001"
    assert output.with_name(f"{output.name}.COMPLETED").read_text() == ""
    results = tiny.generate([line["inputs"] for line in LINES], max_new_tokens=12, batch_size=2)
    for record, line, result in zip(read_lines(output), LINES, results, strict=True):
        aux = record.pop("aux")
        assert (aux["scores"], aux["rounds"]) == (sum(result.logprobs), result.stats.rounds)
        assert record == {
            "inputs": {
                "inputs_pretokenized": line["inputs"],
                "targets_pretokenized": line["targets"],
            },
            "prediction": result.text,
            "prediction_tokens": result.tokens,
        }
    assert "news bleu=" in capsys.readouterr().out

    again = ["infer", "--gin_file=out/config.gin", "--gin.spec_jax.infer.output_dir='again'"]
    assert main(again) == 0
    assert (tmp_path / "again" / output.name).read_text() == output.read_text()


def test_score_mode_equals_t5xs_logits(t5x_models, tiny):
    expected = np.load(t5x_models / "v1_1-legacy/expected.npz")
    answer = expected["decoder_input_tokens"][1, 1:]
    wanted = log_softmax(expected["logits"][1], -1)[np.arange(19), answer].sum()
    prompt = expected["encoder_input_tokens"][1]
    assert tiny.score([prompt], [answer])[0].score == pytest.approx(wanted, abs=1e-3)


def test_score_mode_needs_targets(command, tmp_path, capsys):
    command.append("--gin.spec_jax.infer.mode='score'")
    assert main(command) == 0
    scores = [r["score"] for r in read_lines(tmp_path / "out/news-score.jsonl-00000-of-00001")]
    assert len(set(scores)) == len(LINES)
    write_lines(tmp_path / "news.jsonl", [{"inputs": "The ferry"}])
    assert main(command) == 2
    assert "line 1: there is no target" in capsys.readouterr().err


@pytest.mark.slow
def test_shards_add_up_to_the_whole_sampled_run(command, tmp_path):
    assert main([*command, SAMPLED]) == 0
    whole = read_lines(tmp_path / "out" / OUTPUT)
    for shard in range(2):
        assert (
            main([*command, SAMPLED, "--gin.spec_jax.infer.num_shards=2", f"--shard_id={shard}"])
            == 0
        )
        assert (
            read_lines(tmp_path / f"out/news-predict.jsonl-0000{shard}-of-00002") == whole[shard::2]
        )


def test_a_run_cut_off_at_any_byte_resumes_to_the_same_file(command, tmp_path):
    assert main([*command, SAMPLED]) == 0
    output, partial = tmp_path / "out" / OUTPUT, tmp_path / f"out/.spec_jax/{OUTPUT}.partial"
    whole = output.read_bytes()
    for size in (0, 7, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        output.unlink()
        partial.write_bytes(whole[:size])
        assert main([*command, SAMPLED]) == 0
        assert output.read_bytes() == whole


@pytest.mark.slow
def test_a_run_resumed_inside_a_window_repeats_even_its_counts_of_guesses(command, tmp_path):
    write_lines(tmp_path / "news.jsonl", LINES * 4)
    command.append("--gin.spec_jax.infer.mode='predict_with_aux'")
    assert main(command) == 0
    name = OUTPUT.replace("predict", "predict_with_aux")
    lines = (tmp_path / "out" / name).read_text().splitlines(keepends=True)
    for count in (5, 16, 21):
        (tmp_path / "out" / name).unlink()
        (tmp_path / f"out/.spec_jax/{name}.partial").write_text("".join(lines[:count]))
        assert main(command) == 0
        assert (tmp_path / "out" / name).read_text() == "".join(lines)


def test_bleu_in_parts_is_sacrebleus(monkeypatch):
    monkeypatch.setattr(examples, "SENTENCES_AT_ONCE", 2)
    guesses = [" ".join(prompt.split()[2:-2]) for prompt in PROMPTS]
    ours = examples.bleu([examples.Example.of_text("", text, "") for text in PROMPTS], guesses)
    assert ours["bleu"] == sacrebleu.corpus_bleu(guesses, [PROMPTS]).score > 1


@pytest.mark.exhaustive
def test_a_killed_run_resumes(command, tmp_path):
    write_lines(tmp_path / "news.jsonl", LINES * 60)
    assert main([*command, SAMPLED, "--gin.INFER_OUTPUT_DIR='whole'"]) == 0
    partial = tmp_path / f"out/.spec_jax/{OUTPUT}.partial"
    with subprocess.Popen([sys.executable, "-m", "spec_jax", *command, SAMPLED]) as process:
        while process.poll() is None and not (partial.exists() and partial.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert main([*command, SAMPLED]) == 0
    assert (tmp_path / "out" / OUTPUT).read_text() == (tmp_path / "whole" / OUTPUT).read_text()


def test_a_changed_run_is_not_resumed(command, tmp_path, t5x_models, capsys):
    assert main(command) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")}
    for change, message in [
        (SAMPLED, "temperature = 0.0, and it is now 1.0"),
        (f"--gin.CHECKPOINT_PATH='{t5x_models}/v1_0-orbax'", "the target's digest"),
        ("--limit=3", "the examples' digest"),
    ]:
        assert main([*command, change]) == 2
        assert message in capsys.readouterr().err
    (tmp_path / f"out/.spec_jax/{OUTPUT}.json").unlink()
    assert main(command) == 2
    assert {path: path.read_bytes() for path in before} == before


def test_a_long_input_is_refused_unless_it_may_be_cut(command, tmp_path, capsys):
    write_lines(tmp_path / "news.jsonl", [*LINES, {"inputs": PROMPTS[2]}])
    assert main(command) == 2
    assert "line 10: the input has" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main([*command, "--cut_to=30"]) == 0
    assert "1 of 10 inputs were cut" in capsys.readouterr().err


@pytest.mark.slow
def test_a_hook_and_a_lossy_lookup_from_gin_and_again_from_the_runs_config(command, tmp_path):
    bindings = [
        "--gin_bindings=import tests.jobs.local_hooks",
        "--gin.spec_jax.generate.logits_fn=@only_sevens",
        "--gin.DRAFT_CHECKPOINT_PATH='lookup'",
        "--gin.spec_jax.load.lenience=0.5",
        "--gin.spec_jax.infer.output_ids=True",
    ]
    assert main([*command, *bindings]) == 0
    records = read_lines(tmp_path / "out" / OUTPUT)
    assert all(r["prediction_tokens"] == [7] * 12 and r["lossy"] for r in records)
    assert main(["infer", "--gin_file=out/config.gin", "--gin.spec_jax.infer.output_dir='b'"]) == 0
    assert read_lines(tmp_path / "b" / OUTPUT) == records
