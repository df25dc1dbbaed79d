import tracemalloc

import numpy as np
import pytest
import transformers

from spec_jax import InputError, Segment, Transcript
from spec_jax.speech.features import log_mel
from spec_jax.speech.media import read_audio
from tests.speech.conftest import tones, write_media


def loudness(samples):
    return np.sqrt(np.mean(samples[1600:-1600] ** 2))


@pytest.mark.parametrize(
    "name, rate, codec, layout, video",
    [
        ("a.wav", 8000, "pcm_s16le", "mono", False),
        ("a.wav", 48000, "pcm_s24le", "5.1", False),
        ("a.flac", 44100, "flac", "stereo", False),
        ("a.mp3", 22050, "mp3", "stereo", False),
        ("a.m4a", 44100, "aac", "stereo", False),
        ("a.mp4", 32000, "aac", "mono", True),
    ],
)
def test_any_rate_and_channels_give_the_same_sound(tmp_path, name, rate, codec, layout, video):
    path = write_media(tmp_path / name, tones(3, rate), rate, codec, layout, video)
    samples = read_audio(path)
    assert len(samples) == pytest.approx(48_000, abs=1600) and samples.dtype == np.float32
    assert loudness(samples) == pytest.approx(loudness(tones(3)), rel=0.06)
    np.testing.assert_array_equal(read_audio(path.read_bytes()), samples)


def test_arrays_of_every_usual_form():
    stereo = np.stack([tones(1, 48000)] * 2)
    whole = (stereo.T * 2**15).astype(np.int16)
    for source in [(stereo, 48000.0), (whole, 48000), {"array": stereo[0], "sampling_rate": 48000}]:
        np.testing.assert_allclose(read_audio(source)[100:-100], tones(1)[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    "source, cause",
    [
        (np.zeros(9), "needs its rate"),
        ((np.full(9, np.nan), 16000), "NaN"),
        ((np.full(9, 3e4), 16000), "scale them"),
        ((np.zeros((100, 100)), 16000), "shape"),
        (None, "a path, bytes or an array"),
        (b"", "empty"),
        (b"Just some text. " * 99, "damaged, or is not audio"),
        ("missing.wav", "No such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_audio_is_named(source, cause):
    with pytest.raises(InputError, match=cause):
        read_audio(source)


@pytest.mark.parametrize(
    "name, codec", [("a.flac", "flac"), ("a.wav", "pcm_s16le"), ("a.mp3", "mp3")]
)
def test_a_file_that_is_cut_short(tmp_path, name, codec):
    whole = write_media(tmp_path / name, tones(9), 16000, codec).read_bytes()
    with pytest.raises(InputError, match=r"damaged|cut short"):
        read_audio(whole[: len(whole) // 2])


def test_mp3s_that_are_joined_or_padded_and_a_streamed_wav_are_whole(tmp_path):
    mp3 = write_media(tmp_path / "a.mp3", tones(3), 16000, "mp3").read_bytes()
    wav = write_media(tmp_path / "a.wav", tones(3), 16000, "pcm_s16le").read_bytes()
    for content, seconds in [
        (mp3 * 2, 6),
        (mp3 + bytes(1000), 3),
        (wav[:4] + b"\xff" * 4 + wav[8:], 3),
    ]:
        assert len(read_audio(content)) / 16000 == pytest.approx(seconds, abs=0.2)


def test_a_tag_that_is_not_utf8_is_no_damage(tmp_path):
    wav = write_media(tmp_path / "a.wav", tones(1), 16000, "pcm_s16le").read_bytes()
    in_latin_1 = wav.replace(b"Lavf", "café".encode("latin-1"), 1)  # The encoder's name.
    assert in_latin_1 != wav
    np.testing.assert_array_equal(read_audio(in_latin_1), read_audio(wav))


def test_a_file_that_has_no_sound_is_too_long_or_would_swell(tmp_path):
    whole = write_media(tmp_path / "a.flac", tones(9), 16000, "flac").read_bytes()
    with pytest.raises(InputError, match="sample rate"):
        read_audio(write_media(tmp_path / "slow.wav", tones(0.01), 4, "pcm_s16le"))
    with pytest.raises(InputError, match="limit of 5 seconds"):
        read_audio(whole, longest=5)
    with pytest.raises(InputError, match="no audio track"):
        read_audio(write_media(tmp_path / "a.mp4", None, 0, None, video=True))


def test_a_playlist_cannot_name_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_media(tmp_path / "a.mp3", tones(1), 16000, "mp3")
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.mp3\n#EXT-X-ENDLIST\n"
    for content in (b"ffconcat version 1.0\nfile a.mp3\n", playlist):
        with pytest.raises(InputError, match="is not audio"):
            read_audio(content)


@pytest.mark.parametrize("seconds, bins", [(3, 80), (30.0125, 128), (71.3, 80)])
def test_the_features_are_the_extractors(seconds, bins):
    samples = tones(seconds) + np.random.default_rng(0).normal(0, 1e-4, len(tones(seconds)))
    samples, padding = samples.astype(np.float32), "longest" if seconds > 30 else "max_length"
    extractor = transformers.WhisperFeatureExtractor(feature_size=bins)
    wanted = extractor(samples, sampling_rate=16000, padding=padding, truncation=False)
    np.testing.assert_allclose(
        log_mel(samples, bins, 3000).T, wanted["input_features"][0], atol=1e-3
    )


def test_a_longer_recording_needs_memory_only_for_its_features():
    def beyond_features(seconds):
        samples = tones(seconds)
        tracemalloc.start()
        size, (_, peak) = log_mel(samples, 80, 3000).nbytes, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - size

    assert beyond_features(60) + 1e6 > beyond_features(240)


def test_subtitles():
    rest = [], 0, 0, 0, 0, None
    parts = [Segment(0, 1.5, " A <b>\n\nc", *rest), Segment(3599.9996, 3661.02, " d --> e", *rest)]
    transcript = Transcript(segments=parts)
    assert transcript.written_as("srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nA <b> c\n\n2\n01:00:00,000 --> 01:01:01,020\nd -> e\n\n"
    )
    assert transcript.written_as("vtt").startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nA &lt;b&gt; c\n\n"
    )
