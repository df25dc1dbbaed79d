"""No row of a table is lost, merged or invented."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_jax import InputError
from tests.data.test_prompt_files import parse

CLEAN = [("a b", "x"), ("c", "y")]


def read(name, text, **form):
    records = parse(text.encode(form.get("encoding", "utf-8")), name, name[1:], **form)
    return [(record.prompt, record.target) for record in records]


@pytest.mark.parametrize(
    "name, text, form",
    [
        ("a.csv", "Report, 2024,\n,,\nid,prompt,targets\n1,a b,x\n2,c,y", {}),
        ("a.csv", '"sep=;"\nprompt;targets\na b;x\nc;y', {}),
        ("a.csv", "prompt,targets\na b,x\n\ufeffprompt,targets\nc,y", {"repeated_header": True}),
        ("a.csv", "A title\nPROMPT|Targets\n|\na b|x\n\nc|y", {}),
        ("a.csv", "May, 2024\nprompt,targets\na b,x\nc,y", {"header_line": 2}),
        ("a.csv", "prompt:targets\na b:x\nc:y", {"delimiter": ":"}),
        ("a.csv", 'prompt,targets,note\ra b,x,"1\n2"\rc,y,', {}),
        ("a.csv", "prompt,targets,,\na b,x,,\nc,y", {}),
        ("a.csv", "a b;x\nc;y", {"columns": ["prompt", "targets"]}),
        ("a.txt", "x\ta b\ny\tc", {"columns": ["targets", "prompt"]}),
        ("a.tsv", "source\ttarget\na b\tx\nc\ty", {"field": "source"}),
        ("a.tsv", "en\tde\na b\tx\nc\ty", {"field": "en", "target_field": "de"}),
        ("a.tsv", '"prompt"\t"targets"\n"a b"\t"x"\n"c"\t"y"', {}),
        ("a.tsv", "prompt\ttargets\na b\tx\nc\ty", {"encoding": "utf-16-le"}),
        ("a.csv", "prompt,targets,Größe\na b,x,1\nc,y,2", {"encoding": "cp1252"}),
        ("a.json", '{\n "prompt": "a b",\n "targets": ["x"]\n}\n{"text": "c", "target": "y"}', {}),
    ],
)
def test_these_give_the_clean_files_result(name, text, form):
    assert read(name, text, **form) == CLEAN


@pytest.mark.parametrize(
    "rows, expected",
    [
        (['"We win.\tx', "Hard.\ty"], ['"We win.', "Hard."]),
        (['"No, no"\tx', 'He said "no"\ty'], ['"No, no"', 'He said "no"']),
        (['"He said ""no"""\tx', '"No, no"\ty'], ['He said "no"', "No, no"]),
        (['"two', 'lines"\tx'], ["two\nlines"]),
    ],
)
def test_quotes_in_a_tsv_that_can_mean_only_one_thing(rows, expected):
    assert [
        prompt for prompt, _ in read("a.tsv", "\n".join(["prompt\ttargets", *rows]))
    ] == expected


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.tsv", 'prompt\n"We win.\nWe will."', "line 2: its quotes may .* --noquoted"),
        ("a.tsv", 'id\tprompt\n1\ta\n2\t"No, no"', "line 3: its quotes may"),
        ("a.tsv", "Hello\tHallo\nBye\tTschüss", "line 1: .* --columns=prompt,targets"),
        ("a.tsv", "one\teins\ntext\tText\ntwo\tzwei", "line 1: .* --columns"),
        ("a.tsv", "source\ttarget\na\tb", "line 1: .* with --field"),
        ("a.csv", "id,prompt\n1,a\nprompt,id\nb,2", "line 3 looks like a header; split"),
        ("a.csv", "prompt\na\nprompt\nb", "line 3 looks like a header.* --norepeated_header"),
        ("a.csv", "id,text\n1,a\nID,Text\n2,b", "line 3 looks like a header.* --repeated_header"),
        ("a.tsv", 'id\tprompt\n1\t"Wir\n2\twerden."', "line 2: its quotes may"),
        ("a.tsv", 'id\tprompt\n1\t"Hello"', "line 2: its quotes may"),
        ("a.csv", "Open\nSave\n\nText\nImage", "line 1: .* --header_line=4.* --columns"),
        ("a.csv", "en,de,note\nOpen,Auf,\nText,Inhalt,menu\na,b,", "line 1: .* --header_line=3"),
        ("a.csv", "Open,Auf,\nText,Inhalt,menu\na,b,", "line 1: .* --header_line=2"),
        ("a.csv", "Prompt\n\nid,text\n1,a", "line 1: it or line 3 .* --header_line"),
        ("a.csv", "id,prompt\n1,Dear Sir,", "line 2: 3 cells"),
        ("a.csv", "id,prompt\n1,a\rb", "line 2: a carriage return"),
        ("a.csv", "a,prompt,b;text\n1,2,3;4", "line 1: .* --delimiter"),
        ("a.jsonl", '"a"\n{"prompt": "b", "targets": ["x", "y"]}', "line 2: targets should be one"),
    ],
)
def test_a_doubt_is_an_error_with_its_line(name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


@pytest.mark.parametrize(
    "text, form, expected",
    [
        ("prompt\nDear Sir,\nint x;\na|b\t", {}, ["Dear Sir,", "int x;", "a|b\t"]),
        ("Sentences, May\n\nprompt\na\nb", {}, ["a", "b"]),
        ('prompt,"notes, misc"\n  indented,x', {}, ["  indented"]),
        ('id,prompt\n1,"a\rb"\n2, ', {}, ["a\rb", " "]),
        ("en,de\na,b\nen,de", {"field": "en", "repeated_header": False}, ["a", "en"]),
        (";\nOpen\nText\na, b", {"columns": ["text"]}, [";", "Open", "Text", "a, b"]),
        ("Prompt\n\nid,text\n1,a", {"header_line": 3}, ["a"]),
        ("Prompt\n\nid,text\n1,a", {"header_line": 1}, ["id,text", "1,a"]),
    ],
)
def test_cells_are_read_as_written(text, form, expected):
    assert [prompt for prompt, _ in read("a.csv", text, **form)] == expected


@pytest.mark.parametrize(
    "value", ["0", "-0", "4.50", "1e3", "1E+2", "0.10000000000000000001", "1e999", "true"]
)
def test_a_target_that_is_no_string_is_taken_as_it_is_spelled(value):
    assert read("a.jsonl", f'{{"prompt": "a", "targets": {value}}}') == [("a", value)]
    assert read("a.json", f'[{{"prompt": "a", "targets": [{value}]}}]') == [("a", value)]


def test_unread_targets_and_tabs_in_plain_text(caplog):
    assert read("a.jsonl", '{"prompt": "a", "targets": [1, 2]}', target_field="") == [("a", None)]
    assert read("a.txt", "a\tx\n\ufeffb\ty") == [("a\tx", None), ("b\ty", None)]
    assert "--columns=prompt,targets" in caplog.text
    with pytest.raises(InputError, match="unknown encoding 'hex'"):
        parse(b"a", "a", encoding="hex")


def test_what_the_file_or_the_caller_says_is_obeyed_or_refused(caplog):
    assert read("a.csv", "sep=:\nprompt:targets\na b:x\nc:y") == CLEAN
    read("a.csv", "A title\nprompt,targets\na,b")
    assert "the header is line 2" in caplog.text
    with pytest.raises(InputError, match="line 2 has no field 'de'"):
        read("a.csv", "prompt,targets\na,b", target_field="de")
    for form in ({"columns": ["prompt"]}, {"quoted": True}):
        with pytest.raises(InputError, match=next(iter(form))):
            read("a.jsonl", '"a"', **form)


CELLS = st.text('ab ,;"\n', min_size=1, max_size=6).filter(str.strip)
TABLES = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(TABLES, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_a_quoted_table_round_trips_or_is_refused_by_line(rows, delimiter, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("prompt", "targets"), *rows])
    try:
        assert read("a.tsv" if delimiter == "\t" else "a.csv", file.getvalue()) == rows
    except InputError as error:
        assert ", line " in str(error) and delimiter == "\t"


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(TABLES)
def test_so_does_a_tsv_with_no_quoting(rows):
    """Two quotes together are what a program that quotes would have written."""
    rows = [tuple(cell.replace("\n", "").replace('""', '"a"') for cell in row) for row in rows]
    rows = [tuple(cell.replace('""', '"a"') for cell in row) for row in rows]
    try:
        assert read("a.tsv", "\n".join(map("\t".join, [("prompt", "targets"), *rows]))) == rows
    except InputError as error:
        assert ", line " in str(error)
