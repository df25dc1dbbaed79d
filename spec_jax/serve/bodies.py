"""The protocol's request bodies, and the options of `generate` that they stand for."""

import dataclasses
import json
import re
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from spec_jax.errors import InputError
from spec_jax.limits import MAX_BEAMS, MAX_TOP_LOGPROBS
from spec_jax.serve.errors import ApiError
from spec_jax.serve.options import MAX_NESTING, MAX_STOPS
from spec_jax.text.options import Options
from spec_jax.text.prompts import Prompt

# `generate`'s options that a request cannot give under their own names. A `logits_fn` is code.
WITHHELD = {"logits_fn", "chat", "max_new_tokens", "num_return_sequences", "top_logprobs"}
WITHHELD |= {"record_rounds"}
EXTRA_FIELDS = {field.name for field in dataclasses.fields(Options)} - WITHHELD
# The protocol's fields that are not implemented, with the values at which they ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "suffix": [""],
    "store": [False],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
}
LABELS = {"user", "metadata", "safety_identifier"}  # They change no answer.
PROTOCOL_NAMES = {"max_new_tokens": "max_tokens", "num_return_sequences": "n"}
# The fields that an InputError's message may be about.
PARAMS = EXTRA_FIELDS | {"max_tokens", "n", "stream", "echo", "top_logprobs", "prompt", "messages"}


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


class TextPart(Strict):
    type: Literal["text"]
    text: str


def _joined(content: str | list[TextPart], between: str) -> str:
    return content if isinstance(content, str) else between.join(part.text for part in content)


class Predicted(Strict):
    type: Literal["content"]
    content: str | list[TextPart]


class NamedSchema(Strict):
    """It is enforced whether or not `strict` is set. The model is shown none of it."""

    name: str = ""
    description: str = ""
    strict: bool = False
    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        if (self.json_schema is None) == (self.type == "json_schema"):
            message = "response_format has a json_schema if, and only if, that is its type"
            raise ApiError(400, message, "response_format")
        if self.json_schema:
            return {"json_schema": self.json_schema.content}
        return {"json_schema": {"type": "object"}} if self.type == "json_object" else {}


class Named(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: Named


class Body(Strict):
    """What both routes share."""

    model_config = pydantic.ConfigDict(extra="allow")
    is_chat: ClassVar[bool]

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int | None = Field(None, ge=1, le=MAX_BEAMS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prediction: Predicted | str | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate(_shallow(json.loads(content)))
        except pydantic.ValidationError as error:
            raise ApiError.of_validation(error) from None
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

    @property
    def scores_prompt(self) -> bool:
        return False

    def keywords(self) -> dict[str, Any]:
        """What was sent, as options of `generate`, apart from the number of answers."""
        extra = {k: v for k, v in (self.model_extra or {}).items() if k in EXTRA_FIELDS}
        if extra.get("top_k") == -1:  # As vLLM's clients say "all".
            del extra["top_k"]
        if self.response_format and (schema := self.response_format.keywords):
            if "json_schema" in extra:
                raise ApiError(400, "give either response_format or json_schema", "json_schema")
            extra |= schema
        choice, predicted = self.tool_choice, self.prediction
        if isinstance(predicted, Predicted):
            predicted = _joined(predicted.content, "")
        own = {
            "chat": self.is_chat,
            "max_new_tokens": 1 if self.max_tokens == 0 else self.max_tokens,
            "temperature": self.temperature,
            # The protocol allows 0, which keeps the likeliest.
            "top_p": None if self.top_p is None else max(self.top_p, 1e-30),
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": self.stop,
            "tool_choice": choice if isinstance(choice, str) else choice.function.name,
            "prediction": predicted,
            "top_logprobs": self.top_count,
        }
        return extra | {name: value for name, value in own.items() if value is not None}

    def refusal(self, error: InputError) -> ApiError:
        """With the protocol's names, and the first field in the message as its `param`."""
        message = str(error)
        for ours, theirs in PROTOCOL_NAMES.items():
            message = re.sub(f"(?<!--){ours}", theirs, message)  # A flag keeps its name.
        named = next((word for word in re.findall(r"\w+", message) if word in PARAMS), "prompt")
        if named == "json_schema" and self.response_format:
            named = "response_format"
        return ApiError(400, message, "messages" if named == "prompt" and self.is_chat else named)

    def _check(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in EXTRA_FIELDS | LABELS and value not in NEUTRAL.get(name, []):
                hint = f"use {PROTOCOL_NAMES[name]}" if name in PROTOCOL_NAMES else "leave it out"
                raise ApiError(400, f"{name} is not supported; {hint}", name)
        if self.max_tokens == 0 and not self.scores_prompt:
            raise ApiError(400, "max_tokens can be 0 only with echo and logprobs", "max_tokens")
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")


class CompletionBody(Body):
    is_chat = False

    prompt: str | list[str] | list[int] | list[list[int]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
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

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def _check(self) -> None:
        super()._check()
        if self.best_of not in (None, self.n or 1):
            raise ApiError(400, "best_of is supported only if it equals n", "best_of")


class CalledFunction(Named):
    arguments: pydantic.Json[dict[str, Any]] | Literal[""]
    parsed_arguments: Any = None  # The openai client's own copy of them.


class ToolCall(Strict):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0  # A client that gathered a stream may have left this in.


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    # Clients add these, or send them back with an earlier answer. They say nothing to the model.
    type: Literal["text", "message"] = "text"
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    provider_specific_fields: dict[str, Any] = {}
    parsed: Any = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and not self.tool_calls:
            raise ApiError(400, "a message needs content or tool_calls", "messages")
        message = self.model_dump(
            include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
        )
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = _joined(self.content or "", "\n")
        for call in self.tool_calls:
            function = {"name": call.function.name, "arguments": call.function.arguments or {}}
            listed = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(listed)
        return message


class ChatBody(Body):
    is_chat = True

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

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
