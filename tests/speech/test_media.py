import os
import subprocess
import threading

import av
import numpy as np
import pytest
import transformers

from spec_jax import InputError
from spec_jax.speech.media import read_audio, stated_seconds
from tests.speech.conftest import log_mel, tones, write_media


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


def test_audio_from_datasets_which_is_no_mapping():
    class AudioDecoder:
        def __getitem__(self, key):
            return {"array": tones(1), "sampling_rate": 16000}[key]

    np.testing.assert_array_equal(read_audio(AudioDecoder()), tones(1))


@pytest.mark.parametrize("name, codec", [("a.wav", "pcm_s16le"), ("index_last.m4a", "aac")])
def test_a_pipe_gives_the_files_samples(tmp_path, name, codec):
    path, pipe = write_media(tmp_path / name, tones(20), 16000, codec), tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    assert stated_seconds(pipe) == 0 and stated_seconds(path) == pytest.approx(20, abs=0.1)
    np.testing.assert_array_equal(read_audio(pipe), read_audio(path))
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        np.testing.assert_array_equal(read_audio(cat.stdout), read_audio(path))


def read_both_ways(channels, layout, folder):
    path = write_media(folder / "a.wav", np.float32(channels), 16000, "pcm_f32le", layout)
    return read_audio(path), read_audio((np.float32(channels), 16000))


def test_an_inverted_channel_does_not_cancel_the_other(tmp_path):
    sound, hiss = tones(4), np.random.default_rng(0).normal(0, 1e-3, (2, 64000))
    from_halfway = np.where(np.arange(64000) < 32000, sound, -sound)
    for right in (sound, -sound, from_halfway):
        for samples in read_both_ways(np.stack([sound, right]) + hiss, "stereo", tmp_path):
            np.testing.assert_allclose(samples, sound, atol=5e-3)


def test_a_voice_in_phase_survives_a_louder_noise_that_is_inverted(tmp_path):
    voice, noise = tones(2) / 10, np.random.default_rng(0).normal(0, 0.1, 32000)
    for samples in read_both_ways([voice + noise, voice - noise], "stereo", tmp_path):
        assert (samples - noise) @ voice / (voice @ voice) == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("layout, channel", [("5.1", 2), ("5.1", 0), ("7.1", 2), ("stereo", 1)])
def test_one_channel_is_as_loud_as_in_ffmpegs_mix(tmp_path, layout, channel):
    channels = np.zeros((av.AudioLayout(layout).nb_channels, 32000), np.float32)
    channels[channel] = tones(2)
    frame = av.AudioFrame.from_ndarray(channels.T.flatten()[None], "flt", layout)
    frame.sample_rate = 16000
    wanted = loudness(av.AudioResampler("s16", "mono").resample(frame)[0].to_ndarray()[0] / 2**15)
    of_file, of_array = map(loudness, read_both_ways(channels, layout, tmp_path))
    assert of_file == pytest.approx(wanted, rel=1e-3) and 0.95 < of_array / wanted < 1.01


@pytest.mark.parametrize("count", [3, 6, 11])
def test_no_channel_of_an_array_is_left_out(count):
    for channels in np.eye(count)[:, :, None] * tones(0.3):
        assert loudness(read_audio((channels, 16000))) > loudness(tones(0.3)) / 50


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
