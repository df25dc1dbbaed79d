"""Finds what must come back from a translation unchanged: placeholders, URLs, code and tags."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import regex

# The name of the group that matches is the kind of span. The first alternative that fits wins.
MARKUP = regex.compile(
    r"""
    (?P<value>
        (?<!`)(?P<ticks>`++).+?(?P=ticks)                           # `code`
      | <(?P<element>code|kbd|tt)\b[^<>]*>.*?</(?P=element)>
      | <[a-z]+:[^\s<>]+> | <[^\s<>@]+@[^\s<>]+>                    # <https://example.org>
      | (?:\b[a-zA-Z][a-zA-Z+]{1,15}://|\bwww\.|(?<![a-z])https?://)
        (?:[^\s<>"`()\[\]\u2018-\u201f\u3000-\u303f\uff00-\uff20]|\([^\s()]*\))+(?<![.,;:!?'*])
      | (?<![\w.+-])[\w.+-]++@[\w-]+(?:\.[\w-]+)+                   # An address for mail.
      | \{\{.*?\}\} | \{%.*?%\} | [$%\#]?\{(?!\\)[^{}\s]*\} | \$[A-Za-z_]\w*
      | %[A-Z_]{2,}% | %% | (?<!\d)%\d+(?![\w$.]*[a-zA-Z])
      | (?<!\d)%(?:\d+\$|\(\w+\))?[-+0\#]?\d*(?:\.\d+)?(?:ll?|z)?(?:[sd@]|[fiuxXegcr](?![a-z]))
      | &(?:[a-zA-Z]+|\#x?[0-9a-fA-F]+); | \[\^\w+\]                # &amp; and a footnote.
      | (?<![\w-])--[a-z][\w-]+(?:=[^\s,;]*\w)?                     # --flag
      | (?<![^\s("'])(?:(?:~|\.\.?)?(?:/[\w.-]+)+|[A-Z]:(?:\\[\w.$-]+)+)(?<!\.)  # A path.
      | (?<![\w/.])(?:[\w.~-]*+/)*+[a-zA-Z][a-zA-Z0-9]*+(?:_[a-zA-Z0-9]+)+(?:\.\w+)*  # snake_case
      | (?<!\w)(?=\w*\p{No})\w*+[\w\p{No}]+                         # Tokenizers make 102 of 10².
    )
    | (?P<message>\{\s*\w+\s*,\s*(?:plural|select)(?P<nested>[^{}]++|\{(?&nested)*\})*\})  # ICU's.
    | (?P<closing>
        </[a-zA-Z0-9][^<>]*> | \]\((?:[^()]|\([^()]*\))*\) | \]\[[^\[\]]*\]
      | (?<=[^\s*_~])(?:\*{1,3}|_{1,3}|~~)(?![\w*~])
    )
    | (?P<alone>
        <[a-zA-Z0-9][^<>]*/> | <(?i:br|hr|img)\b[^<>]*> | <!--.*?--> | <[\d:.]{5,}> | \{\\[^{}]*\}
      | \\[nrtNh] | \x1b\[[\d;]*m | [\u2122\u2669-\u266c] | (?=\p{Extended_Pictographic})\X
    )
    | (?P<opening>
        <(?:[a-zA-Z][^<>]*|\d+)> | !?\[(?=[^\[\]]*\][(\[])
      | (?<![\w*~])(?:\*{1,3}|_{1,3}|~~)(?=[^\s*_~])
    )
    | (?P<braces>\{[^{}]*\})
    """,
    regex.VERBOSE,
)
KINDS = ("value", "message", "closing", "alone", "opening", "braces")
TAGS = ("opening", "closing", "alone")  # These stand for no word of the sentence.
DEPTH = {"opening": 1, "closing": -1}
LETTER = regex.compile(r"\p{L}")
MOST_EDGE_TAGS = 8


class Span(NamedTuple):
    start: int
    end: int
    kind: str  # One of `KINDS`, or "unknown" for a word that the tokenizer cannot spell.


def find_markup(text: str) -> list[Span]:
    return [
        Span(found.start(), found.end(), next(kind for kind in KINDS if found[kind]))
        for found in MARKUP.finditer(text)
    ]


def blanked(text: str, spans: Iterable[Span], value: str = " ") -> str:
    """Text of the same length, with spaces for its tags and `value` for its other spans."""
    characters = list(text)
    for start, end, kind in spans:
        characters[start:end] = (" " if kind in TAGS else value) * (end - start)
    return "".join(characters)


def without_tags(text: str) -> str:
    return " ".join(blanked(text, (s for s in find_markup(text) if s.kind in TAGS)).split())


def has_words(text: str) -> bool:
    return bool(LETTER.search(text))


def inside_tags(text: str, spans: list[Span]) -> tuple[int, int]:
    """The start and end of the text within the tags at its edges. No pair is torn apart."""

    def edge(ordered: Iterable[Span], place: int) -> list[int]:
        """How far in each further tag reaches."""
        places = [place]
        for span in itertools.islice(ordered, MOST_EDGE_TAGS):
            near, far = sorted(span[:2], reverse=place > 0)
            if span.kind not in TAGS or text[min(near, places[-1]) : max(near, places[-1])].strip():
                break
            places.append(far)
        return places

    def cost(bounds: tuple[int, int]) -> tuple[int, int]:
        steps = (DEPTH.get(span.kind, 0) for span in spans if bounds[0] <= span.start < bounds[1])
        depths = list(itertools.accumulate(steps, initial=0))
        return depths[-1] - 2 * min(depths), bounds[1] - bounds[0]  # Unpaired tags, then length.

    choices = itertools.product(edge(spans, 0), edge(reversed(spans), len(text)))
    start, end = min((each for each in choices if each[0] <= each[1]), key=cost)
    inner = text[start:end]
    start += len(inner) - len(inner.lstrip())
    return start, start + len(inner.strip())
