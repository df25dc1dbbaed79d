"""What scripts written for transformers do, against transformers."""

import dataclasses
import json
import math

import jax.numpy as jnp
import pytest
import transformers

import spec_jax
from spec_jax import InputError
from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.checkpoints.repository import Repository
from spec_jax.cli.main import main
from spec_jax.runtime.options import TOKEN_RULES
from spec_jax.text.presets import passed_over, resolve_options
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer_files import find_tokenizer
from tests.conftest import PROMPTS, T5_SMALL

GPT2 = "distilbert/distilgpt2"


@dataclasses.dataclass
class Pair:
    ours: spec_jax.Decoder
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase

    def expected(self, inputs, **options):
        """For one prompt, its new tokens."""
        output = self.model.generate(**inputs, **options)[0].tolist()
        return output[1 if self.model.config.is_encoder_decoder else inputs.input_ids.shape[1] :]

    def encode(self, text, **options):
        return self.tokenizer(text, return_tensors="pt", **options)


@pytest.fixture(scope="module")
def t5(decoder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5_SMALL)
    return Pair(decoder, model, transformers.AutoTokenizer.from_pretrained(T5_SMALL))


@pytest.fixture(scope="module")
def gpt2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})  # The model has no row for it.
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    return Pair(spec_jax.load(GPT2, "lookup", tokenizer=tokenizer), model, tokenizer)


@pytest.fixture(params=["t5", "gpt2"])
def pair(request):
    return request.getfixturevalue(request.param)


def test_padded_arrays(pair):
    expected = [pair.expected(pair.encode(text), max_new_tokens=6) for text in PROMPTS]
    for side, kind in [("left", "pt"), ("right", "np"), ("right", None)]:
        inputs = pair.tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors=kind)
        if kind == "np":
            inputs = {name: jnp.asarray(array) for name, array in inputs.items()}
        results = pair.ours.generate(**inputs, max_new_tokens=6, batch_size=1)
        assert [result.tokens for result in results] == expected
        with pytest.raises(InputError, match="attention_mask"):
            pair.ours.generate(inputs["input_ids"])
    assert pair.ours.generate(**pair.tokenizer(PROMPTS[0]), max_new_tokens=6).tokens == expected[0]


def test_truncation_is_reported(pair, caplog):
    inputs = pair.encode(PROMPTS[2], truncation=True, max_length=12)
    result = pair.ours.generate(PROMPTS[2], truncate_to=12, max_new_tokens=6)
    assert result.tokens == pair.expected(inputs, max_new_tokens=6)
    assert result.truncated == len(pair.tokenizer(PROMPTS[2]).input_ids) - 12
    assert "1 of 1 prompts were cut to 12" in caplog.text
    assert list(pair.ours.encoder.encode(PROMPTS[2], cut_to=12).ids) == inputs.input_ids[0].tolist()


