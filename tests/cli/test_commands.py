import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags

from spec_jax.cli.main import COMMANDS, main
from spec_jax.cli.terminal import printable
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL

MODELS = [f"--target={T5_SMALL}", f"--draft={FLAN_SMALL}"]


def test_only_the_text_goes_to_stdout(decoder, capsys):
    assert main(["generate", *MODELS, PROMPTS[0]]) == 0
    out, err = capsys.readouterr()
    assert out == decoder.generate(PROMPTS[0]).text + "\n"
    assert "guesses accepted" in err


def test_standard_input_is_one_prompt(decoder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"summarize: One.\nTwo.\n")))
    assert main(["generate", *MODELS, "--quiet"]) == 0
    assert capsys.readouterr().out == decoder.generate("summarize: One.\nTwo.").text + "\n"


def test_a_file_gives_a_line_for_each_prompt_and_is_not_overwritten(decoder, tmp_path, capsys):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("\n\n".join(PROMPTS))
    command = ["generate", *MODELS, f"--input={source}", f"--output={output}"]
    assert main([*command, "--temperature=0.7", "--seed=4", "--max_new_tokens=9"]) == 0
    written = output.read_text()
    expected = decoder.generate(PROMPTS, temperature=0.7, seed=4, max_new_tokens=9)
    for line, (text, result) in enumerate(zip(written.splitlines(), expected, strict=True)):
        assert json.loads(text) == {
            "prompt": PROMPTS[line],
            "text": result.text,
            "tokens": result.tokens,
            "finish_reason": result.finish_reason,
            "stats": result.stats.as_dict(),
            "logprobs": result.logprobs,
            "line": 2 * line + 1,
        }
    assert "token limit" in capsys.readouterr().err
    assert main(command) == 2
    assert main([*command, "--overwrite", f"--output={source}"]) == 2
    assert (output.read_text(), source.read_text()) == (written, "\n\n".join(PROMPTS))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["summarize"], "unknown command"),
        (["generate", "hi"], "--target is required"),
        (["generate", *MODELS, "--gama=3", "hi"], "Did you mean: gamma"),
        (["generate", *MODELS, "--gamma=0", "hi"], "gamma"),
        (["generate", *MODELS, "--temperature=hot", "hi"], "temperature"),
        (["generate", *MODELS, "two", "words"], "quotes"),
        (["generate", "--target=distilbert/distilgpt2", ""], "empty"),
        (["generate", *MODELS, "--input=absent.txt"], "cannot read absent.txt"),
        (["generate", *MODELS, "--input=long.txt"], "long.txt, line 2: the prompt is too long"),
        (["generate", *MODELS, "--output=absent/out.jsonl", "hi"], "cannot write"),
        (["bench", *MODELS], "give --input"),
        (["bench", MODELS[0], "--input=long.txt"], "no draft"),
        (["bench", *MODELS, "--input=long.txt", "--gamma=3,x"], "gamma"),
        (["bench", "--gin_file=absent.gin"], "absent.gin is in none of"),
        (["bench", "--gin_file=gin/runs/infer.gin"], "--gin.CHECKPOINT_PATH="),
        (["bench", "--gin.spec_jax.load.gama=3"], "gama"),
        (["bench", "--gin.TARGET=no quotes"], "the binding TARGET"),
        (["infer"], "no run is configured"),
        (["infer", "--gin_file=configs/cpu/translation.gin"], "--gin.INFER_OUTPUT_DIR="),
        (
            ["infer", "--gin_file=gin/runs/infer.gin", "--gin.CHECKPONT_PATH='a'"],
            "CHECKPOINT_PATH?",
        ),
        (["infer", "--gin_file=gin/t5x_plugin.gin"], "the plug-in"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.txt").write_text("fine\n" + "word " * 9000)
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_wait_for_jax(command):
    run = [sys.executable, "-X", "importtime", "-m", "spec_jax", command, "--help"]
    done = subprocess.run(run, capture_output=True, text=True, check=True)
    assert f"usage: spec-jax {command}" in done.stdout
    assert " jax\n" not in done.stderr


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\tb\r\n") == "a\\x1b[2J\tb\\x0d\n"


def test_the_demo_marks_tokens_and_compares(decoder, capsys):
    assert main(["demo", *MODELS, PROMPTS[0]]) == 0
    out = capsys.readouterr().out
    assert str(decoder.generate(PROMPTS[0], record_rounds=True).rounds) in out
    for expected in ("nothing to download", "tokens/s", "All 1 outputs are identical"):
        assert expected in out


@pytest.mark.parametrize("draft, downloads", [("lookup", 1), (f"lookup+{FLAN_SMALL}", 2)])
def test_the_demo_takes_a_draft_that_is_no_hub_name(draft, downloads, capsys):
    assert main(["demo", f"--target={T5_SMALL}", f"--draft={draft}", PROMPTS[0]]) == 0
    out = capsys.readouterr().out
    assert out.count("nothing to download") == downloads
    assert "All 1 outputs are identical" in out


def test_generate_draws_the_rounds(decoder, capsys):
    assert main(["generate", *MODELS, "--show_rounds", PROMPTS[0]]) == 0
    result = decoder.generate(PROMPTS[0], record_rounds=True)
    assert capsys.readouterr().out == f"{result.rounds}\n{result.text}\n"


def test_the_path_of_a_shipped_file(capsys):
    assert main(["path", "gin/t5x_plugin.gin"]) == 0
    assert "DRAFT_CHECKPOINT_PATH" in Path(capsys.readouterr().out.strip()).read_text()
    assert main(["path", "gin/absent.gin"]) == 2


def test_a_log_file_gets_lines_and_hints_and_no_idle_figures(
    t5x_models, tiny_spiece, tmp_path, capsys
):
    (tmp_path / "in.txt").write_text("The ferry\nThe island\n")
    models = [f"--target={t5x_models / 'v1_1-legacy'}", f"--tokenizer={tiny_spiece}"]
    files = [f"--input={tmp_path / 'in.txt'}", f"--output={tmp_path / 'out.jsonl'}"]
    assert main(["generate", *models, *files, "--top_p=0.9", "--max_new_tokens=3"]) == 0
    log = capsys.readouterr().err
    assert "\r" not in log and "\n100% 2/2" in log
    assert "give a temperature" in log and "guesses" not in log and "--chat" not in log


def test_a_chat_model_without_chat_gets_a_hint(capsys, monkeypatch):
    monkeypatch.setattr("spec_jax.loading.loader.Loader.load", lambda _: sys.exit())
    for chat, hinted in [([], True), (["--chat"], False)]:
        with pytest.raises(SystemExit):
            main(["generate", "--target=HuggingFaceTB/SmolLM2-135M-Instruct", *chat, "Hello"])
        assert ("add --chat" in capsys.readouterr().err) == hinted


def test_an_input_in_the_home_folder_is_not_its_own_output(tmp_path, monkeypatch, capsys):
    """A shell leaves the tilde of --input=~/a.txt as it is."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text("mine")
    files = ["--input=~/a.txt", "--output=~/a.txt", "--overwrite"]
    assert main(["generate", f"--target={tmp_path}", *files]) == 2
    assert "is the input too" in capsys.readouterr().err


def test_help_keeps_all_of_a_description_and_drops_absls_addition(capsys, monkeypatch):
    def define_flags(values):
        flags.DEFINE_multi_string("stop", [], "One; or two.", flag_values=values)

    monkeypatch.setattr("spec_jax.cli.path.define_flags", define_flags)
    assert main(["path", "--help"]) == 0
    assert " One; or two.\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command, own, shared",
    [
        ("generate", "show_rounds", "temperature"),
        ("serve", "port", "dtype"),
        ("transcribe", "language", "target"),
        ("bench", "draft", "gin_file"),
        ("train", "output_dir", "target"),
    ],
)
def test_help_gives_a_commands_own_flags_first(command, own, shared, capsys):
    assert main([command, "--help"]) == 0
    first, rest = capsys.readouterr().out.partition("\nFlags:\n")[2].split("\n\n", 1)
    assert f"  --{own} " in first and f"  --{own} " not in rest
    assert f"  --{shared} " in rest and f"  --{shared} " not in first
