import jax.numpy as jnp
import pytest
import torch
import transformers

import spec_jax
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL

ECHO = "translate English to German: No, no, no, no, it is very, very, very good."


@pytest.mark.parametrize(
    "control", [{"min_new_tokens": 30}, {"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 2}]
)
def test_controls_equal_transformers(decoder, control):
    reference = transformers.T5ForConditionalGeneration.from_pretrained(T5_SMALL)
    ids, options = torch.tensor([decoder.encode(ECHO)]), control | {"max_new_tokens": 40}
    expected = reference.generate(ids, num_beams=1, **options)[0, 1:].tolist()
    result = decoder.generate(ECHO, **options)
    assert result.tokens == expected != decoder.generate(ECHO).tokens
    assert result.stats.accepted > 0


@pytest.mark.parametrize("stop", ["Insel", "re verl", [".", "sieben"], "never said"])
def test_stop_strings_cut_alike_with_a_draft_or_none(decoder, stop):
    whole = decoder.generate(PROMPTS[0])
    places = [whole.text.find(each) for each in ([stop] if isinstance(stop, str) else stop)]
    assert (min(places) > 0) == (stop != "never said")
    expected = whole.text[: min(places) if min(places) > 0 else None]

    result, plain = (d.generate(PROMPTS[0], stop=stop) for d in (decoder, decoder.without_draft()))
    assert (result.text, result.finish_reason) == (expected, "stop")
    assert result.tokens == plain.tokens == whole.tokens[: result.stats.tokens]
    stream = decoder.stream(PROMPTS[0], stop=stop)
    assert ("".join(stream), stream.result) == (expected, result)
    among_others = decoder.generate(PROMPTS[::-1], stop=stop)[2]
    assert (among_others.text, among_others.logprobs) == (result.text, result.logprobs)


def test_a_prefix_and_a_vocabulary_mask(decoder):
    def only_even_ids(logits, text, generated):
        return jnp.where((jnp.arange(logits.shape[1]) % 2 == 0), logits, -jnp.inf)

    options = {"prefix": "Jeden Morgen", "logits_fn": only_even_ids, "max_new_tokens": 12}
    result = decoder.generate(PROMPTS[0], **options)
    forced = len(decoder.tokenizer.encode("Jeden Morgen", bare=True))
    assert result.text.startswith("Jeden Morgen")
    assert [token % 2 for token in result.tokens[forced:]] == [0] * (12 - forced)
    assert result.tokens == decoder.without_draft().generate(PROMPTS[0], **options).tokens


def test_a_lenient_result_is_called_lossy(decoder, caplog):
    lenient = spec_jax.load(T5_SMALL, FLAN_SMALL, lenience=0.001)
    assert "lossy" in caplog.text
    result, exact = lenient.generate(PROMPTS[0]), decoder.generate(PROMPTS[0])
    assert (result.lossy, exact.lossy) == (True, False)
    assert result.tokens != exact.tokens
