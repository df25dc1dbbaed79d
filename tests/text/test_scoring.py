import json

import numpy as np
import pytest
import torch
import transformers

import spec_jax
from spec_jax import InputError
from spec_jax.cli.main import main
from tests.conftest import PROMPTS, T5_SMALL
from tests.runtime.test_session import prefills

TARGETS = [
    "Die Fähre verlässt die Insel jeden Morgen um sieben Uhr, sagte er uns gestern.",
    "Nein.",
]


@pytest.fixture(scope="module")
def gpt2():
    return spec_jax.load("distilbert/distilgpt2")


def assert_agrees(result, logits):
    wanted = logits.log_softmax(-1).detach()
    own = wanted[range(len(result.tokens)), result.tokens]
    np.testing.assert_allclose(result.logprobs, own, atol=1e-3)
    assert result.score == pytest.approx(float(own.sum()), abs=1e-3)
    values, tokens = wanted.topk(3)
    assert [list(place) for place in result.top_logprobs] == tokens.tolist()
    np.testing.assert_allclose([list(p.values()) for p in result.top_logprobs], values, atol=1e-3)


def test_t5s_scores_are_transformers_and_each_prompt_is_prefilled_once(decoder, plans):
    prompts, targets = PROMPTS[:2] * 2, [TARGETS[0]] * 2 + [TARGETS[1]] * 2
    results = decoder.score(prompts, targets, top_logprobs=3)
    assert sum(len(each.prompts) for each in prefills(plans)) == 2
    model = transformers.T5ForConditionalGeneration.from_pretrained(T5_SMALL)
    for prompt, target, result in zip(prompts, targets, results, strict=True):
        assert (result.text, result.tokens[-1]) == (target, 1)
        ids, labels = torch.tensor([decoder.encode(prompt)]), torch.tensor([result.tokens])
        assert_agrees(result, model(ids, labels=labels).logits[0])


def test_a_continuation_is_scored_past_an_end_token(gpt2):
    result = gpt2.score("The capital of Italy is", " Rome.<|endoftext|>It rains.", top_logprobs=3)
    prompt = gpt2.encode("The capital of Italy is")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert 50256 in result.tokens[:-1]
    assert_agrees(result, model(torch.tensor([prompt + result.tokens])).logits[0, 4:-1])
    with pytest.raises(InputError, match="exceed the model's context"):
        gpt2.score([[5] * 1000], [[5] * 25])


def test_generating_and_scoring_give_the_same_bits_forced_or_not(decoder):
    options = {"prefix": "Ein Schiff", "top_logprobs": 2, "max_new_tokens": 20}
    generated = decoder.generate(PROMPTS[0], **options)
    (scored,) = decoder.score(PROMPTS[:1], [generated.tokens], top_logprobs=2)
    assert (scored.logprobs, scored.top_logprobs) == (generated.logprobs, generated.top_logprobs)
    assert generated.logprobs[0] < -0.1 and generated.stats.accepted


@pytest.mark.slow
def test_a_beam_searchs_forced_tokens_have_the_models_log_probabilities(decoder):
    found = decoder.generate(PROMPTS[0], prefix="Ein Schiff", num_beams=2, max_new_tokens=6)
    (scored,) = decoder.score(PROMPTS[:1], [found.tokens])
    np.testing.assert_allclose(found.logprobs, scored.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    "prompts, targets, options, cause",
    [
        (["a", "b"], ["a"], {}, "1 targets for 2 prompts"),
        ("a", ["a", ""], {}, r"targets\[1\]: there is no target"),
        ("a", [[10**6]], {}, "below 32128"),
        ("a", None, {}, "a string or a list"),
        ("a", "b", {"temperature": 1}, "takes no temperature"),
        ("a", "b", {"top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_mistakes(decoder, prompts, targets, options, cause):
    with pytest.raises(InputError, match=cause):
        decoder.score(prompts, targets, **options)


def test_the_command_scores_a_files_targets(decoder, tmp_path):
    pairs = [{"prompt": PROMPTS[0], "targets": target} for target in TARGETS]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    flags = [f"--input={tmp_path}/pairs.json", f"--output={tmp_path}/scores.jsonl"]
    assert main(["generate", f"--target={T5_SMALL}", "--score", *flags]) == 0
    lines = map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())
    assert [line["score"] for line in lines] == [
        r.score for r in decoder.score(PROMPTS[0], TARGETS)
    ]
