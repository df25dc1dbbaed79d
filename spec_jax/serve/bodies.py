"""The protocol's request bodies, and the options of `generate` that they stand for."""

import dataclasses
import json
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from spec_jax.limits import MAX_BEAMS
from spec_jax.serve.errors import ApiError
from spec_jax.serve.options import MAX_NESTING, MAX_STOPS, ServeOptions
from spec_jax.text.options import Options
from spec_jax.text.prompts import Prompt

# `generate`'s options that a request cannot give under their own names. A `logits_fn` is code.
WITHHELD = {"logits_fn", "chat", "max_new_tokens", "num_return_sequences"}
EXTRA_FIELDS = {field.name for field in dataclasses.fields(Options)} - WITHHELD
# The protocol's fields that are not implemented, with the values at which they ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty")},
    **{name: [[]] for name in ("tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "parallel_tool_calls": [True, False],
    "logit_bias": [{}],
    "suffix": [""],
    "store": [False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
}
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}  # They change no answer.


def _shallow(body: Any) -> Any:
    """Refuses a value so deeply nested that comparing or quoting it would overflow the stack."""
    level = [body]
    for _ in range(MAX_NESTING):
        containers = [each for each in level if isinstance(each, list | dict)]
        level = [
            x for each in containers for x in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise ApiError(400, f"the body is nested more than {MAX_NESTING} deep")
    return body


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Strict):
    """What both routes share. The defaults are the protocol's."""

    model_config = pydantic.ConfigDict(extra="allow")
    is_chat: ClassVar[bool]

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    n: int = Field(1, ge=1, le=MAX_BEAMS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate(_shallow(json.loads(content)))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            if not problem["loc"]:
                raise ApiError(400, "the body must be a JSON object") from None
            place = ".".join(map(str, problem["loc"]))
            raise ApiError(400, f"{place}: {problem['msg']}", str(problem["loc"][0])) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON ({error})") from None
        body._check()
        return body

    @property
    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens to give beside each token's log-probability, if any."""
        raise NotImplementedError

    def keywords(self, serving: ServeOptions) -> dict[str, Any]:
        """For `generate`, apart from the number of answers."""
        extra = {k: v for k, v in (self.model_extra or {}).items() if k in EXTRA_FIELDS}
        own = {
            "max_new_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": max(self.top_p, 1e-30),  # The protocol allows 0, which keeps the likeliest.
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": self.stop,
        }
        given = {
            k: v for k, v in own.items() if k in self.model_fields_set or k == "max_new_tokens"
        }
        keywords = (
            extra | {k: v for k, v in given.items() if v is not None} | {"chat": self.is_chat}
        )
        if extra.get("task") or extra.get("generation_config"):  # The checkpoint's defaults, then.
            return keywords
        searches = extra.get("num_beams", 1) != 1 or extra.get("beam_rules") == "t5x"
        most = serving.max_new_tokens if self.is_chat else min(16, serving.max_new_tokens)
        rules = {"beam_rules": serving.beam_rules} if searches else {}
        return {"max_new_tokens": most, "temperature": float(not searches)} | rules | keywords

    def _check(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in EXTRA_FIELDS | LABELS and value not in NEUTRAL.get(name, []):
                hint = {"max_new_tokens": "use max_tokens", "num_return_sequences": "use n"}
                raise ApiError(
                    400, f"{name} is not supported; {hint.get(name, 'leave it out')}", name
                )
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")


class CompletionBody(Body):
    is_chat = False

    prompt: str | list[str] | list[int] | list[list[int]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    best_of: int | None = None

    @property
    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    def _check(self) -> None:
        super()._check()
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of is supported only if it equals n", "best_of")
        if self.echo and self.logprobs is not None:
            raise ApiError(400, "echo cannot go with logprobs: a prompt is not scored", "echo")


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # A client that sends an earlier answer back may include these.
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    tool_calls: Annotated[list[Any], Field(max_length=0)] = []

    def for_template(self) -> dict[str, Any]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
            "name": self.name,
        }


class ChatBody(Body):
    is_chat = True

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    @property
    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def _check(self) -> None:
        super()._check()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
