"""The Decoder: prompts in, results out."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, overload

from spec_jax.core.loop import Output, Parts, Source, Status
from spec_jax.core.protocols import Settings
from spec_jax.errors import DecodingError, InputError
from spec_jax.hardware.choice import on_cpu
from spec_jax.hardware.mesh import agree_on
from spec_jax.limits import MAX_BATCH_SIZE, MAX_PROMPT_TOKENS, check_whole_number
from spec_jax.runtime.engine import Engine, bucket
from spec_jax.text.chat import is_conversation
from spec_jax.text.options import Options
from spec_jax.text.prompts import Prompt, PromptEncoder
from spec_jax.text.result import Result, Stats
from spec_jax.text.stream import Stream

DEFAULT_BATCH_SIZE = 8
# Ctrl-C is heard only between dispatches. An accelerator's rounds take milliseconds.
CPU_ROUNDS, ACCELERATOR_ROUNDS = 4, 256


class Decoder:
    """Made by `spec_jax.load`. Its methods take the fields of `Options` as keywords."""

    def __init__(self, engine: Engine, encoder: PromptEncoder, end_tokens: tuple[int, ...]) -> None:
        self.engine = engine
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.end_tokens = end_tokens

    @overload
    def generate(self, prompts: str, **options: Any) -> Result: ...

    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Result]: ...

    def generate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        """One result for one prompt, or a list of them for a list. Takes what `results` takes."""
        if isinstance(prompts, str) or is_conversation(prompts):
            return next(self.results([prompts], **options))
        return list(self.results(prompts, **options))

    def results(
        self,
        prompts: Sequence[Prompt],
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        sample_ids: Sequence[int] | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Checks every prompt at once, then yields results in order as batches finish.

        A sampled result depends on the seed and its sample id, by default its index, and not on
        the other prompts or the batch size.
        """
        checked, settings = self.settle(options)
        check_whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        encoded = self.encoder.for_chat(checked.chat).encode_all(prompts)
        samples = range(len(encoded)) if sample_ids is None else sample_ids
        if not hasattr(samples, "__len__") or len(samples) != len(encoded):
            raise InputError(f"sample_ids needs one id for each of the {len(encoded)} prompts")
        for sample in samples:
            check_whole_number("a sample id", sample, 0, 2**32 - 1)
        return itertools.chain.from_iterable(
            self._decode_batch(encoded[batch], samples[batch], checked, settings)
            for batch in _batches(encoded, batch_size)
        )

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Text as each round commits it. Joined, the pieces are `generate`'s text."""
        checked, settings = self.settle(options)
        ids = self.encode(prompt, checked.chat)

        def progress() -> Iterator[Result]:
            for output in self.engine.run([ids], [0], settings, rounds=1):
                yield (result := self._result(output, 0, checked))
                if result.finish_reason == "stop":
                    return

        return Stream(progress(), checked.stops)

    def encode(self, prompt: Prompt, chat: bool = False) -> list[int]:
        """The prompt's ids, or an InputError if it cannot be decoded from as it is."""
        return self.encoder.for_chat(chat).encode(prompt)

    def without_draft(self) -> "Decoder":
        """Plain decoding with the same weights, which are shared and not copied."""
        engine = self.engine.with_parts(Parts(self.engine.parts.target))
        return Decoder(engine, self.encoder, self.end_tokens)

    def settle(self, keywords: dict[str, Any]) -> tuple[Options, Settings]:
        """The options, checked and with a seed if they need one, and the loop's form of them."""
        options = Options.from_keywords(keywords)
        if options.seed is not None and keywords.get("seed") is None:
            options = dataclasses.replace(options, seed=agree_on(options.seed, self.engine.mesh))
        return options, options.settings(self.end_tokens, self.encoder)

    def _decode_batch(
        self,
        prompts: list[list[int]],
        sample_ids: Sequence[int],
        options: Options,
        settings: Settings,
    ) -> Iterator[Result]:
        rounds = 1 if options.stops else CPU_ROUNDS if on_cpu() else ACCELERATOR_ROUNDS
        finished: dict[int, Result] = {}
        sent = 0
        for output in self.engine.run(prompts, sample_ids, settings, rounds):
            for row in range(sent, len(prompts)):
                ended = output.status[row] != Status.RUNNING
                if row not in finished and (ended or options.stops):
                    result = self._result(output, row, options)
                    if ended or result.finish_reason == "stop":
                        finished[row] = result
                if sent in finished:
                    yield finished[sent]
                    sent += 1
            if sent == len(prompts):
                return

    def _result(self, output: Output, row: int, options: Options) -> Result:
        tokens = output.tokens[row, : output.lengths[row]].tolist()
        stopped = bool(output.status[row] == Status.STOP)
        text = self.tokenizer.decode(tokens[:-1] if stopped else tokens)
        if _find_stop(text, options.stops) is not None:
            tokens, text, stopped = *self._cut_at_stop(tokens, options.stops), True
        elif output.status[row] == Status.NOT_FINITE:
            raise DecodingError(
                "the target gave NaN or infinite logits, or the controls left no token to choose; "
                "check its weights and the options"
            )
        sources = output.sources[row, : len(tokens)].tolist()
        return Result(
            text=text,
            tokens=tokens,
            finish_reason="stop" if stopped else "length",
            stats=Stats.of_row(output, row, len(tokens)),
            logprobs=output.logprobs[row, : len(tokens)].tolist(),
            sources=[Source(source).name.lower() for source in sources],
            seed=options.seed,
            lossy=self.engine.parts.verifier.lossy,
        )

    def _cut_at_stop(self, tokens: list[int], stops: Sequence[str]) -> tuple[list[int], str]:
        """Up to the token that completes a stop string, wherever in its round that came."""

        def has_stop(count: int) -> bool:
            return _find_stop(self.tokenizer.decode(tokens[:count]), stops) is not None

        tokens = tokens[: bisect.bisect_left(range(len(tokens)), True, key=has_stop)]
        text = self.tokenizer.decode(tokens)
        return tokens, text[: _find_stop(text, stops)]


def _find_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def _batches(prompts: list[list[int]], batch_size: int) -> Iterator[slice]:
    """Runs of prompts, cut short where long ones would need more memory than the longest alone."""
    first, longest = 0, 0
    for index, prompt in enumerate(prompts):
        longest, rows = max(longest, len(prompt)), index - first + 1
        if rows > 1 and (rows > batch_size or rows * bucket(longest) > MAX_PROMPT_TOKENS):
            yield slice(first, index)
            first, longest = index, len(prompt)
    if prompts:
        yield slice(first, len(prompts))
