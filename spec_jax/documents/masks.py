"""Hides a sentence's markup from the model behind markers, which models copy, and puts it back."""

import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from spec_jax.documents.markup import (
    DEPTH,
    TAGS,
    Span,
    blanked,
    find_markup,
    has_words,
    inside_tags,
)
from spec_jax.documents.scripts import UNSPACED

# Tried in turn, until a translation has each marker once.
MARKERS = ("X{}", "_{}_", "X{}X", "71{}", "[{}]")
QUOTE = regex.compile(r'["\u201c-\u201e\u00ab\u00bb\u300c\u300d]')
INVISIBLE = regex.compile(r"[\u00ad\u200b\u2060\ufeff]")  # These only guide line breaks.
WORD_OR_SIGN = regex.compile(r"[\p{L}\p{M}\p{N}]+|\X")


class Attempt(NamedTuple):
    """One way to have a sentence translated."""

    texts: list[str]  # For the model.
    restore: Callable[[Sequence[str]], str | None]  # Takes its answers. None if markup was lost.
    in_pieces: bool = False


class Hidden(NamedTuple):
    """Spans that touch, and so share a marker."""

    start: int
    end: int
    depth: int  # Above 0 if it opens a pair of tags, and below 0 if it closes one.


class Masked:
    """A sentence, whose markup and whose words that the model cannot read are set aside.

    Args:
        text: The sentence.
        unknown_characters: Gives those of a text that the model's tokenizer cannot spell.

    Attributes:
        copied: Words that are left in the source's language.
    """

    def __init__(self, text: str, unknown_characters: Callable[[str], str]) -> None:
        spans = find_markup(text)
        spans = sorted([*spans, *_unknown(blanked(text, spans), unknown_characters)])
        self.has_words = has_words(blanked(text, spans))
        untranslated = (
            text[a:b] for a, b, kind in spans if kind in ("unknown", "message", "braces")
        )
        self.copied = list(filter(has_words, untranslated))
        start, end = inside_tags(text, spans)
        start, end = _inside_lone_quote(text, start, end)
        self._before, self._text, self._after = text[:start], text[start:end], text[end:]
        self._hidden: list[Hidden] = []
        for span in (span for span in spans if start <= span.start < end):
            own = Hidden(span.start - start, span.end - start, DEPTH.get(span.kind, 0))
            if self._hidden and self._touch(last := self._hidden[-1], own, span.kind in TAGS):
                own = Hidden(self._hidden.pop().start, own.end, last.depth + own.depth)
            self._hidden.append(own)
        edges = [0, *(edge for each in self._hidden for edge in each[:2]), len(self._text)]
        self._between = [self._text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]

    def attempts(self) -> Iterator[Attempt]:
        """The best comes first, and has one text. The last cannot lose any markup."""
        if not self._hidden:
            yield Attempt([_for_model(self._text)], lambda answers: self._framed(answers[0]))
            return
        styles = [style for style in MARKERS if not _pattern(style).search(self._text)]
        styles = styles or ["X" * len(self._text) + "{}"]
        # Models tend to move a pair of markers off its words, but have learned to keep quotes.
        is_one_pair = [each.depth > 0 for each in self._hidden if each.depth] == [True, False]
        if is_one_pair and not QUOTE.search("".join(self._between)):
            yield self._with_markers(styles[0], quoted=True)
        yield from map(self._with_markers, styles)
        worded = [_for_model(each) for each in self._between if has_words(each)]
        yield Attempt(worded, self._from_pieces, in_pieces=True)

    def _touch(self, first: Hidden, second: Hidden, is_tag: bool) -> bool:
        """As in `%d/%d` or `<b>{name}</b>`."""
        gap = self._text[first.end : second.start]
        return gap in ("", "/", ":", "-", ".") or (is_tag and gap.isspace() and not first.depth)

    def _with_markers(self, style: str, quoted: bool = False) -> Attempt:
        numbers = itertools.count(1)
        marks = [
            '"' if quoted and each.depth else style.format(next(numbers)) for each in self._hidden
        ]
        text = self._between[0]
        for mark, after in zip(marks, self._between[1:], strict=True):
            pad = "" if mark == '"' else " "
            text += pad * text[-1:].isalnum() + mark + pad * after[:1].isalnum() + after
        pattern = _pattern(style)
        if quoted:
            pattern = regex.compile(f"{pattern.pattern}|{QUOTE.pattern}")
        return Attempt([_for_model(text)], lambda texts: self._restored(texts[0], marks, pattern))

    def _restored(self, answer: str, marks: list[str], pattern: regex.Pattern) -> str | None:
        found = [QUOTE.sub('"', mark) for mark in pattern.findall(answer)]
        if sorted(found) != sorted(marks):
            return None
        unused = dict(enumerate(marks))
        order = []  # For each marker in the answer, its index in the source.
        for mark in found:
            order.append(next(index for index in unused if unused[index] == mark))
            del unused[order[-1]]
        between = pattern.split(answer)
        tags = [index for index in order if self._hidden[index].depth]
        if tags != sorted(tags) or not has_words("".join(between)):
            return None
        for first, second in itertools.pairwise(tags):  # A link must not lose its text.
            theirs = between[order.index(first) + 1 : order.index(second) + 1]
            ours = self._between[first + 1 : second + 1]
            if has_words("".join(ours)) and not has_words("".join(theirs)):
                return None
        for place, index in enumerate(order):
            depth, before, after = self._hidden[index].depth, *self._between[index : index + 2]
            if _is_attached(before[-1:], depth < 0):
                between[place] = between[place].rstrip()
            if _is_attached(after[:1], depth > 0):
                between[place + 1] = between[place + 1].lstrip()
            # German makes compounds of markers, and the rest of one would become part of a URL.
            own, rest = self._markup(index), between[place + 1]
            if not after[:1].isalnum() and any(
                a < len(own) < b for a, b, _ in find_markup(own + rest)
            ):
                between[place + 1] = " " + rest.removeprefix("-")
        return self._interleaved(between, order)

    def _from_pieces(self, answers: Sequence[str]) -> str:
        rest = iter(answers)
        between = [
            each.replace(each.strip(), next(rest) or each.strip()) if has_words(each) else each
            for each in self._between
        ]
        return self._interleaved(between, range(len(self._hidden)))

    def _interleaved(self, between: Sequence[str], order: Sequence[int]) -> str:
        hidden = map(self._markup, order)
        return self._framed("".join(map("".join, zip(between, [*hidden, ""], strict=True))))

    def _markup(self, index: int) -> str:
        return self._text[self._hidden[index].start : self._hidden[index].end]

    def _framed(self, text: str) -> str:
        return self._before + text + self._after


def _pattern(style: str) -> regex.Pattern:
    return regex.compile(r"\d+".join(map(regex.escape, style.split("{}"))))


def _is_attached(neighbour: str, is_enclosed: bool) -> bool:
    """Whether a space beside a marker is only there because the marker needed one."""
    if is_enclosed:
        return not neighbour.isspace()
    return neighbour.isalnum() and not UNSPACED.match(neighbour)


def _for_model(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", text)).split())


def _inside_lone_quote(text: str, start: int, end: int) -> tuple[int, int]:
    """Leaves out a quote at an edge whose partner is in another sentence. Models drop those."""
    quotes = [found.start() for found in QUOTE.finditer(blanked(text, find_markup(text)))]
    return start + (quotes == [start]), end - (quotes == [end - 1])


def _unknown(text: str, unknown_characters: Callable[[str], str]) -> Iterator[Span]:
    # Tokenizers drop characters that only format, as Persian's non-joiner does, on purpose.
    lacking = {each for each in unknown_characters(text) if unicodedata.category(each) != "Cf"}
    for found in WORD_OR_SIGN.finditer(text) if lacking else ():
        if lacking.intersection(unicodedata.normalize("NFC", found[0])):
            yield Span(found.start(), found.end(), "unknown")
