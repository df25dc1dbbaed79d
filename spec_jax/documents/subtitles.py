"""SRT and WebVTT. Only the cues' text is touched, since subtitle libraries rewrite the rest."""

import bisect
import dataclasses
import html
from collections.abc import Iterable, Iterator, Sequence

import regex

from spec_jax.documents.markup import find_markup, inside_tags, without_tags
from spec_jax.documents.passages import Passage, Piece, split_lines
from spec_jax.documents.scripts import joined, space_between, width
from spec_jax.documents.sentences import shares
from spec_jax.errors import InputError

TIME = r"(?:\d+:)?\d+:\d+(?:[.,:]\d+)?"
TIMING = regex.compile(rf"[\s\ufeff]*({TIME})\s*-->\s*({TIME})(?:\s.*)?")
DAMAGED_TIMING = regex.compile(rf"\s*\d+:\d+:\d+[.,]\d+\W+(\d+:\d|$)|\s*{TIME}.*->|.*-->\s*{TIME}")
NUMBER = regex.compile(r"[\s\ufeff]*\d+\s*")
NOT_A_CUE = regex.compile(r"\ufeff?(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")  # How such blocks begin.
TAGS = r"(?:<[^<>]*>|\{\\[^{}]*\}|\s)*"
SPEAKER = regex.compile(
    rf"{TAGS}(?:[-\u2010-\u2014](?!\d)|>>|&gt;&gt;|\p{{Lu}}[\p{{Lu}}\d .]+:\s)\s*"
)
VOICE = regex.compile(r"<v[ .][^<>]*>")
SOUND = regex.compile(r"\[[^\[\]]*\]|\(\P{Ll}*\)|[\u2669-\u266c#].*|.*[\u2669-\u266c]")
REOPENED = regex.compile(r"</(\w+)>\s*<\1>")  # Many files close a tag at the end of each line.
ENTITY = regex.compile(r"&(?:quot|apos|nbsp|#39|#x27);")
DOTS = r"(?:\.\.\.|\u2026)"
FULL_STOP = regex.compile(r"\p{Sentence_Terminal}")
LOWER_CASE = regex.compile(r"[\p{P}\s]*\p{Ll}")
# In seconds: the longest pause within a sentence if the next cue begins in lower case, and if not.
LONG_PAUSE, SHORT_PAUSE = 10.0, 1.5
OVERLAP = 0.25  # Cues that overlap by more are two voices, or a voice and a sign.
MOST_CUES = 8  # In one sentence. Without punctuation, the text would drift from its times.
LINE_WIDTH = 42


@dataclasses.dataclass
class Turn:
    """What one speaker says in one cue."""

    start: float
    end: float
    lines: range  # Their indices in the file.
    before: str  # Tags, a dash or a name, which stay in this cue.
    text: str
    after: str
    is_new_speaker: bool
    is_alone: bool  # In its cue.


def is_subtitles(text: str) -> bool:
    """Whether it begins as SRT or WebVTT does."""
    top = [line for line, _ in split_lines(text[:1000]) if line.strip("\ufeff \t")][:2]
    return text.lstrip("\ufeff").startswith("WEBVTT") or any(map(TIMING.fullmatch, top))


class Subtitles:
    """A `Document`. A sentence's translation is shared among its cues as the source was.

    Attributes:
        cues: The text of each, without tags.
    """

    def __init__(self, text: str) -> None:
        self._lines = split_lines(text)
        contents = [content for content, _ in self._lines]
        self.cues: list[str] = []
        self._runs: list[list[Turn]] = []
        for start, end, indices in _cues(contents):
            self.cues.append(without_tags(joined(contents[index] for index in indices)))
            for turn in _turns(contents, indices, start, end):
                if self._runs and _continues(self._runs[-1], turn):
                    _set_dots_aside(self._runs[-1][-1], turn)
                    self._runs[-1].append(turn)
                else:
                    self._runs.append([turn])
        self.passages = list(map(_passage, self._runs))

    def render(self, translations: Iterable[Sequence[Piece]]) -> str:
        lines = ["".join(line) for line in self._lines]
        for run, passage, pieces in zip(self._runs, self.passages, translations, strict=True):
            for turn, text in zip(run, _shared_out(run, passage, pieces), strict=True):
                if text == turn.text:
                    continue
                count = len(turn.lines)
                if turn.is_alone:
                    count = 1 if width(without_tags(text)) <= LINE_WIDTH else max(count, 2)
                line_end = self._lines[turn.lines[0] - 1][1]
                text = line_end.join(text[a:b] for a, b in shares(text, [1] * count))
                whole = turn.before + text + turn.after + self._lines[turn.lines[-1]][1]
                lines[turn.lines.start : turn.lines.stop] = [whole, *[""] * (len(turn.lines) - 1)]
        return "".join(lines)


