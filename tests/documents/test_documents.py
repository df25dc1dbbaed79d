"""Documents are taken apart and put together with no model: upper case stands for a translation."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spec_jax import InputError
from spec_jax.documents.formats import aligned, read_document
from spec_jax.documents.passages import Piece
from spec_jax.documents.sentences import sentence_bounds


def translated(text, form=None, translate=str.upper, **options):
    """Returns the new document, and the sentences that a model would have been given."""
    document, seen, pieces = read_document(text, form, **options), [], []
    for passage in document.passages:
        bounds = sentence_bounds(passage.text, "en")
        seen += [passage.text[a:b] for a, b in bounds]
        pieces.append([Piece(a, b, translate(passage.text[a:b])) for a, b in bounds])
    return document.render(pieces), seen


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee met Ms. Roy at 3.5 km, e.g. Here.", "Yes!"],
        ['He said "Go home.', 'It is late."', '"Why?" she asked.', "(It rained.", "A lot.)"],
        [
            "See https://example.org/a.B?C=1.",
            "{name} came.",
            "<b>So did we.</b>",
            "Use `a. B` now.",
        ],
        ["Wait... what?", "😀 Fine."],
        ["« Oui ! »", "Il part.", "»Ja.«", "»Nein.«"],
    ],
)
def test_sentences(sentences):
    for space in " ", "  ", "\u00a0":
        assert translated(space.join(sentences))[1] == sentences


def test_the_space_between_sentences_is_that_of_the_new_script():
    assert translated("你好。谢谢。", translate=lambda _: "Hi.")[0] == "Hi. Hi."
    assert translated("One.  Two.", translate=lambda _: "好。")[0] == "好。好。"


PARAGRAPHS = [
    "The ferry to Oslo leaves at seven. Anna and Peter Olsen take it every day, and they have "
    "never been late \u2013 or so they say. It takes an hour.",
    "Tickets are sold on board. Children travel free of charge. Dogs must be kept on a lead.",
]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_wrapped_lines_are_joined_at_any_width(end):
    for columns in range(28, 100):
        text = "\n\n".join(textwrap.fill(each, columns) for each in PARAGRAPHS)
        wanted = "\n\n".join(PARAGRAPHS).upper()
        assert translated(text.replace("\n", end))[0] == wanted.replace("\n", end), columns


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(PARAGRAPHS) + "\n",
        "The first sentence is here.\nThe second sentence is here.\nA headline\nThe end.",
        "\ufeffShopping\n========\n\n  apples\n  pears\n \n\n- some milk\n- some bread\n\n12\n",
        "Best wishes,\nAnna Olsen\nHarbour Street 5\n",
    ],
)
def test_lines_that_are_meant_stay(text):
    assert translated(text)[0] == text.upper()


def test_keep_lines_joins_nothing():
    assert translated("open a file\nclose a file")[0] == "OPEN A FILE CLOSE A FILE"
    assert (
        translated("open a file\nclose a file", keep_lines=True)[0] == "OPEN A FILE\nCLOSE A FILE"
    )


def test_markdown_keeps_all_but_its_prose():
    text = """\
---
title: kept
---
## «A heading» {#kept}

1. «An item that goes
   on below.»
   - [x] «Done»

> «A quote that is
> wrapped.»

```python
kept = "as it is"

print(kept)
```

    indented and kept

<!--
kept
-->
| «Name» | «Meaning» |
| --- | --- |
| «size» | «`a|b` bytes» |

[kept]: https://example.org "kept"
"""
    source = text.replace("«", "").replace("»", "")
    wanted = text.replace("goes\n   on", "goes on").replace("is\n> wr", "is wr")
    assert translated(source, "markdown", lambda sentence: f"«{sentence}»")[0] == wanted


SRT = """\
1
00:00:01,000 --> 00:00:02,000 X1:10 X2:20
{\\an8}<i>When I came home to Dr.</i>

2
00:00:02,100 --> 00:00:04,000
Lee, the door was open. I was going to...

3
00:00:05,000 --> 00:00:06,000
...call you.

7
00:00:06,000 --> 00:00:07,000
- Where is he
- Gone

8
00:00:06,200 --> 00:00:08,000
Platform nine

