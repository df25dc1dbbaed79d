"""Breaks segments into cues that can be read: few lines, short lines, and a short time."""

# ruff: noqa: RUF001  (The punctuation of other scripts is meant.)

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spec_jax.documents.scripts import can_break
from spec_jax.speech.options import CueOptions
from spec_jax.speech.transcript import Segment, Word
from spec_jax.speech.words import CLOSING, OPENING

SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)[.!?…。！？؟।][\"'”’)」』]*$"
)
CLAUSE_END = re.compile(r"[,;:—–，、；：،][\"'”’)」』]*$")
# In seconds: a pause that is a good place to break, and one that no cue stays on through.
AUDIBLE_PAUSE, LONGEST_PAUSE = 0.25, 1.0
# What a break costs after a sentence, after a clause, at a pause, and anywhere else.
SENTENCE, CLAUSE, PAUSE, ELSEWHERE = 0.0, 1.0, 2.0, 4.0
CUE, LINE = 1.0, 100.0  # What one more costs. A cue always has the fewest lines that it can.
# Each also costs this times the square of how full it is, which evens out their lengths.
CUE_EVENNESS, LINE_EVENNESS = 1.5, 6.0

Words = Sequence[Word]


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


class CueBreaker:
    """Takes segments in order. Whisper ends some within a clause, so a cue may span them."""

    def __init__(self, options: CueOptions) -> None:
        self._options, self._held = options, list[Word]()

    def add(self, segment: Segment) -> list[Cue]:
        """Returns the cues that are settled. Without `words`, each character has the same time."""
        whole = Word(segment.start, segment.end, segment.text, 1.0)
        words = _unbreakable(segment.words or _characters(whole), self._options.max_line_width)
        if words and self._held and not can_break(self._held[-1].word, words[0].word):
            words[0] = dataclasses.replace(words[0], word=f" {words[0].word}")
        cues = _split(self._held + words, self._options)
        # The last cue of an unfinished sentence waits for the words that follow.
        is_open = cues and not SENTENCE_END.search(cues[-1][0][-1].word)
        self._held = list(cues.pop()[0]) if is_open else []
        return [cue for _, cue in cues]

    def finish(self) -> list[Cue]:
        held, self._held = self._held, []
        return [cue for _, cue in _split(held, self._options)]


def _split(words: Words, options: CueOptions) -> list[tuple[Words, Cue]]:
    width, seconds = options.max_line_width, options.max_cue_seconds

    def fits(line: Words) -> bool:
        return len(_text(line)) <= width and len(line) <= (options.max_words_per_line or math.inf)

    def line_cost(line: Words) -> float:
        return LINE + LINE_EVENNESS * (len(_text(line)) / width) ** 2 if fits(line) else math.inf

    def cue_cost(cue: Words) -> float:
        lines, first = 1, 0
        for end in range(2, len(cue) + 1):
            if not fits(cue[first:end]):
                lines, first = lines + 1, end - 1
        pause = max((b.start - a.end for a, b in itertools.pairwise(cue)), default=0)
        is_long = len(cue) > 1 and cue[-1].end - cue[0].start > seconds
        if lines > options.max_line_count or is_long or pause > LONGEST_PAUSE:
            return math.inf
        return CUE + CUE_EVENNESS * (len(_text(cue)) / width / options.max_line_count) ** 2

    def cue_of(own: Words) -> Cue:
        lines = [_text(line) for line in _cheapest_split(own, line_cost)]
        return Cue(own[0].start, min(own[-1].end, own[0].start + seconds), lines)

    return [(own, cue_of(own)) for own in _cheapest_split(words, cue_cost)]


def _cheapest_split(words: Words, cost: Callable[[Words], float]) -> list[Words]:
    """The parts whose costs and breaks add up lowest. A part that is too long costs infinity."""
    best: list[tuple[float, list[Words]]] = [(0.0, [])]  # For the words up to each place.
    for end in range(1, len(words) + 1):
        choices = []
        for first in reversed(range(end)):
            if (own := cost(words[first:end])) == math.inf:
                break
            before = _break_cost(words[first - 1], words[first]) if first else 0
            choices.append((best[first][0] + before + own, first))
        total, first = min(choices)
        best.append((total, [*best[first][1], words[first:end]]))
    return best[-1][1]


def _break_cost(before: Word, after: Word) -> float:
    if SENTENCE_END.search(before.word):
        return SENTENCE
    if CLAUSE_END.search(before.word):
        return CLAUSE
    return PAUSE if after.start - before.end >= AUDIBLE_PAUSE else ELSEWHERE


def _unbreakable(words: Words, width: int) -> list[Word]:
    """The pieces that no line may end within, as in "3.5". One that is wider than a line is cut."""
    groups: list[list[Word]] = []
    for word in words:
        if not groups or (
            can_break(groups[-1][-1].word, word.word)
            and word.word.strip(CLOSING)
            and groups[-1][-1].word[-1:] not in OPENING.strip("\"'-")
        ):
            groups.append([])
        groups[-1].append(word)
    pieces = []
    for whole in map(_joined, groups):
        if len(_text([whole])) <= width:
            pieces.append(whole)
        else:
            characters = _characters(whole)
            pieces += (_joined(characters[n : n + width]) for n in range(0, len(characters), width))
    return [each for each in pieces if each.word.strip()]


def _characters(word: Word) -> list[Word]:
    step = (word.end - word.start) / max(len(word.word), 1)
    return [
        Word(word.start + step * n, word.start + step * (n + 1), character, word.probability)
        for n, character in enumerate(word.word)
    ]


def _joined(words: Words) -> Word:
    return Word(words[0].start, words[-1].end, "".join(each.word for each in words), 1.0)


def _text(words: Words) -> str:
    return " ".join(_joined(words).word.split())
