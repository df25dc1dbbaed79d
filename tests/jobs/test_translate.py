"""`spec-jax translate`, from file to file."""

import io
import json
import sys
from pathlib import Path

import pytest
import sacrebleu

from spec_jax.cli.main import main
from spec_jax.jobs.journal import Journal
from spec_jax.loading.loader import Loader
from tests.conftest import T5_SMALL

COMMAND = ["translate", f"--target={T5_SMALL}", "--source_language=en", "--target_language=de"]
SRT = "1\r\n00:00:01,000 --> 00:00:02,000\r\n<i>{}</i>\r\n\r\n"
SRT += "2\r\n00:00:03,000 --> 00:00:04,000\r\n{}"


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_model_loaded(decoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Loader, "load", lambda _: decoder)
    monkeypatch.setattr(Loader, "fingerprints", lambda *_: {"target": "the same"})


def run(name, content, *flags):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert main([*COMMAND, f"--input={name}", f"--output=de.{name}", *flags]) == 0
    return Path(f"de.{name}").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_subtitles_are_saved_as_their_source_was(encoding):
    written = run("a.srt", SRT.format("Good morning.", "Thank you.").encode(encoding))
    assert written == SRT.format("Guten Morgen.", "Vielen Dank.").encode(encoding)
    assert sorted(path.name for path in Path().iterdir()) == ["a.srt", "de.a.srt"]


def test_a_table_keeps_its_other_columns_and_is_scored(capsys):
    reference = "Guten Morgen. Vielen lieben Dank."
    rows = f"id;en;de\n007;Good morning. Thank you.;{reference}\n8;;\n9;12;\n"
    written = run("a.csv", rows, "--field=en", "--target_field=de").decode()
    ours = "Guten Morgen. Vielen Dank."
    assert written.splitlines() == [
        *("id;en;de;translation", f"007;Good morning. Thank you.;{reference};{ours}"),
        *("8;;;", "9;12;;12"),
    ]
    bleu = sacrebleu.corpus_bleu([ours], [[reference]]).score
    chrf = sacrebleu.corpus_chrf([ours], [[reference]]).score
    wanted = f"BLEU {bleu:.1f} (tokenizer 13a), chrF {chrf:.1f}, over 1 row(s)\n"
    assert capsys.readouterr().out == wanted


def test_json_keeps_its_fields_as_they_were_written():
    rows = ['{"n": 4.50, "Text": "Thank you.", "translation": [1]', '{"n": 2, "Text": null']
    written = run("a.jsonl", "".join(f"{row}}}\n" for row in rows)).decode().splitlines()
    assert written == [
        f'{rows[0]}, "new_translation": "Vielen Dank."}}',
        f'{rows[1]}, "new_translation": ""}}',
    ]
    array = json.loads(run("a.json", '["Thank you."]'))
    assert array == [{"text": "Thank you.", "translation": "Vielen Dank."}]


def test_standard_output_has_only_the_translation(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Good morning. Thank you.\n")))
    Path("news.de").write_text("Guten Morgen. Vielen Dank.")
    assert main([*COMMAND, "--reference=news.de"]) == 0
    out, err = capsys.readouterr()
    assert out == "Guten Morgen. Vielen Dank.\n" and "BLEU 100.0" in err


def test_a_document_with_no_words_is_copied():
    assert run("a.txt", "1 + 2\n") == b"1 + 2\n"


def test_a_run_carries_on_where_it_stopped(monkeypatch, capsys):
    text = "Good morning, {name}. Thank you.\n\nMr. Muñoz is here. The house is small.\n"
    whole, store = run("whole.txt", text), Journal.store

    def interrupted(journal, records):
        steps = store(journal, records)
        yield from (next(steps), next(steps))
        raise KeyboardInterrupt

    source, command = Path("a.txt"), [*COMMAND, "--input=a.txt", "--output=de.txt"]
    source.write_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "store", interrupted)
        assert main(command) == 130
    assert not Path("de.txt").exists()
    source.write_text(text.replace("{name}", "{user}"))  # The model's prompts stay the same.
    assert main(command) == 2
    source.write_text(text)
    Path("de.txt").write_text("someone's own")
    assert main(command) == 2 and Path("de.txt").read_text() == "someone's own"
    Path("de.txt").unlink()
    capsys.readouterr()
    assert main(command) == 0 and Path("de.txt").read_bytes() == whole
    err = capsys.readouterr().err
    assert "Carrying on with 2 of 4" in err and "a.txt, line 3: words that the model cannot" in err


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--input=a.txt", "--output=a.txt", "--overwrite"], "is the input too"),
        (["--input=a.txt", "--output=b.srt", "--reference=b.srt", "--overwrite"], "input too"),
        (["--input=b.srt", "--output=c.vtt"], "the format of its input, which is srt"),
        (["--input=a.docx"], "a .docx file cannot be translated"),
        (["--input=b.srt"], "b.srt, line 1: text comes before"),
        (["--input=a.txt", "--field=en"], "--field needs a JSON, CSV or TSV"),
        (["--input=a.txt", "--output=c.txt", "--target_language=es"], "its pairs are en to de"),
        (["--input=missing.txt"], "cannot read missing.txt"),
        ([" "], "holds no text"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(flags, message, capsys):
    for name in "a.txt", "b.srt":
        Path(name).write_text("Hello.")
    assert main([*COMMAND, *flags]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == dict.fromkeys(
        ["a.txt", "b.srt"], "Hello."
    )
