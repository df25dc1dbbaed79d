"""The Decoder: prompts in, results out."""

import dataclasses
import functools
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, overload

from spec_jax.core.loop import Status
from spec_jax.documents.formats import read_document
from spec_jax.errors import InputError
from spec_jax.hardware.mesh import from_first_process
from spec_jax.limits import MAX_SAMPLE_ID, check_batch_size, check_whole_number
from spec_jax.runtime.fitted_shapes import default_batch_size
from spec_jax.runtime.logits_functions import with_own_data
from spec_jax.runtime.memory_plan import check_fits
from spec_jax.runtime.options import as_list
from spec_jax.runtime.requests import Request
from spec_jax.runtime.session import Session
from spec_jax.runtime.windows import in_order, longest_first, windows
from spec_jax.spool import Spool
from spec_jax.text import padded
from spec_jax.text.base_decoder import BaseDecoder
from spec_jax.text.chat import is_conversation
from spec_jax.text.draws import by_prompt
from spec_jax.text.options import Options, check_for_scoring
from spec_jax.text.presets import resolve_options
from spec_jax.text.prompts import EncodedPrompt, Prompt
from spec_jax.text.request_builder import RequestBuilder
from spec_jax.text.result import Result
from spec_jax.text.stream import Stream, in_one_piece, pieces
from spec_jax.text.tokenizer import settings_of
from spec_jax.text.translation import Translation, Translator, choose_pair, warn_of

log = logging.getLogger(__name__)

TAKES_TEXT = "this model takes text; to transcribe, load one such as openai/whisper-small"


