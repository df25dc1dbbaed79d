"""Rewrites JSON schemas of any draft into the part of draft 2020-12 that llguidance gets right.

What cannot be enforced raises a ValueError that names it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import referencing
import referencing.exceptions
from referencing.jsonschema import DRAFT202012

from spec_jax.text import schema_numbers
from spec_jax.text.token_bytes import TokenBytes

Schema = Any  # A dictionary, True or False.

TYPES = ["null", "boolean", "number", "string", "array", "object"]
BRANCHES = ("allOf", "anyOf", "oneOf")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# The keywords that are enforced, and the type of each one's value. Unknown ones are annotations.
ENFORCED: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*BRANCHES, "prefixItems", "enum", "required"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("additionalProperties", "additionalItems"), (dict, bool)),
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
    **dict.fromkeys((*COUNTS, "minimum", "maximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (int, float, bool)),
    "type": (str, list),
    "items": (dict, bool, list),
    "const": (dict, list, str, int, float, bool, type(None)),
}
UNENFORCEABLE = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems"),
    *("unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"),
}
# With these values they ask for nothing.
NEUTRAL = {"uniqueItems": False, "propertyNames": {"type": "string"}}
LARGEST_COUNT = 1_000_000  # No answer is this long.

# llguidance's own formats allow a 29th of February in any year, the year 0 and a 61st second.
_YEAR = r"([1-9]\d\d\d|\d[1-9]\d\d|\d\d[1-9]\d|\d\d\d[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"^({_YEAR}-(1|0[^2]|02-[01]|02-2[0-8])|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
FORMATS: dict[str, list[Schema]] = {
    **{name: [] for name in ("duration", "email", "ipv4", "ipv6", "uri", "uuid")},
    "date": [{"pattern": _DATE}],
    "time": [{"pattern": f"^{_TIME}"}],
    "date-time": [{"pattern": _DATE}, {"pattern": f"^.{{11}}{_TIME}"}],
    "hostname": [{"maxLength": 253}],
}
# JSON Schema's \d and \w are ASCII, and those of Python and pydantic are not.
UNICODE_CLASSES = {r"\d": r"\p{Nd}", r"\D": r"\P{Nd}", r"\w": r"[\pL\pN_]", r"\W": r"[^\pL\pN_]"}
NEGATED_CLASS = re.compile(r"\\[DW]|\[\^[^\]]*\\[dw]")

# The characters that JSON can write only with \u, and what could ask for one in a pattern.
CONTROLS = r"\x00-\x07\x0b\x0e-\x1f\x7f"
MAY_NAME_CONTROL = re.compile(rf"\\[auvxp]|[{CONTROLS}]")


class SchemaRewriter:
    """Rewrites the schemas of one grammar, which then share their definitions.

    Args:
        tokens: The model's vocabulary, which must be able to spell what the schemas ask for.
    """

    def __init__(self, tokens: TokenBytes) -> None:
        self._tokens = tokens
        self._definitions: dict[str, Schema] = {}
        self._references: dict[int, str] = {}  # By the id() of the schema that they lead to.
        self.fixed_texts: list[str] = []  # The braces, keys and constants that may be written.

    def rewrite(self, schema: Mapping[str, Any]) -> Schema:
        """Returns a part for `document`. An empty registry can fetch no `$ref`."""
        try:
            root = referencing.Resource.from_contents(schema, DRAFT202012)
            return self._rewrite(schema, referencing.Registry().resolver_with_root(root))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except (AttributeError, TypeError):  # `referencing` expects a valid schema.
            raise ValueError("it is not a valid JSON schema") from None

    def document(self, schema: Schema) -> dict[str, Any]:
        """Returns a whole schema, from one that is made of rewritten parts."""
        if control := re.search(f"[{CONTROLS}]", "".join(self.fixed_texts)):
            raise ValueError(f"it has the control character {control[0]!r}; leave that out")
        finite: set[str] = set()
        while found := {
            reference
            for reference, each in self._definitions.items()
            if reference not in finite and _can_end(each, finite)
        }:
            finite |= found
        if len(finite) < len(self._definitions):
            raise ValueError("a $ref in it requires itself, so no value could ever end")
        named = {key.rpartition("/")[2]: each for key, each in self._definitions.items()}
        return {"allOf": [schema], "$defs": named}

    def _rewrite(self, schema: Schema, resolver: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        _check_keywords(schema)
        if isinstance(schema.get("$id"), str) and not schema["$id"].startswith("#"):
            resolver = resolver.in_subresource(DRAFT202012.create_resource(schema))
        own = {key: value for key, value in schema.items() if key in ENFORCED}
        if isinstance(own.get("items"), list):  # A tuple, as drafts before 2020 write it.
            own["prefixItems"], own["items"] = own["items"], own.get("additionalItems", True)
        own.pop("additionalItems", None)
        for key, value in own.items():
            if key in (*BRANCHES, "prefixItems"):
                own[key] = [self._rewrite(each, resolver) for each in value]
            elif key in ("properties", "patternProperties"):
                own[key] = {name: self._rewrite(value[name], resolver) for name in value}
            elif key in ("items", "additionalProperties"):
                own[key] = self._rewrite(value, resolver)
            elif key == "$ref":
                own[key] = self._define(value, resolver)
            elif key in ("const", "enum"):
                schema_numbers.check_constant(value)
                self.fixed_texts += _texts_in(value)
        if "oneOf" in own:  # llguidance looks behind a $ref only if a keyword comes before it.
            own["oneOf"] = [{"type": TYPES, "allOf": [each]} for each in own["oneOf"]]
        if "properties" in own or "object" in _types(own, ()):
            self.fixed_texts += ["{}", *own.get("properties", ()), *own.get("required", ())]
        _limit_counts(own)
        if (bounds := list(_take_bounds(own))) and "multipleOf" in own:
            schema_numbers.check_divisor(own["multipleOf"])
        if further := [*bounds, *self._string_rules(own)]:
            own["allOf"] = [*own.get("allOf", ()), *further]
        return own

    def _define(self, reference: str, resolver: Any) -> str:
        """Returns the reference to the rewritten copy of what `reference` leads to."""
        try:
            found = resolver.lookup(reference)
        except (referencing.exceptions.Unresolvable, ValueError):
            raise ValueError(
                f"its $ref {reference!r:.80} leads to nothing within it, and nothing is fetched; "
                "put that schema under $defs"
            ) from None
        if (key := id(found.contents)) not in self._references:
            self._references[key] = new = f"#/$defs/{len(self._references)}"
            self._definitions[new] = self._rewrite(found.contents, found.resolver)
        return self._references[key]

    def _string_rules(self, schema: dict[str, Any]) -> Iterator[Schema]:
        """Yields further schemas that a string must fit. It takes an unknown format out."""
        if schema.get("format") not in FORMATS:
            schema.pop("format", None)
        yield from FORMATS.get(schema.get("format", ""), ())
        if NEGATED_CLASS.search(pattern := schema.get("pattern", "")):
            yield {"pattern": re.sub(r"\\.", lambda m: UNICODE_CLASSES.get(m[0], m[0]), pattern)}
        # What cannot be written would be a dead end.
        if MAY_NAME_CONTROL.search(pattern):
            yield {"pattern": f"^[^{CONTROLS}]*$"}
        if self._tokens.alphabet and (pattern or "format" in schema):
            yield {"pattern": f"^{self._tokens.spellable_pattern}$"}


def _check_keywords(schema: Any) -> None:
    if not isinstance(schema, dict):
        raise ValueError(f"it has {schema!r:.40} where a schema must be")
    for key, value in schema.items():
        if key in UNENFORCEABLE and (key not in NEUTRAL or value != NEUTRAL[key]):
            raise ValueError(f"its keyword {key} cannot be enforced; leave it out")
        is_wrong = key in ENFORCED and type(value) not in ENFORCED[key]
        if is_wrong or (key in COUNTS and (value < 0 or value % 1)):
            raise ValueError(f"its {key} cannot be {value!r:.40}")
    if any(map(NEGATED_CLASS.search, schema.get("patternProperties", ()))):
        raise ValueError(
            r"validators disagree on the negated \d or \w in its patternProperties; list the "
            "characters, as in [^0-9]"
        )
    if not all(isinstance(name, str) for name in schema.get("required", ())):
        raise ValueError(f"its required must list names, unlike {schema['required']!r:.40}")


def _types(schema: Mapping[str, Any], default: Any = TYPES) -> Any:
    types = schema.get("type", default)
    return [types] if isinstance(types, str) else types


def _limit_counts(schema: dict[str, Any]) -> None:
    for key in COUNTS:
        if (count := schema.pop(key, None)) is not None and count < LARGEST_COUNT:
            schema[key] = int(count)
        elif count and key.startswith("min"):
            raise ValueError(f"its {key} of {count} is more than any answer can hold")
    # The matcher cannot keep a key that the schema does not name from being written twice.
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if is_open and schema.get("minProperties", 0) > len(set(schema.get("required", ()))) + 1:
        raise ValueError("its minProperties cannot be enforced; name the keys under required")


def _take_bounds(schema: dict[str, Any]) -> Iterator[Schema]:
    """Takes the bounds on a number out of a schema, and yields a schema for each."""
    is_integer = "number" not in _types(schema)
    for keyword in ("minimum", "maximum"):
        value, excluded = schema.pop(keyword, None), schema.pop(f"exclusive{keyword.title()}", None)
        if value is not None:  # Draft 4 marks it as exclusive with a boolean.
            yield schema_numbers.bound(keyword, value, excluded is True, is_integer)
        if not isinstance(excluded, bool | None):
            yield schema_numbers.bound(keyword, excluded, True, is_integer)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from ("{}", *value)
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _texts_in(each)
    if isinstance(value, str):
        yield value


def _can_end(schema: Schema, finite: set[str]) -> bool:
    """Whether a value needs no references but those that are known to be `finite`."""
    if isinstance(schema, bool):
        return True
    if "$ref" in schema and schema["$ref"] not in finite:
        return False
    named, first = schema.get("properties", {}), schema.get("prefixItems", [])
    others, count = schema.get("additionalProperties", True), schema.get("minItems", 0)
    needed = {
        "object": [named.get(name, others) for name in schema.get("required", ())],
        "array": [*first, schema.get("items", True)][:count],
    }
    # A value must fit one alternative of each group, and every schema of that alternative.
    groups = [[needed.get(kind, []) for kind in _types(schema)], [schema.get("allOf", [])]]
    groups += [[[each] for each in schema[key]] for key in ("anyOf", "oneOf") if schema.get(key)]
    return all(
        any(all(_can_end(each, finite) for each in alternative) for alternative in group or [[]])
        for group in groups
    )
