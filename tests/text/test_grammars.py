import json
import re

import jsonschema
import numpy as np
import pytest

import spec_jax
from spec_jax import InputError, Session
from spec_jax.runtime.scoring import answer_log_probs
from spec_jax.text.options import Options
from spec_jax.text.request_builder import RequestBuilder
from spec_jax.text.tools import QWEN

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "favourite_colour": {"enum": ["grün", "red"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "favourite_colour", "age"],
    "additionalProperties": False,
}
PROMPT = "A person, as JSON: "


@pytest.fixture(scope="module")
def gpt2():
    return spec_jax.load("openai-community/gpt2", draft="distilbert/distilgpt2", gamma=3)


def test_greedy_json_is_a_naive_decoders_under_the_same_mask(gpt2):
    result = gpt2.generate(PROMPT, json_schema=PERSON)
    jsonschema.validate(json.loads(result.text), PERSON)
    assert result.finish_reason == "stop" and result.stats.tokens_per_round > 2
    log_probs = answer_log_probs(gpt2.engine.parts.target, gpt2.encode(PROMPT), result.tokens)
    matcher = gpt2.encoder.grammars.compiled(Options(json_schema=PERSON), False, QWEN).deep_copy()
    for token, own in zip(result.tokens[:-1], log_probs, strict=False):
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(own)] > 0
        assert token == np.where(allowed, own, -np.inf).argmax()
        matcher.consume_token(token)


def test_without_a_draft_the_forced_text_is_still_guessed(gpt2):
    plain, drafted = (d.generate(PROMPT, json_schema=PERSON) for d in (gpt2.without_draft(), gpt2))
    assert (plain.tokens, plain.logprobs) == (drafted.tokens, drafted.logprobs)
    assert plain.stats.accepted >= 6


@pytest.mark.slow
def test_rows_with_other_grammars_and_none_share_a_batch(gpt2):
    kinds = [
        {"json_schema": PERSON, "temperature": 1.0},
        {"regex": r"[A-Z][a-z]{2,6} is \d\d", "temperature": 0.7},
        {"choices": ["Ann", "Anna", "🦊"], "temperature": 2.0},
        {},
    ]
    kinds = [each | {"seed": 3, "max_new_tokens": 50} for each in kinds]
    prompt, ends, tokens = gpt2.encoder.encode(PROMPT), gpt2.end_tokens, {}
    with Session(gpt2.engine, ends, 4) as session:
        for kind in kinds:
            (request,) = RequestBuilder(gpt2.encoder, Options(**kind), ends).requests(prompt, 0)
            tokens[session.submit(request)] = []
        while len(session):
            for update in session.step():
                tokens[update.handle] += update.tokens
    alone = [gpt2.without_draft().generate(PROMPT, **kind) for kind in kinds]
    assert list(tokens.values()) == [each.tokens for each in alone]
    assert re.fullmatch(kinds[1]["regex"], alone[1].text) and alone[2].text in kinds[2]["choices"]


def test_odd_but_valid_grammars_are_taken(gpt2):
    gpt2.results([PROMPT], json_schema={"type": "object", "properties": {"properties": True}})
    with pytest.raises(InputError, match="json_schema cannot be used"):
        gpt2.results([PROMPT], json_schema={"type": "object", "properties": 5})
    assert gpt2.generate(PROMPT, choices=['a\x7f"\\b'], temperature=1).text == 'a\x7f"\\b'


def test_t5_keeps_to_choices_and_to_a_pattern(decoder):
    prompt = "translate English to German: Yes, in 1999."
    sampled = decoder.generate(prompt, choices=["Nein", "Ja, gern"], temperature=0.01, seed=0)
    assert sampled.text == "Ja, gern"
    pattern = r"(Ja|Ł), [a-z{]{2} \d{4}/\d"
    sampled = [
        d.generate(prompt, regex=pattern, temperature=1, seed=0)
        for d in (decoder, decoder.without_draft())
    ]
    assert re.fullmatch(pattern, sampled[0].text) and sampled[0].tokens == sampled[1].tokens