@pytest.mark.slow
def test_bad_words_and_end_tokens(pair):
    inputs = pair.encode(PROMPTS[0])
    plain = pair.expected(inputs, max_new_tokens=12)
    for options in [
        {"bad_words_ids": [plain[2:5], [plain[7]], [7, plain[0]], list(pair.ours.end_tokens)]},
        {"bad_words_ids": [[inputs.input_ids[0, -1].item(), plain[0]], [0, plain[0]]]},
        {"eos_token_id": plain[4]},
    ]:
        expected = pair.expected(inputs, max_new_tokens=12, **options)
        result = pair.ours.generate(PROMPTS[0], max_new_tokens=12, **options)
        assert result.tokens == expected != plain
        assert result.text == pair.tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_checkpoints_banned_and_forced_tokens_apply_unasked(pair, beams):
    inputs = pair.encode(PROMPTS[0])
    options = {"max_new_tokens": 8, "num_beams": beams}
    plain, (end,) = pair.expected(inputs, **options), pair.ours.end_tokens
    cases = [
        {"bad_words_ids": [plain[1:3]], "suppress_tokens": [plain[4], 10**6]},
        {"begin_suppress_tokens": [plain[0], plain[3]], "forced_eos_token_id": end},
        {"sequence_bias": [[plain[:2], -math.inf]], "suppress_tokens": [9]},
    ]
    if pair.model.config.is_encoder_decoder:
        forced = pair.expected(inputs, forced_bos_token_id=79, **options)
        cases.append({"forced_bos_token_id": 79, "begin_suppress_tokens": [79, forced[1]]})
    for rules in cases:
        presets = Presets(rules | {"repetition_penalty": 9.0, "do_sample": True})
        ours = spec_jax.Decoder(pair.ours.engine, pair.ours.encoder, (end,), presets)
        result = ours.generate(PROMPTS[0], **options)
        assert result.tokens == pair.expected(inputs, **options, **rules) != plain
        if len(result.tokens) == 8 and "forced_eos_token_id" in rules:
            assert (result.tokens[-1], result.finish_reason) == (end, "length")
    lifted = dict.fromkeys(TOKEN_RULES, ())
    assert ours.generate(PROMPTS[0], **options, **lifted).tokens == plain


def test_settings_that_are_passed_over_are_named():
    idle = {"max_length": 20, "top_k": 50, "num_beams": 1, "bad_words_ids": [[5]], "use_cache": 1}
    presets = Presets(idle | {"repetition_penalty": 1.3, "min_length": 5})
    assert passed_over({}, presets) == {"repetition_penalty": 1.3, "min_length": 5}
    assert passed_over({"min_total_tokens": 2}, presets) == {"repetition_penalty": 1.3}
    assert passed_over({"generation_config": True}, presets) == passed_over({}, Presets(idle)) == {}
    assert passed_over({}, Presets({"do_sample": True, "top_p": 0.9})).keys() == {
        "do_sample",
        "top_p",
    }


def test_a_prompt_is_judged_by_its_tokens(pair):
    for prompt in ["\n", " ", ""][: 3 if pair.model.config.is_encoder_decoder else 2]:
        expected = pair.expected(pair.encode(prompt), max_new_tokens=4)
        assert pair.ours.generate(prompt, max_new_tokens=4).tokens == expected


@pytest.mark.parametrize("file", ["tokenizer.json", "spiece.model"])
def test_characters_that_t5_cannot_spell_are_named(t5, gpt2, file, caplog):
    tokenizer = find_tokenizer(Repository(T5_SMALL).find(file))
    ours = spec_jax.Decoder(t5.ours.engine, PromptEncoder(tokenizer, 32128, has_encoder=True), (1,))
    expected = {
        "Łukasz Muñoz says that 3 < 5, Łukasz.": "Łñ<",
        "Größe,\tcafe\u0301\u00a0\ufb01n\n<extra_id_0></s>": "",
        "<extra_id_0> < ½ 🙂": "<½🙂",
    }
    results = ours.generate(list(expected), max_new_tokens=2)
    assert [result.unknown_characters for result in results] == list(expected.values())
    (warning,) = caplog.messages
    assert warning.endswith("in 2 of the prompts: 'Ł' 'ñ' '<' '½' '🙂'")
    assert ours.generate("a", prefix="<extra_id_0>Ł", max_new_tokens=6).unknown_characters == "Ł"
    results = gpt2.ours.generate(list(expected), max_new_tokens=2)
    assert not any(result.unknown_characters for result in results)


def test_span_filling(t5):
    prompt = "The <extra_id_0> walks in <extra_id_1> park"
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": True}
    expected = t5.tokenizer.decode(t5.expected(t5.encode(prompt), max_new_tokens=20), **options)
    options["max_new_tokens"] = 20
    assert t5.ours.generate(prompt, **options).text == expected
    assert "".join(t5.ours.stream(prompt, **options)) == expected
    stopped = t5.ours.generate(prompt, stop="<extra_id_1>", **options)
    assert stopped.text == expected.partition("<extra_id_1>")[0] != expected


