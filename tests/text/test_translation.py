"""`Decoder.translate`: real T5 against `generate`, and the other families against transformers."""

import json

import pytest

import spec_jax
from spec_jax import InputError
from spec_jax.loading.loader import prepare
from spec_jax.text.language_pairs import language_pair
from spec_jax.text.missing_letters import MissingLetters
from tests.conftest import T5_SMALL
from tests.models.test_bart import Saved

ENDE = {"source_language": "en", "target_language": "de"}


def kinds(translation):
    return [(problem.line, problem.kind) for problem in translation.problems]


def test_each_sentence_is_what_generate_gives(decoder):
    sentences = ["Good morning.", "The international team is well-known.", "Thank you."]
    a, b, c = decoder.generate([f"translate English to German: {each}" for each in sentences])
    text = "Good morning. The inter-\nnational team is well-\nknown.\n\n- Thank you.\n- 12 :-)\n"
    translation = decoder.translate(text, **ENDE)
    assert translation.text == f"{a.text} {b.text}\n\n- {c.text}\n- 12 :-)\n"
    assert not translation.problems
    assert translation.stats.tokens == sum(len(each.tokens) for each in (a, b, c))
    assert (
        "a.org/inter-national" in decoder.translate("See www.a.org/inter-\nnational", **ENDE).text
    )
    assert decoder.translate("", **ENDE).text == ""


def test_markup_and_characters_that_t5_lacks_come_back(decoder):
    text = "Hello {name}, you have %d new messages 😀\nPress <b>Save</b> now.\n"
    text += "Mr. Muñoz is here.\n你好"
    translation = decoder.translate(text, keep_lines=True, **ENDE)
    first, second, third, fourth = translation.text.split("\n")
    assert first.startswith("Hallo {name}, ") and first.endswith(" %d neue Nachrichten 😀")
    assert "<b>Speichern</b>" in second and third == "Herr Muñoz ist hier." and fourth == "你好"
    assert kinds(translation) == [(3, "copied"), (4, "copied")]


def test_a_letter_that_t5_cannot_write_does_not_vanish(decoder):
    translation = decoder.translate("Open the file.", **ENDE)
    assert (translation.text, kinds(translation)) == ("Öffnen Sie die Datei.", [(1, "unknown")])
    letters = MissingLetters(decoder.tokenizer, decoder.encoder.spelling)
    tokens = decoder.tokenizer.encode("Änderung: cœur, œuvre, señor")
    assert letters.text(tokens) == "Änderung: cœur, œuvre, se\ufffdor"


def test_a_limit_and_a_lost_placeholder_are_reported(decoder, caplog):
    text = "\nWe sent the long letter to {name} today."
    translation = decoder.translate(text, max_new_tokens=3, **ENDE)
    assert translation.text.count("{name}") == 1
    assert kinds(translation) == [(2, "length"), (2, "pieces")]
    assert "line 2: the translation stopped at the token limit" in caplog.text


@pytest.mark.parametrize(
    "options, message",
    [
        (
            {"source_language": "de", "target_language": "en"},
            "de to en; its pairs are en to de, en",
        ),
        ({}, "give source_language and target_language; its pairs"),
        ({"target_language": 3}, "must be a code"),
        (ENDE | {"truncate_to": 5}, "translate takes no truncate_to"),
        (ENDE | {"format": "pdf"}, "format must be one of"),
    ],
)
def test_what_it_cannot_do_is_refused(decoder, options, message):
    with pytest.raises(InputError, match=message):
        decoder.translate("Hello.", **options)


def test_half_a_character_is_refused_with_its_line(decoder):
    with pytest.raises(InputError, match="line 3: "):
        decoder.translate("One.\n\nTwo \ud800.", **ENDE)


def chosen(folder, source, target, **others):
    loader = prepare(folder)
    keywords = {"source_language": source, "target_language": target, **others}
    return language_pair(loader.encoder, loader.target.presets, keywords).keywords


