"""Writes a transcript as text, JSON, SRT or WebVTT, whole or as its segments come."""

import html
import json
import re
from collections.abc import Iterable

from spec_jax.speech.cues import Cue, CueBreaker
from spec_jax.speech.extra import import_extra
from spec_jax.speech.options import CueOptions, check_format
from spec_jax.speech.transcript import Segment, Transcript

SHORTEST_CUE = 200  # In milliseconds. A word may be aligned to no time at all.
# SRT has no escapes, so an invisible word joiner goes into whatever a player would take for a tag
# or an arrow. pysubs2 also reads a backslash as the start of a tag, in either format.
MARKUP, JOINER = re.compile(r"<(?= */? *[a-zA-Z].*>)|--(?=>)|\\|\{(?=\\|\w:)", re.DOTALL), "\u2060"
CUE_NUMBER = re.compile(r"^\d+(?=\n.* --> )", re.MULTILINE)


class Writer:
    """Gives one file's content in pieces: that of each `add`, and then that of `finish`.

    Args:
        form: One of `SUFFIXES`.
        options: For SRT and WebVTT.
    """

    def __init__(self, form: str, options: CueOptions) -> None:
        self._form, self._options = check_format(form), options
        self._breaker = CueBreaker(options)
        self._has_begun, self._spaces = False, ""
        self._cues = self._last_end = 0

    def whole(self, transcript: Transcript) -> str:
        if self._form == "text":
            return f"{transcript.text}\n"
        return self.add(transcript.segments) + self.finish(transcript)

    def add(self, segments: Iterable[Segment]) -> str:
        if self._form == "json":
            return ""
        if self._form != "text":
            return self._subtitles(cue for each in segments for cue in self._breaker.add(each))
        # Spaces are held back until text follows them, since a transcript's text ends with none.
        text = self._spaces + "".join(segment.text for segment in segments)
        text = text if self._has_begun else text.lstrip()
        self._has_begun, self._spaces = self._has_begun or bool(text), text[len(text.rstrip()) :]
        return text.rstrip()

    def finish(self, transcript: Transcript) -> str:
        if self._form == "json":
            return json.dumps(transcript.as_dict(), ensure_ascii=False) + "\n"
        return "\n" if self._form == "text" else self._subtitles(self._breaker.finish())

    def _subtitles(self, cues: Iterable[Cue]) -> str:
        pysubs2 = import_extra("pysubs2")
        file, shortest = pysubs2.SSAFile(), min(SHORTEST_CUE, 1000 * self._options.max_cue_seconds)
        for cue in cues:
            start = max(round(1000 * cue.start), self._last_end)
            self._last_end = round(max(1000 * cue.end, start + shortest))
            text = "\n".join(cue.lines)
            text = html.escape(text, quote=False) if self._form == "vtt" else text
            text = MARKUP.sub(lambda found: found[0] + JOINER, text)
            file.append(pysubs2.SSAEvent(start, self._last_end, text))
        # pysubs2 writes whole files, so a later piece loses the header and has its numbers raised.
        content: str = file.to_string(self._form, keep_ssa_tags=True)
        content = content.removeprefix("WEBVTT\n\n") if self._has_begun else content
        content = CUE_NUMBER.sub(lambda found: str(int(found[0]) + self._cues), content)
        self._has_begun, self._cues = True, self._cues + len(file)
        return content
