"""A model's own chat template, rendered in jinja2's sandbox."""

import datetime
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spec_jax.checkpoints.repository import Repository
from spec_jax.errors import InputError

Conversation = Sequence[Mapping[str, Any]]


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class ChatTemplate:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        repository = Repository(name)
        settings = repository.read_json("tokenizer_config.json") or {}
        source = settings.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if file := repository.find("chat_template.jinja"):
            source = file.read_text(encoding="utf-8")
        if not source:
            raise InputError(f"{name} has no chat template; leave `chat` out, or use a chat model")
        self._name = repository.name
        self._special_tokens = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        try:
            self._template = _sandbox().from_string(source)
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template of {name} cannot be read: {error}") from error

    def render(self, prompt: str | Conversation) -> str:
        """A string is one message from the user. The result ends where the answer begins."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for message in messages:
            if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
                raise InputError(f"a message needs a role and a content, unlike {message!r:.60}")
        try:
            return self._template.render(
                messages=messages, tools=None, add_generation_prompt=True, **self._special_tokens
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"the chat template of {self._name} failed: {error}") from error


def _sandbox() -> jinja2.Environment:
    """With the settings and functions that templates are written for."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox
