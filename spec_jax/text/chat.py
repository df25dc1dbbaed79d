"""A model's own chat template, which transformers renders in jinja2's sandbox."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from spec_jax.errors import InputError
from spec_jax.text.tools import CallFormat, Json, as_plain_chat, knows_tools
from spec_jax.text.with_transformers import import_transformers

Conversation = Sequence[Mapping[str, Any]]

CONTENT_KEYS = ("content", "tool_calls", "reasoning_content", "thinking", "reasoning")


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class ChatTemplate:
    """Turns a conversation into the text that a chat model was trained to continue.

    Args:
        name: What messages call the tokenizer.
        settings: A `JsonTokenizer`'s settings, which hold the template and its special tokens.
    """

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        sources = settings.get("chat_template")
        self._name = name
        self._sources = sources if isinstance(sources, dict) else {"default": sources}
        self._source(has_tools=True)  # A model that has none is refused at once.
        self._special_tokens = {key: settings[key] for key in settings if key.endswith("_token")}
        # Rendering needs no vocabulary, and this class, unlike the others, never imports PyTorch.
        self._renderer = import_transformers().PreTrainedTokenizerBase()

    @property
    def call_format(self) -> CallFormat:
        return CallFormat.of_template(self._source(has_tools=True))

    def _source(self, has_tools: bool) -> str:
        """As in transformers, a template named `tool_use` is for the chats that have tools."""
        source = (has_tools and self._sources.get("tool_use")) or self._sources.get("default")
        if not source:
            raise InputError(
                f"{self._name} has no chat template; leave `chat` out, or use a chat model"
            )
        return str(source)

    def render(
        self,
        prompt: str | Conversation,
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
    ) -> str:
        """Returns the text up to where the answer begins.

        Args:
            prompt: The messages. A string is one message from the user.
            tools: Those that the model may call, as the OpenAI protocol lists them.
            variables: For the template, such as `enable_thinking`.
        """
        import jinja2  # Only a chat pays for the import.

        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for message in messages:
            _check_message(message)
        if not knows_tools(source := self._source(bool(tools))):
            messages, tools = as_plain_chat(messages, tools), None
        # Among the renderer's own arguments is another template, which would be code to run.
        own = {*inspect.signature(self._renderer.apply_chat_template).parameters, "messages"}
        if taken := own.intersection(variables or ()):
            raise InputError(f"chat_template_kwargs cannot set {min(taken)}")
        try:
            text: str = self._renderer.apply_chat_template(
                messages,
                chat_template=source,
                add_generation_prompt=True,
                tokenize=False,
                tools=list(tools) if tools else None,
                **self._special_tokens | dict(variables or {}),
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            what = "cannot be read" if isinstance(error, jinja2.TemplateSyntaxError) else "failed"
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"the chat template of {self._name} {what}: {cause}") from error
        return text


def _check_message(message: Any) -> None:
    fields = message if isinstance(message, Mapping) else {}
    if fields.get("role") is None or all(fields.get(key) is None for key in CONTENT_KEYS):
        raise InputError(f"a message needs a role and a content, unlike {message!r:.60}")