def test_a_task(t5):
    settings = dict(t5.model.config.task_specific_params["summarization"])
    article = PROMPTS[2].removeprefix(prefix := settings.pop("prefix"))
    expected = t5.expected(t5.encode(prefix + article), **settings)
    assert t5.ours.generate(article, task="summarization").tokens == expected
    with pytest.raises(InputError, match="its tasks are: summarization, translation_en_to_de"):
        t5.ours.generate(article, task="summary")


def test_a_generation_config_counts_the_prompt_in_its_lengths(gpt2):
    settings = {"max_length": 24, "min_length": 22, "repetition_penalty": 1.5, "temperature": 0.6}
    ours = spec_jax.Decoder(gpt2.ours.engine, gpt2.ours.encoder, (50256,), Presets(settings))
    for text in PROMPTS[:2]:
        expected = gpt2.expected(gpt2.encode(text), **settings)
        assert ours.generate(text, generation_config=True).tokens == expected
    with pytest.raises(InputError, match="leave no room in max_total_tokens"):
        ours.generate(PROMPTS[2], generation_config=True)


def test_the_caller_overrides_the_checkpoint_and_what_we_lack_is_refused():
    def resolve(settings, **given):
        return resolve_options({"generation_config": True} | given, Presets(settings))

    sampling = resolve({"do_sample": True, "top_p": 0.9, "typical_p": 1.0, "pad_token_id": 0})
    assert sampling.sampling == (1, 50, 0.9, 0)
    own = resolve({"num_beams": 4, "max_length": 9}, num_beams=1, max_new_tokens=30).after(1)
    assert (own.beams, own.max_new_tokens) == (None, 30)
    for key, value in [("typical_p", 0.5), ("sequence_bias", [[[3], 2.0]])]:
        with pytest.raises(InputError, match=f"{key}=.* is not implemented"):
            resolve({key: value})


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        ("a [PAD]", {}, "'.PAD.', whose id 50257 is past"),
        ("", {}, "gives no tokens"),
        ([[True]], {}, "whole numbers"),
        ("a", {"forced_bos_token_id": [1, 2]}, "forced_bos_token_id must be a list of 1 to 1"),
        ("a", {"forced_eos_token_id": 50257}, "must be below 50257"),
        ("a", {"bad_words_ids": [5]}, "each of bad_words_ids"),
        ("a", {"bad_words_ids": [[50257]]}, "must be below 50257"),
        ("a", {"eos_token_id": [50257]}, "must be below 50257"),
        ("a", {"input_ids": [[5]]}, "once"),
        ("a", {"do_sample": True}, "give a temperature"),
        ([[5, 6, 7]], {"attention_mask": [[1, 0, 1]]}, "one run of ones"),
        ([[5, 6, 7]], {"attention_mask": [[1, 1]]}, "have their shape"),
        ([[5, 6], [50256, 7]], {}, "look padded"),
        ([[5]], {"prompt_prefix": "a"}, "only before a string"),
    ],
)
def test_mistakes(gpt2, prompts, options, message):
    with pytest.raises(InputError, match=message):
        gpt2.ours.generate(prompts, **options)


@pytest.mark.slow
def test_text_output_stays_aligned(gpt2, tmp_path, capsys):
    (source := tmp_path / "in.txt").write_text("end.\nstart")
    flags = [f"--target={GPT2}", "--draft=lookup", f"--input={source}", "--prompt_prefix=The "]
    flags += ["--max_new_tokens=6", "--batch_size=1", "--bad_words_ids=[[9]]", "--truncate_to=3"]
    assert main(["generate", *flags]) == 0
    texts = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    expected = gpt2.expected(gpt2.encode("The end."), max_new_tokens=6)
    assert texts[0] == gpt2.tokenizer.decode(expected) and "\n" in texts[0]
    assert main(["generate", *flags, "--output_format=text"]) == 0
    assert capsys.readouterr().out.splitlines() == [" ".join(t.splitlines()) for t in texts]
