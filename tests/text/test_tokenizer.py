"""Saved tokenizers and chat templates, against transformers."""

import gzip
import importlib.metadata
import io
import json
import os
import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
import transformers

import spec_jax
from spec_jax import InputError
from spec_jax.text import auto_tokenizer, with_transformers
from spec_jax.text.chat import ChatTemplate
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import fingerprint
from spec_jax.text.tokenizer_files import find_tokenizer
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL
from tests.loading.test_own_models import Counter

TEXTS = [
    *PROMPTS,
    "The <extra_id_0> walks in <extra_id_1> park<extra_id_99>.",
    "  spaces   and\ttabs\nand lines  ",
    "Größe, naïve ﬁsh, ½ and 東京 🙂",
    "an end </s> in the middle , isn 't it ?",
]


@pytest.mark.parametrize("file", ["tokenizer.json", "spiece.model"])
@pytest.mark.parametrize("name", [T5_SMALL, FLAN_SMALL])
def test_ids_and_text_equal_transformers(name, file):
    reference = transformers.AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    ours = find_tokenizer(huggingface_hub.hf_hub_download(name, file))
    for text in TEXTS:
        ids = reference(text).input_ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert ours.decode([629, 32110]) == "house"  # 32,110 only pads the model's vocabulary.


WORDS = [*" ".join(PROMPTS).split(), "{", "}", "<tool>", "<extra_id_1>", "</s>", "<s>", "<unk>"]
WORDS += ["<|endoftext|>", "<|im_end|>", "ж€語", "🙂", "ﬁ", "e\u0301", "2024", ",", "n't", "'s"]


def assert_same(ours, reference, count=60):
    rng = random.Random(0)
    for _ in range(count):
        gaps = ["", " ", " ", "  ", "\n", "\t"]
        text = "".join(rng.choice(gaps) + rng.choice(WORDS) for _ in range(rng.randint(1, 6)))
        ids = reference(text).input_ids
        assert ours.encode(text) == ids, text
        assert ours.encode(text, bare=True) == reference(text, add_special_tokens=False).input_ids
        if len(ids) > 4:
            cutting = PromptEncoder(ours, ours.size).for_options(Options(truncate_to=4))
            cut = list(cutting.encode(text).ids)
            assert cut == reference(text, truncation=True, max_length=4).input_ids
        ids += [rng.randrange(len(reference)) for _ in range(3)]
        for skip in (True, False):
            expected = reference.decode(ids[1:], skip, clean_up_tokenization_spaces=False)
            assert ours.decode(ids[1:], skip) == expected


@pytest.fixture
def builds(tmp_path_factory, monkeypatch):
    """Lists the builds into an empty cache. They run in this process, to save an import each."""
    cache, folders = tmp_path_factory.mktemp("cache"), []

    def build(folder):
        folders.append(folder)
        with_transformers.build(folder)

    monkeypatch.setattr(auto_tokenizer, "host", SimpleNamespace(cache_folder=lambda: cache))
    monkeypatch.setattr(auto_tokenizer, "_build_in_subprocess", build)
    return SimpleNamespace(folders=folders, cache=cache / "tokenizers")


FINGERPRINTS = {  # Stored runs hold them.
    T5_SMALL: "a651822fec326dac",
    FLAN_SMALL: "a651822fec326dac",
    "openai-community/gpt2": "cb561a98bcc52565",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "6c59119332606b72",
}


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_the_usual_models_equal_transformers_by_name_and_as_objects(name):
    reference, ours = transformers.AutoTokenizer.from_pretrained(name), find_tokenizer(name)
    assert fingerprint(ours).startswith(FINGERPRINTS[name])
    assert_same(ours, reference, 200)
    assert_same(find_tokenizer(reference), reference)
    assert_same(find_tokenizer(reference.backend_tokenizer), reference)


def train_sentencepiece(**choices):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS), model_writer=model, hard_vocab_limit=False, minloglevel=2,
        **choices,
    )  # fmt: skip
    return model.getvalue()


