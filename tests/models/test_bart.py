"""A family that is one file and one line of the table works wherever the package's own do."""

import dataclasses
import functools

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import spec_jax
from spec_jax import InputError
from spec_jax.checkpoints.formats import locate
from spec_jax.checkpoints.trained import TrainedDraft, write_draft
from spec_jax.models import families
from spec_jax.models.assembly import check_same_kind
from spec_jax.models.rotary import Llama3Scaling
from spec_jax.runtime.scoring import score_answer
from spec_jax.training.new_head import design_head
from spec_jax.training.settings import Training
from tests import tiny

POSITIONS = 20
PROMPTS = [[0, 5, 6, 2], [0, *range(3, POSITIONS + 1), 2], [7]]  # The second fills the encoder.


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setattr(families, "MODULES", [*families.MODULES, "tests.models.bart"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    torch.manual_seed(0)
    config = transformers.BartConfig(
        vocab_size=40, d_model=16, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=24,
        decoder_ffn_dim=24, encoder_attention_heads=2, decoder_attention_heads=2,
        max_position_embeddings=POSITIONS, activation_function="relu", forced_eos_token_id=None,
    )  # fmt: skip
    model = transformers.BartForConditionalGeneration(config)
    for tensor in [*model.parameters(), model.final_logits_bias]:  # Or biases would be 0.
        tensor.data += 0.3 * torch.randn_like(tensor)
    model.final_logits_bias[0, 2] = -30  # So that answers run to the end of the positions.
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{id_}": id_ for id_ in range(40)}, "w3")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def reference(folder):
    return transformers.BartForConditionalGeneration.from_pretrained(folder)


def expected(folder, prompt, **options):
    whole = reference(folder).generate(torch.tensor([prompt]), max_length=POSITIONS, **options)
    return whole[0, 1:].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"draft": "layers:1", "gamma": 3},
        pytest.param({"draft": "self"}, marks=pytest.mark.slow),
        pytest.param({"draft": "FOLDER", "tree": 4, "kernel": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_gives_transformers_tokens_until_its_positions_end(folder, options):
    draft = options["draft"].replace("FOLDER", str(folder))
    decoder = spec_jax.load(folder, **options | {"draft": draft})
    results = decoder.generate(PROMPTS, max_new_tokens=30)
    assert [result.tokens for result in results] == [expected(folder, ids) for ids in PROMPTS]
    assert {(len(r.tokens), r.finish_reason) for r in results} == {(POSITIONS - 1, "length")}
    assert decoder.generate(PROMPTS[:1], max_new_tokens=30)[0].stats.accepted > 0


@pytest.mark.slow
def test_its_beams_are_transformers(folder):
    (result,) = spec_jax.load(folder).generate(PROMPTS[:1], num_beams=3, max_new_tokens=30)
    assert result.tokens == expected(folder, PROMPTS[0], num_beams=3)


def test_its_log_probabilities_are_transformers(folder):
    answer = [9, 4, 30, 11, 5]
    with torch.no_grad():
        loss = reference(folder)(torch.tensor(PROMPTS[1:2]), labels=torch.tensor([answer])).loss
    score = score_answer(spec_jax.load(folder).engine.parts.target, PROMPTS[1], answer)
    np.testing.assert_allclose(score, -len(answer) * float(loss), atol=1e-4)


def test_a_prompt_longer_than_its_encoder_is_refused(folder):
    by_name = spec_jax.load(folder)
    as_object = spec_jax.load(by_name.engine.parts.target, tokenizer=folder)
    for decoder in (by_name, as_object):
        with pytest.raises(InputError, match=f"encoder reads at most {POSITIONS}"):
            decoder.generate([[5] * (POSITIONS + 1)])


def test_a_trained_draft_keeps_the_config_of_any_family(folder, tmp_path):
    target = locate(folder)()
    scaled = dataclasses.replace(tiny.CAUSAL, rotary_scaling=Llama3Scaling(8.0, 1.0, 4.0, 16))
    for config in (target.config, tiny.T5, scaled):
        write_draft(tmp_path, config, tiny.random_tensors(config, 0), target, {})
        assert repr(TrainedDraft(tmp_path).config) == repr(config)


def test_a_draft_of_another_family_must_agree_only_on_having_an_encoder(folder):
    config = locate(folder)().config
    check_same_kind(tiny.T5, config)
    with pytest.raises(InputError, match="has an encoder"):
        check_same_kind(tiny.CAUSAL, config)


def test_a_family_without_heads_says_so(folder):
    with pytest.raises(InputError, match="head cannot be made for a model of the family bart"):
        design_head(Training("unused"), locate(folder)().config)
