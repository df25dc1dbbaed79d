"""The decoder that `load` gives for Whisper."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from spec_jax.core.loop import Status
from spec_jax.errors import InputError, locating
from spec_jax.limits import check_batch_size
from spec_jax.models.whisper import Heads
from spec_jax.runtime.alignment import alignment_programs
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.programs import Program
from spec_jax.runtime.requests import Request
from spec_jax.runtime.session import Session
from spec_jax.speech.media import is_pair, read_recording, stated_seconds
from spec_jax.speech.options import SpeechOptions
from spec_jax.speech.recording import RATE, Recording
from spec_jax.speech.transcript import Passage, Segment, Transcript
from spec_jax.speech.transcription import Steps, Transcription
from spec_jax.speech.vocabulary import Vocabulary
from spec_jax.speech.window import Task
from spec_jax.text.answer import Answer
from spec_jax.text.base_decoder import BaseDecoder
from spec_jax.text.decoder import Decoder
from spec_jax.text.presets import resolve_options

log = logging.getLogger(__name__)

USUAL_BATCH_SIZE = 8  # Each recording holds its samples, and each window its keys and values twice.
NO_VOICE = "%s has no speech that the voice detector hears; for singing, turn vad_filter off"


class _TakesAudioError(InputError, AttributeError):
    """It is an AttributeError too, so that `hasattr(decoder, "generate")` is False."""


class SpeechDecoder(BaseDecoder):
    """Threads may share one."""

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if hasattr(Decoder, name):
                raise _TakesAudioError("this model takes audio and no prompt; use transcribe")
            return object.__getattribute__(self, name)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.encoder, self.presets)

    def sample_request(self, options: RowOptions) -> Request:
        return Request([0], options, audio=self._silence, timestamps=self.vocabulary.timestamp_ids)

    def other_programs(self) -> Sequence[Program]:
        return alignment_programs(self.engine, self._alignment_heads)

    @functools.cached_property
    def _alignment_heads(self) -> Heads:
        """The checkpoint's, or else every head of the later half of the layers, as for OpenAI."""
        config = cast(Any, self.engine.config)
        every = list(itertools.product(range(config.decoder_layers), range(config.heads)))
        saved = tuple(map(tuple, (self.presets.generation or {}).get("alignment_heads") or ()))
        # A distilled model may have kept its teacher's list, with layers that it lacks.
        if saved and set(saved) <= set(every):
            return saved
        return tuple(each for each in every if each[0] >= config.decoder_layers // 2)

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
            batch_size: The most windows to decode at once. Without `batched`, a recording has one.
            **options: The fields of `SpeechOptions`; docs/speech.md describes each.
        """
        is_list = isinstance(audio, list | tuple) and not is_pair(audio)
        sources, checked = list(audio) if is_list else [audio], SpeechOptions.from_keywords(options)
        if is_list and sources and isinstance(sources[0], int | float):
            raise InputError("a list holds recordings; give samples as a NumPy array")
        parts = self.transcripts(sources, checked, sample_rate, batch_size)
        found = {number: part for number, part in parts if isinstance(part, Transcript)}
        for error in (found[number].error for number in sorted(found) if found[number].error):
            if not is_list:
                raise InputError(error)
            log.warning("%s", error)
        return [found[number] for number in range(len(sources))] if is_list else found[0]

    def segments(
        self,
        audio: Any,
        *,
        sample_rate: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Segment]:
        """Yields one recording's segments as they are finished. It takes what `transcribe` does."""
        parts = self.transcripts(
            [audio], SpeechOptions.from_keywords(options), sample_rate, batch_size
        )
        for _, part in parts:
            if isinstance(part, Passage):
                yield from part.segments
            elif part.error:
                raise InputError(part.error)

    def task(
        self, recording: Recording, options: SpeechOptions, always_no_speech: bool = False
    ) -> Task:
        """What a `Transcription` takes. The options are from `resolve`."""
        models, rules = (self.engine, self.vocabulary), resolve_options({}, self.presets)
        return Task(*models, self._alignment_heads, recording, options, rules, always_no_speech)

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
        stored: Callable[[int], Iterable[Passage]] = lambda index: (),
    ) -> Iterator[tuple[int, Passage | Transcript]]:
        """Yields each recording's passages in order, and then its transcript, with its index.

        Args:
            sources: The recordings.
            options: For all of them.
            sample_rate: As for `transcribe`.
            batch_size: Likewise.
            on_progress: It is given the seconds of sound that are done, and the seconds in all. The
                total comes from the files' headers, and is corrected as each recording is read.
            stored: Gives the passages that an earlier run finished, just before a recording is
                read. They are not yielded again.
        """
        check_batch_size(batch_size)
        self.vocabulary.check(options)
        options, size = self.resolve(options), batch_size or USUAL_BATCH_SIZE
        size = size if options.batched else max(min(size, len(sources)), 1)
        opened: dict[int, Transcription] = {}
        running: dict[int, tuple[int, Steps, Answer]] = {}  # By the session's handles.
        ready: list[tuple[int, Passage | Transcript]] = []
        seconds = [stated_seconds(source) if on_progress else 0.0 for source in sources]
        begun = 0

        def read(number: int) -> None:
            name, finished = _name_of(sources[number], number, len(sources)), stored(number)
            try:
                sound = read_recording(sources[number], sample_rate, name=name)
                with locating(name):
                    opened[number] = Transcription(self.task(sound, options), finished)
                seconds[number] = len(sound.samples) / RATE
            except InputError as error:
                seconds[number] = 0.0
                ready.append((number, Transcript(error=str(error))))

        def carry_on(number: int, steps: Steps, result: Any) -> None:
            try:
                request = steps.send(result)
            except StopIteration as end:
                ready.extend((number, each) for each in opened[number].finish(end.value))
            else:
                running[session.submit(request)] = number, steps, self.answer_for(request)

        def begin_passage() -> bool:
            for number, transcription in opened.items():
                if steps := transcription.begin():
                    carry_on(number, steps, None)
                    return True
            return False

        with Session(self.engine, self.end_tokens, size) as session:
            while opened or begun < len(sources):
                has_room = len(running) < size
                if has_room and begin_passage():
                    pass
                elif has_room and begun < len(sources):
                    read(begun)
                    begun += 1
                else:
                    for update in session.step():
                        number, steps, answer = running[update.handle]
                        answer.add(update)
                        if answer.status != Status.RUNNING:
                            del running[update.handle]
                            carry_on(number, steps, answer.result())
                for number in [number for number, each in opened.items() if each.is_finished]:
                    ready.append((number, transcript := opened.pop(number).transcript()))
                    if options.vad_filter and seconds[number] and not transcript.stats.tokens:
                        name = _name_of(sources[number], number, len(sources)) or "The recording"
                        log.warning(NO_VOICE, name)
                while ready:
                    yield ready.pop(0)
                if on_progress:
                    undone = sum(each.seconds_left for each in opened.values())
                    on_progress(max(sum(seconds[:begun]) - undone, 0.0), sum(seconds))


def _name_of(source: Any, number: int, count: int) -> str | None:
    if isinstance(source, str | os.PathLike):
        return str(source)
    return f"audio[{number}]" if count > 1 else None
