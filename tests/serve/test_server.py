"""One file, so that one worker warms up one server."""

import contextlib
import dataclasses
import json
import logging
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from spec_jax import Decoder, InputError
from spec_jax.checkpoints.checkpoint import Presets
from spec_jax.runtime.session import Session
from spec_jax.serve import worker
from spec_jax.serve.bodies import EXTRA_FIELDS, ChatBody, CompletionBody
from spec_jax.serve.options import ServeOptions
from spec_jax.serve.server import Server
from spec_jax.serve.sizes import Sizes
from spec_jax.text.answer import Answer
from tests.serve.conftest import KEY, OPTIONS, Client, byte_decoder

pytestmark = pytest.mark.optimized

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
ENDLESS = {"prompt": "x", "max_tokens": 3000, "min_new_tokens": 3000}
# Those of lm-evaluation-harness 0.4.13 and LangChain were recorded, with ids taken modulo 256.
CLIENT_BODIES = json.loads(Path(__file__).with_name("client_bodies.json").read_text())
RUNNING, QUEUED = "spec_jax_running", "spec_jax_queue_depth"
VARIED = [
    {"temperature": 0},
    {"temperature": 0.7, "seed": 5, "top_k": 9},
    {"temperature": 1.5, "seed": 2**63, "top_p": 0.8},
    {"temperature": 0, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "prefix": "ab"},
    {"temperature": 1, "seed": 1, "stop": ["e", "zz"], "min_new_tokens": 4},
    {"temperature": 0, "num_beams": 2, "length_penalty": 2.0},
    {"temperature": 1, "seed": 3, "eos_token_id": [7, 50, 99]},
    {"temperature": 1, "seed": 2, "min_p": 0.2, "frequency_penalty": 1, "logit_bias": {"7": 3}},
    {"temperature": 0, "regex": "[a-f]{2}-forced-[0-9]+", "presence_penalty": 1},
    {"temperature": 0, "prediction": "some text", "ignore_eos": True},
]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def outcome(name):
    return f'spec_jax_requests_total{{outcome="{name}"}}'


@pytest.fixture
def api(client):
    with openai.OpenAI(base_url=f"{client.server.url}/v1", api_key=KEY, max_retries=0) as api:
        yield api


@contextlib.contextmanager
def paused(client):
    """Holds the worker, so that what is sent meanwhile is all in flight together."""
    holding, go = threading.Event(), threading.Event()
    client.server.service.worker._inbox.put(lambda: (holding.set(), go.wait()))
    holding.wait()
    try:
        yield
    finally:
        go.set()


@pytest.mark.slow
def test_mixed_requests_get_generates_texts_and_compile_nothing(client, caplog, compilations):
    jobs = [
        ("prompt" * (1 + 7 * (n % 4)), 5 + 3 * n, VARIED[n % len(VARIED)]) for n in range(21)
    ] + [("words", 9, {"temperature": 0, "bad_words_ids": [[n] for n in range(100)]})]

    def ask(job):
        return client.post({"prompt": job[0], "max_tokens": job[1], **job[2]})[1]["choices"][0]

    with caplog.at_level(logging.DEBUG), ThreadPoolExecutor(len(jobs)) as threads:
        with paused(client):
            together = threads.map(ask, jobs)
            client.wait_for(QUEUED, len(jobs))
        answers = list(together), list(map(ask, jobs))
    assert not compilations and "promptprompt" not in caplog.text
    # One shape serves `generate` for all of these prompts.
    client.decoder.engine.shortest_bucket = 256
    for (prompt, limit, options), *choices in zip(jobs, *answers, strict=True):
        result = client.decoder.generate(prompt, max_new_tokens=limit, **options)
        for choice in choices:
            assert (choice["text"], choice["finish_reason"]) == (result.text, result.finish_reason)
            assert choice["spec_jax"]["tokens"] == result.tokens