def save_original(folder, family):
    """As a family's first release was: its vocabulary's own files."""
    if family == "t5":
        model = train_sentencepiece(vocab_size=90, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        (folder / "spiece.model").write_bytes(model)
    elif family in ("llama", "mistral"):
        model = train_sentencepiece(
            vocab_size=340, model_type="bpe", byte_fallback=True,
            normalization_rule_name="identity", remove_extra_whitespaces=False,
        )  # fmt: skip
        (folder / "tokenizer.model").write_bytes(model)
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(PROMPTS, 320, 1, False, ["<|endoftext|>"])
        trained.save_model(str(folder))
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    settings = {"tokenizer_class": CLASSES[family], "add_bos_token": "Llama" in CLASSES[family]}
    edit(folder / "tokenizer_config.json", settings)


def edit(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


CLASSES = {"t5": "T5Tokenizer", "gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer"}
CLASSES |= {"llama": "LlamaTokenizer", "mistral": "LlamaTokenizer"}
SETTINGS = [
    {},
    {"legacy": True, "add_prefix_space": True, "truncation_side": "left"},
    {"legacy": False, "add_prefix_space": False},
    {
        "add_bos_token": True,
        "add_eos_token": True,
        "bos_token": "<s>",
        "split_special_tokens": True,
    },
    {"tokenizer_class": "PreTrainedTokenizerFast"},
]
OLD_STEPS = {  # As Llama 2's tokenizer.json has them.
    "pre_tokenizer": None,
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
}


def layouts(folder, family):
    """Changes the folder from one way of saving to the next, and yields each one's name."""
    save_original(folder, family)
    yield "original"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    edit(folder / "added_tokens.json", {"{": len(tokenizer), "<tool>": len(tokenizer) + 1})
    edit(folder / "special_tokens_map.json", {"pad_token": "<tool>"})
    yield "added_tokens.json"
    (folder / "added_tokens.json").unlink(), (folder / "special_tokens_map.json").unlink()
    tokenizer.save_pretrained(folder)
    yield "saved"
    tokenizer.add_tokens(["{ ", tokenizers.AddedToken("<tool>", lstrip=True, rstrip=True)])
    tokenizer.add_special_tokens({"pad_token": "<|im_end|>"})
    tokenizer.save_pretrained(folder)
    yield "saved with added tokens"
    if "Llama" in CLASSES[family]:
        edit(folder / "tokenizer.json", OLD_STEPS)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit(
        folder / "tokenizer_config.json", {"added_tokens_decoder": {t.pop("id"): t for t in added}}
    )
    yield "saved by transformers 4"
    (folder / "tokenizer.json").unlink()
    yield "saved without tokenizer.json"


@pytest.mark.parametrize("family", CLASSES)
def test_every_layout_equals_transformers(family, tmp_path, builds):
    path = tmp_path / "tokenizer_config.json"
    for layout in layouts(tmp_path, family):
        saved, has_json = path.read_text(), (tmp_path / "tokenizer.json").exists()
        for settings in SETTINGS if has_json else SETTINGS[:4]:
            print(layout, settings)
            edit(path, settings | ({} if has_json else {"add_bos_token": family != "t5"}))
            reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
            assert_same(find_tokenizer(tmp_path), reference, 25)
            path.write_text(saved)


def test_a_llama_with_only_its_sentencepiece_model_has_a_start_token_and_no_end_token(tmp_path):
    save_original(tmp_path, "llama")
    (tmp_path / "tokenizer_config.json").unlink()
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for source in (tmp_path, tmp_path / "tokenizer.model"):
        assert find_tokenizer(source, "llama").encode("the ferry") == [
            1,
            *pieces.encode("the ferry"),
        ]
    renamed = (tmp_path / "tokenizer.model").rename(tmp_path / "pieces.model")
    with pytest.raises(InputError, match="give the folder"):
        find_tokenizer(renamed, "llama")


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_prefix_gains_no_space(family, old, tmp_path, builds):
    save_original(tmp_path, family)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer.json", OLD_STEPS if old else {})
    encoder = PromptEncoder(tokenizer := find_tokenizer(tmp_path), 400, context_length=64)
    for prefix in (" ferry", "ferry", "  the"):
        ids = [*encoder.encode("the").ids, *encoder.encode_prefix(Options(prefix=prefix))]
        assert tokenizer.decode(ids) == "the" + prefix


def test_a_template_sees_what_transformers_shows_it():
    template = """{{ bos_token }}{% if documents is not none or tools is not none %}extra{% endif %}
    {% for m in messages %}
      {% generation %}
      {{ m.role }} {{ m.content is defined }} {{ m.thinking }} {{ m.tool_calls | default([]) | tojson(false, 1) }}
      {% endgeneration %}
      {% if loop.index == 3 %}{% break %}{% endif %}
    {% endfor %}{{ eos_token }}{{ strftime_now("%C") }}{{ add_generation_prompt }}"""  # noqa: E501
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"name": "größe"}], "reasoning_content": "Hm"},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "user", "content": "unread"},
    ]
    reference = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    reference.chat_template = template
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert ChatTemplate("gpt2", find_tokenizer(reference).settings).render(messages) == expected


