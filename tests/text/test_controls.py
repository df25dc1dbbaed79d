import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import spec_jax
from spec_jax.core.logits_processors import RepetitionPenalty
from tests.conftest import FLAN_SMALL, PROMPTS, T5_SMALL
from tests.runtime.test_session import prefills
from tests.tables import goodness_of_fit

ECHO = "translate English to German: No, no, no, no, it is very, very, very good."


@pytest.mark.parametrize(
    "control", [{"min_new_tokens": 30}, {"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 2}]
)
def test_logits_processors_equal_transformers(decoder, control):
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


@pytest.mark.slow
def test_a_prefix_and_a_vocabulary_mask(decoder):
    def only_even_ids(logits, text, generated):
        return jnp.where((jnp.arange(logits.shape[1]) % 2 == 0), logits, -jnp.inf)

    options = {"prefix": "Jeden Morgen", "logits_fn": only_even_ids, "max_new_tokens": 12}
    result = decoder.generate(PROMPTS[0], **options)
    forced = len(decoder.tokenizer.encode("Jeden Morgen", bare=True))
    assert result.text.startswith("Jeden Morgen")
    assert [token % 2 for token in result.tokens[forced:]] == [0] * (12 - forced)
    assert result.tokens == decoder.without_draft().generate(PROMPTS[0], **options).tokens


@pytest.mark.slow
def test_a_lenient_result_is_called_lossy(decoder, caplog):
    lenient = spec_jax.load(T5_SMALL, FLAN_SMALL, lenience=0.001)
    assert "lossy" in caplog.text
    result, exact = lenient.generate(PROMPTS[0]), decoder.generate(PROMPTS[0])
    assert (result.lossy, exact.lossy) == (True, False)
    assert result.tokens != exact.tokens


def test_the_repetition_penalty_lowers_logits_of_either_sign():
    logits, ids = np.float32([[2, -2, 3, -3]]), np.array([[0, 1, 2]])
    reference = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    expected = reference(torch.tensor(ids[:, :2]), torch.tensor(logits))
    ours = RepetitionPenalty(1.5)(logits, spec_jax.Tokens(ids, np.array([2])), np.array([1]))
    np.testing.assert_allclose(ours, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "temperature, top_k, top_p", [(0.4, 64, 1.0), (2.0, 3, 1.0), (1.5, 20, 0.4)]
)
def test_samples_follow_transformers_warpers(tiny, t5x_models, temperature, top_k, top_p):
    """The logits are those that T5X recorded."""
    recorded = np.load(t5x_models / "v1_1-legacy/expected.npz")
    prompt = [id_ for id_ in recorded["encoder_input_tokens"][0].tolist() if id_]
    logits = torch.tensor(recorded["logits"][:1, 0])
    logits = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    logits = transformers.TopPLogitsWarper(top_p)(
        None, transformers.TopKLogitsWarper(top_k)(None, logits)
    )
    law = {(id_,): p for id_, p in enumerate(logits[0].double().softmax(0).tolist()) if p}
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": 0}
    results = tiny.generate([prompt] * 600, max_new_tokens=1, **options)
    assert goodness_of_fit([result.tokens for result in results], law) > 1e-3


@pytest.mark.parametrize("count, length, batch_size", [(9, 3, 2), (3, 2100, 4)])
@pytest.mark.slow
def test_batches_keep_to_their_size_and_to_8192_padded_tokens(
    tiny, plans, count, length, batch_size
):
    tiny.generate([[5 + n] * length for n in range(count)], max_new_tokens=2, batch_size=batch_size)
    assert max(plan.decision.load.running for step in plans for plan in step) == min(
        batch_size, count
    )
    assert max(each.rows * each.width for each in prefills(plans)) <= 8192