def test_the_official_client(client, api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]
    prompts, asked = ["one", "and two"], {"model": "tiny", "n": 2, "seed": 4, "logprobs": 0}
    whole = api.completions.create(prompt=prompts, **asked)
    Completion.model_validate(whole.to_dict(), strict=True)
    # The protocol's defaults are 16 tokens at temperature 1.
    options = {"max_new_tokens": 16, "temperature": 1, "seed": 4, "num_return_sequences": 2}
    expected = [
        each
        for index, prompt in enumerate(prompts)
        for each in client.decoder.generate([prompt], sample_ids=[index], **options)[0].sequences
    ]
    assert [(c.index, c.text, c.logprobs.token_logprobs) for c in whole.choices] == [
        (index, each.text, each.logprobs) for index, each in enumerate(expected)
    ]
    tokens = sum(len(each.tokens) for each in expected)
    assert whole.usage.to_dict() == {
        "prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens,
        "prompt_tokens_details": {"cached_tokens": 0},
    }  # fmt: skip

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = api.completions.create(prompt=prompts, **asked, **streaming)
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [x for c in own for x in c.logprobs.token_logprobs] == choice.logprobs.token_logprobs
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    with pytest.raises(openai.NotFoundError, match="only model"):
        api.completions.create(model="/etc/passwd", prompt="x")
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="another").models.list()


def test_a_chat_whole_and_streamed(client, api):
    asked = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 60, "temperature": 0}
    expected = client.decoder.generate(MESSAGES, chat=True, max_new_tokens=60)
    whole = api.chat.completions.create(**asked, logprobs=True, top_logprobs=1, n=2)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    assert [choice.message.content for choice in whole.choices] == [expected.text] * 2
    assert [
        e.top_logprobs[0].logprob for e in whole.choices[0].logprobs.content
    ] == expected.logprobs
    assert whole.usage.prompt_tokens == len(client.decoder.encode(MESSAGES, chat=True))
    again = [
        *MESSAGES,
        whole.choices[0].message,
        {"role": "user", "content": [{"type": "text", "text": "?"}]},
    ]
    assert api.chat.completions.create(
        **asked | {"messages": again, "max_completion_tokens": 1}
    ).choices

    response, text = client.raw(asked | {"stream": True}, CHAT)
    assert response.getheader("Content-Type").startswith("text/event-stream")
    *events, done, end = text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    chunks = [
        ChatCompletionChunk.model_validate_json(e.removeprefix("data: "), strict=True)
        for e in events
    ]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text


def test_an_echoed_prompt_is_scored_piece_by_piece(client, api, monkeypatch):
    monkeypatch.setattr(client.server.service.worker, "sizes", Sizes(1000, 7))
    prompts = [list(range(40, 63)), [5]]
    expected = client.decoder.score([prompts[0][:1]], [prompts[0][1:]], top_logprobs=2)[0]
    asked = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 2, "temperature": 0}
    for count in (0, 3):
        whole = api.completions.create(**asked, max_tokens=count, extra_body={"ignore_eos": True})
        long, short = (choice.logprobs for choice in whole.choices)
        assert long.token_logprobs[:23] == [None, *expected.logprobs]
        assert [max(top.values()) for top in long.top_logprobs[1:23]] == [
            max(top.values()) for top in expected.top_logprobs
        ]
        assert (len(long.tokens), len(short.tokens)) == (23 + count, 1 + count)
        assert long.text_offset[:23] == list(range(23))
        assert whole.usage.completion_tokens == 2 * count


def test_logprobs_have_each_tokens_own_bytes(client):
    body = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3, "prefix": "a🦊", "seed": 0}
    (choice,) = client.post(body | {"max_tokens": 5}, CHAT)[1]["choices"]
    entries = choice["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[byte] for byte in "a🦊".encode()]
    assert [entry["token"] for entry in entries[:2]] == ["a", "bytes:\\xf0"]
    assert all(entry["logprob"] < 0 and len(entry["top_logprobs"]) == 3 for entry in entries)


def test_a_later_turn_reads_only_what_is_new(client):
    def cached(text, **fields):
        usage = client.post({"prompt": text, "max_tokens": 1} | fields)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    opening = "An opening that no other test has, of 50 letters. "
    assert [cached(opening + "One."), cached(opening + "Two.")] == [0, 48]
    assert [cached(opening, prompt_cache_key=key) for key in "aba"] == [0, 0, 48]


def test_a_required_tool_is_called_whole_and_streamed(api):
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": n, "parameters": schema}} for n in "ab"]
    asked = {"model": "tiny", "messages": MESSAGES[1:], "tools": tools, "seed": 1}
    asked["tool_choice"] = {"type": "function", "function": {"name": "b"}}
    whole = api.chat.completions.create(**asked)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    (choice,) = whole.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "b" and json.loads(call.function.arguments).keys() == {"on"}
    with api.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)  # Mistral's template takes no other.


