"""From a JSON schema, a regular expression, choices or tools to a matcher, through llguidance."""

import functools
import json
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spec_jax.core.grammar_mask import WORD_BITS
from spec_jax.errors import InputError
from spec_jax.text.options import Options
from spec_jax.text.token_bytes import TokenBytes
from spec_jax.text.tools import CallFormat, required_functions

# Free white space would let a weak model write spaces until its token limit.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs"}
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
KEPT_GRAMMARS = 16


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest. Threads may share one."""

    def __init__(self, tokens: TokenBytes) -> None:
        self._tokens = tokens
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)

    def compiled(self, options: Options, starts_text: bool, calls: CallFormat) -> Any:
        """llguidance's matcher for the options' grammar, which must be copied before it is used.

        Args:
            options: They must have a grammar.
            starts_text: Whether the answer is a text of its own, and not the prompt's continuation.
            calls: How the model writes a call of a tool.
        """
        name = options.grammar_option
        try:
            body = self._rules(options, calls)
            matcher = self._compiled(f"start: body\n{body}")  # This shows that it can begin.
            if starts_text and self._tokens.drops_first_space:  # Decoding takes this space off.
                matcher = self._compiled(f'start: " " body\n{body}')
            return matcher
        except ValueError as error:
            raise InputError(f"{name} cannot be used: {error}") from None

    def _rules(self, options: Options, calls: CallFormat) -> str:
        """In llguidance's form of Lark. The first is named `body`."""
        if options.json_schema is not None:
            return f"body: {self._json(options.json_schema)}"
        if options.choices is not None:
            return "body: TEXT\nTEXT: " + " | ".join(map(self._literal, options.choices))
        if options.regex is not None:
            pattern = f"/{_llguidance().regex_to_lark(options.regex, '')}/"
            if alphabet := self._tokens.alphabet:  # Or it could come to a dead end.
                pattern += " & /[" + "".join(f"\\x{{{ord(each):x}}}" for each in alphabet) + "]*/"
            return f"body: TEXT\nTEXT: {pattern}"
        functions = required_functions(options.tools, options.tool_choice)
        rules = ["body: " + " | ".join(f"call_{n}" for n in range(len(functions)))]
        for number, function in enumerate(functions):
            before, after = map(self._literal, calls.around_arguments(function["name"]))
            schema = function.get("parameters") or {"properties": {}}
            if schema.keys() <= PLAIN_OBJECT_KEYS and "properties" in schema:
                schema = {**schema, "additionalProperties": False}  # A function takes no others.
            rules.append(f"call_{number}: {before} arguments_{number} {after}")
            rules.append(f"arguments_{number}: {self._json({'type': 'object', **schema})}")
        return "\n".join(rules)

    def _literal(self, text: str) -> str:
        self._check_spelling(text)
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def _json(self, schema: Mapping[str, Any]) -> str:
        self._check_spelling("".join(_fixed_texts(schema)))
        return "%json " + json.dumps({**schema, "x-guidance": JSON_LAYOUT})

    def _check_spelling(self, text: str) -> None:
        if missing := [each for each in dict.fromkeys(text) if not self._tokens.can_spell(each)]:
            listed = " ".join(map(repr, missing[:20]))
            raise ValueError(f"it needs {listed}, which this model's vocabulary cannot spell")

    def _compile(self, lark: str) -> Any:
        matcher = _llguidance().LLMatcher(self._vocabulary, lark, log_level=0)
        can_begin = not matcher.is_error() and any(matcher.compute_bitmask())
        if matcher.is_error() and not matcher.get_error().startswith("NoExtension"):
            # After its first lines, the message quotes the grammar.
            lines = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()).splitlines()[:4]
            words = " ".join(line for line in lines if " | " not in line).split()
            raise ValueError(" ".join(words)[:300])
        if matcher.is_error() or not can_begin:
            raise ValueError("this model's vocabulary can spell no text that it allows")
        return matcher

    @functools.cached_property
    def _vocabulary(self) -> Any:
        """With an end token past the model's own ids, since each request has its own end tokens."""
        table, llguidance = [*self._tokens.table, b""], _llguidance()
        described: Any = functools.partial(self._tokens.tokens_of)
        # llguidance knows a special token by its first byte, and no text can match one.
        described.tokens = [own or b"\xff<%d>" % id_ for id_, own in enumerate(table)]
        described.eos_token_id, described.bos_token_id = len(table) - 1, None
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(described))


class GrammarMatcher:
    """A `Matcher` for one answer. It walks llguidance's back and forth to the tokens it is given.

    Args:
        compiled: From `Grammars.compiled`.
        end_tokens: They are allowed only where the text is complete.
        places: Those of the output that the grammar governs. Any others have forced tokens.
    """

    def __init__(self, compiled: Any, end_tokens: Sequence[int], places: range) -> None:
        self._compiled, self._end_tokens, self._places = compiled, end_tokens, places
        self._own: Any = None  # Made when the request starts, since many may be waiting.
        self._path: list[int] = []  # What it has consumed.

    def mask(self, tokens: list[int]) -> np.ndarray | None:
        # After an illegal guess any mask will do, since the target rejects that guess.
        if not self._go_to(tokens):
            return None
        words = np.frombuffer(self._own.compute_bitmask(), np.uint32).copy()
        is_complete = self._own.is_accepting()
        for word, bit in (divmod(token, WORD_BITS) for token in self._end_tokens):
            words[word] = int(words[word]) & ~(1 << bit) | is_complete << bit
        if self._own.is_error():  # It met one of its limits, and the row fails if it gets here.
            words[:] = 0
        return words.view(np.int32)

    def forced(self, tokens: list[int]) -> list[int]:
        return list(self._own.compute_ff_tokens()) if self._go_to(tokens) else []

    def _go_to(self, output: list[int]) -> bool:
        """Whether the grammar governs the place after this output, and allows the output."""
        if len(output) not in self._places:
            return False
        if self._own is None or self._own.is_error():  # An error is for ever.
            self._own, self._path = self._compiled.deep_copy(), []
        tokens, shared = output[self._places.start :], min(len(self._path), len(output))
        while self._path[:shared] != tokens[:shared]:
            shared -= 1
        if shared < len(self._path):
            self._own.rollback(len(self._path) - shared)
        taken = shared + self._own.try_consume_tokens(tokens[shared:])
        self._path = tokens[:taken]
        return bool(taken == len(tokens))


def _fixed_texts(schema: Any) -> Iterator[str]:
    """The text that a schema may leave no way around: braces, keys and constants."""
    if isinstance(schema, list):
        for each in schema:
            yield from _fixed_texts(each)
    for key, value in schema.items() if isinstance(schema, Mapping) else ():
        if key == "properties" or (key == "type" and "object" in str(value)):
            yield "{}"
        if key in ("const", "enum"):
            yield json.dumps(value, ensure_ascii=False)
        elif key in NAMED_SCHEMAS and isinstance(value, Mapping):
            yield from value if key == "properties" else ()
            yield from _fixed_texts(list(value.values()))
        elif key not in ("default", "examples"):
            yield from _fixed_texts(value)


def _llguidance() -> types.ModuleType:
    try:
        import llguidance
    except ModuleNotFoundError:
        raise InputError('its extra is not installed: pip install ".[grammar]"') from None
    return llguidance
