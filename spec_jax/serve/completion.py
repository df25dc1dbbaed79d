"""One request to either route: from its body to rows to decode, and from those to its response."""

import dataclasses
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from spec_jax.errors import InputError, locating
from spec_jax.limits import MAX_NEW_TOKENS
from spec_jax.runtime.requests import Request
from spec_jax.serve.bodies import Body
from spec_jax.serve.choices import Choice, Json, Scored, scored
from spec_jax.serve.errors import ApiError
from spec_jax.serve.options import MAX_BODY_BYTES, MAX_RANKED_CHOICES
from spec_jax.serve.worker import Job, Progress, Worker
from spec_jax.text.chat import is_conversation
from spec_jax.text.options import Options
from spec_jax.text.presets import resolve_options
from spec_jax.text.prompts import EncodedPrompt, PromptEncoder
from spec_jax.text.request_builder import RequestBuilder
from spec_jax.text.result import Result
from spec_jax.text.truncation import wrapping

COMPLETION_TOKENS = 16  # The protocol's default limit. A chat has none.


@dataclasses.dataclass
class _Prompt:
    """One of a request's prompts, with the numbers of its rows."""

    encoded: EncodedPrompt
    cached_tokens: int  # The fewest that any of its rows had.
    scoring: list[int] = dataclasses.field(default_factory=list)
    ranked: list[int] = dataclasses.field(default_factory=list)  # For the option `choices`.
    # Those that are unfinished, by their row. It is negative where they have no row of their own.
    choices: dict[int, list[Choice]] = dataclasses.field(default_factory=dict)