class Switch(pydantic.BaseModel):
    on: bool


def test_what_the_client_parsed_can_be_sent_back_and_a_format_leaves_calls_alone(client, api):
    chat, asked = api.chat.completions, {"model": "tiny", "seed": 1, "response_format": Switch}
    answer = chat.parse(messages=MESSAGES, **asked).choices[0].message
    calling = {"tools": [openai.pydantic_function_tool(Switch)], "tool_choice": "required"}
    with chat.stream(messages=MESSAGES, **calling, **asked) as stream:
        called = stream.get_final_completion().choices[0].message
    (call,) = called.tool_calls
    assert isinstance(answer.parsed, Switch) and isinstance(call.function.parsed_arguments, Switch)
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    later = [*MESSAGES, answer, MESSAGES[1], called, result]
    assert chat.create(model="tiny", messages=later, max_tokens=1).choices

    def first_is(character):  # The model's tokens are bytes.
        (token,) = client.decoder.encode(character)
        free = asked | calling | {"tool_choice": "auto", "parallel_tool_calls": False}
        return chat.parse(messages=MESSAGES, logit_bias={token: 100, 256: 100}, **free).choices[0]

    assert first_is("<").finish_reason == "tool_calls"
    assert isinstance(first_is("{").message.parsed, Switch)


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_choices_are_ranked_even_if_they_outnumber_the_queue(client, api, stream):
    prompts, choices = ["abc", "Héllo"], [a + b for a in "abcdef" for b in "uvwxy"]
    wanted = [max(client.decoder.score(p, choices), key=lambda r: r.score).text for p in prompts]
    asked = {"model": "tiny", "prompt": prompts, "temperature": 0, "n": 2, "logprobs": 1}
    reply = api.completions.create(**asked, stream=stream, extra_body={"choices": choices})
    found = [each for part in (reply if stream else [reply]) for each in part.choices]
    found.sort(key=lambda each: each.index)
    assert [each.text for each in found] == [text for text in wanted for _ in range(2)]
    assert {each.finish_reason for each in found} == {"stop"}
    assert found[2].logprobs.tokens == [*wanted[1], ""]


@pytest.mark.parametrize("stream", [False, True])
def test_text_offsets_count_from_the_start_of_the_prompt(client, api, stream):
    def offsets(prompt, **fields):
        asked = {"model": "tiny", "max_tokens": 3, "logprobs": 0, "extra_body": {"prefix": "abc"}}
        reply = api.completions.create(prompt=prompt, stream=stream, **asked, **fields)
        parts = [part.choices[0].logprobs for part in (reply if stream else [reply])]
        return [offset for part in parts for offset in part.text_offset]

    assert offsets("Héllo") == offsets(client.decoder.encode("Héllo")) == [5, 6, 7]
    assert offsets("a<end>b", echo=True) == [0, 1, 6, 7, 8, 9]
    assert offsets([256, *client.decoder.encode("ab")], echo=True) == [0, 0, 1, 2, 3, 4]


def test_beams_can_be_turned_off_by_name():
    assert ServeOptions(num_beams="none").beam_kinds == []


@pytest.mark.parametrize("name", CLIENT_BODIES)
def test_what_real_clients_send_is_answered(client, name):
    body = CLIENT_BODIES[name] | {"model": "tiny"}
    status, reply = client.post(body, CHAT if "messages" in body else "/v1/completions")
    assert status == 200 and reply["choices"][0]["finish_reason"], reply