9
00:00:08,000 --> 00:00:09,000

10
00:00:09,000 --> 00:00:10,000
[door closes]
ANNA: Who is it?

11
00:00:10,000 --> 00:00:11,000
42"""


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_srt_keeps_its_cues_and_a_sentence_is_whole(end):
    text = "\ufeff" + SRT.replace("\n", end)
    new, seen = translated(text.replace("{\\an8}", ""))
    assert seen == [
        *("When I came home to Dr. Lee, the door was open.", "I was going to call you."),
        *("Where is he", "Gone", "Platform nine", "[door closes]", "Who is it?", "42"),
    ]
    assert new == text.replace("{\\an8}", "").upper().replace("I>", "i>")
    assert "{\\an8}<i>WHEN I CAME HOME TO DR.</i>" in translated(text)[0]


def test_vtt_keeps_its_other_blocks_ids_and_settings():
    text = """\
WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE kept
as it is

intro
00:01.000 --> 00:02.000 align:start line:0
<v Anna>«tom &amp; Jerry»

00:02.000 --> 00:03.000
<v Bob><c.loud>«and who?»</c>

NOTE
kept too
"""
    source = text.replace("«", "").replace("»", "")
    assert translated(source, translate=lambda sentence: f"«{sentence}»")[0] == text


def cues(*texts):
    return "".join(
        f"{n}\n00:00:0{n},000 --> 00:00:0{n + 1},000\n{text}\n\n" for n, text in enumerate(texts, 1)
    )


def test_only_captions_without_punctuation_are_cut_off_after_eight_cues():
    assert translated(cues(*["we go"] * 9))[1] == [" ".join(["we go"] * 8), "we go"]
    assert translated(cues("We", *["go. We"] * 7, "go."))[1] == ["We go."] * 8


@pytest.mark.parametrize(
    "translation, shared",
    [
        ("Ja.", ["Ja.", "Ja."]),
        ("Als er kam, ging sie weg.", ["Als er kam,", "ging sie weg."]),
        ("Er <i>kam und sie ging</i> weg.", ["Er", "<i>kam und sie ging</i> weg."]),
        ("他来了，她走了。", ["他来了，", "她走了。"]),  # noqa: RUF001
        ("ab " * 19 + "ab " * 21, ["ab " * 7 + "ab\n" + "ab " * 7 + "ab", None]),
    ],
)
def test_a_translation_is_shared_among_the_cues(translation, shared):
    new = translated(cues("When he came", "she went far away."), translate=lambda _: translation)[0]
    if shared[1]:
        assert new == cues(*shared)
    else:
        assert new.startswith(cues(shared[0])) and new.count("ab") == 40


@pytest.mark.parametrize(
    "text, message",
    [
        (cues("One", "Two").replace("02,000 -->", "02,000 ->"), "line 6: cannot read the times"),
        ("Hello.\n\n" + cues("One"), "line 1: text comes before"),
    ],
)
def test_damaged_subtitles_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        read_document(text, "srt")


BITS = [
    *"\n\n\n   .?\"'()*_|>-#`…好。😀\t",
    "Word",
    "and",
    "<i>",
    "</i>",
    "{a}",
    "%s",
    "1. ",
    "...",
]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(BITS), max_size=30).map("".join))
def test_no_letter_is_ever_lost(text):
    def letters(text):
        return [each for each in text.replace("<i>", "").replace("</i>", "") if each.isalnum()]

    for form in "text", "markdown":
        assert letters(translated(text, form, str)[0]) == letters(text)
    assert letters(translated(cues(text), "srt", str)[0]) == letters(cues(text))


def test_references_are_matched_by_the_smallest_unit_that_fits():
    assert aligned("a\nb\n", "c\r\n\r\nd") == ("line", ["a", "b"], ["c", "d"])
    assert aligned("a b\n\ne", "c\nd\n\nf") == ("paragraph", ["a b", "e"], ["c d", "f"])
    assert aligned(cues("<i>a</i>", "b"), cues("c", "d\ne")) == ("cue", ["a", "b"], ["c", "d e"])
    assert aligned(cues("a", "b"), cues("c")) == ("document", ["a b"], ["c"])
