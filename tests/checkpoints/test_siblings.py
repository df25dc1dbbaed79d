"""`draft="auto"`."""

import json
import logging
from types import SimpleNamespace

import pytest
import tokenizers

import spec_jax
from spec_jax.checkpoints.formats import locate
from spec_jax.checkpoints.repository import Commits
from spec_jax.loading import siblings
from spec_jax.loading.drafts import open_draft
from spec_jax.loading.loader import Loader, prepare
from spec_jax.loading.options import LoadOptions
from spec_jax.text.tokenizer import JsonTokenizer
from tests.checkpoints.test_hub import FIRST, hub, model_files  # noqa: F401


def t5(width, layers, kind="gated-gelu", **more):
    sizes = {"d_model": width, "num_layers": layers, "feed_forward_proj": kind}
    return {"model_type": "t5", "decoder_start_token_id": 0} | sizes | more


def whisper(width, layers, vocab_size):
    heads = {f"{stack}_attention_heads": width // 64 for stack in ("encoder", "decoder")}
    sizes = {"d_model": width, "decoder_layers": layers, "vocab_size": vocab_size}
    return {"model_type": "whisper"} | sizes | heads


def causal(kind, width, layers, vocab_size):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocab_size}
    return {"model_type": kind, "num_attention_heads": 4, "num_key_value_heads": 4} | sizes


@pytest.mark.parametrize(
    "folder, config, end, sibling",
    [
        ("mine", t5(1024, 24, "relu"), "", "google-t5/t5-small"),
        ("mine", t5(512, 6, "relu"), "", None),
        ("mine", t5(768, 12, vocab_size=32100), "", "google/flan-t5-small"),
        ("mine", t5(768, 12, _name_or_path="google/t5-v1_1-base"), "", "google/t5-v1_1-small"),
        ("t5-v1_1-xl/checkpoint-9", t5(2048, 24), "", "google/t5-v1_1-small"),
        ("t5-xl-lm-adapt", t5(2048, 24), "", None),
        ("mine", t5(768, 12, model_type="mt5", vocab_size=250112), "", "google/mt5-small"),
        ("mine", whisper(768, 12, 51864), "", "openai/whisper-tiny.en"),
        ("mine", whisper(1280, 32, 51866), "", "openai/whisper-tiny"),
        ("mine", whisper(1280, 4, 51866), "", "openai/whisper-tiny"),
        ("mine", whisper(384, 4, 51865), "", None),
        ("mine", causal("llama", 2048, 24, 49152), "", "HuggingFaceTB/SmolLM2-135M"),
        (
            "mine",
            causal("llama", 960, 32, 49152),
            "<|im_end|>",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
        (
            "mine",
            causal("llama", 4096, 32, 128256),
            "<|eot_id|>",
            "meta-llama/Llama-3.2-1B-Instruct",
        ),
        ("mine", causal("llama", 4096, 32, 32000), "", None),
        ("Qwen2.5-Coder-7B", causal("qwen2", 3584, 28, 152064), "", "Qwen/Qwen2.5-Coder-0.5B"),
        ("mine", causal("qwen3", 4096, 36, 151936), "<|im_end|>", "Qwen/Qwen3-0.6B"),
    ],
)
def test_a_sibling_is_told_by_shape_and_then_by_name(folder, config, end, sibling, tmp_path):
    (folder := tmp_path / "models" / folder).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    saved = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).to_str()
    tokenizer = JsonTokenizer("tokenizer", saved, {"eos_token": end})
    assert siblings.smaller_sibling(locate(folder), tokenizer) == sibling


@pytest.mark.parametrize(
    "target, draft",
    [
        ("google/flan-t5-base", "google/flan-t5-small"),
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("openai/whisper-base", "openai/whisper-tiny"),
        ("google-t5/t5-small", "lookup"),
    ],
)
def test_real_models(target, draft, caplog):
    with caplog.at_level(logging.INFO, "spec_jax"):
        assert prepare(target, "auto").options.draft == draft
    (line,) = [each for each in caplog.messages if "auto" in each]
    assert draft in line


@pytest.fixture
def target(hub, tmp_path, monkeypatch):  # noqa: F811
    """A local model whose sibling is the mock hub's."""
    (folder := tmp_path / "target").mkdir()
    for name, content in model_files().items():
        (folder / name).write_bytes(content)
    line = siblings.Line("gpt2", [2], [(2, 1)], {"": "o/model"}, gated=False)
    monkeypatch.setattr(siblings, "LINES", [line])
    return SimpleNamespace(folder=folder, hub=hub)


def test_only_auto_fetches_what_was_not_named(target):
    assert prepare(target.folder).draft is None and not target.hub.requests
    assert prepare(target.folder, "lookup+auto").options.draft == "lookup+o/model"
    with pytest.raises(spec_jax.InputError, match="name the draft"):
        prepare(target.folder, "auto", draft_revision="v2")


@pytest.mark.parametrize("reason", ["503", "vocabulary"])
def test_a_sibling_that_will_not_do_gives_way_to_lookup(target, reason, caplog):
    other = tokenizers.Tokenizer(tokenizers.models.BPE({"b": 0, "a": 1}, []))
    target.hub.commits[FIRST]["tokenizer.json"] = other.to_str().encode()
    target.hub.mode = 503 if reason == "503" else "works"
    loader = prepare(target.folder, "auto")
    assert loader.draft.guesses.lookup and loader.draft.checkpoint is None
    (line,) = caplog.messages
    assert reason in line and "o/model" in line
    assert "model.safetensors" not in target.hub.requests


def test_a_stored_run_keeps_its_choice(target, tmp_path):
    options = LoadOptions(target.folder, "auto")
    target.hub.mode = 503
    begun_offline = Loader.of(options).commits
    target.hub.mode = "works"
    assert Loader.of(options, Commits(dict(begun_offline))).options.draft == "lookup"

    begun_online = Loader.of(options).commits
    (tmp_path / "models--o--model").rename(tmp_path / "gone")
    target.hub.mode = 503
    with pytest.raises(spec_jax.InputError, match="503"):
        Loader.of(options, Commits(dict(begun_online)))


def test_a_choice_for_another_vocabulary_is_made_again(target):
    options = LoadOptions(target.folder, "auto")
    recorded = Loader.of(options).commits
    other = tokenizers.Tokenizer(tokenizers.models.BPE({"b": 0, "a": 1}, []))
    (target.folder / "tokenizer.json").write_text(other.to_str())
    assert Loader.of(options, Commits(dict(recorded))).options.draft == "lookup"


@pytest.mark.parametrize("word", ["auto", "lookup+auto"])
def test_the_word_is_no_hub_name_where_nothing_chooses(word):
    """The T5X plug-in opens its draft this way."""
    with pytest.raises(spec_jax.InputError, match="name one"):
        open_draft(word, None)
