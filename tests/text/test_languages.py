"""The first mBART, whose decoder starts with the target language."""

import pytest
import torch
import transformers

import spec_jax
from tests.models.test_bart import ANSWER, SIZES, TEXT, write_pieces


@pytest.mark.parametrize("saved_start", [None, pytest.param("ro_RO", marks=pytest.mark.slow)])
def test_the_decoder_starts_with_the_language_as_it_was_trained(tmp_path, saved_start):
    special = [(each, 0.0) for each in ("<s>", "<pad>", "</s>", "<unk>")]
    tokenizer = transformers.MBartTokenizer(vocab=special + write_pieces(tmp_path / "pieces", 70))
    start = saved_start and tokenizer.convert_tokens_to_ids(saved_start)
    config = transformers.MBartConfig(
        vocab_size=len(tokenizer), decoder_start_token_id=start, init_std=0.5, **SIZES
    )
    torch.manual_seed(0)
    model = transformers.MBartForConditionalGeneration(config).eval()
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    decoder = spec_jax.load(tmp_path / "model", draft=tmp_path / "model", gamma=2)
    for language, beams in ("de_DE", 1), ("fr_XX", 2):
        tokenizer.src_lang, tokenizer.tgt_lang = "en_XX", language
        ours = {"source_language": "en_XX", "target_language": language}
        encoded = tokenizer(TEXT, text_target=ANSWER, return_tensors="pt")
        *labels, start = encoded.labels[0].tolist()
        limits = {"max_new_tokens": 8, "num_beams": beams}
        wanted = model.generate(encoded.input_ids, decoder_start_token_id=start, **limits)
        assert decoder.generate(TEXT, **limits, **ours).tokens == wanted[0, 1:].tolist()
        trained = model(**encoded).logits[0].log_softmax(-1)[range(len(labels)), labels].tolist()
        assert decoder.score(TEXT, ANSWER, **ours).logprobs == pytest.approx(trained, abs=1e-3)
        chosen = decoder.generate(TEXT, choices=[ANSWER], **ours)
        assert chosen.logprobs == pytest.approx(trained, abs=1e-3)
