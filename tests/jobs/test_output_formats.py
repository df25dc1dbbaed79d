"""An output file is what its name says."""

import codecs
import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_jax import Stats
from spec_jax.cli.main import main
from spec_jax.data.prompt_files import parse_prompts
from spec_jax.data.prompt_records import FileFormat
from spec_jax.jobs.answer_lines import AnswerLines, line_encoder
from tests.jobs.test_generate import PROMPTS, command, run  # noqa: F401

ROWS = [["id", "Text"], *([str(n), prompt * (n != 3)] for n, prompt in enumerate(PROMPTS))]


def written(content, kind=".csv", output="csv", answer=str.upper, **form):
    """The output's bytes, if each prompt gets the `answer`."""
    content = content.encode() if isinstance(content, str) else content
    records = parse_prompts(io.BytesIO(content), "a", kind, FileFormat(**form), keep_table=True)
    usual = {"finish_reason": "stop", "stats": Stats().as_dict()}
    lines = AnswerLines(records, output).of(usual | {"text": answer(r.prompt)} for r in records)
    return b"".join(map(line_encoder(records, output), lines))


def rows_of(content, delimiter=","):
    return list(csv.reader(io.StringIO(content.decode(), newline=""), delimiter=delimiter))


@pytest.mark.parametrize(
    "text, options, expected",
    [
        ("id;Text\r\n007;a, b\r\n", {}, "id;Text;answer\r\n007;a, b;A, B\r\n"),
        ("n,text\n1,\n2,a\n,\n\n3, \n4,", {}, "n,text,answer\n1,,\n2,a,A\n,,\n\n3, ,\n4,,\n"),
        ("text\na, b\n\nc", {}, 'text,answer\n"a, b","A, B"\n,\nc,C\n'),
        ('n|text\n"1\n2"|"a ""b"""', {}, 'n|text|answer\n"1\n2"|"a ""b"""|"A ""B"""\n'),
        ("sep=;\nMay\n\nn;text\n1;a", {}, "sep=;\nMay\n\nn;text;answer\n1;a;A\n"),
        ("sep=;\nn;text\n1;a", {"output": "tsv"}, "n\ttext\tanswer\n1\ta\tA\n"),
        ("n\ttext\n1\ta", {}, "n\ttext\tanswer\n1\ta\tA\n"),
        ('n\ttext\n1\t"a" b', {"kind": ".tsv"}, 'n,text,answer\n1,"""a"" b","""A"" B"\n'),
        ("1;a\n2;\n3;b", {"columns": ["n", "text"]}, "1;a;A\n2;;\n3;b;B\n"),
        ("text,Answer,,\na,=1+1,,\nb,x", {}, "text,Answer,new_answer\na,=1+1,A\nb,x,B\n"),
        ("text\na\nTEXT\nb", {"repeated_header": True}, "text,answer\na,A\nTEXT,answer\nb,B\n"),
        ("\na\n\n=b\n\n", {"kind": ".txt"}, "prompt,answer\n,\na,A\n,\n'=b,'=B\n,\n"),
        (
            '{"n": -4.50, "text": "a"}\n{"text": "b", "n": null, "more": ["ü"], "targets": "c"}',
            {"kind": ".jsonl"},
            'n,prompt,more,targets,answer\n-4.50,a,,,A\n,b,"[""ü""]",c,B\n',
        ),
    ],
)
def test_a_table_keeps_its_rows_and_gains_a_column(text, options, expected):
    assert written(text, **options).decode() == expected


@pytest.mark.parametrize(
    "saved, named, expected",
    [
        ("utf-8", None, "utf-8"),
        ("utf-8", "utf-8-sig", "utf-8-sig"),
        ("utf-8-sig", None, "utf-8-sig"),
        ("cp1252", "cp1252", "utf-8-sig"),
        ("utf-16", None, "utf-16"),
    ],
)
def test_a_table_that_excel_could_open_still_opens(saved, named, expected):
    found = written("text\r\nü\r\n".encode(saved), answer=lambda _: "日本", encoding=named)
    assert found == "text,answer\r\nü,日本\r\n".encode(expected)
    assert written("text\nü".encode(saved), output="text", encoding=named) == "Ü\n".encode()


