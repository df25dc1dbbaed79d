"""From a window's tokens to words with times, by OpenAI's method. Times are the window's frames."""

# ruff: noqa: RUF001  (The punctuation of other scripts is meant.)

import dataclasses
import itertools
import string
from collections.abc import Callable, Sequence

import numpy as np

from spec_jax.documents.scripts import can_break
from spec_jax.models.whisper import FRAMES_PER_POSITION

OPENING, CLOSING, SENTENCE_ENDS = (
    "\"'“¿¡([{-「『（",
    "\"'.。,，!！?？:：;；”)]}、」』）",
    ".。!！?？",
)
LONGEST_MEDIAN = 70  # A word's usual length is taken to be no more than this.
DISAGREEMENT = 50  # Beyond this, a timestamp token is trusted over the alignment.
PAUSE = 40  # No word has so many frames without voice, within it or at its edge.


@dataclasses.dataclass
class AlignedWord:
    text: str
    tokens: list[int]
    start: int = 0
    end: int = 0
    probability: float = 0.0


def split_into_words(tokens: list[int], text_of: Callable[[list[int]], str]) -> list[AlignedWord]:
    """At spaces and punctuation or, in scripts without spaces, after each whole character."""
    words, pending = list[AlignedWord](), list[int]()
    for count, token in enumerate(tokens, 1):
        pending.append(token)
        if (text := text_of(pending)).endswith("\ufffd") and count < len(tokens):
            continue  # The rest of a character is in the next token.
        if not words or can_break(words[-1].text, text) or text in set(string.punctuation):
            words.append(AlignedWord("", []))
        words[-1].text += text
        words[-1].tokens += pending
        pending = []
    return words


def time_words(
    segments: Sequence[list[AlignedWord]],
    timestamps: Sequence[tuple[int, int]],
    match: np.ndarray,
    probabilities: np.ndarray,
) -> list[list[AlignedWord]]:
    """Returns each segment's words with their times, and with punctuation joined to them.

    Args:
        segments: From `split_into_words`. None is empty.
        timestamps: Each one's start and end, by its timestamp tokens.
        match: [tokens, positions], from `align_tokens`, for all their tokens and the end token.
        probabilities: Of the same tokens.
    """
    starts, first = FRAMES_PER_POSITION * token_starts(match), 0
    for word in (words := list(itertools.chain(*segments))):
        end = first + len(word.tokens)
        word.start, word.end = int(starts[first]), int(starts[end])
        word.probability, first = float(probabilities[first:end].mean()), end
    # Every frame has gone to some token, so a word beside a pause has taken that pause.
    lengths = [word.end - word.start for word in words if word.end > word.start]
    usual = min(round(np.median(lengths or [0])), LONGEST_MEDIAN)
    for before, word in itertools.pairwise(words):
        if before.text in SENTENCE_ENDS:
            word.start = max(word.start, word.end - 2 * usual)
    joined, last_speech = [_with_punctuation(each) for each in segments], 0
    for own, (start, end) in zip(joined, timestamps, strict=True):
        head, tail = own[0], own[-1]
        if head.end - last_speech > 4 * usual:
            _shorten_after_pause(own, 2 * usual)
        if head.start + DISAGREEMENT < start < head.end:
            head.start = max(min(head.end - usual, start), 0)
        if tail.start < end < tail.end - DISAGREEMENT:
            tail.end = max(tail.start + usual, end)
        last_speech = tail.end
    return joined


def token_starts(match: np.ndarray) -> np.ndarray:
    """Dynamic time warping: where each token begins, on the path whose matches add up highest.

    The path goes from the first token and position to the last, by one step in either or both.
    """
    tokens, positions = match.shape
    best = np.full((tokens + 1, positions + 1), -np.inf)  # Of the paths that end at each cell.
    best[0, 0] = 0
    for row, own in enumerate(match.astype(np.float64)):
        # A path enters the row at some position, and then gains the sum of the cells along it.
        entering, sums = np.maximum(best[row, :-1], best[row, 1:]) + own, own.cumsum()
        best[row + 1, 1:] = sums + np.maximum.accumulate(entering - sums)
    starts, row, column = np.zeros(tokens, int), tokens, positions
    while row:
        starts[row - 1] = column - 1
        steps = (row, column - 1), (row - 1, column - 1), (row - 1, column)
        row, column = max(steps, key=best.__getitem__)
    return starts


def fit_to_voice(words: Sequence[AlignedWord], frames: np.ndarray, voiced: np.ndarray) -> None:
    """Takes pauses out of the words, so that none spans a stretch that was skipped.

    Args:
        words: Those of one window, in order.
        frames: For each of the window's frames, its number in the recording.
        voiced: Whether each has speech.
    """
    if not len(places := np.flatnonzero(voiced)):
        return
    is_pause = (np.diff(frames[places]) > PAUSE) | (np.diff(frames[places]) != np.diff(places))
    phrases = np.split(places, np.flatnonzero(is_pause) + 1)
    starts, ends = np.array([(each[0], each[-1] + 1) for each in phrases]).T
    stretch, earliest = (
        frames - np.arange(len(frames)),
        0,
    )  # It changes at each skipped pause.
    for word in words:
        # Its phrase is the one that it overlaps most, or else the nearest.
        overlaps = np.minimum(ends, word.end) - np.maximum(starts, word.start)
        earliest = own = earliest + int(np.argmax(overlaps[earliest:]))
        first, last = np.flatnonzero(stretch == stretch[starts[own]])[[0, -1]]
        if overlaps[own] > 0:  # Or the detector may have missed it.
            # A word that reaches a cut in the recording has taken the padding there.
            if word.start < starts[own] - PAUSE or (word.start <= first and frames[first]):
                word.start = starts[own]
            if word.end > min(ends[own] + PAUSE, last):
                word.end = min(word.end, ends[own])
        word.start, word.end = np.clip([word.start, word.end], first, [last, last + 1]).tolist()


def _with_punctuation(words: list[AlignedWord]) -> list[AlignedWord]:
    """A mark joins the word before it or, if it opens something, the word after it."""
    joined, opens = list[AlignedWord](), False
    for word in words:
        if opens or (joined and not word.text.strip(CLOSING)):
            before = joined.pop()
            both = {"text": before.text + word.text, "tokens": before.tokens + word.tokens}
            joined.append(dataclasses.replace(word if opens else before, **both))  # type: ignore[arg-type]
        else:
            joined.append(word)
        opens = not joined[-1].text.strip(f" {OPENING}")
    return joined


def _shorten_after_pause(words: list[AlignedWord], longest: int) -> None:
    """The pause may have gone to the first word or to the second."""
    head, second = words[0], words[:2][-1]
    if head.end - head.start > longest or second.end - head.start > 2 * longest:
        if second is not head and second.end - second.start > longest:
            head.end = second.start = second.end - longest
        head.start = max(head.end - longest, 0)