class Decoder(BaseDecoder):
    """Made by `spec_jax.load`. Threads may share one.

    A prompt is a string, a list of ids, or with `chat=True` a list of messages. The keyword options
    of its methods are the fields of `Options`, such as `max_new_tokens`, `temperature` and
    `num_beams`; docs/reference.md describes each.
    """

    @overload
    def generate(self, prompts: str, **options: Any) -> Result: ...

    @overload
    def generate(self, prompts: Sequence[Prompt] = ..., **options: Any) -> list[Result]: ...

    def generate(self, prompts: Any = None, **options: Any) -> Result | list[Result]:
        """Decodes to the end.

        Args:
            prompts: A string or a conversation, or a list of prompts.
            **options: What `results` takes.

        Returns:
            One result for one prompt, or a list of them for a list.
        """
        named = prompts is None or isinstance(prompts, Mapping)
        prompts, mask = padded.take_prompts(prompts, options)
        is_one_row = named and padded.is_one_row(prompts)
        if isinstance(prompts, str) or is_conversation(prompts) or is_one_row:
            masks = None if mask is None else [mask]
            (result,) = self._results([prompts], masks, options)
            return result
        return list(self._results(prompts, mask, options))

    def results(
        self,
        prompts: Sequence[Prompt] | None = None,
        *,
        batch_size: int | None = None,
        sample_ids: Sequence[int] | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Checks every prompt at once, then yields the results in order.

        Args:
            prompts: A list of prompts.
            batch_size: The most to decode at once. By default, what suits the device.
            sample_ids: A number for each prompt; by default its index. A sampled text depends on
                that and the seed, and not on the other prompts or the batch size.
            **options: See the class. `input_ids` and `attention_mask`, as a transformers tokenizer
                gives them, may stand for `prompts`. `prediction` may be a list, with one for each.
        """
        options |= {"batch_size": batch_size, "sample_ids": sample_ids}
        return self._results(*padded.take_prompts(prompts, options), options)

    def _results(self, prompts: Any, mask: Any, options: dict[str, Any]) -> Iterator[Result]:
        batch_size, sample_ids = options.pop("batch_size", None), options.pop("sample_ids", None)
        listed = self._without_padding(prompts, mask)
        has_several = isinstance(as_list(options.get("prediction")), list)
        predictions = options.pop("prediction") if has_several else None
        checked = self._options_of(options)
        encoder = self.encoder.for_options(checked)
        encoded = encoder.encode_all(listed)
        if predictions is not None:
            encoded = encoder.with_predictions(encoded, predictions)
        if sample_ids is not None:
            sample_ids = _checked_sample_ids(sample_ids, len(encoded))
        return self.run(encoded, checked, batch_size, sample_ids)

    @overload
    def score(self, prompts: str, targets: str, **options: Any) -> Result: ...

    @overload
    def score(self, prompts: Any, targets: Sequence[Any], **options: Any) -> list[Result]: ...

    def score(
        self, prompts: Any, targets: Any, *, batch_size: int | None = None, **options: Any
    ) -> Result | list[Result]:
        """The log-probability that the model gives to each target, after its prompt.

        Args:
            prompts: A list of prompts, or one string or conversation for all the targets. A prompt
                that occurs several times is prefilled once.
            targets: One for each prompt, as text or ids, or a single string. After an encoder, a
                text gets its end token. Otherwise it is scored as it is, first space and all.
            batch_size: As for `results`.
            **options: `top_logprobs`, and those that shape a prompt, such as `chat`.

        Returns:
            For each target, a result with its `tokens`, their `logprobs` and their sum as `score`.
        """
        check_for_scoring(options)
        listed = [targets] if isinstance(targets, str) else as_list(targets)
        if not isinstance(listed, list):
            raise InputError(f"targets must be a string or a list, not {type(targets).__name__}")
        if isinstance(prompts, str) or is_conversation(prompts):
            prompts = [prompts] * len(listed)
        checked = Options(**options)
        encoder = self.encoder.for_options(checked)
        encoded = encoder.encode_all(self._without_padding(prompts, None))
        if len(encoded) != len(listed):
            raise InputError(f"there are {len(listed)} targets for {len(encoded)} prompts")
        places = (f"targets[{index}]" for index in itertools.count())
        pairs = encoder.with_targets(encoded, zip(listed, places, strict=False))
        results = list(self.without_draft().run(pairs, checked, batch_size))
        return results[0] if isinstance(targets, str) else results

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Yields text as it is decoded. Joined, the pieces are `generate`'s text.

        Args:
            prompt: One prompt.
            **options: See the class.
        """
        checked = self._options_of(options)
        (encoded,) = self.encoder.for_options(checked).encode_all([prompt])
        return self.stream_ids(encoded, checked)

    def translate(
        self,
        text: str,
        *,
        format: str | None = None,
        keep_lines: bool = False,
        batch_size: int | None = None,
        **options: Any,
    ) -> Translation:
        """Translates a whole document, a sentence at a time. See docs/translation.md.

        Args:
            text: The document.
            format: "text", "markdown", "srt" or "vtt". By default it is plain text, unless it
                begins as subtitles do.
            keep_lines: Take each line by itself, and join none that seem to be wrapped.
            batch_size: As for `results`.
            **options: `source_language` and `target_language`, by codes such as "de", and those
                that choose how to decode, such as `num_beams`.

        Returns:
            The `text`, and the `problems` of any sentences, which are logged as warnings too.
        """
        if not isinstance(text, str):
            raise InputError(f"text must be one string, not {type(text).__name__}")
        pair = choose_pair(self.encoder, self.presets, options)
        checked, document = self._options_of(pair.keywords), read_document(text, format, keep_lines)
        translator = Translator(document, self.encoder, checked, pair.source)
        translation = translator.translation(
            in_order(translator.as_finished(self, checked, batch_size))
        )
        warn_of(translation.problems)
        return translation

    def encode(self, prompt: Prompt, chat: bool = False, **options: Any) -> list[int]:
        """The prompt's ids, or an InputError if it cannot be decoded from as it is.

        Args:
            prompt: One prompt.
            chat: Put it through the model's chat template.
            **options: Any others that shape a prompt, such as `source_language`.
        """
        encoder = self.encoder.for_options(self._options_of(options | {"chat": chat}))
        return list(encoder.encode(prompt).ids)

    def transcribe(self, audio: Any, **options: Any) -> Any:
        """For Whisper; see `SpeechDecoder`."""
        raise InputError(TAKES_TEXT)

    def with_seed(self, options: Options, earlier: int | None = None) -> Options:
        """The options with a seed, if they sample and have none: an `earlier` or a new one."""
        if options.seed is not None or options.temperature == 0:
            return options
        seed = secrets.randbits(32) if earlier is None else earlier
        return dataclasses.replace(options, seed=from_first_process(lambda: seed, self.engine.mesh))

    def stream_ids(self, prompt: EncodedPrompt | Sequence[int], options: Options) -> Stream:
        """`stream`, for a prompt that has been encoded and options that have their seed."""
        options.check_streamable()
        if options.ranks_choices:  # The winner is known only at the end.
            return Stream(in_one_piece(self.run([prompt], options)))
        _warn_of_unused(options)
        builder = RequestBuilder(self.encoder, options, self.end_tokens)
        (request,) = builder.requests(encoded := EncodedPrompt.of(prompt), 0)
        session = Session(self.engine, builder.end_tokens, batch_size=1)
        session.submit(dataclasses.replace(request, eager=True))
        decoded = pieces(session, self.answer_for(request))
        return Stream(decoded, lambda result: builder.result(encoded, [result]))

    def run(
        self,
        prompts: Iterable[EncodedPrompt | Sequence[int]],
        options: Options,
        batch_size: int | None = None,
        sample_ids: Iterable[int] | None = None,
        on_finish: Callable[[], object] = lambda: None,
    ) -> Iterator[Result]:
        """`as_finished`, in the prompts' order. `on_finish` is called as each is finished."""

        def noted(numbered: tuple[int, Result]) -> tuple[int, Result]:
            on_finish()
            return numbered

        return in_order(map(noted, self.as_finished(prompts, options, batch_size, sample_ids)))

    def as_finished(
        self,
        prompts: Iterable[EncodedPrompt | Sequence[int]],
        options: Options,
        batch_size: int | None = None,
        sample_ids: Iterable[int] | None = None,
        is_done: Callable[[int], bool] = lambda index: False,
        same_stats: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        """Yields each prompt's index and result as soon as it is finished.

        Args:
            prompts: Encoded ones or bare ids, which are taken a window at a time.
            options: For every prompt. They must have their seed.
            batch_size: As for `results`.
            sample_ids: As for `results`.
            is_done: Whether an earlier run gave this index's result, which is then left out. The
                others are as they would have been in that run, apart from their `stats`.
            same_stats: Keep even the `stats`, by decoding all of a window that is partly done.
        """
        check_batch_size(batch_size)
        options.check_lossless(self.engine.parts.verifier.lossy)
        _warn_of_unused(options)
        size = batch_size or default_batch_size(self.engine, options)
        builder = RequestBuilder(self.encoder, options, self.end_tokens)
        ends, count = builder.end_tokens, builder.requests_per_prompt
        decoder = self.without_draft() if options.ranks_choices else self  # As for `score`.
        if isinstance(prompts, Spool | list) and prompts:  # So that it is refused before any work.
            prompt = max(map(EncodedPrompt.of, prompts), key=lambda each: len(each.ids))
            longest = max(builder.requests(prompt, 0), key=lambda each: each.options.max_new_tokens)
            check_fits(self.engine, longest)
        samples = itertools.count() if sample_ids is None else sample_ids
        unfinished: dict[int, EncodedPrompt] = {}

        def requests() -> Iterator[Request]:
            encoded = map(EncodedPrompt.of, prompts)
            for index, (prompt, sample) in enumerate(zip(encoded, samples, strict=False)):
                if not is_done(index):
                    unfinished[index] = prompt
                yield from builder.requests(prompt, sample)

        # Only some backends give a row the same bits whatever the batch's shape, and a
        # `logits_fn` may go by the row.
        whole_windows = (
            same_stats or not self.engine.traits.batch_invariant or options.logits_fn is not None
        )

        def each_as_finished() -> Iterator[tuple[int, Result]]:
            numbers = itertools.count()
            for window in windows(requests(), size):
                every = {next(numbers): request for request in window}
                wanted = {n: each for n, each in every.items() if not is_done(n // count)}
                if wanted:
                    decoded = decoder._run_window(every if whole_windows else wanted, ends, size)
                    yield from ((number, result) for number, result in decoded if number in wanted)

        finished = by_prompt(each_as_finished(), count)
        return ((index, builder.result(unfinished.pop(index), own)) for index, own in finished)

    def _run_window(
        self, window: dict[int, Request], end_tokens: Sequence[int], batch_size: int
    ) -> Iterator[tuple[int, Result]]:
        """An answer that fails is reported last, so that the others are not lost with it."""
        numbers, requests, failed = list(window), list(window.values()), None
        with Session(self.engine, end_tokens, min(batch_size, len(window))) as session:
            running = {
                session.submit(requests[i]): (numbers[i], self.answer_for(requests[i]))
                for i in longest_first(requests, batch_size)
            }
            while running:
                for update in session.step():
                    number, answer = running[update.handle]
                    answer.add(update)
                    if answer.status == Status.RUNNING:
                        continue
                    session.cancel(update.handle)  # It may have met a stop string.
                    del running[update.handle]
                    if answer.status == Status.NOT_FINITE:
                        failed = answer
                    else:
                        yield number, answer.result()
        if failed is not None:
            failed.result()  # Raises the error.

    def _options_of(self, keywords: Mapping[str, Any]) -> Options:
        copied = {"logits_fn": with_own_data(keywords.get("logits_fn"))}
        return self.with_seed(resolve_options({**keywords, **copied}, self.presets))

    def _without_padding(self, prompts: Any, mask: Any) -> Any:
        if mask is not None:
            return padded.without_padding(prompts, mask)
        padded.refuse_padding(prompts, self._padding_ids, may_wrap=not self.encoder.has_encoder)
        return prompts

    @functools.cached_property
    def _padding_ids(self) -> set[int]:
        """People pad a decoder-only model's prompts with its end and unknown tokens too."""
        named = settings_of(self.tokenizer) or {"pad_token": "<pad>"}
        pieces, ends = {named.get("pad_token")}, set[int]()
        if not self.encoder.has_encoder:
            pieces |= {named.get("eos_token"), named.get("unk_token")}
            ends = set(self.end_tokens)
        return ends | {id_ for id_, piece in self.tokenizer.vocabulary().items() if piece in pieces}


def _warn_of_unused(options: Options) -> None:
    if not options.beams and (options.length_penalty is not None or options.early_stopping):
        log.warning("length_penalty and early_stopping have no effect without num_beams.")
    is_callers = not (options.generation_config or options.task)
    if (
        is_callers
        and not options.temperature
        and (options.top_k or (options.top_p or 1) < 1 or options.min_p)
    ):
        log.warning(
            "top_k, top_p and min_p have no effect when greedy; to sample, give a temperature."
        )


def _checked_sample_ids(sample_ids: Any, count: int) -> list[int]:
    ordered = hasattr(sample_ids, "__len__") and not isinstance(sample_ids, Set | Mapping)
    if not ordered or len(sample_ids) != count:
        raise InputError(f"sample_ids must be a list with one id for each of the {count} prompts")
    copied = list(as_list(sample_ids))
    for sample in copied:
        check_whole_number("a sample id", sample, 0, MAX_SAMPLE_ID)
    return copied