def test_a_request_has_its_own_end_tokens(client):
    def tokens(**fields):
        body = {"prompt": "abc", "seed": 0, **fields}
        return client.post(body)[1]["choices"][0]["spec_jax"]["tokens"]

    whole = tokens()
    assert len(whole) > 3 and tokens(eos_token_id=whole[2]) == whole[: whole.index(whole[2]) + 1]


def test_echo_beams_and_a_task(client):
    plain, echoed = (
        client.post({"prompt": "abc", "temperature": 0, "echo": echo})[1]["choices"][0]["text"]
        for echo in (False, True)
    )
    assert echoed == "abc" + plain
    beams = client.post({"prompt": "abc", "num_beams": 2, "n": 2})[1]["choices"]
    expected = client.decoder.generate(
        "abc", num_beams=2, num_return_sequences=2, max_new_tokens=16
    )
    assert [c["spec_jax"]["score"] for c in beams] == [each.score for each in expected.sequences]
    (choice,) = client.post({"prompt": "abc", "task": "short"})[1]["choices"]
    assert choice["text"] == client.decoder.generate("say abc", max_new_tokens=3).text


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 2.5},
        {"logit_bias": {"500": 1}},
        {"max_tokens": 0},
        {"regex": "a{"},
        {"choices": list(map(str, range(2049))), "temperature": 0},
        {"num_beams": 2, "regex": "a"},
        {"prediction": "abc"},  # This server's token rule would give another sample with it.
        {"suffix": "x"},
        {"best_of": 3},
        {"logprobs": 21},
        {"max_tokens": 3001},
        {"max_tokens": "5"},
        {"max_new_tokens": 5},
        {"temperature": 2.5},
        {"temperature": float("nan")},
        {"n": 65},
        {"stop": [""]},
        {"stream_options": {"include_usage": True}},
        {"stream": True, "num_beams": 2},
        {"num_beams": 3},
        {"eos_token_id": 5, "num_beams": 2},
        {"no_repeat_ngram_size": 17},
        {"bad_words_ids": [[999]]},
        {"logits_fn": "os.system"},
        {"draft": "gpt2"},
        {"prompt": "x" * 1001},
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [257]},
        {"prompt": "\ud800"},
        {"prompt": ["x"] * 25},
        {"prompt": ["x"] * 5, "n": 5, "temperature": 0},
        {"prompt_prefix": "x" * 400_000, "prompt": ["x"] * 3, "truncate_to": 8},
        {"echo": True, "prompt": "x" * 400_000, "n": 3, "truncate_to": 8},
        {"min_new_tokens": 3001},
        {"suppress_tokens": list(range(129))},
        {"prompt": None},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"tools": [{"type": "function"}], "messages": MESSAGES},
        {"response_format": {"type": "json_schema"}, "messages": MESSAGES},
        {"top_logprobs": 2, "messages": MESSAGES},
        {"tool_choice": "required", "messages": MESSAGES},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}, "messages": MESSAGES},
        {"messages": [{"role": "assistant"}]},
    ],
    ids=lambda fields: ascii(fields)[:40],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(client, fields):
    arguments = (fields, CHAT) if "messages" in fields else ({"prompt": "x"} | fields,)
    status, body = client.post(*arguments)
    error = ErrorObject.model_validate(body["error"], strict=True)
    assert (status, error.type, error.param) == (400, "invalid_request_error", next(iter(fields)))


def test_no_value_of_any_field_is_a_server_error(client):
    odd = [None, True, -1, 0, 2.5, 10**30, "", "x", "../x", [], [[]], [1.5], ["x"], [[1]], {"a": 1}]
    for kind, route in [(CompletionBody, "/v1/completions"), (ChatBody, CHAT)]:
        usual = {"messages": MESSAGES} if kind.is_chat else {"prompt": "x"}
        for name in {*kind.model_fields, *(() if kind.is_chat else EXTRA_FIELDS)}:
            for value in odd:
                response, text = client.raw(usual | {"max_tokens": 2, name: value}, route)
                assert response.status in (200, 400, 404), (name, value, text)


