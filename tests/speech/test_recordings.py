"""The player's times, and what is kept and reported of a file that is damaged."""

import io

import av
import numpy as np
import pytest

from spec_jax import InputError, LostStretch
from spec_jax.speech.media import read_recording
from spec_jax.speech.recording import Recording, Run, place_runs
from tests.speech.conftest import tones, write_media

SECONDS = 12
FILES = {
    "a.wav": ("pcm_s16le", {}),
    "rf64.wav": ("pcm_s16le", {"rf64": "always"}),
    "a.w64": ("pcm_s16le", {}),
    "a.aiff": ("pcm_s16be", {}),
    "a.au": ("pcm_s16be", {}),
    "a.caf": ("pcm_s16le", {}),
    "a.flac": ("flac", {}),
    "a.mp3": ("mp3", {}),
    "headerless.mp3": ("mp3", {"write_xing": "0"}),
    "a.aac": ("aac", {}),
    "a.opus": ("libopus", {}),
    "a.webm": ("libopus", {}),
    "live.webm": ("libopus", {"live": "1"}),
    "a.wma": ("wmav2", {}),
    "a.ts": ("aac", {}),
    "fragments.mp4": ("aac", {"movflags": "empty_moov", "frag_duration": "1000000"}),
    # In these the picture goes on after the sound.
    "a.mp4": ("aac", {"video": 14, "movflags": "faststart"}),
    "a.mkv": ("aac", {"video": 14}),
    "a.flv": ("aac", {"video": 14}),
    "a.avi": ("mp3", {"video": 14}),
    "a.mpg": ("mp2", {"video": 14}),
}
COMPRESSED = [name for name, (codec, _) in FILES.items() if not codec.startswith("pcm")]
UNSTATED = ["headerless.mp3", "a.aac", "a.opus", "live.webm", "a.ts", "fragments.mp4", "a.mpg"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, sound = tmp_path_factory.mktemp("media"), tones(SECONDS)
    sound += np.random.default_rng(0).normal(0, 0.02, len(sound))  # For an even bit rate.
    return {
        name: write_media(folder / name, sound, 16000, codec, **options).read_bytes()
        for name, (codec, options) in FILES.items()
    }


def packets_of(content):
    """The time, position and size of each packet of sound."""
    with av.open(io.BytesIO(content)) as container:
        packets = (each for each in container.demux(audio=0) if each.size)
        return [(float(each.pts * each.time_base), each.pos, each.size) for each in packets]


@pytest.mark.parametrize("name", FILES)
def test_a_whole_file_starts_at_once_and_loses_nothing(files, name, caplog):
    found = read_recording(files[name])
    assert not found.lost and not caplog.text
    assert found.time_at(0) < 0.1 and found.duration == pytest.approx(SECONDS, abs=0.2)


@pytest.mark.parametrize("name", FILES)
def test_half_a_file_is_kept_and_the_rest_is_reported(files, name, tmp_path, caplog):
    (path := tmp_path / name).write_bytes(files[name][: len(files[name]) // 2 + 77])
    found, whole = read_recording(path), read_recording(files[name])
    (lost,) = found.lost
    assert 4.9 < found.duration < 7.5 and lost.start == pytest.approx(found.duration, abs=0.01)
    assert lost.end > lost.start if name in UNSTATED else 11.5 < lost.end < 14.2
    np.testing.assert_array_equal(found.samples[:72000], whole.samples[:72000])
    (warning,) = caplog.messages
    assert warning.startswith(f"{path}: sound was lost from {lost.start:.2f} s to {lost.end:.2f} s")


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_download_whose_second_half_is_still_zeros(files, name):
    half = len(files[name]) // 2
    found = read_recording(files[name][:half] + bytes(len(files[name]) - half))
    assert 4.9 < found.lost[0].start < 7.5 and found.lost[-1].end > found.duration


@pytest.mark.parametrize("filling", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "noise"])
@pytest.mark.parametrize("name", [name for name in COMPRESSED if name != "fragments.mp4"])
def test_the_sound_after_a_hole_keeps_its_times(files, name, filling):
    content, fifth = files[name], len(files[name]) // 5
    found = read_recording(content[: 2 * fifth] + filling(fifth) + content[3 * fifth :])
    assert 3.5 < found.lost[0].start < 5.7 and 6.5 < found.lost[-1].end < 10.5
    assert found.duration == pytest.approx(SECONDS, abs=0.3)
    missing = sum(each.end - each.start for each in found.lost)
    assert len(found.samples) / 16000 + missing == pytest.approx(SECONDS, abs=0.4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mp3", "a.aac"])
@pytest.mark.parametrize("number", [0, 90, -1])
def test_one_bad_packet_costs_only_itself(files, name, number):
    content, packets = bytearray(files[name]), packets_of(files[name])
    time, position, size = packets[number or 3]
    content[position : position + size] = b"\x55" * size
    found = read_recording(bytes(content))
    (lost,) = found.lost
    assert lost.start == pytest.approx(time, abs=0.15) and 0 < lost.end - lost.start < 0.15
    assert len(found.samples) / 16000 > SECONDS - 0.15


@pytest.mark.parametrize("name", ["a.mp3", "a.aac", "a.ts"])
def test_a_capture_that_starts_mid_frame(files, name):
    found = read_recording(files[name][len(files[name]) // 2 + 7 :])
    assert [each.start for each in found.lost] == [0] and 5.5 < found.duration < 6.5


def test_samples_that_are_no_numbers_are_a_loss(tmp_path):
    sound = tones(3)
    sound[20_000] = np.nan
    found = read_recording(write_media(tmp_path / "a.wav", sound, 16000, "pcm_f32le"))
    (lost,) = found.lost
    assert 1.1 < lost.start <= 1.25 < lost.end < 1.4 and found.duration == pytest.approx(
        3, abs=0.01
    )


def test_a_file_with_nothing_to_play_is_refused(files, tmp_path):
    index_last = write_media(tmp_path / "a.m4a", tones(3), 16000, "aac").read_bytes()
    with pytest.raises(InputError, match="without its index"):
        read_recording(index_last[: len(index_last) // 2])
    with pytest.raises(InputError, match="damaged"):
        read_recording(files["a.flac"][: packets_of(files["a.flac"])[0][1] + 9])


def test_joined_tagged_padded_and_streamed_files_are_whole(files, tmp_path):
    mp3, aac, opus, wav = (files[name] for name in ("a.mp3", "a.aac", "a.opus", "a.wav"))
    picture = b"ID3\4\0\0\0\4\0\0" + np.random.default_rng(0).bytes(2**16)
    flac = write_media(tmp_path / "a.oga", tones(SECONDS, 44100), 44100, "flac", "stereo")
    faster = write_media(tmp_path / "a.mp3", tones(SECONDS, 44100), 44100, "mp3", "stereo")
    data, short_tag = wav.index(b"data") + 4, b"TAG" + bytes(125)
    for number, (content, copies) in enumerate([
        (mp3 + short_tag + faster.read_bytes(), 2),
        (picture + files["headerless.mp3"] + picture + files["headerless.mp3"], 2),
        (aac + picture + aac + short_tag, 2),
        (files["a.ts"] * 3, 3),
        (opus + flac.read_bytes() + opus, 3),
        (mp3 + bytes(1000), 1),
        (opus + short_tag, 1),
        (files["a.flac"] + short_tag, 1),
        (b"RIFF" + b"\xff" * 4 + wav[8:data] + b"\xff" * 4 + wav[data + 4 :], 1),
        (b"RIFF" + bytes(4) + wav[8:data] + bytes(4) + wav[data + 4 :], 1),
    ]):  # fmt: skip
        found = read_recording(content)
        assert not found.lost, number
        assert found.duration == pytest.approx(copies * SECONDS, abs=0.4), number


def test_a_chained_ogg_goes_on_after_a_link_that_is_cut_short(files):
    opus = files["a.opus"]
    found = read_recording(opus + opus[:50] + opus[: len(opus) // 2] + opus)
    assert [round(each.start) for each in found.lost] == [12, round(found.duration - 12)]
    assert 28.9 < found.duration < 30.1


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv", "a.mpg"])
def test_sound_that_starts_after_the_picture(tmp_path, name):
    path = tmp_path / name
    codec = "mp2" if name == "a.mpg" else "aac"
    write_media(path, tones(3), 16000, codec, video=12, retime=lambda time: time + 8)
    found = read_recording(path)
    assert [found.time_at(0), found.duration] == pytest.approx([8, 11], abs=0.15) and not found.lost


@pytest.mark.parametrize("clock", [5000, 2**33 / 90_000 - 2], ids=["late", "wrapping"])
def test_a_broadcasts_clock_is_counted_from_its_start(tmp_path, clock):
    path = write_media(tmp_path / "a.ts", tones(4), 16000, "aac", retime=lambda time: time + clock)
    found = read_recording(path)
    assert [found.time_at(0), found.duration] == pytest.approx([0, 4], abs=0.15) and not found.lost


@pytest.mark.parametrize("name, codec", [("a.webm", "libopus"), ("a.m4a", "aac"), ("a.ts", "aac")])
def test_a_gap_in_the_packets(tmp_path, name, codec):
    path = tmp_path / name
    write_media(path, tones(9), 16000, codec, retime=lambda time: None if 2 < time < 7 else time)
    found = read_recording(path)
    (lost,) = found.lost
    assert [lost.start, lost.end, found.duration] == pytest.approx([2, 7, 9], abs=0.3)
    assert found.time_at(3) == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize("jump, duration", [(3000, 3004), (10**9, 4)])
def test_a_jump_in_the_timestamps_takes_no_memory(tmp_path, peak_memory, jump, duration):
    path = tmp_path / "a.mkv"
    write_media(path, tones(4), 16000, "pcm_s16le", retime=lambda time: time + jump * (time > 2))
    found, peak = peak_memory(read_recording, path)
    assert found.duration == pytest.approx(duration, abs=0.01) and peak < 5e6
    if duration > 60:
        with pytest.raises(InputError, match="limit of 60 seconds"):
            read_recording(path, longest=60)


@pytest.mark.parametrize(
    "timestamps, starts, lost",
    [
        ([50, 60.2, 70.4], [0, 10.2, 20.4], []),
        ([50, 58, 68], [0, 8, 18], []),
        ([50, 7, 20], [0, 10, 23], [LostStretch(20, 23, "missing from the file")]),
        ([50, 900, 70], [0, 10, 20], []),
        ([50, 0, 70], [0, 10, 20], []),
    ],
    ids=["drift", "overlap", "reset", "stray ahead", "stray behind"],
)
def test_runs_of_ten_seconds_on_the_players_clock(timestamps, starts, lost):
    anchors, found = place_runs([Run(each, False, 10) for each in timestamps], 50, 0, 0.25)
    recording = Recording(np.zeros(30 * 16000), anchors)
    assert [recording.time_at(middle) - 5 for middle in (5, 15, 25)] == pytest.approx(starts)
    times = [recording.time_at(tenth / 10) for tenth in range(300)]
    assert times == sorted(times) and found == lost