def _cues(lines: list[str]) -> list[tuple[float, float, list[int]]]:
    """Each cue's times, and the indices of its lines of text."""
    cues: list[tuple[float, float, list[int]]] = []
    is_vtt = "".join(lines).lstrip("\ufeff \t").startswith("WEBVTT")
    is_other_block = False
    for index, line in enumerate(lines):
        begins_block = index == 0 or not lines[index - 1].strip()
        following = next((each for each in lines[index + 1 : index + 3] if each.strip()), "")
        if timing := TIMING.fullmatch(line):
            cues.append((_seconds(timing[1]), _seconds(timing[2]), []))
            is_other_block = False
        elif not line.strip("\ufeff\x1a \t\u00a0"):
            is_other_block = False
        elif is_other_block or (is_vtt and begins_block and NOT_A_CUE.match(line)):
            is_other_block = True
        elif DAMAGED_TIMING.match(line):
            raise InputError(
                f"line {index + 1}: cannot read the times {line!r:.60}; write them as in "
                f"00:01:02{',.'[is_vtt]}500 --> 00:01:04{',.'[is_vtt]}000"
            )
        elif _names_cue(lines, index, following, is_vtt and begins_block):
            continue
        elif not cues:
            raise InputError(f"line {index + 1}: text comes before the first cue's times")
        else:
            cues[-1][2].append(index)
    return cues


def _names_cue(lines: list[str], index: int, following: str, may_be_any_text: bool) -> bool:
    """Whether this line is the next cue's number or id. `following` is the next that has text."""
    if not (TIMING.fullmatch(following) or DAMAGED_TIMING.match(following)):
        return False
    if lines[index + 1] == following:
        return may_be_any_text or bool(NUMBER.fullmatch(lines[index]))
    return bool(NUMBER.fullmatch(lines[index])) and not (index and lines[index - 1].strip())


def _seconds(time: str) -> float:
    parts = time.replace(",", ".").split(":")
    if len(parts) == 4:  # Some programs put a colon before the milliseconds.
        parts[2:] = [".".join(parts[2:])]
    return sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))


def _turns(lines: list[str], indices: list[int], start: float, end: float) -> Iterator[Turn]:
    groups: list[range] = []
    for index in indices:
        line = lines[index]
        is_apart = any(SOUND.fullmatch(without_tags(each)) for each in lines[index - 1 : index + 1])
        if is_apart or SPEAKER.match(line) or VOICE.search(line) or index - 1 not in indices:
            groups.append(range(index, index + 1))
        else:
            groups[-1] = range(groups[-1].start, index + 1)
    for group in groups:
        whole = REOPENED.sub(" ", joined(lines[index].strip() for index in group))
        whole = ENTITY.sub(lambda found: html.unescape(found[0]), whole)
        speaker = SPEAKER.match(whole)
        skipped = speaker.end() if speaker else 0
        first, last = inside_tags(whole[skipped:], find_markup(whole[skipped:]))
        first, last = first + skipped, last + skipped
        if first < last:
            parts = whole[:first], whole[first:last], whole[last:]
            yield Turn(start, end, group, *parts, bool(speaker), len(groups) == 1)


def _continues(run: list[Turn], turn: Turn) -> bool:
    """Whether a sentence may go on from these turns into the next."""
    last, pause = run[-1], turn.start - run[-1].end
    if turn.is_new_speaker or any(
        SOUND.fullmatch(without_tags(each.before + each.text + each.after)) for each in (last, turn)
    ):
        return False
    if (voice := VOICE.findall(turn.before)) and voice != VOICE.findall(last.before):
        return False
    if len(run) >= MOST_CUES and not any(FULL_STOP.search(e.text) for e in run[-MOST_CUES:]):
        return False
    if LOWER_CASE.match(without_tags(turn.text)):
        return pause <= LONG_PAUSE
    # A sign is written in capitals, or has a place of its own.
    signs = {(each.text.isupper(), "{\\an" in each.before) for each in (last, turn)}
    return len(signs) == 1 and -OVERLAP <= pause <= SHORT_PAUSE


def _set_dots_aside(last: Turn, turn: Turn) -> None:
    """Dots that only say that a sentence goes on in the next cue stay where they are."""
    ending = regex.fullmatch(rf"(.*\w)(\s*{DOTS})", last.text)
    if ending and (beginning := regex.fullmatch(rf"({DOTS}\s*(?=\w)|(?=\p{{Ll}}))(.+)", turn.text)):
        last.text, last.after = ending[1], ending[2] + last.after
        turn.before, turn.text = turn.before + beginning[1], beginning[2]


def _passage(run: list[Turn]) -> Passage:
    text, starts = "", []
    for turn in run:
        text += space_between(text, turn.text)
        starts.append((len(text), turn.lines[0] + 1))
        text += turn.text
    return Passage(text, starts)


def _shared_out(run: list[Turn], passage: Passage, pieces: Sequence[Piece]) -> Iterator[str]:
    """Each turn's text. A sentence with fewer words than cues stays on through the last ones."""
    bounds = [(at, at + len(turn.text)) for (at, _), turn in zip(passage.lines, run, strict=True)]
    texts: list[list[str]] = [[] for _ in run]
    first = 0
    for piece in pieces:
        while bounds[first][1] <= piece.start:
            first += 1
        own = bounds[first : bisect.bisect_left(bounds, (piece.end,))]
        weights = [min(end, piece.end) - max(start, piece.start) for start, end in own]
        parts = [piece.text[a:b] for a, b in shares(piece.text, weights, keep_pairs=True)]
        for offset in range(len(weights)):
            texts[first + offset].append(parts[min(offset, len(parts) - 1)])
    return map(joined, texts)