class Completion:
    """Checks a body and fills `job` with its rows, which may take a while.

    A mistake in the body is an InputError or an ApiError. Each prompt has a row to decode for
    each of its samples, or a row to score for each of its greedy `choices`. With `echo` and
    `logprobs`, it also has rows that score the prompt, piece by piece.
    """

    def __init__(self, body: Body, job: Job, worker: Worker, model: str) -> None:
        self._body, self._job = body, job
        decoder, options = worker.decoder, _options(body, worker)
        count = body.n or options.num_return_sequences
        _check_size(body, options, count, worker.options.max_queue)
        self._builder = builder = RequestBuilder(decoder.encoder, options, decoder.end_tokens)
        encoder, ranks, encoded = builder.encoder, options.ranks_choices, []
        own_ends = () if set(builder.end_tokens) == set(decoder.end_tokens) else builder.end_tokens

        def requests(prompt: EncodedPrompt, index: int) -> list[Request]:
            made = builder.requests(prompt, index)
            return [dataclasses.replace(each, end_tokens=own_ends, eager=False) for each in made]

        def add(request: Request) -> int:
            return job.add(request, decoder.answer_for(request))

        for index, given in enumerate(body.prompts):
            with locating(f"prompt {index}" if len(body.prompts) > 1 else None):
                prompt = encoder.encode(_with_end_token(given, encoder))
                encoded.append((prompt, rows := requests(prompt, index)))
                # Before any more work.
                worker.check(max(rows, key=lambda row: row.options.max_new_tokens))
        # One row gives several choices if it is a beam search, or greedy and so always the same.
        job.choices_per_row = count if ranks else count // builder.requests_per_prompt
        # A scored prompt must come first, and the winner of a ranking is known only at the end.
        job.streams = body.stream and not (body.scores_prompt or ranks)
        self._prompts: list[_Prompt] = []
        for index, ((prompt, rows), given) in enumerate(zip(encoded, body.prompts, strict=True)):
            ids = prompt.ids
            self._prompts.append(own := _Prompt(prompt, 0 if body.scores_prompt else len(ids)))
            for piece in _pieces(ids, worker.sizes.answer) if body.scores_prompt else ():
                own.scoring += map(add, requests(piece, index))
            if ranks:  # The answer then has no row of its own.
                own.ranked, rows = list(map(add, rows)), [Request(ids, options)]
            text = given if isinstance(given, str) else ""
            if not (text or body.is_chat):
                text = encoder.renderer(options).decode(ids)
            for row in rows:
                answer = decoder.answer_for(row)
                first = index * count + len(own.choices) * job.choices_per_row
                indices = range(first, first + job.choices_per_row)
                # A prompt of one token has nothing to score, and still needs a row to report it.
                is_decoded = not own.ranked and (body.max_tokens != 0 or not own.scoring)
                number = job.add(row, answer) if is_decoded else -first - 1
                own.choices[number] = [
                    Choice(n, answer, body, options, encoder, text) for n in indices
                ]
        # The rows of a ranking take their share of the queue as a list of prompts does.
        job.prompts = len(job.requests) if ranks else len(encoded)
        self.unfinished = len(job.requests)
        self._results: dict[int, Result] = {}
        self._tokens = 0
        kind = "chat.completion" + ".chunk" * body.stream if body.is_chat else "text_completion"
        name = f"{'chatcmpl' if body.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def parts(self, progress: Progress) -> list[Json]:
        """What it adds to the choices. Unless they are streamed, each comes whole."""
        number, update, result = progress
        prompt = self._prompts[self._job.requests[number].sample_id]
        if result is None:
            return list(filter(None, (choice.more(update) for choice in prompt.choices[number])))
        self.unfinished -= 1
        self._results[number] = result
        if any(each not in self._results for each in [*prompt.scoring, *prompt.ranked]):
            return []
        echo = [Scored(prompt.encoded.ids[0], None, {})] if self._body.scores_prompt else []
        echo += [token for each in prompt.scoring for token in scored(self._results[each])]
        ready = [each for each in prompt.choices if each < 0 or each in self._results]
        return [part for each in ready for part in self._finish(prompt, each, echo)]

    def _finish(self, prompt: _Prompt, number: int, echo: list[Scored]) -> list[Json]:
        choices = prompt.choices.pop(number)
        if self._body.max_tokens == 0:
            return [choice.rest(None, echo) for choice in choices]
        rows = [self._results.pop(each) for each in prompt.ranked or [number]]
        result, is_search = self._builder.result(prompt.encoded, rows), self._builder.options.beams
        results = result.sequences if is_search else [result] * len(choices)
        self._tokens += sum(len(each.tokens) for each in results)
        prompt.cached_tokens = min(prompt.cached_tokens, result.cached_tokens)
        return [choice.rest(each, echo) for choice, each in zip(choices, results, strict=False)]

    def response(self, choices: list[Json]) -> str:
        """The whole response, or a stream's last chunk, as JSON."""
        prompt_tokens = sum(len(prompt.encoded.ids) for prompt in self._prompts)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(p.cached_tokens for p in self._prompts)},
        }
        # One at a time, because no other thread can run during a call of `json.dumps`.
        listed = ", ".join(map(json.dumps, sorted(choices, key=lambda choice: choice["index"])))
        rest = json.dumps(self._head | {"usage": usage}).removesuffix("}")
        return f'{rest}, "choices": [{listed}]}}'

    def chunk(self, part: Json) -> Json:
        return self._head | {"choices": [part]} | ({"usage": None} if self.streams_usage else {})

    @property
    def streams_usage(self) -> bool:
        return self._body.stream_options is not None and self._body.stream_options.include_usage


def _with_end_token(prompt: Any, encoder: PromptEncoder) -> Any:
    """An encoder was trained on inputs that end in one, and clients leave it off their ids."""
    if not (encoder.has_encoder and isinstance(prompt, list) and prompt) or is_conversation(prompt):
        return prompt
    ending = encoder.tokenizer.encode("")[wrapping(encoder.tokenizer)[0] :][:1]
    return prompt if set(ending) <= set(prompt[-2:]) else prompt + ending  # A language may follow.


def _pieces(ids: tuple[int, ...], most: int) -> Iterator[EncodedPrompt]:
    """Prompts whose targets, of at most `most` tokens, cover all of `ids` but the first."""
    for start in range(1, len(ids), most):
        yield EncodedPrompt(ids[:start], target=ids[start : start + most])


