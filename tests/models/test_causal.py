"""Decoder-only models against transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers

import spec_jax
from spec_jax.cli.main import main
from spec_jax.runtime.scoring import answer_log_probs

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Hello", "The old lighthouse at the end of the pier had not been lit for years, until"]
SHAPE = {
    "vocab_size": 50257, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048,
    "eos_token_id": 50256,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
VARIANTS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 16}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 10}),
}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("causal"),
        transformers.AutoTokenizer.from_pretrained(GPT2),
    )
    torch.manual_seed(0)
    for name, (kind, settings) in VARIANTS.items():
        config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # Or biases would be 0 and norms 1.
            parameter.data = parameter.data + 0.3 * torch.randn_like(parameter)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def edited(source, folder, file="config.json", **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def compare(decoder, name, prompts, limit):
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    results = decoder.generate(prompts, max_new_tokens=limit)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt])
        whole = reference.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, do_sample=False
        )
        assert result.tokens == whole[0, len(prompt) :].tolist()
    with torch.no_grad():
        expected = reference(whole).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    ours = answer_log_probs(decoder.engine.parts.target, prompt, result.tokens)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert sum(result.stats.accepted for result in results) > 0
    return results


@pytest.mark.exhaustive
def test_gpt2_with_distilgpt2():
    decoder = spec_jax.load(GPT2, draft=DISTILGPT2)
    results = compare(decoder, GPT2, [decoder.encode(text) for text in TEXTS], 24)
    assert (
        results[1].logprobs
        == decoder.without_draft().generate(TEXTS[1], max_new_tokens=24).logprobs
    )
    assert decoder.generate([[13] * 1020], min_new_tokens=9)[0].stats.tokens == 4


@pytest.mark.slow
def test_smollm2_in_chat(capsys):
    decoder = spec_jax.load(SMOL, draft="lookup")
    held = jax.tree.leaves(decoder.engine.parts.target.params)
    assert sum(leaf.nbytes for leaf in held) < 2.01 * sum(leaf.size for leaf in held)

    question = "Repeat this exactly: 你好，世界 🙂 café"  # noqa: RUF001
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count to 5."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompts = [
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        for messages in (talk, [{"role": "user", "content": question}])
    ]
    assert [decoder.encode(each, chat=True) for each in (talk, question)] == prompts
    results = compare(decoder, SMOL, prompts, 30)

    options = {"chat": True, "prefix": "你好 🙂", "max_new_tokens": 12}
    pieces = list(decoder.stream(question, **options))
    assert "".join(pieces) == decoder.generate(question, **options).text
    assert "\ufffd" not in "".join(pieces[:-1])
    flags = [f"--target={SMOL}", "--draft=lookup", "--chat", "--max_new_tokens=30"]
    assert main(["generate", *flags, question]) == 0
    assert capsys.readouterr().out == results[1].text + "\n"


@pytest.mark.parametrize(
    "name, options",
    [
        ("llama3", {"tree": 6}),
        pytest.param("llama3", {"kernel": False, "tree": 6}, marks=pytest.mark.slow),
        pytest.param("biased", {"kernel": False}, marks=pytest.mark.slow),
        pytest.param("mistral", {}, marks=pytest.mark.slow),
        pytest.param("qwen2", {"draft": "layers:1"}, marks=pytest.mark.slow),
        pytest.param("qwen3", {}, marks=pytest.mark.slow),
    ],
)
def test_tiny_variants_with_prompts_of_one_and_several_chunks(variants, name, options):
    decoder = spec_jax.load(variants / name, **{"draft": variants / name, "gamma": 4} | options)
    long = np.random.default_rng(0).integers(50000, size=600).tolist()
    compare(decoder, variants / name, [[7], long[:513], long], 40)


@pytest.mark.slow
def test_any_of_several_end_tokens_stops(variants, tmp_path):
    tokens = spec_jax.load(variants / "qwen2").generate("Hello", max_new_tokens=9).tokens
    edited(variants / "qwen2", tmp_path, "generation_config.json", eos_token_id=[5, tokens[3]])
    result = spec_jax.load(tmp_path, draft=tmp_path).generate("Hello")
    assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")


@pytest.mark.slow
def test_a_sliding_window_is_refused_unless_the_context_is_kept_within_it(variants, tmp_path):
    edited(variants / "mistral", tmp_path, sliding_window=16)
    with pytest.raises(spec_jax.InputError, match=r"sliding_window=16.*context_length"):
        spec_jax.load(tmp_path)
    decoder = spec_jax.load(tmp_path, draft="lookup", architecture={"context_length": 16})
    results = decoder.generate([[3] * 15, [3] * 4])
    assert [(len(r.tokens), r.finish_reason) for r in results] == [(1, "length"), (12, "length")]
    with pytest.raises(spec_jax.InputError, match="context of 16"):
        decoder.generate([[3] * 16])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling.*yarn"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.*linear"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        (
            {
                "use_sliding_window": True,
                "sliding_window": 8,
                "layer_types": ["sliding_attention"] * 2,
            },
            "sliding_window",
        ),
        ({"model_type": "llama"}, "no place for 6 tensors"),
        ({"model_type": "gemma"}, "gemma"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(variants, tmp_path, changes, message):
    with pytest.raises(spec_jax.InputError, match=message):
        spec_jax.load(edited(variants / "qwen2", tmp_path, **changes))


def test_a_vocabulary_of_the_same_size_but_another_content_is_refused(variants, tmp_path):
    model = json.loads((variants / "qwen2/tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edited(variants / "qwen2", tmp_path, "tokenizer.json", model=model)
    with pytest.raises(spec_jax.InputError, match=r"is 'a' in one and 'b' in the other.*lookup"):
        spec_jax.load(variants / "qwen2", draft=tmp_path)


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "cannot be read"),
    ],
)
def test_a_template_that_fails_says_why(variants, tmp_path, template, message):
    edited(variants / "qwen2", tmp_path, "tokenizer_config.json", chat_template=template)
    with pytest.raises(spec_jax.InputError, match=message):
        spec_jax.load(tmp_path).generate("Hello", chat=True)
