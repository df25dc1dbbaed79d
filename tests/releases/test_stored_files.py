"""What `generate` and `transcribe` stored at e3b0af1, which is the folder `named` in the archive.

Three runs of `GENERATE` were stopped after 4 of their 6 answers. That release wrote JSON lines into
a.csv and c.xlsx, and text into b.csv. An unbroken run gave expected.jsonl.
"""

import json
from pathlib import Path

import pytest

from spec_jax.cli.main import main
from tests.jobs.test_generate import run  # noqa: F401
from tests.releases.test_stored import unpack
from tests.speech.conftest import TINY

GENERATE = [
    "generate", "--target=../target", "--tokenizer=../spiece.model", "--input=in.csv",
    "--max_new_tokens=6", "--batch_size=1", "--temperature=1", "--seed=1",
]  # fmt: skip


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    unpack("stored-v3", tmp_path)
    monkeypatch.chdir(unpack("stored-v3-files", tmp_path) / "named")


def texts_of(name):
    return [json.loads(line)["text"] for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize("name", ["a.csv", "b.csv"])
def test_a_run_that_was_named_as_a_table_ends_as_one(name, run):  # noqa: F811
    assert run([*GENERATE, f"--output={name}"]) == (0, [4, 5])
    rows = zip(
        Path("in.csv").read_text().splitlines(),
        ["answer", *texts_of("expected.jsonl")],
        strict=True,
    )
    assert Path(name).read_text() == "".join(f"{row};{answer}\n" for row, answer in rows)


def test_a_run_under_a_name_that_is_now_refused_ends_as_it_began(run, capsys):  # noqa: F811
    assert run([*GENERATE, "--output=c.xlsx"]) == (0, [4, 5])
    assert texts_of("c.xlsx") == texts_of("expected.jsonl")
    assert "not as a .xlsx file" in capsys.readouterr().err
    assert main([*GENERATE, "--output=c.xlsx", "--overwrite"]) == 2


def test_a_transcripts_record_of_version_1_still_vouches_for_it(capsys):
    command = ["transcribe", f"--target={TINY}", "tone.wav", "--output_dir=transcripts"]
    assert main([*command, "--temperature=0"]) == 0
    assert "1 of 1 recordings are already" in capsys.readouterr().err
    assert main([*command, "--temperature=0", "--novad_filter"]) == 0
    assert main([*command, "--temperature=0.5"]) == 2
    Path("tone.wav").write_bytes(Path("tone.wav").read_bytes()[:-2])
    assert main([*command, "--temperature=0"]) == 2