def _check_size(body: Body, options: Options, count: int, max_queue: int) -> None:
    """A short body can ask for much: a prefix goes with each prompt, and an echo with each n."""
    if len(body.prompts) * count > max_queue:
        raise ApiError(
            400, f"prompts times n may be at most {max_queue}, the --max_queue", "prompt"
        )
    if (
        options.ranks_choices
        and len(body.prompts) * len(options.choices or ()) > MAX_RANKED_CHOICES
    ):
        message = f"prompts times greedy choices may be at most {MAX_RANKED_CHOICES}"
        raise ApiError(400, message, "choices")
    characters = sum(len(prompt) for prompt in body.prompts if isinstance(prompt, str))
    sizes = {
        "prompt_prefix": characters + len(options.prompt_prefix) * len(body.prompts),
        "echo": characters * count * getattr(body, "echo", False),
    }
    for name, size in sizes.items():
        if size > MAX_BODY_BYTES:
            limit = f"the limit is {MAX_BODY_BYTES:,}"
            raise ApiError(400, f"with {name} the prompts have {size:,} characters; {limit}", name)


def _with_defaults(body: Body, worker: Worker) -> Options:
    """The defaults give way to what the caller sent, and to what the server can do."""
    decoder, longest, beam_rules = worker.decoder, worker.sizes.answer, worker.options.beam_rules
    keywords = body.keywords()
    if not (keywords.get("task") or keywords.get("generation_config")):  # These bring their own.
        searches = keywords.get("num_beams", 1) != 1 or keywords.get("beam_rules") == "t5x"
        keywords.setdefault("max_new_tokens", longest if body.is_chat else COMPLETION_TOKENS)
        keywords.setdefault("temperature", float(not searches))
        if searches:
            keywords.setdefault("beam_rules", beam_rules)
    if body.max_tokens is not None:
        options = resolve_options(keywords, decoder.presets)
    else:
        least = keywords.pop("min_new_tokens", None)
        options = resolve_options(keywords, decoder.presets)
        roomy = dataclasses.replace(options, max_new_tokens=MAX_NEW_TOKENS)
        roomy = roomy if least is None else dataclasses.replace(roomy, min_new_tokens=least)
        prefix = decoder.encoder.encode_prefix(roomy)
        needed = options.max_new_tokens, roomy.min_new_tokens, roomy.min_total_tokens, len(prefix)
        most = min(max(needed), longest)
        least = min(options.min_new_tokens, most) if least is None else least
        options = dataclasses.replace(options, max_new_tokens=most, min_new_tokens=least)
    if options.beams and "beam_rules" not in keywords:  # The checkpoint's settings ask for beams.
        if beam_rules == "t5x" and "early_stopping" not in keywords:
            options = dataclasses.replace(options, early_stopping=False)  # T5X's search has none.
        options = dataclasses.replace(options, beam_rules=beam_rules)
    return options


def _options(body: Body, worker: Worker) -> Options:
    decoder = worker.decoder
    if body.is_chat and not decoder.encoder.has_chat_template:
        raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
    options = _with_defaults(body, worker)
    if body.n:
        count = body.n if options.temperature or options.beams else 1
        options = dataclasses.replace(options, num_return_sequences=count)
    options.check_lossless(decoder.engine.parts.verifier.lossy)
    if body.stream and options.beams:
        raise InputError("stream cannot go with beams, whose best text is known only at the end")
    if body.scores_prompt and decoder.encoder.has_encoder:
        raise InputError(
            "echo cannot go with logprobs here, since an encoder gives its input no probability; "
            "to score an answer, give it as prefix, with logprobs"
        )
    if options.tools and not (body.parallel_tool_calls or options.beams or options.grammar_option):
        closing = decoder.encoder.call_format.closing
        options = dataclasses.replace(options, stop=[*options.stops, *[closing] * bool(closing)])
    return decoder.with_seed(options)
