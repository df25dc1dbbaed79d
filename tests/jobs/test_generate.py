"""`spec-jax generate` into a file: aligned, whole, and resumable."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from spec_jax import Decoder
from spec_jax.cli.main import main
from tests.conftest import WORDS

# Of growing length, so that the last ones are decoded first.
PROMPTS = [" ".join(WORDS[n : n + 1 + n // 3]) for n in range(12)]
OUTPUT, WORK = Path("out"), Path(".out.spec_jax")


@pytest.fixture
def command(t5x_models, tiny_spiece, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("\n" + "\n \n".join(PROMPTS) + "\n\n")
    return [
        "generate", f"--target={t5x_models / 'v1_1-legacy'}", f"--tokenizer={tiny_spiece}",
        "--input=in.txt", "--output=out", "--max_new_tokens=6", "--batch_size=2",
    ]  # fmt: skip


@pytest.fixture
def run(monkeypatch):
    """Runs a command, with Ctrl-C after some answers. Gives its status and what it decoded."""
    run_window = Decoder._run_window

    def run(arguments, answers=None):
        decoded = []

        def counting(*given):
            for number, result in run_window(*given):
                if len(decoded) == answers:
                    raise KeyboardInterrupt
                decoded.append(number)
                yield number, result

        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "_run_window", counting)
            return main(arguments), decoded

    return run


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_n_answers_line_n(command, tiny, end):
    lines = ["", PROMPTS[0], " ", "", "a\rb" if end != "\r" else "a b", "", ""]
    Path("in.txt").write_bytes("".join(line + end for line in lines).encode())
    assert main([*command, "--output_format=text"]) == 0
    expected = [line.strip() and tiny.generate(line, max_new_tokens=6).text for line in lines]
    assert OUTPUT.read_bytes().decode().split("\n") == [*expected, ""]
    assert expected[1] and expected[4]


def test_an_output_may_have_the_longest_name(command):
    assert main([*command, f"--output={'a' * 255}"]) == 0
    assert len(Path("a" * 255).read_text().splitlines()) == len(PROMPTS)


def test_a_record_keeps_its_other_fields(command):
    record = {"id": 7, "inputs": "a", "score": 1.5, "meta": {"by": ["x"]}, "targets": "cut \ud83d"}
    Path("in.jsonl").write_text(json.dumps(record))
    assert main([*command, "--input=in.jsonl", "--num_beams=2"]) == 0
    written = json.loads(OUTPUT.read_bytes().decode())
    kept = {key: written[key] for key in ("id", "prompt", "input_score", "meta", "targets")}
    assert list(kept.values()) == list(record.values()) and written["score"] < 0


def test_a_run_keeps_the_rates_that_it_began_with(command, run, t5x_models, monkeypatch):
    command.append(f"--draft={t5x_models / 'v1_0-orbax'}")
    assert run(command, 1)[0] == 130
    monkeypatch.setenv("SPEC_JAX_RATES", "they are not read again")
    assert run(command)[0] == 0


@pytest.mark.parametrize(
    "flags", [[], ["--output_format=text", "--overwrite"], ["--temperature=1", "--seed=3"]]
)
def test_no_finished_answer_is_lost_or_decoded_again(command, run, flags):
    assert main([*command, *flags, "--output=whole"]) == 0
    decoded = []
    for answers, status in [(0, 130), (5, 130), (6, 130), (None, 0)]:
        found, more = run([*command, *flags], answers)
        decoded += more
        assert found == status
    assert sorted(decoded) == list(range(12)) != decoded
    assert OUTPUT.read_bytes() == Path("whole").read_bytes()
    assert {path.name for path in Path().iterdir()} == {"in.txt", "out", "whole"}


def test_a_drawn_seed_and_several_samples_carry_on(command, run, capsys):
    command += ["--temperature=1", "--num_return_sequences=3"]
    assert run(command, 20)[0] == 130
    seed = capsys.readouterr().err.partition("--seed=")[2].split()[0]
    assert main(command) == main([*command, f"--seed={seed}", "--output=whole"]) == 0
    assert OUTPUT.read_bytes() == Path("whole").read_bytes()


def test_only_overwrite_discards_anything(command, run, capsys):
    Path("in.txt").write_text("\n".join(PROMPTS[::-1]))
    OUTPUT.write_text("mine\n")
    assert run([*command, "--overwrite"], 0)[0] == 130
    assert (main(command), OUTPUT.read_text(), WORK.exists()) == (2, "mine\n", False)

    assert run([*command, "--overwrite"], 5)[0] == 130
    begun = OUTPUT.read_bytes()
    assert begun and main([*command, "--max_new_tokens=5"]) == 2
    assert "max_new_tokens = 6, and it is now 5" in capsys.readouterr().err
    OUTPUT.write_bytes(begun + b"a note of mine\n")
    assert main(command) == 2 and OUTPUT.read_bytes().endswith(b"mine\n")
    OUTPUT.write_bytes(begun[:-9])  # As a kill may leave it.
    assert run(command, 1)[0] == 130 and OUTPUT.read_bytes().startswith(begun)

    status, decoded = run([*command, "--max_new_tokens=5", "--overwrite"])
    assert (status, len(decoded)) == (0, 12)
    assert main([*command, "--max_new_tokens=5"]) == 2


@pytest.mark.slow
def test_real_signals(command):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    Path("in.txt").write_text("\n".join(PROMPTS * 300))
    partial, sizes = WORK / ".spec_jax/answers.jsonl.partial", [0]
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        with subprocess.Popen([sys.executable, "-m", "spec_jax", *command, "--quiet"]) as process:
            while process.poll() is None and not (
                partial.exists() and partial.stat().st_size > sizes[-1] + 10_000
            ):
                time.sleep(0.005)
            process.send_signal(number)
        assert process.returncode == status
        sizes.append(partial.stat().st_size)
    assert main(command) == main([*command, "--output=whole"]) == 0
    assert OUTPUT.read_bytes() == Path("whole").read_bytes()