def test_a_callers_mistake_is_no_server_error(client):
    for depth in (33, 300, *range(960, 1000, 3)):
        assert (
            client.post(b'{"prompt": "a", "top_k": %s}' % (b"[" * depth + b"]" * depth))[0] == 400
        )
    nothing_left = {"bad_words_ids": [[n] for n in range(128)], "min_new_tokens": 1}
    status, body = client.post(
        {"prompt": "x", "suppress_tokens": [*range(128, 256)]} | nothing_left
    )
    assert (status, "left none" in body["error"]["message"]) == (400, True)
    assert client.post(None, "/health", "GET")[0] == 200


@pytest.mark.parametrize(
    "fields, count",
    [
        ({"min_new_tokens": 40}, 40),
        ({"min_total_tokens": 40}, 39),
        ({"prefix": "a" * 40}, 40),
        ({"task": "short", "min_new_tokens": 300}, 300),
        ({"task": "long"}, 3000),
    ],
)
def test_a_default_that_was_not_sent_is_never_an_error(client, fields, count):
    status, body = client.post({"prompt": "x", "temperature": 0} | fields)
    assert status == 200 and count <= body["usage"]["completion_tokens"] <= count + 1


def test_greedy_choices_and_unread_bodies_count_against_the_queue(client):
    with paused(client):
        held = client.send({"prompt": "x", "n": 23, "temperature": 0})
        client.wait_for(QUEUED, 1)
        assert client.post({"prompt": "x", "n": 2, "temperature": 0})[0] == 429
    assert len(json.load(held.getresponse())["choices"]) == 23
    held.close()
    with contextlib.ExitStack() as stack:
        for _ in range(24):
            silent = client.send(b"{", headers={"Content-Length": "9"})
            stack.enter_context(contextlib.closing(silent))
        eventually(lambda: client.post({"prompt": "x"})[0] == 429)
    eventually(lambda: client.post({"prompt": "x"})[0] == 200)


