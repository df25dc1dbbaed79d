"""whisper-base, drafted by whisper-tiny, against transformers' plain decoding."""

import dataclasses
import difflib
import functools
import re

import numpy as np
import pysubs2
import pytest
import torch
import transformers
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

import spec_jax
from spec_jax.speech.media import read_audio
from spec_jax.speech.options import VadOptions
from spec_jax.speech.vad import VoiceDetector
from tests.speech.conftest import BASE, PLAIN, TINY, hiss, music, write_media

TURBO = "openai/whisper-large-v3-turbo"
pytestmark = pytest.mark.optimized


@functools.cache
def reference(name):
    settings = {"attn_implementation": "eager", "dtype": "float32"}
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, **settings)
    return model, transformers.WhisperProcessor.from_pretrained(name)


def expected(samples, name=BASE, **options):
    model, processor = reference(name)
    padding = "longest" if len(samples) > 480_000 else "max_length"
    audio = processor(
        samples, sampling_rate=16000, padding=padding, truncation=False, return_tensors="pt"
    )
    return model.generate(audio.input_features, **options)[0].tolist()


@pytest.mark.parametrize(
    "corpus, ours, theirs",
    [
        ("jfk", {}, {}),
        pytest.param(
            "jfk", {"timestamps": False}, {"return_timestamps": False}, marks=pytest.mark.slow
        ),
        pytest.param(
            "long",
            {"condition_on_previous_text": True},
            {"condition_on_prev_tokens": True},
            marks=pytest.mark.slow,
        ),
        pytest.param("long", {"num_beams": 3}, {"num_beams": 3}, marks=pytest.mark.exhaustive),
        pytest.param(
            "jfk",
            {"task": "translate", "language": "french"},
            {"task": "translate", "language": "fr"},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=str,
)
def test_the_tokens_are_transformers(whisper, speech, corpus, ours, theirs):
    found = whisper.transcribe(speech[corpus][0], **PLAIN | ours)
    wanted = {"return_timestamps": True, "task": "transcribe"} | theirs
    assert found.tokens == expected(read_audio(speech[corpus][0]), **wanted)
    assert found.stats.accepted and found.language == theirs.get("language", "en")
    times = [time for each in found.segments for time in (each.start, each.end)]
    assert times == sorted(times) and found.duration - 2 < times[-1] <= found.duration


@pytest.mark.exhaustive
def test_an_initial_prompt(whisper, speech):
    prompt = "JFK, inaugural address."
    ids = reference(BASE)[1].get_prompt_ids(prompt, return_tensors="pt")
    found = whisper.transcribe(speech["jfk"][0], initial_prompt=prompt, **PLAIN)
    wanted = {"return_timestamps": True, "task": "transcribe", "prompt_ids": ids}
    assert found.tokens == expected(read_audio(speech["jfk"][0]), **wanted)


@pytest.mark.exhaustive
def test_turbo_with_and_without_a_draft(speech):
    samples, options = read_audio(speech["jfk"][0]), PLAIN | {"word_timestamps": True}
    wanted = expected(samples, TURBO, return_timestamps=True, task="transcribe", language="en")
    reference.cache_clear()
    decoder = spec_jax.load(TURBO, draft=TINY)
    drafted, plain = (
        each.transcribe((samples, 16000), **options) for each in (decoder, decoder.without_draft())
    )
    assert drafted.tokens == plain.tokens == wanted and drafted.stats.accepted
    assert words_of(drafted) == words_of(plain) and drafted.language == "en"


def words_of(transcript):
    return [word for segment in transcript.segments for word in segment.words]


def token_times(samples, text):
    """OpenAI's method, by transformers' own parts: each token's start, and its probability."""
    model, processor = reference(BASE)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    ids = torch.tensor([[50258, 50259, 50359, 50363, *text, 50257]])
    with torch.no_grad():
        output = model(features, decoder_input_ids=ids, output_attentions=True)
    heads = model.generation_config.alignment_heads
    weights = torch.stack([output.cross_attentions[layer][0, head] for layer, head in heads])
    weights = weights[..., : len(samples) // 320].log().softmax(-1)
    deviation, mean = torch.std_mean(weights, 1, keepdim=True, unbiased=False)
    match = _median_filter((weights - mean) / deviation, 7).mean(0)[3:-1]
    tokens, positions = _dynamic_time_warping(-match.double().numpy())
    probabilities = output.logits[0, 3:-2, :50257].softmax(-1)[range(len(text)), text]
    return 0.02 * positions[np.diff(tokens, prepend=-1) > 0], probabilities.numpy()


def test_word_times_are_openais_with_any_draft_and_change_no_text(whisper, speech):
    samples = read_audio(speech["long"][0])[: 16000 * 14]
    found = whisper.transcribe((samples, 16000), word_timestamps=True)
    words, text = words_of(found), [token for token in found.tokens if token < 50257]
    assert "".join(word.word for word in words).strip() == found.text and len(words) > 30
    starts, probabilities = token_times(samples, text)
    first, errors, encode = 0, [], reference(BASE)[1].tokenizer.encode
    for word in words:  # Punctuation has joined it, and has changed none of its numbers.
        whole, bare = (
            encode(x, add_special_tokens=False) for x in (word.word, word.word.rstrip(",."))
        )
        errors += word.start - starts[first], word.end - starts[first + len(bare)]
        mean = probabilities[first : first + len(bare)].mean()
        assert word.probability == pytest.approx(mean, abs=1e-3)
        first += len(whole)
    assert np.mean(np.abs(errors) <= 0.0401) >= 0.95
    plain = whisper.without_draft()
    assert words_of(plain.transcribe((samples, 16000), word_timestamps=True)) == words
    without = [dataclasses.replace(segment, words=None) for segment in found.segments]
    assert whisper.transcribe((samples, 16000)).segments == without


def test_silence_hiss_and_music_give_no_text(whisper, caplog):
    sounds = np.zeros(0), np.zeros(600_000), np.full(9000, 0.001), hiss(-80, 5), hiss(-20, 5)
    for samples in (*sounds, music(8)):
        found = whisper.transcribe((samples, 16000))
        assert (found.text, found.segments, found.language) == ("", [], None)
    assert "turn vad_filter off" in caplog.text


@pytest.fixture(scope="module")
def talk(speech):
    """Four sentences among long pauses, with the times and an early word of each."""
    sentences = [
        (music(20), "1688-142285-0004", 0.3, 4.0, "His"),
        (hiss(-50, 23), "1688-142285-0009", 0.5, 3.1, "Why"),
        (np.zeros(16000 * 16, np.float32), "jfk", 0.3, 10.5, "fellow"),
        (hiss(-30, 4), "2414-128291-0000", 0.5, 2.4, "What"),
    ]
    paths = {path.stem: path for corpus in speech.values() for path in corpus}
    parts, spoken = [], []
    for pause, name, start, end, word in sentences:
        offset = (sum(map(len, parts)) + len(pause)) / 16000
        parts += pause, read_audio(paths[name])
        spoken.append((offset + start, offset + end, word))
    return np.concatenate([*parts, music(9)]), spoken


@pytest.mark.parametrize("batched", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_cues_begin_and_end_with_their_speech(whisper, talk, batched):
    samples, spoken = talk
    found = whisper.transcribe((samples, 16000), word_timestamps=True, batched=batched)
    cues = pysubs2.SSAFile.from_string(found.written_as("srt"))
    for parts in (
        [(x.start / 1000, x.end / 1000, x.text) for x in cues],
        [(each.start, each.end, each.text.strip()) for each in found.segments],
    ):
        for start, end, word in spoken:
            own = [parts.pop(0) for part in list(parts) if part[0] < end]
            assert (own[0][0], own[-1][1]) == pytest.approx((start, end), abs=0.5)
            assert word in own[0][2]
        assert not parts
    assert [token for each in found.segments for token in each.tokens] == found.tokens


def test_a_skipped_pause_and_a_gap_in_the_file_both_keep_the_players_times(whisper, talk, tmp_path):
    samples, spoken = talk[0][: 16000 * 53], talk[1]

    def retime(time):
        return time + 100 * (time > 30)

    path = write_media(tmp_path / "a.mkv", samples, 16000, "pcm_f32le", retime=retime)
    found = whisper.transcribe(path, language="en")
    times = [time for each in found.segments for time in (each.start, each.end)]
    assert times == pytest.approx([*spoken[0][:2], *np.add(spoken[1][:2], 100)], abs=0.5)
    assert [round(each.end - each.start) for each in found.lost] == [100]


def test_the_detector_keeps_speech_that_is_faint_or_buried(speech):
    for path in speech["librispeech"][1::5]:
        samples = read_audio(path)
        samples = samples / samples.std()
        voiced = np.flatnonzero(
            VoiceDetector(0.05 * samples, VadOptions(0.9)).is_voiced(np.arange(len(samples) // 160))
        )
        seconds = len(samples) // 16000 + 1
        for sound in (
            1e-3 * samples,
            1e-3 * samples / abs(samples).max(),
            0.05 * samples + hiss(-32, seconds)[: len(samples)],
            0.05 * samples + music(seconds)[: len(samples)],
        ):
            detector = VoiceDetector(np.concatenate([4 * music(3), sound]), VadOptions())
            assert np.isin(300 + voiced, detector.frames_from(0, 10**4)).all() and len(voiced) > 50


@pytest.mark.slow
def test_a_phrase_in_a_long_pause_and_very_quiet_speech_are_kept(whisper, speech):
    words, pause = read_audio(speech["jfk"][0])[:40_000], hiss(-55, 30)
    pause[320_000:360_000] += words * 0.03 / words.std()
    faint, after_hiss = words * 2**-12 / abs(words).max(), np.append(hiss(-60, 30), 0.03 * words)
    for found in whisper.transcribe([pause, faint, after_hiss], sample_rate=16000, temperature=0):
        assert "my fellow" in found.text and found.language == "en"


@pytest.mark.slow
def test_a_batch_is_cut_at_pauses_and_gives_the_same_words(whisper, speech):
    path = speech["long"][0]
    batched, one_by_one = (whisper.transcribe(path, batched=each) for each in (True, False))
    ours, theirs = (re.findall(r"\w+", each.text.lower()) for each in (batched, one_by_one))
    assert difflib.SequenceMatcher(None, ours, theirs, False).ratio() > 0.95
    samples, cut = read_audio(path), round(16000 * batched.segments[-1].window_start)
    assert cut and samples[cut - 800 : cut + 800].std() < samples.std() / 10
