"""From one answer's tokens to the parts of a choice: its text, log-probabilities and tool calls."""

import json
import secrets
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from spec_jax.runtime.requests import Update
from spec_jax.serve.bodies import Body
from spec_jax.text.answer import Answer
from spec_jax.text.detokenizer import Detokenizer
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.result import Result
from spec_jax.text.stops import find_opening
from spec_jax.text.stream import SettledText
from spec_jax.text.tools import Call, CallFormat, functions_of

Json = dict[str, Any]
RESULT_FIELDS = ("tokens", "score", "seed", "truncated", "unknown_characters", "lossy")


class Scored(NamedTuple):
    token: int
    logprob: float | None  # A prompt's first token has none.
    likeliest: dict[int, float]


class _Entry(NamedTuple):
    scored: Scored
    spelled: bytes
    offset: int  # In characters, from the start of the prompt.


def scored(source: Result | Update) -> list[Scored]:
    top = source.top_logprobs or [{}] * len(source.tokens)
    return list(map(Scored, source.tokens, source.logprobs, top))


class CallFinder:
    """Lets text pass until a call may have begun, and holds the rest until the answer ends."""

    def __init__(self, form: CallFormat, names: Sequence[str]) -> None:
        self._form, self._names = form, names
        self._held, self._has_passed_any = "", False

    def add(self, text: str) -> str:
        text = self._held + text
        if opening := self._form.opening:
            end = text.index(opening) if opening in text else find_opening(text, [opening])
            end = len(text[:end].rstrip())
        else:  # A call with no tags is the whole answer.
            end = 0 if not self._has_passed_any and text.lstrip()[:1] in "{" else len(text)
        self._held, self._has_passed_any = text[end:], self._has_passed_any or end > 0
        return text[:end]

    def finish(self) -> tuple[str, list[Call]]:
        """What was held: as text, or as calls."""
        calls = self._form.parse(self._held, self._names)
        return ("" if calls else self._held), calls