def test_t5_takes_any_usual_code_or_a_prefix():
    assert chosen(T5_SMALL, "en-GB", "fra") == {"prompt_prefix": "translate English to French: "}
    assert chosen(T5_SMALL, "de", "en", prompt_prefix="mine: ") == {"prompt_prefix": "mine: "}


@pytest.mark.parametrize(
    "kind, codes",
    [
        ("marian", (None, "deu")),
        pytest.param("nllb", ("eng_Latn", "deu_Latn"), marks=pytest.mark.slow),
        pytest.param("m2m_100", ("en", "de"), marks=pytest.mark.slow),
        pytest.param("mbart", ("en_XX", "de_DE"), marks=pytest.mark.slow),
    ],
)
def test_the_same_call_gives_transformers_text_in_every_family(kind, codes, tmp_path):
    own, sentences, wanted = Saved(kind, tmp_path), ["The ferry.", "Please close."], []
    for sentence in sentences:
        first = {}
        if kind == "marian":
            sentence = f">>deu<< {sentence}"
        else:
            own.tokenizer.src_lang, own.tokenizer.tgt_lang = codes
            first["forced_bos_token_id"] = own.tokenizer(text_target="").input_ids[0]
        # Random weights would write other languages' tokens, and the unknown one.
        spoken = own.tokenizer(" ".join(sentences), add_special_tokens=False).input_ids
        banned = sorted(set(range(own.model.config.vocab_size)) - {*spoken, *first.values()})
        banned.remove(own.tokenizer.eos_token_id)
        ids = own.tokenizer(sentence).input_ids
        tokens = own.greedy(ids, max_length=9, suppress_tokens=banned, **first)
        tokens = [token for token in tokens if token not in first.values()]
        wanted.append(" ".join(own.tokenizer.decode(tokens, skip_special_tokens=True).split()))
    decoder, options = spec_jax.load(own.folder), {"max_new_tokens": 8, "suppress_tokens": banned}
    assert decoder.translate(" ".join(sentences), **ENDE, **options).text == " ".join(wanted)

    # Its encoder has 40 positions.
    long = decoder.translate("the ferry leaves, " * 12, **ENDE, **options)
    parts = [problem.source for problem in long.problems if problem.kind == "split"]
    assert " ".join(parts) == ("the ferry leaves, " * 12).strip()
    with pytest.raises(InputError, match=f"no target_language 'tlh'; it can be .*{codes[1]}"):
        decoder.translate("Hello.", source_language="en", target_language="tlh")


def test_a_code_means_a_language_in_a_script(tmp_path):
    folder = Saved("nllb", tmp_path).folder
    usual = {"zh": "zho_Hans", "zh-TW": "zho_Hant", "ar": "arb_Arab", "no": "nob_Latn"}
    for ours, its in (usual | {"ak": "aka_Latn", "pt-BR": "por_Latn", "fa": "pes_Arab"}).items():
        assert chosen(folder, "en", ours) == {"source_language": "eng_Latn", "target_language": its}
    for target, message in ("sr-Latn", "has no target_language"), ("en", "are both eng_Latn"):
        with pytest.raises(InputError, match=message):
            chosen(folder, "en", target)


def test_a_marian_for_one_pair_refuses_any_other(tmp_path):
    folder = Saved("marian", tmp_path).folder
    vocabulary, settings = folder / "vocab.json", folder / "tokenizer_config.json"
    vocabulary.write_text(vocabulary.read_text().replace(">>", "no"))
    saved = json.loads(settings.read_text())
    settings.write_text(json.dumps(saved | {"source_lang": "en", "target_lang": "de"}))
    assert chosen(folder, "en", "de") == chosen(folder, None, None) == {}
    with pytest.raises(InputError, match="no source_language 'de'; it can be en"):
        chosen(folder, "de", "en")
    settings.write_text(json.dumps(saved | {"source_lang": "roa", "target_lang": "en"}))
    assert chosen(folder, "fr", "en") == {}
