"""Splits running text into sentences, and a text at the places where it reads best."""

import itertools
from collections.abc import Iterator, Sequence

import regex
import sentencex

from spec_jax.documents.markup import DEPTH, blanked, find_markup
from spec_jax.documents.scripts import UNSPACED, can_break

# An apostrophe within a word is no quote.
QUOTES = regex.compile(r"[\p{Ps}\p{Pe}\p{Pi}\p{Pf}\"'](?<!\w['\u2019](?=\w))|\n")
GAP = regex.compile(r"\s(?!\s*[\p{Pe}\p{Pf}]\s)")  # French has a space before a closing quote.
CLOSERS = regex.compile(r"[\p{Pe}\p{Pf}]*")
GOES_ON = regex.compile(r"(?<=[\p{Pe}\p{Pi}\p{Pf}\"'\u2026]|\.\.)\s+[.\u2026]*\p{Ll}")
# The splitter would end a sentence at these.
ABBREVIATION = regex.compile(r"(?<=\b(?:Ms|Mx|vs|cf|approx|e\.g|i\.e)\.)")
SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}\u2026][\p{Pe}\p{Pi}\p{Pf}\"'\s]*$")
NO_BREAK = regex.compile(r"[\u00a0\u202f]")
PAUSE = regex.compile(r"[\p{Terminal_Punctuation}\u2013\u2014]")
STAYS_BEHIND = regex.compile(r"\s*[\p{Terminal_Punctuation}\p{Pe}\u00bb](?![\p{Latin}\d.])")
PAUSE_BONUS = 0.25  # A break may move by this share of a part's length to follow punctuation.


def sentence_bounds(text: str, language: str) -> list[tuple[int, int]]:
    """The start and end of each sentence. Only white space lies outside them."""
    spans = find_markup(text)
    solid = _solid(text)
    # The splitter keeps a quotation whole, but a model that is given several sentences often
    # translates only one. So the splitter is shown no quotes.
    shown = QUOTES.sub(" ", NO_BREAK.sub(" ", blanked(text, spans, "X")))
    cuts, end = [0], 0
    for sentence in filter(None, map(str.strip, sentencex.segment(language, shown))):
        if (start := shown.find(sentence, end)) < 0:
            continue
        if end and (gap := GAP.search(solid, end, start + 1)) and gap.start() < start:
            cut = gap.start()
            if not (GOES_ON.match(text, cut) or ABBREVIATION.match(text, cut)):
                cuts.append(cut)
        elif end and UNSPACED.match(text, end - 1):
            cuts.append(CLOSERS.match(text, end, start).end())
        end = start + len(sentence)
    return list(_stripped(text, [*cuts, len(text)]))


def shares(text: str, weights: Sequence[float], keep_pairs: bool = False) -> list[tuple[int, int]]:
    """Splits between words, into parts whose lengths follow the `weights`.

    There are fewer parts if there are too few words. With `keep_pairs`, what a pair of tags
    encloses counts as one word.
    """
    solid = regex.sub(r"\s", " ", NO_BREAK.sub("X", _solid(text, keep_pairs)))
    places = [
        place
        for place in range(1, len(solid.rstrip()))
        if solid[place - 1] != " "
        and can_break(solid[place - 1], solid[place])
        and solid[place - 1 : place + 1] != "XX"
        and not STAYS_BEHIND.match(solid, place)
    ]
    cuts, bonus = [0], PAUSE_BONUS * len(text) / len(weights)
    count = min(len(weights) - 1, len(places))
    for number, weight in enumerate(itertools.accumulate(weights[:count]), 1):
        ideal = len(text) * weight / sum(weights)
        # Each later part is left a word.
        free = [place for place in places[: len(places) - count + number] if place > cuts[-1]]
        costs = [abs(place - ideal) - bonus * bool(PAUSE.match(text, place - 1)) for place in free]
        cuts.append(free[costs.index(min(costs))])
    return list(_stripped(text, [*cuts, len(text)]))


def _solid(text: str, keep_pairs: bool = False) -> str:
    """Text of the same length, with X in place of what may not be split."""
    characters, opened = list(text.replace("\n", "X")), []
    for start, end, kind in find_markup(text):
        if keep_pairs and DEPTH.get(kind) == 1:
            opened.append(start)
        elif opened and DEPTH.get(kind) == -1:
            start = opened.pop()
        characters[start:end] = "X" * (end - start)
    return "".join(characters)


def _stripped(text: str, cuts: Sequence[int]) -> Iterator[tuple[int, int]]:
    for start, end in itertools.pairwise(cuts):
        if (part := text[start:end]).strip():
            yield end - len(part.lstrip()), start + len(part.rstrip())
