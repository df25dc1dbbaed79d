"""whisper-base, drafted by whisper-tiny, against transformers' plain decoding."""

import functools

import numpy as np
import pytest
import transformers

from spec_jax.speech.media import read_audio
from tests.speech.conftest import BASE, PLAIN

pytestmark = pytest.mark.optimized


@functools.cache
def reference():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(BASE)
    return model, transformers.WhisperProcessor.from_pretrained(BASE)


def expected(samples, **options):
    model, processor = reference()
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
    ids = reference()[1].get_prompt_ids(prompt, return_tensors="pt")
    found = whisper.transcribe(speech["jfk"][0], initial_prompt=prompt, **PLAIN)
    wanted = {"return_timestamps": True, "task": "transcribe", "prompt_ids": ids}
    assert found.tokens == expected(read_audio(speech["jfk"][0]), **wanted)


def hiss(deviation, seconds=5):
    return np.random.default_rng(0).normal(0, deviation, 16000 * seconds).astype(np.float32)


def test_silence_and_hiss_give_no_text(whisper):
    for samples in (np.zeros(0), np.zeros(600_000), np.full(9000, 0.001), hiss(1e-4), hiss(1e-3)):
        found = whisper.transcribe((samples, 16000))
        assert (found.text, found.segments, found.language) == ("", [], None)


@pytest.mark.slow
def test_quiet_speech_after_hiss_has_its_own_language(whisper, speech):
    samples = np.concatenate([hiss(1e-3, 30), 0.03 * read_audio(speech["jfk"][0])])
    found = whisper.transcribe((samples, 16000))
    assert found.language == "en" and "fellow Americans" in found.text


@pytest.mark.slow
def test_a_phrase_in_a_long_pause_and_very_quiet_speech_are_kept(whisper, speech):
    words, pause = read_audio(speech["jfk"][0])[:40_000], hiss(10 ** (-55 / 20), 30)
    pause[320_000:360_000] += words * 0.03 / words.std()
    faint = words * 2**-12 / abs(words).max()
    assert pause.std() < 0.01 and np.ptp(faint) <= 2**-11
    for found in whisper.transcribe([(pause, 16000), (faint, 16000)], language="en", temperature=0):
        assert "my fellow" in found.text
