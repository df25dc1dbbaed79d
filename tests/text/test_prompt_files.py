import pytest

from spec_jax import InputError
from spec_jax.text.prompt_files import Record, read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "name, lines",
    [
        ("a.txt", ["Größe", " ", "b\u2028c"]),
        ("a.JSONL", ['{"Prompt": "Größe"}', "", '{"inputs": "b\u2028c", "id": 1}']),
    ],
)
def test_files_as_people_save_them(tmp_path, name, lines, end, encoding):
    (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
    assert read_prompts(tmp_path / name) == [Record("Größe", 1), Record("b\u2028c", 3)]


def test_a_named_field_and_a_reference(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "question": "b", "targets": "c"}')
    assert read_prompts(tmp_path / "a.jsonl", "Question") == [Record("b", 1, "c")]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"\n\n", "no prompts"),
        ("a.txt", b"fine\nGr\xf6\xdfe", "line 2: not UTF-8"),
        ("a.txt", "hello".encode("utf-16-le"), "byte-order mark"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"question": "a"}', "fields are question"),
        ("a.jsonl", b'{"prompt": "a", "text": "b"}', "exactly one"),
        ("a.jsonl", b'{"prompt": null}', "should be a string"),
        ("a.jsonl", b"[1]", "expected an object"),
        ("a.xlsx", b"", "not .xlsx"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / name)
