"""One request to either route: from its body to rows to decode, and from those to its response."""

import dataclasses
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any

from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_NEW_TOKENS
from spec_jax.runtime.requests import Request
from spec_jax.serve.bodies import EXTRA_FIELDS, Body
from spec_jax.serve.errors import ApiError
from spec_jax.serve.options import MAX_BODY_BYTES, ServeOptions
from spec_jax.serve.worker import Progress, Worker
from spec_jax.text.answer import Answer
from spec_jax.text.decoder import Decoder
from spec_jax.text.detokenizer import Detokenizer
from spec_jax.text.draws import each_draw
from spec_jax.text.options import Options
from spec_jax.text.presets import resolve_options
from spec_jax.text.result import Result
from spec_jax.text.stream import SettledText

Json = dict[str, Any]
PROTOCOL_NAMES = {"max_new_tokens": "max_tokens", "num_return_sequences": "n"}


def refusal(error: InputError, body: Body) -> ApiError:
    """With the protocol's names, and the first field that the message mentions as its `param`."""
    message = re.sub("|".join(PROTOCOL_NAMES), lambda name: PROTOCOL_NAMES[name[0]], str(error))
    prompt = "messages" if body.is_chat else "prompt"
    fields = {*EXTRA_FIELDS, "max_tokens", "n", "stream", "prompt", "messages"}
    named = next((word for word in re.findall(r"\w+", message) if word in fields), prompt)
    return ApiError(400, message, prompt if named == "prompt" else named)


class _Choice:
    """Turns one answer's tokens into the parts of a choice."""

    def __init__(self, index: int, answer: Answer, body: Body, echoed: str) -> None:
        self._index, self._body, self._echoed = index, body, echoed
        self._text = SettledText(answer)
        self._pieces = Detokenizer(answer.renderer, hold_bytes=False)
        self._count = self._offset = 0  # The tokens so far, and their characters.

    def more(self, tokens: list[int], logprobs: list[float]) -> Json | None:
        text = self._text.add(tokens)
        wanted = text or self._body.top_count is not None
        return self._part(text, tokens, logprobs) if wanted else None

    def rest(self, result: Result) -> Json:
        new = slice(self._count, None) if self._body.top_count is not None else slice(0)
        part = self._part(self._text.rest(result), result.tokens[new], result.logprobs[new])
        own = {
            name: getattr(result, name)
            for name in ("tokens", "score", "seed", "truncated", "unknown_characters", "lossy")
        }
        own["stats"] = result.stats.as_dict()
        return part | {"finish_reason": result.finish_reason, "spec_jax": own}

    def _part(self, text: str, tokens: list[int], logprobs: list[float]) -> Json:
        text, self._echoed = self._echoed + text, ""
        if not self._body.is_chat:
            content: Json = {"text": text}
        elif self._body.stream:
            content = {"delta": {"content": text} if text else {}}
        else:
            content = {"message": {"role": "assistant", "content": text, "refusal": None}}
        scores = None if self._body.top_count is None else self._logprobs(tokens, logprobs)
        return {"index": self._index, **content, "logprobs": scores, "finish_reason": None}

    def _logprobs(self, tokens: list[int], logprobs: list[float]) -> Json:
        """The one likeliest token can be asked for only when it is the one that was chosen."""
        pieces, offsets = list(map(self._pieces.add, tokens)), []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(piece)
        self._count += len(tokens)
        pairs = list(zip(pieces, logprobs, strict=True))
        if not self._body.is_chat:
            top = [{piece: value} for piece, value in pairs]
            return {
                "tokens": pieces,
                "token_logprobs": logprobs,
                "top_logprobs": top,
                "text_offset": offsets,
            }
        entries = ({"token": p, "logprob": value, "bytes": list(p.encode())} for p, value in pairs)
        count = self._body.top_count or 0
        return {"content": [e | {"top_logprobs": [e] * count} for e in entries], "refusal": None}


