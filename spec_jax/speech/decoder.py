"""The decoder that `load` gives for Whisper."""

import functools
import logging
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, cast

from spec_jax.core.loop import Status
from spec_jax.errors import InputError, locating
from spec_jax.limits import check_batch_size
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request
from spec_jax.runtime.session import Session
from spec_jax.speech.media import is_pair, read_recording, stated_seconds
from spec_jax.speech.options import SpeechOptions
from spec_jax.speech.recording import RATE
from spec_jax.speech.transcript import Transcript
from spec_jax.speech.transcription import Transcription
from spec_jax.speech.vocabulary import Vocabulary
from spec_jax.text.answer import Answer
from spec_jax.text.decoder import Decoder
from spec_jax.text.result import Result

log = logging.getLogger(__name__)

USUAL_BATCH_SIZE = 8  # Each recording holds its samples, and its window's keys and values twice.


class _Running(NamedTuple):
    number: int
    transcription: Transcription
    steps: Generator[Request, Result, Transcript]


class SpeechDecoder(Decoder):
    """Threads may share one."""

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.encoder, self.presets)

    def sample_request(self, options: RowOptions) -> Request:
        return Request([0], options, audio=self._silence, timestamps=self.vocabulary.timestamp_ids)

    @functools.cached_property
    def _silence(self) -> EncodedAudio:
        return EncodedAudio.of_silence(self.engine)

    def transcribe(
        self,
        audio: Any,
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Returns a `Transcript` for one recording, or a list of them for a list.

        In a list, a recording that cannot be read has its `error` set, and the others go on.

        Args:
            audio: The path of a file or a pipe, a file's bytes, a binary file object, an array of
                samples, a pair (array, rate), or audio from Hugging Face's datasets. An array may
                have channels, along its shorter axis.
            sample_rate: That of a bare array.
            batch_size: The most recordings to decode at once.
            **options: The fields of `SpeechOptions`; docs/speech.md describes each.
        """
        is_list = isinstance(audio, list | tuple) and not is_pair(audio)
        sources, checked = list(audio) if is_list else [audio], SpeechOptions.from_keywords(options)
        if is_list and sources and isinstance(sources[0], int | float):
            raise InputError("a list holds recordings; give samples as a NumPy array")
        found = dict(self.transcripts(sources, checked, sample_rate, batch_size))
        for error in (found[number].error for number in sorted(found) if found[number].error):
            if not is_list:
                raise InputError(error)
            log.warning("%s", error)
        return [found[number] for number in range(len(sources))] if is_list else found[0]

    def resolve(self, options: SpeechOptions) -> SpeechOptions:
        """Fills in the checkpoint's language and task, and warns if it cannot do that task."""
        options, model = self.vocabulary.with_saved(options), cast(Any, self.engine.parts.target)
        # large-v3-turbo and the distilled models keep the large encoder and a few decoder layers.
        config = model.module.config
        if options.task == "translate" and config.decoder_layers < config.encoder_layers:
            log.warning(
                "This model is a turbo or distilled Whisper, which was not trained to translate, "
                "so the text may stay in its own language; use large-v3 or medium to translate"
            )
        return options

    def transcripts(
        self,
        sources: Sequence[Any],
        options: SpeechOptions,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        on_progress: Callable[[float, float], object] | None = None,
    ) -> Iterator[tuple[int, Transcript]]:
        """Yields each recording's index and transcript as soon as it is finished.

        `on_progress` is given the seconds of sound that are done, and the seconds in all. The total
        comes from the files' headers at first, and is corrected as each recording is read.
        """
        check_batch_size(batch_size)
        self.vocabulary.check(options)
        options = self.resolve(options)
        size = max(min(batch_size or USUAL_BATCH_SIZE, len(sources)), 1)
        running: dict[int, tuple[_Running, Answer]] = {}
        finished: list[tuple[int, Transcript]] = []
        seconds = [stated_seconds(source) if on_progress else 0.0 for source in sources]
        begun = 0

        def carry_on(own: _Running, result: Any) -> None:
            try:
                request = own.steps.send(result)
            except StopIteration as end:
                finished.append((own.number, end.value))
            else:
                running[session.submit(request)] = own, self.answer_for(request)

        with Session(self.engine, self.end_tokens, size) as session:
            while running or begun < len(sources):
                if len(running) < size and begun < len(sources):
                    number, source, begun = begun, sources[begun], begun + 1
                    try:
                        name = _name_of(source, number, len(sources))
                        sound = read_recording(source, sample_rate, name=name)
                        with locating(name):
                            own = Transcription(self, self.vocabulary, sound, options)
                    except InputError as error:
                        seconds[number] = 0.0
                        finished.append((number, Transcript(error=str(error))))
                    else:
                        seconds[number] = len(sound.samples) / RATE
                        carry_on(_Running(number, own, own.steps()), None)
                else:
                    for update in session.step():
                        recording, answer = running[update.handle]
                        answer.add(update)
                        if answer.status != Status.RUNNING:
                            del running[update.handle]
                            carry_on(recording, answer.result())
                if on_progress:
                    undone = sum(each.transcription.seconds_left for each, _ in running.values())
                    on_progress(max(sum(seconds[:begun]) - undone, 0.0), sum(seconds))
                while finished:
                    yield finished.pop(0)


def _name_of(source: Any, number: int, count: int) -> str | None:
    if isinstance(source, str | os.PathLike):
        return str(source)
    return f"audio[{number}]" if count > 1 else None
