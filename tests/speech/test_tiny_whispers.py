"""Random models with Whisper's vocabulary, and windows of two seconds."""

import copy
import functools
import json
import zlib

import numpy as np
import openai
import pytest
import torch
import transformers
from openai.types.audio import TranscriptionVerbose, TranslationVerbose

import spec_jax
from spec_jax import InputError, Session
from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.cli.main import main
from spec_jax.jobs.identity import settings_of
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.serve.audio import AudioForm
from spec_jax.serve.options import ServeOptions
from spec_jax.serve.server import Server
from spec_jax.speech import transcription
from spec_jax.speech.options import SpeechOptions
from spec_jax.speech.vocabulary import Vocabulary
from tests.conftest import T5_SMALL
from tests.speech.conftest import PLAIN, TINY, log_mel, tones, write_media

SIZES = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "max_source_positions": 100, "max_target_positions": 32,
}  # fmt: skip
SOUND = tones(5.3)
ALL_VOICED = {"vad_filter": True, "vad_parameters": {"threshold": 0}}


def random_model(**sizes):
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig.from_pretrained(TINY, **SIZES | sizes)
    )
    for tensor in model.parameters():
        tensor.data += 0.3 * torch.randn_like(tensor)
    model.generation_config = transformers.GenerationConfig.from_pretrained(TINY, max_length=32)
    model.generation_config.suppress_tokens += range(50364 + 101, 51865)  # Past the window's end.
    return model.eval()


def save(model, folder):
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TINY).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model(), tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def loaded(folder):
    return spec_jax.load(folder, draft=folder, gamma=3)


def expected(samples, **options):
    features = torch.tensor(log_mel(samples, 80, 200).T[None])
    wanted = {"return_timestamps": True, "task": "transcribe"} | options
    return random_model().generate(features, **wanted)[0].tolist()