def test_health_fails_for_as_long_as_decoding_does(client, monkeypatch):
    def health():
        return client.post(None, "/health", "GET")[0]

    monkeypatch.setattr(worker, "RETRY_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(Session, "step", lambda *_, **__: 1 / 0)
        assert (client.post({"prompt": "x"})[0], health()) == (500, 503)
    eventually(lambda: health() == 200)


def test_a_checkpoints_long_lists_of_banned_tokens_are_served():
    plain = byte_decoder()
    rules = {"bad_words_ids": [[n] for n in range(200)], "suppress_tokens": [*range(50, 255), 256]}
    strict = Decoder(plain.engine, plain.encoder, plain.end_tokens, Presets(rules))
    options = ServeOptions(
        port=0, batch_size=1, max_prompt_tokens=8, max_new_tokens=8, num_beams=""
    )
    with Server(lambda: strict, options, "tiny").in_background() as server:
        keyless = Client(server)
        assert keyless.post({"prompt": "x"})[1]["choices"][0]["spec_jax"]["tokens"] == [255] * 8
        for headers in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
            assert keyless.post({"prompt": "x"}, headers=headers)[0] == 403
            assert keyless.post(None, "/metrics", "GET", headers=headers)[0] == 403


def test_bodies_routes_and_keys(client):
    neutral = {"prompt": "x", "presence_penalty": 0, "user": "u", "stop": None, "best_of": 1}
    assert client.post(neutral | {"top_p": 0, "seed": -1})[0] == 200
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b""):
        assert client.post(body)[0] == 400
    for body in (b" " * 1_000_001, iter([b" " * 500_001] * 2)):
        assert client.post(body)[0] == 413
    assert client.post(None, "/v1/embeddings")[1]["error"]["message"] == "Not Found"
    assert client.post(neutral, key="é")[0] == 401
    assert client.post(None, "/health", "GET", key="") == (200, {"status": "ok"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_those_who_leave_free_their_rows(client, stream):
    before = client.metric(outcome("abandoned")), client.metric("spec_jax_tokens_total")
    with paused(client):
        connections = [client.send(ENDLESS | {"n": 8, "stream": stream}) for _ in range(3)]
        client.wait_for(QUEUED, 24)
        response, _ = client.raw({"prompt": "x"})
        assert (response.status, response.getheader("Retry-After")) == (429, "1")
    client.wait_for(RUNNING, 4)
    for connection in connections:
        connection.close()
    client.wait_for(outcome("abandoned"), before[0] + 3)
    client.wait_for(RUNNING, 0)
    assert client.metric("spec_jax_tokens_total") - before[1] < 12 * 3000
    assert client.post({"prompt": "x"})[0] == 200


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_nobody(client):
    before = client.metric(outcome("finished"))
    with contextlib.closing(client.send(ENDLESS | {"stream": True, "n": 4, "logprobs": 0})) as deaf:
        client.wait_for(outcome("finished"), before + 1)
        assert client.post({"prompt": "x"})[0] == 200
        assert deaf.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_a_failure_ends_only_its_own_request(client, api, monkeypatch, caplog):
    result, step = Answer.result, Session.step

    def failing(answer):
        if len(answer.tokens) == 7:
            raise KeyError("a secret prompt")
        return result(answer)

    monkeypatch.setattr(Answer, "result", failing)
    bodies = [{"prompt": "x", "max_tokens": n, "min_new_tokens": n} for n in (5, 6, 7, 8)]
    with ThreadPoolExecutor(4) as threads:
        assert [status for status, _ in threads.map(client.post, bodies)] == [200, 200, 500, 200]
    monkeypatch.setattr(Session, "step", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(api.completions.create(model="tiny", prompt="x", stream=True))
    monkeypatch.setattr(Session, "step", step)
    assert client.post(bodies[0])[0] == 200
    assert "KeyError" in caplog.text and "secret prompt" not in caplog.text.replace(
        'KeyError("a secret prompt")', ""
    )


def test_the_metrics_count_an_answer(client):
    names = ["tokens_total", "rounds_total", "request_seconds_count", "first_token_seconds_count"]
    before = [client.metric(f"spec_jax_{name}") for name in names]
    stats = client.post({"prompt": "x"})[1]["choices"][0]["spec_jax"]["stats"]
    gained = [client.metric(f"spec_jax_{name}") - n for name, n in zip(names, before, strict=True)]
    assert gained == [stats["tokens"], stats["rounds"], 1, 1]


def test_a_port_in_use_and_a_model_that_fails_to_load(client):
    with pytest.raises(InputError, match="cannot listen"):
        Server(lambda: None, dataclasses.replace(OPTIONS, port=client.server.port), "")
    with pytest.raises(ZeroDivisionError), Server(lambda: 1 / 0, OPTIONS, "").in_background():
        pytest.fail("it cannot have started")


@pytest.mark.exhaustive
def test_5000_mixed_requests(client):
    """A tenth are abandoned and a tenth invalid. The others must equal the answer given alone."""
    kinds = [
        {"prompt": f"prompt {n}" * (1 + n % 19), "max_tokens": 4 + n % 9, **VARIED[n % len(VARIED)]}
        for n in range(70)
    ]
    expected = [client.post(body)[1]["choices"][0]["text"] for body in kinds]

    def ask(number):
        kind = random.Random(number).randrange(len(kinds))
        if number % 10 == 0:
            connection = client.send(ENDLESS | {"stream": True})
            connection.getresponse().close()
            return connection.close() is None
        if number % 10 == 1:
            return client.post(kinds[kind] | {"top_k": -2})[0] == 400
        if number % 2 or "num_beams" in kinds[kind]:
            return client.post(kinds[kind])[1]["choices"][0]["text"] == expected[kind]
        events = client.raw(kinds[kind] | {"stream": True})[1].split("\n\n")[:-2]
        return "".join(json.loads(e[6:])["choices"][0]["text"] for e in events) == expected[kind]

    names = [outcome(name) for name in ("finished", "abandoned", "refused", "failed")]
    before, memory = list(map(client.metric, names)), []
    with ThreadPoolExecutor(12) as threads:
        for first in range(0, 5000, 1000):
            assert all(threads.map(ask, range(first, first + 1000)))
            memory.append(client.metric("process_resident_memory_bytes"))
    client.wait_for(RUNNING, 0)
    assert [client.metric(n) - b for n, b in zip(names, before, strict=True)] == [4000, 500, 500, 0]
    assert memory[-1] - memory[1] < 15e6, memory
