"""A schema holds or is refused. These drive the matcher directly, with no model."""

import datetime
import json
import pathlib
import random
from typing import Annotated, Literal

import pydantic
import pytest

from spec_jax import InputError
from spec_jax.text import grammars
from spec_jax.text.tools import LLAMA_3, QWEN
from tests.text.random_schemas import (
    END,
    TOKENS,
    accepts,
    allowed_after,
    errors_of,
    matcher_of,
    random_document,
    walk,
)

INTEGER, NUMBER, STRING = ({"type": name} for name in ("integer", "number", "string"))
OWN_WORDS_LACK = ("coerce_one_of", "lenient", "Unimplemented", "Unsatisfiable", "\n", "Some(")


@pytest.mark.parametrize(
    "seeds", [range(1000), pytest.param(range(1000, 20_000), marks=pytest.mark.exhaustive)], ids=str
)
def test_every_finished_answer_fits_a_generated_schema(seeds):
    answers = 0
    for seed in seeds:
        schema, rng = random_document(seed), random.Random(seed)
        try:
            matcher = matcher_of(json_schema=schema)
        except InputError as error:
            assert not any(word in str(error) for word in OWN_WORDS_LACK), (seed, error)
            continue
        for text in filter(None, (walk(matcher, rng, 100) for _ in range(4))):
            assert not errors_of(text, schema), (seed, schema, text)
            answers += 1
    assert answers > 1.5 * len(seeds)


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62), 2**63 - 1], [2**63]),
        (INTEGER | {"maximum": 1234567890123456789}, [10**18], [1234567890123456790]),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.001], [0, "0.0"]),
        (NUMBER | {"exclusiveMaximum": 1}, [0.9, 0.99, -3], [1, "0.99999999999999999999"]),
        (NUMBER | {"minimum": 0.1, "maximum": 0.25}, [0.1, 0.2, 0.25], [0.26]),
        (NUMBER | {"minimum": 0, "multipleOf": 0.01}, [0.07, 3], [0.075]),
        (INTEGER | {"minimum": 1, "enum": [1, 2], "exclusiveMinimum": True}, [2], [1]),
        (STRING | {"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"1900-02-29"']),
        (STRING | {"format": "time"}, ['"23:59:59Z"'], ['"12:00:60Z"']),
        (STRING | {"format": "date-time"}, ['"2023-12-31T00:00:00Z"'], ['"2023-02-29T00:00:00Z"']),
        (STRING | {"minLength": 2, "maxLength": 2}, ['"🦊\\n"'], ['"🦊"', '"\\n"']),
        ({"properties": {"a": INTEGER}}, ['{"a": 1, "b": ""}'], ['{"a": 1, "\\u0061": ""}']),
        ({"prefixItems": [INTEGER], "additionalItems": False}, ["[1]"], ['[""]']),
        ({"type": "array", "uniqueItems": False, "maxItems": 2**31}, ["[1, 1]"], [1]),
        ({"$ref": "#/a/not", "a": {"not": STRING | {"format": "own"}}}, ['"b"'], [1]),
        ({"$ref": "#n", "$defs": {"a": {"$anchor": "n"} | INTEGER, "b": {"not": {}}}}, [1], [0.5]),
        ({"properties": {f"k{n}": INTEGER for n in range(2100)}}, ['{"k9": 1}'], ['{"k9": ""}']),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_hard_cases_are_enforced(schema, valid, invalid):
    matcher = matcher_of(json_schema=schema)
    assert [each for each in valid + invalid if accepts(matcher, str(each))] == valid


@pytest.mark.parametrize(
    "schema, cause",
    [
        ({"enum": [1234567890123456789]}, "1234567890123456789 has too many digits"),
        (INTEGER | {"minimum": 1234567890123456789}, "too many digits"),
        (INTEGER | {"multipleOf": 86400, "maximum": 10**9}, "multipleOf of 86400"),
        ({"oneOf": [INTEGER, NUMBER]}, "two branches of its oneOf; use anyOf"),
        ({"dependencies": {"a": ["b"]}}, "keyword dependencies cannot be enforced"),
        ({"type": "object", "minProperties": 2}, "minProperties cannot be enforced"),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#"}}, "no value could ever end"),
        ({"$ref": "http://127.0.0.1:9/a.json"}, "nothing is fetched"),
        ({"const": "\x1b"}, "control character"),
        (INTEGER | {"minimum": 0.2, "maximum": 0.8}, "no value fits it"),
        ({"required": True}, "required cannot be True"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_cause(schema, cause):
    with pytest.raises(InputError, match=cause):
        matcher_of(json_schema=schema)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    share: float = pydantic.Field(gt=0, lt=1)


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    folder: pathlib.Path
    photo: bytes
    password: pydantic.SecretStr
    neighbour: "Home | None" = None


def test_pydantic_reads_back_what_its_schema_allows():
    matcher, rng = matcher_of(json_schema=Home.model_json_schema()), random.Random(0)
    texts = filter(None, (walk(matcher, rng, 600) for _ in range(20)))
    assert {Home.model_validate_json(text).pet.kind for text in texts} == {"cat", "dog"}
    annotated = matcher_of(json_schema=pydantic.TypeAdapter(pydantic.UUID4).json_schema())
    assert accepts(annotated, '"any text"')


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


@pytest.mark.parametrize("form", [QWEN, LLAMA_3], ids=["tagged", "bare"])
def test_a_schema_shapes_only_the_text_of_an_answer_that_may_call_tools(form):
    def call(name, arguments):
        return json.dumps(arguments).join(form.around_arguments(name))

    def allowed(tools, **options):
        matcher = matcher_of(form, json_schema=answer, chat=True, tools=tools, **options)
        return [accepts(matcher, each) for each in texts]

    answer = {"type": "object", "properties": {"n": INTEGER}, "additionalProperties": False}
    count = {"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": INTEGER}}
    texts = ['{"n": 1}', '{"n": ""}', call("f", {"n": 1}), call("f", {"n": ""}), call("g", {})]
    assert allowed([tool("f", count)]) == [True, False, True, False, False]
    assert allowed([tool("f", count)], tool_choice="required") == [False, False, True, False, False]
    assert allowed([tool("f", count)], tool_choice="none") == [True, False, False, False, False]
    odd = {"not": {"required": ["n"]}}
    assert allowed([tool("f", count, strict=True), tool("g", odd)]) == [True, False] * 2 + [True]
    with pytest.raises(InputError, match="keyword not"):
        allowed([tool("g", odd, strict=True)])


def test_a_required_call_fits_generated_parameters():
    calls = 0
    for seed in range(300):
        parameters = {"properties": {"a": random_document(seed)}, "required": ["a"]}
        parameters["definitions"] = parameters["properties"]["a"].pop("definitions")
        if parameters["properties"]["a"].pop("$schema", None):
            continue
        try:
            matcher = matcher_of(chat=True, tools=[tool("f", parameters)], tool_choice="f")
        except InputError:
            continue
        if text := walk(matcher, random.Random(seed)):
            before, after = QWEN.around_arguments("f")
            assert not errors_of(text.removeprefix(before).removesuffix(after), parameters), seed
            calls += len(QWEN.parse(text, ["f"]))
    assert calls > 50


def test_a_matcher_that_meets_a_limit_allows_nothing_more(monkeypatch):
    monkeypatch.setattr(grammars, "PARSER_LIMITS", {"max_items_in_row": 50})
    schema = {"type": "object", "properties": {f"k{n}": INTEGER for n in range(60)}}
    options = grammars.Options(json_schema=schema)
    compiled = grammars.Grammars(TOKENS).compiled(options, False, QWEN)
    matcher = grammars.GrammarMatcher(compiled, [END], range(99))
    assert not allowed_after(matcher, list(b'{"k1": 1, ')).any()