@pytest.mark.parametrize("beams", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_long_recordings_tokens_are_transformers(loaded, beams):
    options = PLAIN | {"condition_on_previous_text": True, "num_beams": beams}
    found = loaded.transcribe(SOUND, sample_rate=16000, **options)
    assert found.tokens == expected(SOUND, condition_on_prev_tokens=True, num_beams=beams)
    assert len({each.window_start for each in found.segments}) > 2 and found.stats.accepted


def test_a_draft_with_the_targets_encoder_has_none_of_its_own(loaded):
    draft = loaded.engine.parts.drafter.guesser.model
    assert draft.params.keys() == {"decoder", "token_embedder"}


@pytest.mark.slow
def test_a_batch_gives_each_recording_its_own_samples_and_a_bad_one_its_error(loaded):
    sources = [(SOUND, 16000), b"no audio", (tones(1.5)[::-1], 16000), (-SOUND[9000:], 16000)]
    together = loaded.transcribe(sources, temperature=0.7, batch_size=2, **ALL_VOICED)
    assert "audio[1]: the file is damaged" in together[1].error
    for number in (0, 2, 3):
        alone = loaded.without_draft().transcribe(sources[number], temperature=0.7, **ALL_VOICED)
        assert alone.tokens == together[number].tokens != []


def test_progress_is_in_seconds_of_sound(loaded, tmp_path):
    path, told = write_media(tmp_path / "a.flac", SOUND, 16000, "flac"), []
    sources, options = [(tones(1), 16000), b"no audio", path], SpeechOptions(**PLAIN)
    list(loaded.transcripts(sources, options, None, 1, lambda *seconds: told.append(seconds)))
    done, totals = zip(*told, strict=True)
    assert list(done) == sorted(done) and done[0] == 0 and len(set(done)) > 3
    assert [done[-1], *totals] == pytest.approx([6.3] * (len(told) + 1))


def test_segments_have_the_players_times_and_none_spans_a_gap(loaded, tmp_path):
    def retime(time):
        return time + (8 if time < 3 else 600)

    path = write_media(tmp_path / "a.mkv", SOUND, 16000, "pcm_f32le", video=1, retime=retime)
    found = loaded.transcribe(path, **PLAIN)
    before = [each for each in found.segments if each.start < 603]
    assert before and all(8 <= each.start <= each.end <= 11 for each in before)
    after = found.segments[len(before) :]
    assert (before[0].window_start, after[0].window_start) == (8, 603)
    assert after[0].start == pytest.approx(603 + 0.02 * (after[0].tokens[0] - 50364))
    assert found.duration == pytest.approx(605.3)
    lost = json.loads(found.written_as("json"))["lost"]
    assert lost == [{"start": 11, "end": 603, "reason": "missing from the file"}]


FRENCH, TRANSLATE = 50265, 50358


@pytest.mark.parametrize(
    "saved, given",
    [
        ({"language": "French", "task": "translate"}, {}),
        ({"language": "<|fr|>", "task": "translate"}, {"task": "transcribe"}),
        ({"language": "fr", "task": "translate"}, {"language": "de"}),
        ({"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE], [3, 50363]]}, {}),
        ({"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE]], "language": "de"}, {}),
    ],
    ids=str,
)
def test_a_checkpoints_language_and_task_are_used_as_in_transformers(loaded, saved, given):
    model, decoder, sound = random_model(), copy.copy(loaded), tones(2)
    for name, value in saved.items():
        setattr(model.generation_config, name, value)
    decoder.vocabulary = Vocabulary(loaded.encoder, Presets(loaded.presets.generation | saved))
    features = torch.tensor(log_mel(sound, 80, 200).T[None])
    output = model.generate(features, return_timestamps=True, return_segments=True, **given)
    _, language, task = output["segments"][0][0]["result"][:3].tolist()
    options = decoder.resolve(SpeechOptions(**given))
    code = decoder.transcribe((sound, 16000), **PLAIN | given).language
    assert decoder.vocabulary.instruction(code, options) == [language, task]


def test_a_saved_language_can_be_overruled_and_a_wrong_one_is_named(loaded):
    french, wrong = (Vocabulary(loaded.encoder, Presets({"language": x})) for x in ("fr", "xx"))
    assert french.language_of(french.with_saved(SpeechOptions(language="auto"))) is None
    with pytest.raises(InputError, match=r"generation_config\.json: language is unknown"):
        wrong.check(SpeechOptions())


def test_the_default_language_and_task_are_stored_as_they_were_released():
    stored = json.loads(json.dumps(settings_of(transcribe=SpeechOptions())))
    assert stored["spec_jax.transcribe.task"] == "transcribe"
    assert stored["spec_jax.transcribe.language"] is None


def test_a_turbo_model_warns_that_it_cannot_translate(loaded, tmp_path, caplog):
    turbo = spec_jax.load(save(random_model(encoder_layers=4, decoder_layers=1), tmp_path))
    for decoder, task in [(loaded, "translate"), (turbo, "transcribe"), (turbo, "translate")]:
        assert "not trained to translate" not in caplog.text
        decoder.transcribe((np.zeros(0), 16000), task=task)
    assert "not trained to translate" in caplog.text


def test_the_server_uses_the_end_of_a_long_prompt_and_gives_what_was_lost(loaded, tmp_path):
    wav = write_media(tmp_path / "a.wav", SOUND, 16000, "pcm_s16le").read_bytes()
    form = AudioForm(
        file=wav[:-32000], prompt="a " * 99 + "b " * 15, language="en", vad_filter=False
    )
    prompt = next(form.transcription(loaded, "transcribe").begin()).prompt.ids
    assert loaded.vocabulary.text(prompt) == " b" * 15
    form.response_format = "verbose_json"
    reply = form.response(loaded.transcribe(form.file, **PLAIN), "transcribe")
    assert json.loads(reply.body)["lost"] == [
        {"start": 4.3, "end": 5.3, "reason": "file is cut short"}
    ]


def test_a_window_that_loops_is_tried_again_with_a_seed(loaded):
    sound, options = (tones(1), 16000), {"logprob_threshold": None, "no_speech_threshold": None}
    options["vad_filter"] = False
    looping = loaded.transcribe(sound, **PLAIN).text.encode()
    options["compression_ratio_threshold"] = 0.9 * len(looping) / len(zlib.compress(looping))
    first, again, other = (loaded.transcribe(sound, seed=seed, **options) for seed in (1, 1, 2))
    assert first.segments[0].temperature > 0 and first.tokens == again.tokens != other.tokens


@pytest.mark.slow
def test_a_draft_with_fewer_ids_and_other_features(folder, tmp_path):
    """large-v3 has one more language than tiny, and 128 bins in place of 80."""
    model, state = random_model(), random_model().state_dict()
    rows, config = state["proj_out.weight"], model.config
    state["proj_out.weight"] = torch.cat([rows[:50358], 0 * rows[:1], rows[50358:]])
    state["model.decoder.embed_tokens.weight"] = state["proj_out.weight"]
    state["model.encoder.conv1.weight"] = torch.randn(16, 128, 3) * 0.2
    config.vocab_size, config.num_mel_bins = 51866, 128
    larger = transformers.WhisperForConditionalGeneration(config)
    larger.load_state_dict(state)
    larger.generation_config = transformers.GenerationConfig(eos_token_id=50257)
    save(larger, tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    for token in saved["added_tokens"]:
        token["id"] += token["id"] >= 50358
    saved["added_tokens"].insert(
        101, saved["added_tokens"][1] | {"id": 50358, "content": "<|yue|>"}
    )
    saved["post_processor"] = None
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    decoder = spec_jax.load(tmp_path, draft=folder, gamma=3, draft_dtype="float32")
    table = decoder.engine.parts.drafter.guesser.model.params["token_embedder"]["embedding"]
    np.testing.assert_array_equal(table.take(np.array([50357, 50359])), rows[50357:50359])
    found, plain = (
        d.transcribe((tones(2), 16000), language="yue", **PLAIN)
        for d in (decoder, decoder.without_draft())
    )
    assert found.tokens == plain.tokens and found.stats.accepted


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"draft": "self"}, marks=pytest.mark.slow),
        pytest.param({"draft": "layers:1", "kernel": False}, marks=pytest.mark.slow),
        pytest.param({"draft": "lookup", "memory_limit": "4MB"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_other_drafts_and_backends(folder, loaded, options):
    found, usual = (
        each.transcribe((SOUND, 16000), language="en", word_timestamps=True, **PLAIN)
        for each in (spec_jax.load(folder, **options), loaded)
    )
    ours, theirs = ([x.end for s in each.segments for x in s.words] for each in (found, usual))
    assert np.mean(np.equal(ours, theirs)) > 0.9  # Another backend rounds differently.
    assert found.tokens == expected(SOUND, language="en")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"language": "klingon"}, "unknown.*de el en"),
        ({"timestamps": "word"}, "give word_timestamps=True"),
        ({"hotwords": ["a", "b"]}, "hotwords must be a string"),
        ({"hotwords": "<|en|>"}, "hotwords has one of Whisper's special"),
        ({"hotwords": "a " * 8, "initial_prompt": "a " * 8}, "with initial_prompt has 16"),
        ({"batched": True, "vad_filter": False}, "batched needs the voice detector"),
        ({"vad_parameters": {"threshold": 2}}, "vad_parameters: threshold must be"),
        ({"vad_parameters": {"onset": 1}}, "unknown option 'onset'"),
        ({"diarize": True}, "speaker labels"),
        ({"timestamps": False}, "over 2 seconds"),
        ({"initial_prompt": "word " * 16}, "limit is 15"),
        ({"temperature": []}, "temperature"),
        ({"temperature": 0.5, "num_beams": 2}, "for temperature 0"),
        ({"task": "align"}, "task must be"),
    ],
    ids=str,
)
def test_mistakes(loaded, options, cause):
    with pytest.raises(InputError, match=cause):
        loaded.transcribe((SOUND, 16000), **options)


def test_text_and_audio_models_are_not_mixed_up(loaded, decoder, folder):
    with pytest.raises(InputError, match="use transcribe"):
        loaded.generate("Hello")
    assert not hasattr(loaded, "score") and not hasattr(loaded, "anything")
    with pytest.raises(InputError, match="takes text"):
        decoder.transcribe((SOUND, 16000))
    with pytest.raises(InputError, match="vocabulary"):
        spec_jax.load(folder, draft=T5_SMALL)


def test_hotwords_come_before_every_windows_earlier_text(loaded, monkeypatch):
    prompts, submit = [], Session.submit
    monkeypatch.setattr(Session, "submit", lambda s, r: prompts.append(r.ids) or submit(s, r))
    options = PLAIN | {"condition_on_previous_text": True, "language": "en"}
    loaded.transcribe((SOUND, 16000), hotwords="Flax Optax", initial_prompt="Hello", **options)
    texts = [loaded.vocabulary.text(ids) for ids in prompts]
    assert texts[0] == " Flax Optax Hello" and "Hello" not in texts[-1] and len(set(texts)) > 2
    assert all(text.startswith(" Flax Optax") for text in texts)
    assert max(map(len, prompts)) == 1 + loaded.vocabulary.most_earlier + 3


def test_a_segment_is_yielded_before_the_next_window_is_encoded(loaded, monkeypatch):
    wanted, windows = loaded.transcribe((SOUND, 16000), **PLAIN), []
    monkeypatch.setattr(
        transcription, "EncodedAudio", lambda *given: windows.append(1) or EncodedAudio(*given)
    )
    segments = loaded.segments((SOUND, 16000), **PLAIN)
    assert (next(segments), len(windows)) == (wanted.segments[0], 1)
    assert list(segments) == wanted.segments[1:]
    with pytest.raises(InputError, match="damaged"):
        next(loaded.segments(b"no audio"))


def test_one_recording_fills_a_batch_and_its_size_changes_nothing(loaded, monkeypatch):
    sizes, step = [], Session.step
    monkeypatch.setattr(Session, "step", lambda self: sizes.append(len(self)) or step(self))
    options = PLAIN | ALL_VOICED | {"batched": True, "word_timestamps": True}
    together, alone = (
        loaded.transcribe((tones(9), 16000), batch_size=n, **options) for n in (2, 1)
    )
    assert together.segments == alone.segments and max(sizes) == 2
    words = [word for segment in together.segments for word in segment.words]
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times) and 7 < times[-1] <= 9
    assert "".join(word.word for word in words).strip() == together.text


def test_a_long_recording_needs_no_more_memory_than_a_short_one(loaded, peak_memory):
    def peak(minutes):
        samples = np.zeros(minutes * 60 * 16000, np.float32)
        return peak_memory(loaded.transcribe, (samples, 16000))[1]

    peak(0)
    # `transcribe` keeps one copy of the samples. Ten minutes' features would take 19 MB.
    assert peak(12) - peak(2) < 10 * 60 * 16000 * 4 + 2e6


@pytest.mark.parametrize(
    "batched", ["--nobatched", pytest.param("--batched", marks=pytest.mark.exhaustive)]
)
def test_a_stopped_recording_carries_on_to_the_same_files(
    folder, tmp_path, monkeypatch, capsys, batched
):
    monkeypatch.chdir(tmp_path)
    write_media(tmp_path / "a.wav", tones(9), 16000, "pcm_s16le")
    command = ["transcribe", f"--target={folder}", "a.wav", "--temperature=0.7", batched]
    command += ['--vad_parameters={"threshold": 0}', "--batch_size=1", "--word_timestamps"]
    windows, limit = [], None

    def encode(*given):
        if len(windows) == limit:
            raise InputError("stopped")
        windows.append(1)
        return EncodedAudio(*given)

    def run(name, *more):
        windows.clear()
        return main([*command, "--output_format=all", f"--output_dir={name}", *more]), len(windows)

    def files(name):
        return {path.name: path.read_text() for path in (tmp_path / name).rglob("a.*")}

    monkeypatch.setattr(transcription, "EncodedAudio", encode)
    _, count = run("whole")
    limit = count - 1
    assert run("stopped") == run("changed") == (2, limit) and not list(tmp_path.glob("stopped/a*"))
    limit = None
    status, again = run("stopped")
    assert status == 0 and again <= 2 < count and len(files("whole")) == 8
    assert files("stopped") == files("whole")
    assert run("changed", "--seed=1")[1] > 2 and "Starting a.wav again" in capsys.readouterr().err
    assert main([*command, "--output_format=vtt"]) == 0
    assert capsys.readouterr().out == files("whole")["a.vtt"]


def test_the_command_goes_on_past_a_bad_file_and_resumes_a_folder(folder, tmp_path, capsys):
    (tmp_path / "in/more").mkdir(parents=True)
    write_media(tmp_path / "in/a.wav", SOUND, 16000, "pcm_s16le")
    (tmp_path / "in/more/b.flac").write_bytes(b"")
    command = ["transcribe", f"--target={folder}", str(tmp_path / "in"), "--temperature=0"]
    command += [
        f"--output_dir={tmp_path}/out",
        "--output_format=srt",
        "--batch_size=1",
        "--novad_filter",
    ]
    assert main(command) == 2 and "b.flac: the file is empty" in capsys.readouterr().err
    first = tmp_path / "out/a.srt"
    assert first.read_text().startswith("1\n00:00:0")
    first.write_text("Corrected by hand.")
    write_media(tmp_path / "in/more/b.flac", tones(1), 16000, "flac")
    assert main(command) == 0 and "1 of 2 recordings are already" in capsys.readouterr().err
    assert first.read_text() == "Corrected by hand." and (tmp_path / "out/more/b.srt").exists()
    assert main([*command, "--language=de"]) == 2 and "--overwrite" in capsys.readouterr().err


@pytest.mark.slow
def test_the_server_with_the_official_client(loaded, tmp_path, compilations):
    path = write_media(tmp_path / "a.flac", SOUND, 16000, "flac")
    wanted = loaded.transcribe(path, word_timestamps=True, vad_filter=False, hotwords="Flax")
    options = ServeOptions(port=0, batch_size=1, num_beams="")
    with Server(lambda: loaded, options, "w").in_background() as server:
        api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        extras = {"vad_filter": False, "hotwords": "Flax", "max_line_width": 20}
        ask = functools.partial(api.audio.transcriptions.create, extra_body=extras)
        compilations.clear()
        assert ask(model="w", file=path).text == wanted.text
        subtitles = wanted.written_as("vtt", max_line_width=20)
        assert ask(model="w", file=path, response_format="vtt") == subtitles
        *deltas, done = ask(model="w", file=path, stream=True)
        assert {each.type for each in deltas} == {"transcript.text.delta"} and len(deltas) > 2
        assert "".join(each.delta for each in deltas) == done.text == wanted.text
        verbose = {"model": "w", "file": path, "response_format": "verbose_json"}
        words = ask(**verbose, timestamp_granularities=["word", "segment"]).words
        assert [(each.start, each.end, each.word, each.probability) for each in words] == [
            (x.start, x.end, x.word.strip(), x.probability)
            for s in wanted.segments
            for x in s.words
        ]
        reply = ask(**verbose, timestamp_granularities=["segment"]).to_dict()
        assert len(TranscriptionVerbose.model_validate(reply).segments) == len(wanted.segments)
        reply = api.audio.translations.create(**verbose, prompt="Hi").to_dict()
        assert TranslationVerbose.model_validate(reply).language == "english"
        assert not compilations
        for fields, param in [
            ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
            ({"response_format": "diarized_json"}, "response_format"),
            ({"language": "xx"}, "language"),
            ({"file": ("a.wav", b"ffconcat version 1.0\nfile " + bytes(path))}, "file"),
            ({"extra_body": extras | {"num_beams": 3}, "stream": True}, "num_beams"),
            ({"stream": True, "response_format": "srt"}, "stream"),
            ({"extra_body": {"max_line_count": 0}}, "max_line_count"),
        ]:
            with pytest.raises(openai.BadRequestError) as caught:
                ask(**{"model": "w", "file": path} | fields)
            assert caught.value.param == param
        with pytest.raises(openai.BadRequestError, match="takes audio"):
            api.completions.create(model="w", prompt="Hello")
