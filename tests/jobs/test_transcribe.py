"""`spec-jax transcribe` into a folder. A stand-in for the model repeats each file's bytes."""

import dataclasses
import json
import os
import resource
import threading
from pathlib import Path

import pytest

from spec_jax.cli.main import main
from spec_jax.loading.loader import Loader
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.transcript import LostStretch, Passage, Segment, Transcript
from spec_jax.speech.vocabulary import Vocabulary
from tests.speech.conftest import TINY

COMMAND = ["transcribe", f"--target={TINY}", "--output_dir=out"]


class Repeater(SpeechDecoder):
    def __init__(self):
        self.read, self.meanwhile = [], lambda: None

    def draft_summary(self):
        return "There is no draft."

    def transcripts(self, sources, options, sample_rate, batch_size, on_progress, stored):
        for index, source in enumerate(sources):
            stored(index)
            self.read.append(str(source))
            if not os.path.exists(source):
                yield index, Transcript(error=f"{source}: cannot read it")
                continue
            text = Path(source).read_text()
            self.meanwhile()
            on_progress(142.3627 * (index + 1), 142.3627 * len(sources))
            yield index, Transcript(text, lost=[LostStretch(1.0, 2.5, "a gap")] * (text == "gap"))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Repeater()
    monkeypatch.setattr(Loader, "load", lambda _: model)
    return model