def test_an_answer_is_never_a_formula():
    def cell(answer):
        return rows_of(written("text\na", answer=lambda _: answer))[1][1]

    for answer in ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", "\n=1", "\uff1d1"]:
        assert cell(answer) == f"'{answer}"
    for answer in ["-5", "+1,5", "-1.5e-07", "1+1=2", "'a", ""]:
        assert cell(answer) == answer
    # A spreadsheet may split at semicolons as well, but not within quotes.
    assert written("text\na", answer=lambda _: "b;=1+1").endswith(b',"b;=1+1"\n')


CELLS = st.text('aü ,;\t|"\n', max_size=5)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t|"), CELLS)
def test_any_cells_come_back_as_they_were(rows, delimiter, ending):
    rows, file = [("n", "text"), ("1", "a"), *rows], io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(rows)
    found = written(file.getvalue(), answer=lambda p: f"x{p}\r{ending}", quoted=True)
    answers = ["answer", *(f"x{p}\r{ending}" if p.strip() else "" for _, p in rows[1:])]
    assert rows_of(found, delimiter) == [[*row, a] for row, a in zip(rows, answers, strict=True)]


@pytest.fixture
def on_table(command):  # noqa: F811
    Path("in.csv").write_text("".join(f"{n};{text}\r\n" for n, text in ROWS), "utf-8-sig")
    return [*command, "--input=in.csv"]


def test_a_table_is_stopped_and_carried_on(on_table, run, tiny):  # noqa: F811
    on_table.append("--output=OUT.CSV")
    assert run(on_table, 10)[0] == 130
    status, decoded = run(on_table)
    assert (status, len(decoded)) == (0, 1)
    content = Path("OUT.CSV").read_bytes()
    texts = [each.text for each in tiny.generate(PROMPTS, max_new_tokens=6)]
    answers = ["answer", *texts[:3], "", *texts[4:]]
    assert content.startswith(codecs.BOM_UTF8) and all(texts)
    assert rows_of(content[3:], ";") == [[*row, a] for row, a in zip(ROWS, answers, strict=True)]


def test_json_text_and_samples_agree(command):  # noqa: F811
    sampled = [*command, "--temperature=1", "--seed=1"]
    for name in ("a.jsonl", "a.json", "a.tsv"):
        assert main([*sampled, "--num_return_sequences=2", f"--output={name}"]) == 0
    assert main([*sampled, "--output=a.txt"]) == 0
    objects = [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]
    assert json.loads(Path("a.json").read_text()) == objects
    header, *rows = rows_of(Path("a.tsv").read_bytes(), "\t")
    assert header == ["prompt", "answer_1", "answer_2"]
    expected = [[each["prompt"], *(s["text"] for s in each["sequences"])] for each in objects]
    assert [row for row in rows if row[0]] == expected
    assert Path("a.txt").read_text().splitlines() == [row[1] for row in rows]


def test_scores_are_a_column_of_numbers(command, tiny, capsys):  # noqa: F811
    Path("in.csv").write_text("text,targets\nThe ferry,leaves\n,\n")
    assert main([*command[:3], "--input=in.csv", "--score", "--output_format=csv"]) == 0
    header, (*_, score), empty = rows_of(capsys.readouterr().out.encode())
    assert (header, empty) == (["text", "targets", "score"], ["", "", ""])
    assert float(score) == pytest.approx(tiny.score("The ferry", "leaves").score)


@pytest.mark.parametrize(
    "flags, message",
    [
        *(([f"--output=a{s}"], "name it .jsonl") for s in (".XLSX", ".csv.gz", ".srt", ".pdf")),
        (["--output=a.csv", "--output_format=jsonl"], "leave that flag out"),
        (["--output=a.json", "--output_format=text"], "leave that flag out"),
        (["--output=a.txt", "--score"], "writes no text"),
    ],
)
def test_a_name_that_would_be_untrue_is_refused_first(
    flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["generate", "--target=absent", "hi", *flags]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_report_is_not_named_as_a_table(tmp_path, capsys):
    assert main(["plan", f"--output={tmp_path}/plan.csv"]) == 2
    assert "a report is a .json file" in capsys.readouterr().err
