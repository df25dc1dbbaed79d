import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_jax import InputError
from spec_jax.data import json_values, text_files
from spec_jax.data.prompt_files import Record, parse_prompts, read_prompts
from spec_jax.data.prompt_records import FileFormat, without_collisions


def parse(content, name, kind=".txt", **form):
    return parse_prompts(io.BytesIO(content), name, kind, FileFormat(**form))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "name, lines",
    [
        ("a.txt", ["Größe", " ", "b\u2028c"]),
        ("a.JSONL", ['{"Prompt": "Größe"}', "", '{"inputs": "b\u2028c"}']),
    ],
)
def test_files_as_people_save_them(tmp_path, name, lines, end, encoding):
    (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
    assert list(read_prompts(tmp_path / name)) == [Record("Größe", 1), Record("b\u2028c", 3)]


@pytest.mark.parametrize(
    "kind, text, expected",
    [
        (".csv", "sep=;\nid;TEXT\n;\n1;a, b", [("a, b", 4)]),
        (".csv", 'prompt\n"a\r\nb"\nc, d', [("a\nb", 2), ("c, d", 4)]),
        (".csv", 'id, prompt\n1, "a, b"', [("a, b", 2)]),
        (".tsv", 'id\tinputs\n1\t"No," he said', [('"No," he said', 2)]),
        (".json", '[\n {\n  "text": "a"\n },\n "b", "c"\n]', [("a", 2), ("b", 5), ("c", 5)]),
    ],
)
def test_each_prompt_knows_its_line(kind, text, expected):
    assert [record[:2] for record in parse(text.encode(), "a", kind)] == expected


LETTERS = st.sampled_from([*',;\t"\n|[]\\ ', "\u2028"]) | st.characters(
    min_codepoint=32, codec="utf-8", exclude_characters="\ufeff"
)


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(
    prompts=st.lists(st.text(LETTERS).filter(str.strip), min_size=1, max_size=4),
    form=st.sampled_from([",", ";", "\t", "lines", "array"]),
    name=st.sampled_from(["prompt", "Inputs", "TEXT "]),
    others=st.sampled_from([{}, {"id": 7}]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_is_written_is_read_back(prompts, form, name, others, end, encoding):
    objects, file = [others | {name: prompt} for prompt in prompts], io.StringIO()
    if form == "array":
        json.dump(objects, file, indent=1, ensure_ascii=False)
    elif form == "lines":
        file.write("\n\n".join(json.dumps(each, ensure_ascii=False) for each in objects))
    else:
        writer = csv.DictWriter(file, objects[0], delimiter=form, lineterminator="\n")
        writer.writeheader()
        writer.writerows(objects)
    content = file.getvalue().replace("\n", end).encode(encoding)
    is_json = form in ("lines", "array")
    records = parse(content, "a", ".json") if is_json else parse(content, "a", ".csv", quoted=True)
    assert [record.prompt for record in records] == prompts


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(
    st.sampled_from(["", "prompt\n", "id;text\n", "["]),
    st.text(LETTERS),
    st.sampled_from([".txt", ".json", ".tsv"]),
)
def test_anything_else_gives_prompts_or_an_input_error(opening, text, kind):
    try:
        assert all(r.line for r in parse((opening + text).encode(), "f", kind))
    except InputError as error:
        assert str(error).startswith("f")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_is_the_same_wherever_its_pieces_end(monkeypatch, encoding):
    prompts = [f"größe {'€' * n}" for n in range(9)]
    array = json.dumps(prompts, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    for size in range(4, 12):
        monkeypatch.setattr(text_files, "PIECE_BYTES", size)
        monkeypatch.setattr(json_values, "PIECE_CHARACTERS", size)
        records = parse(array.encode(encoding), "a", ".json")
        assert [record[:2] for record in records] == list(zip(prompts, range(2, 11), strict=True))
        with pytest.raises(InputError, match="line 11: not UTF"):
            parse(array.encode(encoding) + b"\xff", "a", ".json")
        with pytest.raises(InputError, match=r"line 12: not valid JSON \(Extra"):
            parse(f"{array}\n[]".encode(encoding), "a", ".json")


def test_a_named_field_and_a_reference(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "question": "b", "targets": "c"}')
    assert list(read_prompts(tmp_path / "a.jsonl", FileFormat("Question"))) == [
        Record("b", 1, "c", others=(("text", "a"),))
    ]


@pytest.mark.parametrize(
    "content, expected, count",
    [
        (b"\na\n \n\nb\n\n", [("a", 2), ("b", 5)], 6),
        (b"a\rb\nc\x0cd\xc2\x85e\n", [("a\rb", 1), ("c\fd\x85e", 2)], 2),
        (b"a\r\r\n\r\nb\nc", [("a", 1), ("b", 3), ("c", 4)], 4),
        (b"a\r\rb\r", [("a", 1), ("b", 3)], 3),
    ],
)
def test_the_lines_of_a_text_file_are_those_that_wc_counts(content, expected, count):
    records = parse(content, "a")
    assert ([record[:2] for record in records], records.line_count) == (expected, count)


def test_other_fields_are_kept_as_they_are_under_names_that_are_free():
    line = b'{"id": 7, "prompt": "", "score": {"a": [{"b": null}]}, "id": 8, "input_score": 1}'
    (record,) = parse(line, "a", ".jsonl")
    assert record.prompt == ""
    assert without_collisions(record.others, ["score"]) == {
        "id": 7,
        "input_score": {"a": [{"b": None}]},
        "input_id": 8,
        "input_input_score": 1,
    }
    (record,) = parse(b",Id ,prompt,targets,\n0,007,a,b,", "a", ".csv")
    assert record.others == (("column_1", "0"), ("Id", "007"))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"\n\n", "no prompts"),
        ("a.txt", b"fine\nGr\xf6\xdfe", "line 2: not UTF-8"),
        ("a.txt", "hello".encode("utf-16-le"), "NUL characters"),
        ("a.txt", "hello".encode("utf-32"), "save it as UTF-8"),
        pytest.param(
            "a.jsonl", b'{"text": "a", "b": %s}' % (b"[" * 400 + b"]" * 400), "nested", id="deep"
        ),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"question": "a"}', "fields are question"),
        ("a.jsonl", b'{"prompt": "a", "text": "b"}', "exactly one"),
        ("a.jsonl", b'{"prompt": null}', "should be a string"),
        ("a.jsonl", b"[1]", "expected an object"),
        ("a.json", b'["a",\n"b",\n 3]', "line 3, item 3: expected an object"),
        ("a.json", b'["a",\n"b"\n"c"]', "line 3: not valid JSON"),
        ("a.json", b'{"prompt": "a", "prompt": "b"}', "exactly one"),
        ("a.csv", b"Hello there\nGood day", "line 1: expected exactly one field"),
        ("a.csv", b"id,prompt\n1,Hello, you", "line 2: 3 cells"),
        ("a.csv", b"id,prompt,\n1,Hello, you", "line 2: 3 cells"),
        ("a.csv", b"id,prompt\n1,a\n2,", "line 3: the prompt is empty"),
        ("a.csv", b'prompt\na\n"b\nc', "line 3: its quotes"),
        ("a.txt", b"id\tprompt\n1\ta", "name it .tsv"),
        pytest.param("a.txt", b"a\n" + b"b" * 1_000_001, "line 2: .* limit is", id="long"),
        ("a.xlsx", b"", "not .xlsx"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / name)