def test_a_continuation_keeps_its_first_space_and_a_prompt_is_cut_on_its_own_side(tmp_path):
    save_original(tmp_path, "llama")
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path, truncation_side="left")
    decoder = spec_jax.load(Counter(0), tokenizer=reference)  # It repeats the last token.
    assert decoder.generate("the", max_new_tokens=2).text == " the the"
    text = "the ferry leaves the island at seven"
    cut = decoder.encode(text, truncate_to=4)
    assert cut == reference(text, truncation=True, max_length=4).input_ids


def test_a_tokenizer_json_by_itself_is_read_as_its_familys_and_refused_for_another(
    tmp_path, builds
):
    path = shutil.copy(
        huggingface_hub.hf_hub_download(T5_SMALL, "tokenizer.json"), tmp_path / "a.json"
    )
    assert_same(find_tokenizer(path), transformers.AutoTokenizer.from_pretrained(T5_SMALL))
    with pytest.raises(InputError, match="not a tokenizer for a gpt2 model"):
        find_tokenizer(path, "gpt2")


def test_the_cache_is_keyed_by_the_files_content_and_the_libraries(tmp_path, builds, monkeypatch):
    (first := tmp_path / "first").mkdir()
    save_original(first, "gpt2")
    ids = find_tokenizer(first).encode("the")
    copy = shutil.copytree(first, tmp_path / "copy")
    edit(copy / "config.json", {"n_layer": 1})
    assert find_tokenizer(copy).encode("the") == ids
    assert find_tokenizer(copy).name == str(copy / "vocab.json")
    assert len(builds.folders) == 1
    edit(copy / "tokenizer_config.json", {"add_prefix_space": True})
    assert find_tokenizer(copy).encode("the") == find_tokenizer(first).encode(" the") != ids
    (copy / "chat_template.jinja").write_text("Hi")
    assert find_tokenizer(copy).settings["chat_template"] == "Hi"
    assert len(builds.folders) == 3
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "99.0")
    find_tokenizer(first)
    assert len(builds.folders) == 4


def test_a_damaged_cache_entry_is_rebuilt_and_an_unwritable_one_is_done_without(
    tmp_path, builds, caplog
):
    save_original(tmp_path, "gpt2")
    expected = find_tokenizer(tmp_path).vocabulary()
    (entry,) = builds.cache.iterdir()
    whole = entry.read_bytes()
    still_json = gzip.compress(gzip.decompress(whole), 0).replace(b"the", b"thy")
    for count, damaged in enumerate([b"", b"text", whole[:-50], still_json], 2):
        entry.write_bytes(damaged)
        for _ in range(2):
            assert find_tokenizer(tmp_path).vocabulary() == expected
            assert len(builds.folders) == count
    shutil.rmtree(builds.cache)
    builds.cache.write_text("not a folder")
    assert find_tokenizer(tmp_path).vocabulary() == expected
    assert "was not cached" in caplog.text


def test_a_launch_imports_transformers_only_for_a_chat_and_hears_nothing_of_torch(tmp_path):
    save_original(tmp_path, "gpt2")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import spec_jax.cli.main, spec_jax.jobs.generate, spec_jax.loading.loader
        from spec_jax.text.chat import ChatTemplate
        from spec_jax.text.tokenizer_files import find_tokenizer
        if sys.argv[2] == "second":
            sys.executable = "/no/such/python"  # So no other process can import it either.
        tokenizer = find_tokenizer(sys.argv[1])
        print(tokenizer.decode(tokenizer.encode("ferry")), "transformers" in sys.modules)
        if sys.argv[2] == "second":
            print(ChatTemplate("it", tokenizer.settings).render("Hi"))
    """
    environment = os.environ | {"SPEC_JAX_CACHE": str(tmp_path / "cache")}
    for launch, chat in (("first", ""), ("second", "Hi<|endoftext|>\n")):
        command = [sys.executable, "-c", program, tmp_path, launch]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.stdout, done.stderr) == (f"ferry False\n{chat}", "")


def test_a_checkpoints_code_is_never_run(tmp_path):
    save_original(tmp_path, "gpt2")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(tmp_path / "config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit(tmp_path / "tokenizer_config.json", own)
    with pytest.raises(InputError, match=r"not a readable tokenizer.*custom code") as caught:
        find_tokenizer(tmp_path)
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "ran").exists()