def test_a_checkpoints_settings_for_free_text_give_way_to_a_grammar(decoder):
    """T5's summaries have at least 30 tokens, of which no three come twice."""
    options = {"task": "summarization", "num_beams": 1, "max_new_tokens": 40}
    assert decoder.generate("A goal.", choices=["sport"], **options).text == "sport"
    found = decoder.generate("A goal.", regex="(la ){6}la", **options)
    assert (found.text, found.finish_reason) == ("la " * 6 + "la", "stop")


def test_a_callers_minimum_length_holds_for_as_long_as_the_grammar_can_go_on(decoder):
    def answer(pattern, least):
        prompt = "translate English to German: Yes."
        return decoder.generate(prompt, regex=pattern, min_new_tokens=least, max_new_tokens=40)

    assert answer(r"Ja\.( Ja\.)*", 0).text == "Ja."
    assert len(answer(r"Ja\.( Ja\.)*", 6).tokens) > 6
    bounded = answer(r"Ja\.( Ja\.)?", 30)
    assert (bounded.text, bounded.finish_reason) == ("Ja. Ja.", "stop")


CAPITALS = ["Thessaloniki", "Rome", "Paris", "The Hague"]


@pytest.mark.parametrize("kind", ["decoder", "gpt2"])
def test_greedy_choices_give_what_score_ranks_first(kind, request):
    model = request.getfixturevalue(kind)
    prompts = [f"translate English to French: {each}" for each in ("Rome", "Paris", "The")]
    choices = [" " * (kind == "gpt2") + each for each in CAPITALS]
    wanted = [max(model.score(each, choices), key=lambda r: r.score) for each in prompts]
    found = model.generate(prompts, choices=choices, batch_size=4)
    assert [(each.text, each.finish_reason) for each in found] == [(w.text, "stop") for w in wanted]
    assert found[0].logprobs[: len(wanted[0].tokens)] == wanted[0].logprobs
    assert all(each.tokens[-1] in model.end_tokens for each in found)
    stream = model.stream(prompts[0], choices=choices)
    assert (list(stream), stream.result.tokens) == ([wanted[0].text], found[0].tokens)
    cut = model.generate(prompts[0], choices=choices, max_new_tokens=1)
    assert (cut.tokens, cut.finish_reason) == (found[0].tokens[:1], "length")
    assert cut.text and wanted[0].text.startswith(cut.text)


@pytest.mark.slow
def test_a_chats_choice_does_not_win_by_its_first_letters_or_by_beginning_another():
    chat = spec_jax.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (
        chat.generate("What is the capital of Italy?", chat=True, choices=CAPITALS).text == "Rome"
    )
    question = "What is 5 + 5? Answer with the number."
    assert chat.generate(question, chat=True, choices=["1", "10", "7"]).text == "10"


@pytest.mark.slow
def test_beams_keep_to_a_grammar(decoder):
    choices = ["Guten Morgen.", "Guten Abend.", "Hallo"]
    options = {"choices": choices, "num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 12}
    found = decoder.generate("translate English to German: Good morning.", **options)
    assert found.text == choices[0] and found.sequences[1].text in choices


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"json_schema": PERSON}, "'{' '}'.*cannot spell"),
        ({"choices": ["Łódź"]}, "'Ł'.*cannot spell"),
        ({"regex": "Ł+"}, "can spell no text"),
        ({"regex": "a{"}, "unclosed"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 4}}, "minimum"),
        ({"json_schema": {"description": "a" * 200_000}}, "the limit is 200,000"),
        ({"json_schema": "{}"}, "a dictionary"),
        ({"choices": []}, "a list of strings"),
        ({"choices": "yes"}, "a list of strings"),
        ({"choices": ["a"], "regex": "a"}, "only one of regex and choices"),
        ({"regex": "a,b", "stop": ","}, "stop could break"),
        ({"json_schema": {"type": "array", "$defs": 5, "items": 5}}, "json_schema cannot be used"),
        ({"choices": ["a"], "logit_bias": {5: 1}}, "logit_bias cannot go with greedy choices"),
        ({"choices": ["a"], "min_new_tokens": 30}, "min_new_tokens cannot go with greedy choices"),
        ({"json_schema": {"type": "string", "pattern": "Ł"}}, "no string fits"),
        ({"choices": ["a"], "prefix": "b"}, "prefix could break"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_kept_to_is_refused_at_once(decoder, options, cause):
    with pytest.raises(InputError, match=cause):
        decoder.results(["a prompt"], **options)
