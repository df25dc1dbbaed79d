"""Seeded JSON schemas, and random walks through the matcher that is made of each."""

import json
import random
from fractions import Fraction

import jsonschema
import numpy as np
import referencing

from spec_jax.text.grammars import GrammarMatcher, Grammars
from spec_jax.text.options import Options
from spec_jax.text.token_bytes import TokenBytes
from spec_jax.text.tools import QWEN

NUMBERS = [0, 1, -1, 2, 7, 10, 99, -40, 0.5, -0.5, 0.25, 0.1, 1.05, -2.75, 1e-7, 1e-30, 2.0, 100.5]
NUMBERS += [3.141592653589793, 0.1 + 0.2, 2**31, 2**53 - 1, 2**53 + 1, 2**63 - 1, -(2**63), 1e20]
NUMBERS += [1234567890123456789, 2**64 - 1, -1e308, 123456789.123, 10**15]
TEXTS = ["", "a", "b", "ab", 'q"\\', "\n", "é", "🦊", "\x01", "/", "2023-02-29", "\x7f"]
PATTERNS = [
    r"^a+$",
    "b",
    r"^\d{2}$",
    r"^\D\W$",
    r"^[^\w]+$",
    r"^\S\s$",
    "^.$",
    "^é|🦊$",
    r'^["\\]+$',
]
PATTERNS += [
    r"^(?=a)",
    r"\bb",
    r"^[a-c]{2,4}-\w$",
    "^$",
    r"^\x01$",
    r"a^",
    r"^[^\d\s]$",
    r"^a\/\.$",
]
FORMATS = ["date", "time", "date-time", "email", "ipv4", "ipv6", "uuid", "hostname", "uri", "path"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
DRAFTS = [f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 6, 7)]
DRAFTS += [f"https://json-schema.org/draft/{name}/schema" for name in ("2019-09", "2020-12")]
KEYWORDS = {
    "number": ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    "string": ["minLength", "maxLength", "pattern", "format"],
    "array": ["items", "prefixItems", "minItems", "maxItems"],
    "object": [
        *("properties", "properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    ],
}
RARE = ["enum", "const", "anyOf", "oneOf", "allOf", "$ref"] * 3 + ["not", "uniqueItems"]


def random_value(rng, depth=1):
    if depth and rng.random() < 0.2:
        inner = random_value(rng, 0)
        return rng.choice([[inner], {rng.choice(TEXTS): inner}])
    return rng.choice(rng.choice([NUMBERS, TEXTS, [True, False, None]]))


def random_schema(rng, depth):
    if rng.random() < 0.05:
        return rng.random() < 0.7

    def inner():
        return random_schema(rng, depth - 1) if depth else {"type": rng.choice(TYPES[:5])}

    def several(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def names():
        return sorted(set(several(lambda: rng.choice(TEXTS[:4] * 3 + TEXTS))))

    values = {
        "multipleOf": lambda: rng.choice(
            [1, 2, 3, 7, 1000, 0.5, 0.25, 0.1, 0.01, 2.5, 1e-9, 2**40]
        ),
        "pattern": lambda: rng.choice(PATTERNS),
        "format": lambda: rng.choice(FORMATS),
        "properties": lambda: {name: inner() for name in names()},
        "patternProperties": lambda: {rng.choice(PATTERNS[:4]): inner()},
        "required": names,
        "enum": lambda: several(lambda: random_value(rng)),
        "const": lambda: random_value(rng),
        "$ref": lambda: rng.choice(["#", "#/definitions/a", "#/definitions/a"]),
        "uniqueItems": lambda: rng.random() < 0.5,
        "additionalProperties": lambda: rng.random() < 0.5 and inner(),
        **dict.fromkeys(("items", "not"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: several(inner)),
        **dict.fromkeys(KEYWORDS["number"][:4], lambda: rng.choice(NUMBERS[:18] * 2 + NUMBERS)),
    }
    kind = rng.choice(TYPES[2:])
    own = KEYWORDS[kind.replace("integer", "number")]
    keys = rng.sample(own, rng.randint(0, 3)) + rng.sample(RARE, rng.choice([0, 0, 0, 1, 1, 2]))
    values["type"] = lambda: rng.choice([kind, kind, kind, [kind, "null"]])
    keys += ["type"] * (rng.random() < 0.85)
    rng.shuffle(keys)
    return {key: values.get(key, lambda: rng.randint(0, 3))() for key in keys}


def random_document(seed):
    """A schema of one of the drafts. It may be one that no value fits."""
    rng = random.Random(seed)
    root = random_schema(rng, rng.randint(0, 2))
    root = root if isinstance(root, dict) else {}
    root["definitions"] = {"a": random_schema(rng, 1)}
    if rng.random() < 0.7:
        return root
    draft = rng.choice(DRAFTS)

    def in_draft(schema):
        if "prefixItems" in schema and "2020" not in draft:
            schema["additionalItems"] = schema.get("items", {})
            schema["items"] = schema.pop("prefixItems")
        if "04" in draft and schema.get("items") in (True, False):
            del schema["items"]
        for key in ("Minimum", "Maximum") if "04" in draft else ():
            if f"exclusive{key}" in schema:
                schema[key.lower()], schema[f"exclusive{key}"] = schema[f"exclusive{key}"], True
        return schema

    return json.loads(json.dumps(root), object_hook=in_draft) | {"$schema": draft}


class Pieces:
    """A tokenizer of single bytes, and of a few pieces that take a walk to the hard cases."""

    name = "pieces"
    PIECES = (
        *(f"<0x{n:02X}>" for n in range(256)),
        *(
            "9" * 18,
            "0" * 18,
            "\\u0061",
            "\\u0062",
            "\\ud83e",
            "-02-29",
            "60",
            "🦊",
            "é",
            "٣",
            '"a"',
        ),
    )
    size = len(PIECES) + 1

    def encode(self, text, bare=False):
        return list(text.encode())

    def decode(self, ids):
        return ""

    def vocabulary(self):
        return dict(enumerate(self.PIECES))


END, TOKENS = Pieces.size - 1, TokenBytes(Pieces(), Pieces.size)
GRAMMARS = Grammars(TOKENS)
WEIGHTS = np.array([0.05 if 128 <= id_ < 256 else 1.0 for id_ in range(Pieces.size)])
WEIGHTS[[*b'"]},', END]], WEIGHTS[[*b"ab09.-", *range(256, END)]] = 25, 6


def matcher_of(calls=QWEN, **options):
    return GrammarMatcher(GRAMMARS.compiled(Options(**options), False, calls), [END], range(10_000))


def allowed_after(matcher, tokens):
    mask = matcher.mask(tokens)
    return np.unpackbits(mask.view(np.uint8), bitorder="little")[: Pieces.size]


def accepts(matcher, text):
    mask = matcher.mask(tokens := list(text.encode()))
    return mask is not None and bool(allowed_after(matcher, tokens)[END])


def walk(matcher, rng, limit=300):
    """Returns a random text that the matcher allows, or None if it had not ended by the limit."""
    tokens = []
    while len(tokens) < limit:
        weights = allowed_after(matcher, tokens) * WEIGHTS
        text = b"".join(TOKENS.table[each] for each in tokens)
        assert weights.any(), f"nothing may follow {text}"
        (token,) = rng.choices(range(len(weights)), cum_weights=weights.cumsum())
        if token == END:
            return text.decode()
        tokens.append(token)
    return None


def errors_of(text, schema):
    """By the jsonschema package, which is given an empty registry so that it fetches nothing."""
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)
    if "multipleOf" not in json.dumps(schema):
        return [each.message for each in validator.iter_errors(json.loads(text))]
    # It divides floats, by which 0.3 is no multiple of 0.1.
    exact = json.loads(json.dumps(schema), parse_float=_exact)
    errors = validator.evolve(schema=exact, _resolver=None).iter_errors
    return [each.message for each in errors(json.loads(text, parse_float=_exact))]


def _exact(text):
    number = Fraction(text) if len(text.lower().partition("e")[2].lstrip("+-")) < 4 else Fraction(1)
    return int(number) if number.denominator == 1 else number