def record(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def transcripts():
    return {str(p.relative_to("out")): p.read_text().strip() for p in Path("out").rglob("*.txt")}


def test_links_are_followed_and_a_broken_one_is_named(capsys):
    record("in/a.wav", "one")
    record("elsewhere/b.wav", "two")
    for link, target in [("monday", "../elsewhere"), ("circle", "."), ("c.wav", "absent")]:
        Path("in", link).symlink_to(target)
    os.mkfifo("in/idle.wav")
    assert main([*COMMAND, "in"]) == 2
    assert transcripts() == {"a.txt": "one", "monday/b.txt": "two"}
    log = capsys.readouterr().err
    assert "in/c.wav: cannot read it" in log and "such as idle.wav" in log


def test_the_longest_names_are_written_and_found_again(model):
    stems = ["会議の録音" * 16, "a" * 251, "b" * 251 + "1", "b" * 251 + "2"]
    for number, (stem, suffix) in enumerate(
        zip(stems, [".wav", ".wav", ".au", ".au"], strict=True)
    ):
        record(f"in/{stem}{suffix}", str(number))
    assert main([*COMMAND, "in"]) == main([*COMMAND, "in"]) == 0
    found = transcripts()
    assert [found.pop(f"{stem}.txt") for stem in stems[:2]] == ["0", "1"]
    assert sorted(found.values()) == ["2", "3"] and len(model.read) == 4


@pytest.mark.parametrize("text", ["short", "long " * 1000], ids=["record", "transcript"])
def test_a_full_disk_leaves_the_old_transcript_and_its_record(text, model):
    record("a.wav", "old")
    assert main([*COMMAND, "a.wav"]) == 0
    before = {path: path.read_bytes() for path in Path("out").rglob("*.txt*")}
    record("a.wav", text)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = 100 if text == "short" else 4000
    model.meanwhile = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        with pytest.MonkeyPatch.context() as patch, open(os.devnull, "w") as nowhere:
            patch.setattr("sys.stderr", nowhere)  # pytest's own is a file too.
            status = main([*COMMAND, "a.wav", "--overwrite"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert status == 1 and len(before) == 2
    assert {path: path.read_bytes() for path in Path("out").rglob("*.txt*")} == before
    model.meanwhile = lambda: None
    assert main([*COMMAND, "a.wav", "--overwrite"]) == main([*COMMAND, "a.wav"]) == 0
    assert transcripts() == {"a.txt": text.strip()}


@pytest.mark.parametrize("growths, status, first", [(1, 0, {"a.txt": "a+"}), (2, 2, {})])
def test_a_recording_that_grows_is_done_again(model, growths, status, first):
    def grow():
        if len(model.read) <= growths:
            record("a.wav", "a" + "+" * len(model.read))

    record("a.wav", "a")
    model.meanwhile = grow
    assert (main([*COMMAND, "a.wav"]), transcripts()) == (status, first)
    assert (main([*COMMAND, "a.wav"]), transcripts()) == (0, {"a.txt": "a" + "+" * growths})


def test_a_second_run_into_the_folder_is_refused(model, capsys):
    record("monday/a.wav", "one")
    record("tuesday/a.wav", "two")
    statuses = []

    def second_run():
        model.meanwhile = lambda: None
        statuses.append(main([*COMMAND, "tuesday"]))

    model.meanwhile = second_run
    assert (main([*COMMAND, "monday"]), statuses, transcripts()) == (0, [2], {"a.txt": "one"})
    assert "another run is writing out\n" in capsys.readouterr().err


def test_a_file_that_appears_meanwhile_is_not_replaced(model):
    record("a.wav", "one")
    model.meanwhile = lambda: record("out/a.txt", "mine")
    assert (main([*COMMAND, "a.wav"]), transcripts()) == (2, {"a.txt": "mine"})


def test_a_transcript_of_a_lossy_run_is_not_taken_for_an_exact_one():
    record("a.wav", "one")
    lossy = [*COMMAND, "a.wav", "--draft=lookup", "--lenience=0.5"]
    assert (main(lossy), main(lossy), main([*COMMAND, "a.wav"])) == (0, 0, 2)


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_run_keeps_the_draft_that_auto_stood_for(is_finished, model, monkeypatch, capsys):
    """Under the token rule, a transcript is not carried on with another draft."""

    def stopped(sources, *arguments):
        arguments[-1](0)
        yield 0, Passage(0, 0, "en", [], [], [])
        raise OSError("stopped")

    command = [*COMMAND, "a.wav", "--draft=auto", "--verifier=token"]
    record("a.wav", "one")
    with monkeypatch.context() as patch:
        if not is_finished:
            patch.setattr(model, "transcripts", stopped)
        assert main(command) == (0 if is_finished else 1)
    assert 'draft="auto" is lookup' in capsys.readouterr().err

    monkeypatch.setattr("spec_jax.loading.loader.smaller_sibling", lambda *_: TINY)
    assert (main(command), transcripts()) == (0, {"a.txt": "one"})
    log = capsys.readouterr().err
    assert "lookup, as when the run began" in log
    assert ("already transcribed" if is_finished else "Carrying on with a.wav") in log
    assert main([*command, "--overwrite"]) == 0
    assert f'draft="auto" is {TINY}' in capsys.readouterr().err


def test_a_translation_by_the_checkpoints_default_is_not_taken_for_a_transcript(monkeypatch):
    def saved(_, options):
        return options if options.is_task_given else dataclasses.replace(options, task="translate")

    monkeypatch.setattr(Vocabulary, "with_saved", saved)
    record("a.wav", "one")
    tasks = [[], ["--task=translate"], ["--task=transcribe"]]
    assert [main([*COMMAND, "a.wav", *task]) for task in tasks] == [0, 0, 2]


def test_a_pipe_is_known_by_what_came_through_it(model):
    def through_pipe(text):
        threading.Thread(target=record, args=("talk", text), daemon=True).start()
        return main([*COMMAND, "talk"])

    os.mkfifo("talk")
    assert [through_pipe(text) for text in ("one", "one", "two")] == [0, 0, 2]
    assert (transcripts(), model.read) == ({"talk.txt": "one"}, ["talk"])


def test_one_run_writes_several_formats_and_a_later_one_adds_those_that_are_missing(model):
    record("a.wav", "one")
    assert main([*COMMAND, "a.wav", "--output_format=srt,text"]) == 0
    record("out/a.srt", "Corrected by hand.")
    assert main([*COMMAND, "a.wav", "--output_format=all"]) == main([*COMMAND, "a.wav"]) == 0
    assert sorted(os.listdir("out")) == [".spec_jax", "a.json", "a.srt", "a.txt", "a.vtt"]
    assert Path("out/a.srt").read_text() == "Corrected by hand." and len(model.read) == 2
    assert main([*COMMAND, "a.wav", "--output_format=vtt", "--max_line_width=30"]) == 2


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--output_format=srt,ass", "text|json|srt|vtt"),
        ("--output_format=srt,vtt", "give --output_dir"),
        ("--output_format=srt --max_line_count=0", "max_line_count must be"),
        ("--max_line_width=30", "is for subtitles"),
        ("--output_dir=store://out", "a folder on this machine"),
        ("--word_timestamps", "no place for word times"),
    ],
)
def test_mistakes(flags, cause, capsys):
    assert main([*COMMAND[:2], "a.wav", *flags.split()]) == 2 and cause in capsys.readouterr().err


def test_text_is_printed_as_it_comes_and_in_the_recordings_order(model, capsys):
    def passage(text):
        return Passage(0, 0, "en", [], [], [Segment(0, 1, text, [], 0, 0, 0, 0, None)])

    def transcripts(*_):
        yield from [(1, passage(" Other")), (0, passage(" One ")), (1, Transcript())]
        printed.append(capsys.readouterr().out)
        yield from [(0, passage(" two ")), (0, Transcript())]

    printed, model.transcripts = [], transcripts
    assert main([*COMMAND[:2], "a.wav", "b.wav"]) == 0
    assert [*printed, capsys.readouterr().out] == ["One", "  two\nOther\n"]


def test_the_record_names_what_was_lost_and_progress_is_in_minutes(capsys):
    record("a.wav", "gap")
    assert main([*COMMAND, "a.wav", "--output_format=srt"]) == 0
    stored = json.loads(Path("out/.spec_jax/a.srt.json").read_text())
    assert stored["lost"] == [{"start": 1.0, "end": 2.5, "reason": "a gap"}]
    assert "100% 2.4/2.4 min of sound [" in capsys.readouterr().err
