"""From a JSON schema, a regular expression, choices or tools to a matcher, through llguidance."""

import contextlib
import functools
import importlib.util
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from spec_jax.core.grammar_mask import WORD_BITS
from spec_jax.errors import InputError
from spec_jax.limits import MAX_GRAMMAR_CHARACTERS
from spec_jax.text.options import Options
from spec_jax.text.token_bytes import TokenBytes
from spec_jax.text.tools import CallFormat, Json, functions_of, required_functions

JSON_LAYOUT = {
    "whitespace_flexible": False,  # Or a weak model could write spaces until its token limit.
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": 'nrbtf\\"',  # With \u, a key could come again, with any value.
}
# The usual limits would stop the parser in mid-answer, as at 2,000 optional keys.
PARSER_LIMITS: dict[str, Any] = {
    "max_items_in_row": MAX_GRAMMAR_CHARACTERS,
    "step_max_items": 5_000_000,
    "step_lexer_fuel": 2_000_000,
}
PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs"}
KEPT_GRAMMARS = 16
# What to say in place of llguidance's messages, which speak of its own options and internals.
EXPLANATIONS = {
    "oneOf constraints": "a value might fit two branches of its oneOf; use anyOf, or give each "
    "branch another type or a required const",
    "min/maxProperties only": "its minProperties or maxProperties cannot be enforced beside "
    "optional properties; leave it out",
    "circular references|stack level": "a $ref that leads back to itself cannot be enforced beside "
    "other keywords, or in allOf or oneOf; let it stand alone, or in anyOf",
    "lookarounds not supported": r"a pattern has \b, or a ^ or $ in its middle, which cannot be "
    "enforced",
    "not disjoint": "a key might match two of its patternProperties; make them exclude each other",
    "multiple ?[oO]f(?! [0-9])|Decimal": "its multipleOf cannot be enforced; use one with "
    "fewer digits",
    "fuel|too (big|large|many)|Too many|limit|Unable to determine|determine if": "it is too large "
    "or too intricate to enforce; simplify it",
    "[uU]nsatisfiable schema: Regex is empty": "no string fits its pattern, format and lengths",
}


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
        try:
            _check_extra()
            with contextlib.suppress(ValueError):
                return self._matcher(self._rules(options, calls, True), starts_text)
            # A call that the model is free to leave out needs to fit only a strict tool's schema.
            return self._matcher(self._rules(options, calls, False), starts_text)
        except ValueError as error:
            raise InputError(f"{options.grammar_option} cannot be used: {error}") from None

    def _matcher(self, rules: str, starts_text: bool) -> Any:
        matcher = self._compiled(f"start: body\n{rules}")  # This shows that it can begin.
        if starts_text and self._tokens.drops_first_space:  # Decoding takes this space off.
            matcher = self._compiled(f'start: " " body\n{rules}')
        return matcher

    def _rules(self, options: Options, calls: CallFormat, holds_every_tool: bool) -> str:
        """In llguidance's form of Lark. The first is named `body`."""
        import llguidance

        if options.choices is not None:
            return "body: TEXT\nTEXT: " + " | ".join(map(self._literal, options.choices))
        if options.regex is not None:
            pattern = f"/{llguidance.regex_to_lark(options.regex, '')}/"
            if self._tokens.alphabet:  # Or it could come to a dead end.
                pattern += f" & /{self._tokens.spellable_pattern}/"
            return f"body: TEXT\nTEXT: {pattern}"
        required = required_functions(options.tools, options.tool_choice)
        functions = required or functions_of(options.offered_tools)
        if not (required or holds_every_tool):
            functions = [each if each.get("strict") else _any_call(each) for each in functions]
        answers = [] if required or options.json_schema is None else [options.json_schema]
        if not (functions and calls.opening):  # Two rules that both begin with "{" would clash.
            return f"body: {self._json(answers, functions, calls)}"
        opening, closing = self._literal(f"{calls.opening}\n"), self._literal(f"\n{calls.closing}")
        call = f"call: {opening} called {closing}\ncalled: {self._json([], functions, calls)}"
        if required:
            return f"body: call\n{call}"
        answer = f"answer: {self._json(answers, [], calls)}"
        return f'body: answer | call ("\\n" call)*\n{answer}\n{call}'

    def _literal(self, text: str) -> str:
        self._check_spelling(text)
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def _json(self, schemas: Sequence[Json], functions: Sequence[Json], calls: CallFormat) -> str:
        """The rule for JSON that fits one of the schemas, or calls one of the functions."""
        from spec_jax.text.schemas import SchemaRewriter

        rewriter, parameters = SchemaRewriter(self._tokens), list(map(_parameters, functions))
        alternatives = list(map(rewriter.rewrite, schemas))
        for function, own in zip(functions, parameters, strict=True):
            alternatives.append(calls.schema(function["name"], rewriter.rewrite(own)))
            rewriter.fixed_texts.append(function["name"])
        document = rewriter.document({"anyOf": alternatives})
        self._check_spelling(json.dumps("".join(rewriter.fixed_texts), ensure_ascii=False))
        return "%json " + json.dumps({**document, "x-guidance": JSON_LAYOUT})

    def _check_spelling(self, text: str) -> None:
        if missing := [each for each in dict.fromkeys(text) if not self._tokens.can_spell(each)]:
            listed = " ".join(map(repr, missing[:20]))
            raise ValueError(f"it needs {listed}, which this model's vocabulary cannot spell")

    def _compile(self, lark: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(**PARSER_LIMITS)
        matcher = llguidance.LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)
        can_begin = not matcher.is_error() and any(matcher.compute_bitmask())
        if matcher.is_error() and not matcher.get_error().startswith("NoExtension"):
            raise ValueError(_explained(matcher.get_error()))
        if matcher.is_error() or not can_begin:
            raise ValueError("this model's vocabulary can spell no text that it allows")
        return matcher

    @functools.cached_property
    def _vocabulary(self) -> Any:
        """With an end token past the model's own ids, since each request has its own end tokens."""
        import llguidance

        table = [*self._tokens.table, b""]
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
        least: The answer ends before it has this many tokens only where nothing else may follow.
    """

    def __init__(
        self, compiled: Any, end_tokens: Sequence[int], places: range, least: int = 0
    ) -> None:
        self._least = least
        self._compiled, self._end_tokens, self._places = compiled, end_tokens, places
        self._own: Any = None  # Made when the request starts, since many may be waiting.
        self._path: list[int] = []  # What it has consumed.

    def mask(self, tokens: list[int]) -> np.ndarray | None:
        # After an illegal guess any mask will do, since the target rejects that guess.
        if len(tokens) not in self._places or not (self._go_to(tokens) or self._own.is_error()):
            return None
        words = np.frombuffer(self._own.compute_bitmask(), np.uint32).copy()
        # A complete text's mask has llguidance's own end token, and so one bit if nothing else.
        is_long_enough = len(tokens) >= self._least or np.bitwise_count(words).sum() <= 1
        may_end = bool(is_long_enough and self._own.is_accepting())
        for word, bit in (divmod(token, WORD_BITS) for token in self._end_tokens):
            words[word] = int(words[word]) & ~(1 << bit) | may_end << bit
        if self._own.is_error():  # It met one of its limits, and the row fails if it gets here.
            words[:] = 0
        return words.view(np.int32)

    def forced(self, tokens: list[int]) -> list[int]:
        is_governed = len(tokens) in self._places and self._go_to(tokens)
        return list(self._own.compute_ff_tokens()) if is_governed else []

    def _go_to(self, output: list[int]) -> bool:
        """Returns whether the grammar allows this output."""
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


def _parameters(function: Json) -> Json:
    schema = function.get("parameters") or {"properties": {}}
    if schema.keys() <= PLAIN_OBJECT_KEYS and "properties" in schema:
        schema = {**schema, "additionalProperties": False}  # A function takes no others.
    return {**schema, "type": "object"}


def _any_call(function: Json) -> Json:
    return {"name": function["name"], "parameters": {"type": "object"}}


def _explained(error: str) -> str:
    """One line for an error of llguidance's, which goes on to quote the grammar."""
    cause = re.split(r"\n *\d+ \| |\n<state>|\n *while processing", error)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    if "regex parse error" not in cause:  # That quotes the caller's pattern, and names its fault.
        for pattern, explanation in EXPLANATIONS.items():
            if re.search(pattern, cause):
                return explanation
    return " ".join(cause.replace("Unsatisfiable schema", "no value fits it").split())[:300]


def _check_extra() -> None:
    if not all(map(importlib.util.find_spec, ("llguidance", "referencing"))):
        raise ValueError('its extra is not installed: pip install ".[grammar]"')
