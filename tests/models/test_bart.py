"""BART and its relatives, as tiny random models, against transformers."""

import dataclasses
import io
import json
import re

import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import spec_jax
from spec_jax import InputError
from spec_jax.checkpoints.formats import locate
from spec_jax.checkpoints.trained import TrainedDraft, write_draft
from spec_jax.models.assembly import check_same_kind
from spec_jax.models.positions import Llama3Scaling
from spec_jax.training.new_head import design_head
from spec_jax.training.settings import Training
from tests import conftest, tiny

POSITIONS = 40
IDS = [[0, 5, 6, 2], [0, *range(3, POSITIONS + 1), 2], [7]]  # The second fills the encoder.
TEXT, ANSWER = "The ferry leaves at seven.", "Please close the window."
SIZES = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
}  # fmt: skip
LANGUAGES = {"mbart": ("de_DE", "fr_XX"), "m2m_100": ("de", "fr"), "nllb": ("deu_Latn", "fra_Latn")}


def write_pieces(path, size):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(conftest.PROMPTS), model_writer=model, vocab_size=size,
        model_type="unigram", minloglevel=2, hard_vocab_limit=False,
    )  # fmt: skip
    path.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [(pieces.id_to_piece(n), pieces.get_score(n)) for n in range(3, len(pieces))]


def make_tokenizer(kind, folder):
    def write_vocabulary(pieces):
        (folder / "vocab.json").write_text(
            json.dumps({p: n for n, p in enumerate(dict.fromkeys(pieces))})
        )
        return str(folder / "vocab.json")

    special, scored = ["<s>", "<pad>", "</s>", "<unk>"], write_pieces(folder / "source", 70)
    pieces = [piece for piece, _ in scored]
    if kind == "marian":
        pieces += [piece for piece, _ in write_pieces(folder / "target", 45)]
        vocabulary = write_vocabulary(["</s>", "<unk>", ">>fra<<", ">>deu<<", *pieces, "<pad>"])
        return transformers.MarianTokenizer(f"{folder}/source", f"{folder}/target", vocabulary)
    if kind == "m2m_100":
        return transformers.M2M100Tokenizer(write_vocabulary(special + pieces), f"{folder}/source")
    if kind == "mbart":
        return transformers.MBart50Tokenizer(vocab=[(each, 0.0) for each in special] + scored)
    if kind == "nllb":
        letters = [piece for piece in pieces if len(piece) == 1]
        return transformers.NllbTokenizer({p: n for n, p in enumerate(special + letters)}, [])
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    return transformers.BartTokenizer({p: n for n, p in enumerate(special + alphabet)}, [])


