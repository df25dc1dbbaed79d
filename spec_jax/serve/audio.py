"""The protocol's transcriptions and translations: from a form to options, and to a response."""

import dataclasses
import json
import math
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Literal

import pydantic
from fastapi import Response
from pydantic import Field
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from spec_jax.declarations import descriptions
from spec_jax.errors import InputError
from spec_jax.runtime.requests import Request
from spec_jax.serve.errors import ApiError
from spec_jax.serve.options import MAX_AUDIO_SECONDS, MAX_UPLOAD_BYTES
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.features import HOP
from spec_jax.speech.formats import Writer
from spec_jax.speech.media import read_recording
from spec_jax.speech.options import NO_SPEAKERS, SUBTITLES, CueOptions, SpeechOptions
from spec_jax.speech.recording import RATE
from spec_jax.speech.transcript import Passage, Transcript
from spec_jax.speech.transcription import Steps, Transcription
from spec_jax.speech.vocabulary import language_name
from spec_jax.text.base_decoder import BaseDecoder
from spec_jax.text.result import Result

MOST_FIELDS, GRANULARITIES = 32, "timestamp_granularities"
PASSED_ON = {
    "language",
    "num_beams",
    "seed",
    "condition_on_previous_text",
    "hotwords",
    "vad_filter",
}


class AudioForm(pydantic.BaseModel):
    """Every field but the file arrives as text. The file's name and type are never looked at."""

    model_config = pydantic.ConfigDict(extra="forbid")

    file: bytes = Field(strict=True)
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    timestamp_granularities: list[Literal["segment", "word"]] = []
    stream: bool = False
    # These are not the protocol's.
    num_beams: int = 1
    seed: int = 0
    condition_on_previous_text: bool = True
    hotwords: str | None = None
    vad_filter: bool = True
    word_timestamps: bool = False
    max_line_width: int = CueOptions.max_line_width
    max_line_count: int = CueOptions.max_line_count
    max_words_per_line: int | None = CueOptions.max_words_per_line
    max_cue_seconds: float = CueOptions.max_cue_seconds

    @classmethod
    async def parse(cls, headers: Headers, body: bytes) -> "AudioForm":
        async def content() -> AsyncGenerator[bytes, None]:
            yield body

        parser = MultiPartParser(headers, content(), max_files=1, max_fields=MOST_FIELDS)
        parser.spool_max_size = MAX_UPLOAD_BYTES  # So that it never reaches the disk.
        try:
            items = (await parser.parse()).multi_items()
        except (MultiPartException, KeyError, ValueError):
            raise ApiError(400, "the body must be multipart/form-data with one file") from None
        fields: dict[str, Any] = {GRANULARITIES: []}
        for name, value in items:
            if name.startswith("known_speaker") or (name, value) == (
                "response_format",
                "diarized_json",
            ):
                raise ApiError(400, NO_SPEAKERS, name)
            if name.removesuffix("[]") == GRANULARITIES:
                fields[GRANULARITIES].append(value)
            else:
                fields[name] = await value.read() if isinstance(value, UploadFile) else value
        try:
            return cls(**fields)
        except pydantic.ValidationError as error:
            raise ApiError.of_validation(error) from None

    @property
    def cue_options(self) -> CueOptions:
        return CueOptions(**self.model_dump(include=set(descriptions(CueOptions))))

    @property
    def wants_words(self) -> bool:
        return self.word_timestamps or "word" in self.timestamp_granularities

    def transcription(self, decoder: BaseDecoder, task: str) -> Transcription:
        """Checks the fields and decodes the file, which may take a while."""
        form, _ = self.response_format, self.cue_options
        if self.stream and form not in ("json", "text"):
            raise InputError(f"stream gives only text, and cannot go with {form}")
        if self.wants_words and form in ("json", "text"):
            name = "word_timestamps" if self.word_timestamps else GRANULARITIES
            raise InputError(f"{name} needs response_format=verbose_json, for a place for words")
        fields = self.model_dump(include=PASSED_ON)
        # As in the protocol, temperature 0 rises by itself where a window fails.
        fields |= {"temperature": self.temperature} if self.temperature else {}
        options = SpeechOptions(word_timestamps=self.wants_words or form in SUBTITLES, **fields)
        assert isinstance(decoder, SpeechDecoder)
        decoder.vocabulary.check(options)
        # Also as in the protocol, a prompt may have any length, and its end is used.
        options = dataclasses.replace(
            decoder.vocabulary.with_saved(options), initial_prompt=self.prompt
        )
        options = decoder.resolve(dataclasses.replace(options, task=task))  # The route decides it.
        recording = read_recording(self.file, longest=MAX_AUDIO_SECONDS)
        return Transcription(decoder.task(recording, options, form == "verbose_json"))

    async def events(
        self, part: Passage | Transcript, rest: AsyncIterator[Passage | Transcript]
    ) -> AsyncIterator[dict[str, Any]]:
        """The protocol's stream, from a transcription's first part and the `rest`."""
        writer = Writer("text", self.cue_options)
        while isinstance(part, Passage):
            for delta in filter(None, (writer.add([each]) for each in part.segments)):
                yield {"type": "transcript.text.delta", "delta": delta}
            part = await anext(rest)
        yield {"type": "transcript.text.done", "text": part.text}

    def response(self, transcript: Transcript, task: str) -> Response:
        if self.response_format in ("text", "srt", "vtt"):
            text = Writer(self.response_format, self.cue_options).whole(transcript)
            return Response(text, media_type="text/plain")
        content: dict[str, Any] = {"text": transcript.text}
        if task == "transcribe":
            content["usage"] = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        if self.response_format == "verbose_json":
            language = language_name("en" if task == "translate" else transcript.language or "")
            content |= {"task": task, "language": language, "duration": transcript.duration}
            content["lost"] = [dataclasses.asdict(each) for each in transcript.lost]
            content["segments"] = [
                dataclasses.asdict(each)
                | {"id": number, "seek": round(each.window_start * RATE / HOP)}
                for number, each in enumerate(transcript.segments)
            ]
            if self.wants_words:  # The protocol's words have no space before them.
                words = (word for each in content["segments"] for word in each["words"])
                content["words"] = [word | {"word": word["word"].strip()} for word in words]
        return Response(json.dumps(content), media_type="application/json")

    def refusal(self, error: InputError) -> ApiError:
        """With the protocol's names, and the field that the message begins with as its `param`."""
        message = re.sub("initial_prompt", "prompt", str(error))
        named = re.findall(r"\w+", message)[0]
        return ApiError(400, message, named if named in type(self).model_fields else "file")


def next_step(steps: Steps, result: Result | None) -> Request | Passage:
    """A StopIteration cannot pass from a thread to the event loop, so this returns its value."""
    try:
        return next(steps) if result is None else steps.send(result)
    except StopIteration as end:
        passage: Passage = end.value
        return passage