class Choice:
    """Makes the parts of one choice.

    Args:
        index: Its place in the response.
        answer: Where its tokens come from.
        body: The request's.
        options: What the body stands for.
        encoder: The model's.
        prompt: The text of a completion's prompt, which `echo` puts before the answer.
    """

    def __init__(
        self,
        index: int,
        answer: Answer,
        body: Body,
        options: Options,
        encoder: PromptEncoder,
        prompt: str,
    ) -> None:
        self._index, self._answer, self._body, self._prompt = index, answer, body, prompt
        self._echoed = prompt if getattr(body, "echo", False) else ""
        self._token_bytes, self._text = encoder.token_bytes, SettledText(answer)
        self._pieces = Detokenizer(answer.renderer, hold_bytes=False)
        self._count, self._offset = 0, len(prompt)  # The tokens so far, and where they end.
        self._is_at_start = not answer.renderer.context
        self._has_role = False
        self._calls = None
        if options.offered_tools:
            names = [function["name"] for function in functions_of(options.tools)]
            self._calls = CallFinder(encoder.call_format, names)

    def more(self, update: Update) -> Json | None:
        """For a stream. The first part comes with the first token, even if that has no text."""
        text = self._text.add(update.tokens)
        text = self._calls.add(text) if self._calls else text
        is_first = self._body.is_chat and not self._has_role
        wanted = text or is_first or self._body.top_count is not None
        return self._part(text, self._entries(scored(update))) if wanted else None

    def rest(self, result: Result | None, prompt: Sequence[Scored] = ()) -> Json:
        """The last part. `result` is None if nothing was generated, and `prompt` is its echo."""
        entries = self._echo_entries(prompt)
        if result is None:
            return self._part("", entries) | {"finish_reason": "length"}
        text, calls = self._text.rest(result), list[Call]()
        if self._calls:
            text, (held, calls) = self._calls.add(text), self._calls.finish()
            text, calls = text + held, calls if self._body.parallel_tool_calls else calls[:1]
        has_ended = result.finish_reason == "stop" and result.tokens[-1] in self._answer.end_tokens
        entries += self._entries(scored(result)[self._count :], has_ended)
        own = {name: getattr(result, name) for name in RESULT_FIELDS}
        reason = "tool_calls" if calls and result.finish_reason == "stop" else result.finish_reason
        ending = {"finish_reason": reason, "spec_jax": own | {"stats": result.stats.as_dict()}}
        return self._part(text, entries, calls) | ending

    def _part(self, text: str, entries: list[_Entry], calls: Sequence[Call] = ()) -> Json:
        text, self._echoed, body = self._echoed + text, "", self._body
        listed = [
            _as_json(call) | ({"index": n} if body.stream else {}) for n, call in enumerate(calls)
        ]
        called = {"tool_calls": listed} if calls else {}
        if not body.is_chat:
            content: Json = {"text": text}
        elif body.stream:
            opening = {} if self._has_role else {"role": "assistant", "content": ""}
            content = {"delta": opening | ({"content": text} if text else {}) | called}
        else:
            said = {"content": text or (None if calls else ""), "refusal": None}
            content = {"message": {"role": "assistant", **said, **called}}
        self._has_role = True
        logprobs = None if body.top_count is None else self._logprobs(entries)
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": None}

    def _entries(self, tokens: list[Scored], has_ended: bool = False) -> list[_Entry]:
        """Their bytes add up to the answer's text."""
        entries: list[_Entry] = []
        for place, each in enumerate(tokens if self._body.top_count is not None else (), 1):
            is_hidden = has_ended and place == len(tokens) and self._answer.hides_end_token
            is_hidden |= self._answer.renderer.is_skipped(each.token)
            spelled = b"" if is_hidden else self._token_bytes.shown(each.token)
            if self._is_at_start and spelled:
                drops = self._token_bytes.drops_first_space
                spelled, self._is_at_start = spelled.removeprefix(b" " * drops), False
            entries.append(_Entry(each, spelled, self._offset))
            self._offset += len(self._pieces.add(each.token))
        self._count += len(tokens)
        return entries

    def _echo_entries(self, prompt: Sequence[Scored]) -> list[_Entry]:
        entries, text, place, offset = [], self._prompt.encode(), 0, 0
        for each in prompt:
            entries.append(_Entry(each, spelled := self._token_bytes.shown(each.token), offset))
            # The tokenizer may have added a special token or a first space, which the text lacks.
            forms = spelled, spelled.removeprefix(b" ")
            usual = self._token_bytes.table[each.token]
            size = len(next((form for form in forms if text.startswith(form, place)), usual))
            # A character is counted at its first byte.
            offset += sum(byte >> 6 != 2 for byte in text[place : place + size])
            place += size
        return entries

    def _logprobs(self, entries: list[_Entry]) -> Json:
        def likeliest(entry: _Entry) -> list[tuple[bytes, float]]:
            chosen, _, top = entry.scored
            return [
                (entry.spelled if t == chosen else self._token_bytes.shown(t), top[t]) for t in top
            ]

        if self._body.is_chat:
            content = [
                _described(each.spelled, each.scored.logprob)
                | {"top_logprobs": [_described(*pair) for pair in likeliest(each)]}
                for each in entries
            ]
            return {"content": content, "refusal": None}

        def with_chosen(entry: _Entry) -> dict[str, float] | None:
            if (logprob := entry.scored.logprob) is None:
                return None
            top: dict[str, float] = {}
            for spelled, value in [*likeliest(entry), (entry.spelled, logprob)]:
                top.setdefault(_shown(spelled), value)
            return top

        return {
            "tokens": [_shown(each.spelled) for each in entries],
            "token_logprobs": [each.scored.logprob for each in entries],
            "top_logprobs": list(map(with_chosen, entries)),
            "text_offset": [each.offset for each in entries],
        }


def _described(spelled: bytes, logprob: float | None) -> Json:
    return {"token": _shown(spelled), "logprob": logprob, "bytes": list(spelled)}


def _shown(spelled: bytes) -> str:
    """The protocol's way to write a token that is only a part of a character."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _as_json(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    # Mistral's chat template refuses an id that is not nine letters or digits.
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": name, "type": "function", "function": function}