class Saved:
    def __init__(self, kind, folder):
        torch.manual_seed(0)
        self.folder, self.tokenizer = folder / "model", make_tokenizer(kind, folder)
        languages = getattr(self.tokenizer, "id_to_lang_token", ())
        size = max([*self.tokenizer.get_vocab().values(), *languages]) + 1
        own = {"decoder_start_token_id": 2, "scale_embedding": kind != "bart"}
        if kind == "marian":
            own |= dict.fromkeys(("decoder_start_token_id", "pad_token_id"), size - 1)
            own["activation_function"] = "swish"
        kind = kind.replace("nllb", "m2m_100")
        config = transformers.AutoConfig.for_model(kind, vocab_size=size, **SIZES, **own)
        self.model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        for name, tensor in self.model.state_dict().items():  # Or biases would be 0.
            if (
                "embed_tokens" not in name
                and "lm_head" not in name
                and (kind, name[-23:]) != ("marian", ".embed_positions.weight")
            ):
                tensor += 0.3 * torch.randn_like(tensor)
        self.model.generation_config.update(
            num_beams=3, length_penalty=2.0, min_length=5, max_length=14, no_repeat_ngram_size=2,
            renormalize_logits=kind == "marian", bad_words_ids=[[config.pad_token_id]],
            forced_bos_token_id=0 if kind == "bart" else None,
        )  # fmt: skip
        self.model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)

    def generate(self, ids, **options):
        return self.model.generate(torch.tensor([ids]), **options)[0, 1:].tolist()

    def greedy(self, ids, **options):
        plain = {"num_beams": 1, "length_penalty": 1.0, "min_length": 0, "no_repeat_ngram_size": 0}
        return self.generate(ids, **plain | options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Saved("bart", tmp_path_factory.mktemp("bart"))


@pytest.mark.parametrize(
    "kind", ["bart", "marian", *(pytest.param(k, marks=pytest.mark.slow) for k in LANGUAGES)]
)
def test_text_gives_transformers_tokens_beams_and_scores(kind, tmp_path):
    own, ours, theirs, text = Saved(kind, tmp_path), {}, {}, TEXT
    if kind in LANGUAGES:
        own.tokenizer.src_lang, own.tokenizer.tgt_lang = LANGUAGES[kind]
        ours = dict(zip(("source_language", "target_language"), LANGUAGES[kind], strict=True))
    if kind == "marian":
        ours, text = {"target_language": "deu"}, f">>deu<< {TEXT}"
    encoded = own.tokenizer(text, text_target=ANSWER, return_tensors="pt")
    ids, labels = encoded.input_ids[0].tolist(), encoded.labels[0].tolist()
    if kind in LANGUAGES:
        theirs = {"forced_bos_token_id": labels[0]}
    decoder = spec_jax.load(own.folder, draft=own.folder, gamma=2)
    assert decoder.encode(TEXT, **ours) == ids

    greedy = decoder.generate(TEXT, max_new_tokens=12, **ours)
    assert greedy.tokens == own.greedy(ids, max_length=13, **theirs) and greedy.stats.accepted
    spoken = own.tokenizer.decode(greedy.tokens, skip_special_tokens=True)
    assert greedy.text == re.sub("__[a-z]+__", "", spoken)  # transformers keeps M2M100's languages.
    assert decoder.generate(TEXT, generation_config=True, **ours).tokens == own.generate(
        ids, **theirs
    )
    scored = decoder.score(TEXT, ANSWER, **ours)
    wanted = -len(labels) * own.model(**encoded).loss.item()
    assert (scored.tokens, scored.score) == (labels, pytest.approx(wanted, abs=1e-3))
    begun = decoder.generate(TEXT, prefix="Please", max_new_tokens=12, **ours)
    assert begun.tokens[:3] == labels[:3]  # With the language's token, or BART's forced one.
    for name in ours:
        with pytest.raises(
            InputError, match=f"{name} is needed.* {ours[name]}|{name} is needed.*are {ours[name]}"
        ):
            decoder.generate(TEXT, **ours | {name: None})
        with pytest.raises(InputError, match=f"{name} is unknown: 'xx'"):
            decoder.generate(TEXT, **ours | {name: "xx"})


@pytest.mark.parametrize(
    "options",
    [
        {"draft": "layers:1", "gamma": 3},
        pytest.param({"draft": "self"}, marks=pytest.mark.slow),
        pytest.param({"draft": "FOLDER", "tree": 4, "kernel": False}, marks=pytest.mark.slow),
        pytest.param({"draft": "lookup", "memory_limit": 70_000}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_batch_runs_until_its_positions_end(saved, options):
    draft = options["draft"].replace("FOLDER", str(saved.folder))
    decoder = spec_jax.load(saved.folder, **options | {"draft": draft})
    lifted = {"forced_eos_token_id": [], "suppress_tokens": [2]}
    results = decoder.generate(IDS, max_new_tokens=50, **lifted)
    theirs = {"max_length": POSITIONS, "forced_eos_token_id": None, "suppress_tokens": [2]}
    assert [result.tokens for result in results] == [saved.greedy(ids, **theirs) for ids in IDS]
    assert {(len(r.tokens), r.finish_reason) for r in results} == {(POSITIONS - 1, "length")}


def test_a_grammar_begins_after_the_forced_token(saved):
    result = spec_jax.load(saved.folder).generate(TEXT, regex="[ab]{3}", max_new_tokens=9)
    assert result.tokens[0] == 0 and re.fullmatch("[ab]{3}", result.text)


def test_what_it_cannot_do_is_refused(saved):
    by_name = spec_jax.load(saved.folder)
    as_object = spec_jax.load(by_name.engine.parts.target, tokenizer=saved.folder)
    for decoder in (by_name, as_object):
        with pytest.raises(InputError, match=f"encoder reads at most {POSITIONS}"):
            decoder.generate([[5] * (POSITIONS + 1)])
    with pytest.raises(InputError, match="leave target_language out"):
        by_name.generate(TEXT, target_language="de")


def test_a_trained_draft_keeps_the_config_of_any_family(saved, tmp_path):
    target = locate(saved.folder)()
    scaled = dataclasses.replace(tiny.CAUSAL, rotary_scaling=Llama3Scaling(8.0, 1.0, 4.0, 16))
    for config in (target.config, tiny.T5, scaled):
        write_draft(tmp_path, config, tiny.random_tensors(config, 0), target, {})
        assert repr(TrainedDraft(tmp_path).config) == repr(config)


def test_a_draft_of_another_family_must_agree_only_on_having_an_encoder(saved):
    config = locate(saved.folder)().config
    check_same_kind(tiny.T5, config)
    with pytest.raises(InputError, match="has an encoder"):
        check_same_kind(tiny.CAUSAL, config)


def test_a_family_without_heads_says_so(saved):
    with pytest.raises(InputError, match="head cannot be made for a model of the family bart"):
        design_head(Training("unused"), locate(saved.folder)().config)
