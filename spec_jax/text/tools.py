"""Tools in a chat: how they are given, and how a model writes its calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spec_jax.errors import InputError

Json = Mapping[str, Any]


class Call(NamedTuple):
    name: str
    arguments: Json


class CallFormat(NamedTuple):
    """A call is a JSON object with a name and arguments, and perhaps a tag at each end."""

    opening: str
    arguments_key: str
    closing: str

    @classmethod
    def of_template(cls, source: str) -> "CallFormat":
        """A template that knows nothing of tools is given them in Qwen's format."""
        return QWEN if QWEN.opening in source or not knows_tools(source) else LLAMA_3

    def around_arguments(self, name: str) -> tuple[str, str]:
        """The text of a call before its arguments, and after them."""
        start = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '
        if not self.opening:
            return start, "}"
        return f"{self.opening}\n{start}", f"}}\n{self.closing}"

    def schema(self, name: str, parameters: Json) -> Json:
        """The JSON schema of a call of one function, without its tags."""
        fields = {"name": {"const": name}, self.arguments_key: parameters}
        closed = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields, **closed}

    def parse(self, text: str, names: Sequence[str]) -> list[Call]:
        """The calls that `text` consists of, or none if it is anything else."""
        calls, between = [], re.compile(rf"(?:[\s;]|{self.opening or ';'}|{self.closing or ';'})*+")
        place = _end_of(between, text, 0)
        while place < len(text):
            try:
                found, end = json.JSONDecoder().raw_decode(text, place)
                call = Call(found["name"], found.get("arguments", found.get("parameters", {})))
            except (ValueError, LookupError, TypeError, RecursionError):
                return []
            if call.name not in names or not isinstance(call.arguments, dict):
                return []
            calls.append(call)
            place = _end_of(between, text, end)
        return calls


QWEN = CallFormat("<tool_call>", "arguments", "</tool_call>")
LLAMA_3 = CallFormat("", "parameters", "")


def knows_tools(template: str) -> bool:
    return re.search(r"\btools\b", template) is not None


def functions_of(tools: Sequence[Json] | None) -> list[Json]:
    """The functions of the protocol's list of tools."""
    try:
        functions = [tool["function"] for tool in tools or ()]
        if all(
            isinstance(each["name"], str) and isinstance(each.get("parameters") or {}, Mapping)
            for each in functions
        ):
            return functions
    except (LookupError, TypeError):
        pass
    raise InputError(
        'tools must be a list like [{"type": "function", "function": {"name": "f", "parameters": '
        "a JSON schema}}]"
    )


def required_functions(tools: Sequence[Json] | None, choice: str) -> list[Json]:
    """Those of which the answer must call one. There are none if it is free not to."""
    functions = functions_of(tools)
    if choice in ("auto", "none"):
        return []
    if not (chosen := [each for each in functions if choice in ("required", each["name"])]):
        raise InputError(f"tool_choice is {choice!r:.60}, and there is no such tool in tools")
    return chosen


def as_plain_chat(messages: Sequence[Json], tools: Sequence[Json] | None) -> list[Json]:
    """With the tools, their calls and their results written out, for a template that has none."""
    plain = [_as_plain_message(message) for message in messages]
    if not tools:
        return plain
    example = "{...}".join(QWEN.around_arguments("NAME"))
    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions_of(tools))
    offer = f"You have these functions:\n{listed}\nIf you need one, call it like this:\n{example}"
    if plain[0]["role"] != "system":
        return [{"role": "system", "content": offer}, *plain]
    return [{**plain[0], "content": f"{plain[0]['content']}\n\n{offer}"}, *plain[1:]]


def _as_plain_message(message: Json) -> Json:
    if not message.get("tool_calls"):
        return message
    texts = [message["content"]] if message.get("content") else []
    for call in functions_of(message["tool_calls"]):
        arguments = json.dumps(call.get("arguments", {}), ensure_ascii=False)
        texts.append(arguments.join(QWEN.around_arguments(call["name"])))
    return {"role": message["role"], "content": "\n".join(texts)}


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