class Completion:
    """Checks and encodes a request, which may take a while. Raises InputError or ApiError."""

    def __init__(self, body: Body, worker: Worker, serving: ServeOptions, model: str) -> None:
        decoder = worker.decoder
        self._body, options = body, _options(body, decoder, serving)
        count = body.n if "n" in body.model_fields_set else options.num_return_sequences
        _check_size(body, options, count, serving)
        encoder, encoded = decoder.encoder.for_options(options), []
        prefix, ends = encoder.encode_prefix(options), options.end_tokens(decoder.end_tokens)
        own_ends = () if set(ends) == set(decoder.end_tokens) else ends

        def request(ids: list[int], options: Options, index: int) -> Request:
            made = encoder.request(ids, options, index, prefix)
            return dataclasses.replace(made, end_tokens=own_ends, eager=False)

        for index, prompt in enumerate(body.prompts):
            with locating(f"prompt {index}" if len(body.prompts) > 1 else None):
                encoded.append(encoder.encode(prompt))
                worker.check(request(encoded[-1], options, index))  # Before any more work.
        draws = each_draw(options)
        self.requests = [request(ids, draw, i) for i, ids in enumerate(encoded) for draw in draws]
        self.answers = list(map(decoder.answer_for, self.requests))

        # One row gives several choices if it is a beam search, or greedy and so always the same.
        self.choices_per_row = count // len(draws)
        self._choices = []
        for number, (row, answer) in enumerate(zip(self.requests, self.answers, strict=True)):
            echoed = body.prompts[row.sample_id] if getattr(body, "echo", False) else ""
            text = echoed if isinstance(echoed, str) else answer.renderer.decode(row.ids)
            indices = range(number * self.choices_per_row, (number + 1) * self.choices_per_row)
            self._choices.append([_Choice(index, answer, body, text) for index in indices])
        self.unfinished = len(self.requests)
        self._prompt_tokens, self._tokens = sum(map(len, encoded)), 0
        kind = "chat.completion" + ".chunk" * body.stream if body.is_chat else "text_completion"
        name = f"{'chatcmpl' if body.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def opening(self) -> Iterator[Json]:
        """The parts that begin a stream."""
        for index in range(len(self.requests) * self.choices_per_row if self._body.is_chat else 0):
            delta = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def parts(self, progress: Progress) -> list[Json]:
        """What it adds to the choices. Unless they are streamed, each comes whole."""
        choices, result = self._choices[progress.number], progress.result
        if result is None:
            return list(filter(None, (c.more(progress.tokens, progress.logprobs) for c in choices)))
        self.unfinished -= 1
        is_search = self.requests[progress.number].options.beams
        results = result.sequences if is_search else [result] * len(choices)
        self._tokens += sum(len(each.tokens) for each in results)
        return [choice.rest(each) for choice, each in zip(choices, results, strict=False)]

    def response(self, choices: list[Json]) -> str:
        """The whole response, or a stream's last chunk, as JSON."""
        usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        usage["total_tokens"] = self._prompt_tokens + self._tokens
        # One at a time, because no other thread can run during a call of `json.dumps`.
        listed = ", ".join(map(json.dumps, sorted(choices, key=lambda choice: choice["index"])))
        rest = json.dumps(self._head | {"usage": usage}).removesuffix("}")
        return f'{rest}, "choices": [{listed}]}}'

    def chunk(self, part: Json) -> Json:
        return self._head | {"choices": [part]} | ({"usage": None} if self.streams_usage else {})

    @property
    def streams_usage(self) -> bool:
        return self._body.stream_options is not None and self._body.stream_options.include_usage


def _check_size(body: Body, options: Options, count: int, serving: ServeOptions) -> None:
    """A short body can ask for much: a prefix goes with each prompt, and an echo with each n."""
    if len(body.prompts) * count > serving.max_queue:
        raise ApiError(400, f"prompts times n may be at most {serving.max_queue}", "prompt")
    characters = sum(len(prompt) for prompt in body.prompts if isinstance(prompt, str))
    sizes = {
        "prompt_prefix": characters + len(options.prompt_prefix) * len(body.prompts),
        "echo": characters * count * getattr(body, "echo", False),
    }
    for name, size in sizes.items():
        if size > MAX_BODY_BYTES:
            limit = f"the limit is {MAX_BODY_BYTES:,}"
            raise ApiError(400, f"with {name} the prompts have {size:,} characters; {limit}", name)


def _within_limits(
    keywords: dict[str, Any], body: Body, decoder: Decoder, serving: ServeOptions
) -> Options:
    """The defaults give way to what the caller sent, and to what the server can do."""
    if body.max_tokens is not None:
        options = resolve_options(keywords, decoder.presets)
    else:
        least = keywords.pop("min_new_tokens", None)
        options = resolve_options(keywords, decoder.presets)
        roomy = dataclasses.replace(options, max_new_tokens=MAX_NEW_TOKENS)
        roomy = roomy if least is None else dataclasses.replace(roomy, min_new_tokens=least)
        prefix = decoder.encoder.encode_prefix(roomy)
        needed = options.max_new_tokens, roomy.min_new_tokens, roomy.min_total_tokens, len(prefix)
        most = min(max(needed), serving.max_new_tokens)
        least = min(options.min_new_tokens, most) if least is None else least
        options = dataclasses.replace(options, max_new_tokens=most, min_new_tokens=least)
    if options.beams and "beam_rules" not in keywords:  # The checkpoint's settings ask for beams.
        if serving.beam_rules == "t5x" and "early_stopping" not in keywords:
            options = dataclasses.replace(options, early_stopping=False)  # T5X's search has none.
        options = dataclasses.replace(options, beam_rules=serving.beam_rules)
    return options


def _options(body: Body, decoder: Decoder, serving: ServeOptions) -> Options:
    if body.is_chat and not decoder.encoder.has_chat_template:
        raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
    options = _within_limits(body.keywords(serving), body, decoder, serving)
    if "n" in body.model_fields_set:
        count = body.n if options.temperature or options.beams else 1
        options = dataclasses.replace(options, num_return_sequences=count)
    options.check_lossless(decoder.engine.parts.verifier.lossy)
    if body.stream and options.beams:
        raise InputError("stream cannot go with beams, whose best text is known only at the end")
    takes_likeliest = not (
        options.temperature or options.beams or decoder.engine.parts.verifier.lossy
    )
    if (body.top_count or 0) > takes_likeliest:
        name = "top_logprobs" if body.is_chat else "logprobs"
        raise ApiError(
            400, f"{name} must be 0, or 1 when greedy: only chosen tokens' scores are kept", name
        )
    return decoder.with_seed(options)
