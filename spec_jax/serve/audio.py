"""The protocol's transcriptions and translations: from a form to options, and to a response."""

import dataclasses
import json
import math
import re
from collections.abc import AsyncGenerator, Generator
from typing import Any, Literal

import pydantic
from fastapi import Response
from pydantic import Field
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from spec_jax.errors import InputError
from spec_jax.runtime.requests import Request
from spec_jax.serve.errors import ApiError
from spec_jax.serve.options import MAX_AUDIO_SECONDS, MAX_UPLOAD_BYTES
from spec_jax.speech.decoder import SpeechDecoder
from spec_jax.speech.features import HOP
from spec_jax.speech.media import read_recording
from spec_jax.speech.options import NO_SPEAKERS, NO_WORD_TIMES, SpeechOptions
from spec_jax.speech.recording import RATE
from spec_jax.speech.transcript import Transcript
from spec_jax.speech.transcription import Transcription
from spec_jax.speech.vocabulary import language_name
from spec_jax.text.decoder import Decoder
from spec_jax.text.result import Result

Steps = Generator[Request, Result, Transcript]
MOST_FIELDS = 32


class AudioForm(pydantic.BaseModel):
    """Every field but the file arrives as text. The file's name and type are never looked at."""

    model_config = pydantic.ConfigDict(extra="forbid")

    file: bytes = Field(strict=True)
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    granularity: Literal["segment"] = Field("segment", alias="timestamp_granularities[]")
    stream: Literal["false", "False"] = "false"
    # These are not the protocol's.
    num_beams: int = 1
    seed: int = 0
    condition_on_previous_text: bool = True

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
        for name, value in items:
            if value == "word" and name.startswith("timestamp_granularities"):
                raise ApiError(400, NO_WORD_TIMES, "timestamp_granularities")
            if name.startswith("known_speaker") or (name, value) == (
                "response_format",
                "diarized_json",
            ):
                raise ApiError(400, NO_SPEAKERS, name)
        try:
            return cls(**{k: await v.read() if isinstance(v, UploadFile) else v for k, v in items})  # type: ignore[arg-type]
        except pydantic.ValidationError as error:
            raise ApiError.of_validation(error) from None

    def steps(self, decoder: Decoder, task: str) -> Steps:
        """Checks the fields and decodes the file, which may take a while."""
        # As in the protocol, temperature 0 rises by itself where a window fails.
        fields = self.model_dump(
            include={"language", "num_beams", "seed", "condition_on_previous_text"}
        )
        fields |= {"temperature": self.temperature} if self.temperature else {}
        assert isinstance(decoder, SpeechDecoder)
        # Also as in the protocol, a prompt may have any length, and its end is used.
        options = decoder.vocabulary.with_saved(SpeechOptions(initial_prompt=self.prompt, **fields))
        options = decoder.resolve(dataclasses.replace(options, task=task))  # The route decides it.
        is_verbose = self.response_format == "verbose_json"
        recording = read_recording(self.file, longest=MAX_AUDIO_SECONDS)
        return Transcription(decoder, decoder.vocabulary, recording, options, is_verbose).steps()

    def response(self, transcript: Transcript, task: str) -> Response:
        if self.response_format in ("text", "srt", "vtt"):
            return Response(transcript.written_as(self.response_format), media_type="text/plain")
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
        return Response(json.dumps(content), media_type="application/json")

    def refusal(self, error: InputError) -> ApiError:
        """With the protocol's names, and the field that the message begins with as its `param`."""
        message = re.sub("initial_prompt", "prompt", str(error))
        named = re.findall(r"\w+", message)[0]
        return ApiError(400, message, named if named in type(self).model_fields else "file")


def next_step(steps: Steps, result: Result | None) -> Request | Transcript:
    """A StopIteration cannot pass from a thread to the event loop, so this returns its value."""
    try:
        return next(steps) if result is None else steps.send(result)
    except StopIteration as end:
        transcript: Transcript = end.value
        return transcript
