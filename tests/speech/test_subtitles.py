"""Words, cues and formats, with no model."""

import html
import itertools
import random

import numpy as np
import pysubs2
import pytest
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from spec_jax import InputError, Segment, Transcript, Word
from spec_jax.speech.formats import Writer
from spec_jax.speech.options import CueOptions
from spec_jax.speech.words import AlignedWord, fit_to_voice, split_into_words, token_starts


def segment(start, end, text, words=None):
    return Segment(start, end, text, [], 0, 0, 0, 0, None, words)


def spoken(*texts, pace=0.3):
    """A segment for each text, whose words all take the same time."""
    times, segments = itertools.count(0, pace), []
    for text in texts:
        pairs = zip(text.split(), times, strict=False)
        words = [Word(time, time + pace, f" {word}", 1) for word, time in pairs]
        segments.append(segment(words[0].start, words[-1].end, f" {text}", words))
    return Transcript(segments=segments)


def cues(transcript, form="srt", **options):
    return pysubs2.SSAFile.from_string(transcript.written_as(form, **options), form)


def texts(transcript, **options):
    return [cue.plaintext for cue in cues(transcript, **options)]


def test_the_formats():
    transcript = Transcript(segments=[segment(0, 1.5, " A\n\nb"), segment(3599.9996, 3601, " 7")])
    assert transcript.written_as("srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nA b\n\n2\n01:00:00,000 --> 01:00:01,000\n7\n\n"
    )
    assert transcript.written_as("vtt").startswith("WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.500\n")
    assert Transcript().written_as("vtt") == "WEBVTT\n\n"
    with pytest.raises(InputError, match="format must be"):
        transcript.written_as("ass")


@pytest.mark.parametrize("form", ["srt", "vtt"])
@pytest.mark.parametrize("text", ["a <i>b</i> & 1 < 2", "a --> b", r"{\an8}C:\new\N {\p1}"])
def test_markup_and_arrows_stay_text(form, text):
    (cue,) = cues(spoken(text), form)
    shown = html.unescape(cue.text) if form == "vtt" else cue.text
    assert shown.replace("\u2060", "") == text and "{\\" not in shown
    assert spoken(text).written_as(form).count("-->") == 1


def test_cues_and_lines_break_at_sentences_and_clauses_and_not_where_a_segment_ends():
    transcript = spoken(
        "The night train left Vienna late, so we sat in the buffet.",
        "Mr. Gruber, who had the only map, said that the line was",
        "closed. Nobody believed him, and we all ordered more coffee.",
    )
    assert texts(transcript) == [
        "The night train left Vienna late,\nso we sat in the buffet.",
        "Mr. Gruber, who had the only map,\nsaid that the line was closed.",
        "Nobody believed him,\nand we all ordered more coffee.",
    ]


def test_a_language_without_spaces_breaks_by_character_and_never_before_punctuation():
    text = "天気が良いので、友達とJAXの本を持って公園へ行きました。「楽しかった」と思います。"
    found = texts(Transcript(segments=[segment(0, 12, text)]), max_line_width=10)
    lines = "\n".join(found).split("\n")
    assert "".join(lines) == text and max(map(len, lines)) <= 10 and "JAX" in "\n".join(lines)
    assert not any(line[0] in "、。」" or line[-1] == "「" for line in lines)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_line_width": 9, "max_line_count": 3},
        {"max_words_per_line": 2, "max_cue_seconds": 2},
    ],
    ids=str,
)
def test_every_limit_holds_and_no_text_is_lost_whole_or_in_pieces(options):
    draw, limits = random.Random(0), CueOptions(**options)
    vocabulary = ["a", "word", "longer,", "end.", "3", "x" * 50]
    sentences = [" ".join(draw.choices(vocabulary, [9, 9, 3, 2, 1, 1], k=n)) for n in range(1, 30)]
    for pace in (0, 0.1, 0.9, 8):
        transcript = spoken(*sentences, pace=pace)
        found, writer = cues(transcript, **options), Writer("vtt", limits)
        assert "".join("".join(cue.plaintext.split()) for cue in found) == "".join(
            sentences
        ).replace(" ", "")
        for cue, following in itertools.pairwise(found):
            lines = cue.plaintext.split("\n")
            assert len(lines) <= limits.max_line_count
            assert max(map(len, lines)) <= limits.max_line_width
            assert max(len(line.split()) for line in lines) <= (limits.max_words_per_line or 99)
            assert 0 < cue.duration <= 1000 * limits.max_cue_seconds and cue.end <= following.start
        pieces = [writer.add([each]) for each in transcript.segments] + [writer.finish(transcript)]
        assert "".join(pieces) == transcript.written_as("vtt", **options)


def test_no_cue_stays_on_through_a_pause():
    words = [Word(0, 0.5, " Wait", 1), Word(2, 2.5, " for", 1), Word(2.5, 3, " it.", 1)]
    assert texts(Transcript(segments=[segment(0, 3, " Wait for it.", words)])) == [
        "Wait",
        "for it.",
    ]


def test_words_are_split_at_spaces_or_after_each_whole_character():
    def split(text):
        words = split_into_words(
            list(text.encode()), lambda ids: bytes(ids).decode(errors="replace")
        )
        return "|".join(word.text for word in words)

    assert split(" Grüß dich, du") == " Grüß| dich|,| du"
    assert split("私はJAXが好き") == "私|は|JAX|が|好|き"
    assert split("กินข้าว") == "กิ|น|ข้|า|ว"


@pytest.mark.parametrize("shape", [(1, 1), (9, 2), (2, 9), (30, 200)])
def test_dynamic_time_warping_is_transformers(shape):
    match = np.random.default_rng(0).normal(size=shape)
    tokens, positions = _dynamic_time_warping(-match)
    np.testing.assert_array_equal(token_starts(match), positions[np.diff(tokens, prepend=-1) > 0])


def test_a_word_that_is_aligned_across_a_skipped_pause_goes_to_its_voice():
    frames, voiced = np.r_[0:140, 2000:2200], np.r_[0:100, 180:340]
    words = [AlignedWord("", [], *each) for each in [(0, 95), (95, 200), (200, 340)]]
    fit_to_voice(words, frames, np.isin(np.arange(340), voiced))
    assert [(word.start, word.end) for word in words] == [(0, 95), (180, 200), (200, 340)]
