"""The Decoder: prompts in, results out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, overload

from spec_jax.core.loop import Output, Parts, Source, Status
from spec_jax.errors import DecodingError, InputError
from spec_jax.hardware.choice import on_cpu
from spec_jax.limits import MAX_BATCH_SIZE, MAX_PROMPT_TOKENS, check_whole_number
from spec_jax.text.engine import Engine, bucket
from spec_jax.text.options import Options
from spec_jax.text.prompts import Prompt, PromptEncoder
from spec_jax.text.result import Result, Stats
from spec_jax.text.tokenizer import Tokenizer

DEFAULT_BATCH_SIZE = 8
# Ctrl-C is heard only between dispatches. An accelerator's rounds take milliseconds.
CPU_ROUNDS, ACCELERATOR_ROUNDS = 4, 256


class Decoder:
    """Made by `spec_jax.load`. Its methods take the fields of `Options` as keywords."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, end_tokens: tuple[int, ...]) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.end_tokens = end_tokens
        self._encoder = PromptEncoder(tokenizer, engine.parts.target.vocab_size)

    @overload
    def generate(self, prompts: str, **options: Any) -> Result: ...

    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Result]: ...

    def generate(self, prompts: str | Sequence[Prompt], **options: Any) -> Result | list[Result]:
        """One result for a string, or a list of them for a list. Takes what `results` takes."""
        if isinstance(prompts, str):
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
        checked = Options.from_keywords(options)
        check_whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        encoded = self._encoder.encode_all(prompts)
        samples = range(len(encoded)) if sample_ids is None else sample_ids
        if not hasattr(samples, "__len__") or len(samples) != len(encoded):
            raise InputError(f"sample_ids needs one id for each of the {len(encoded)} prompts")
        for sample in samples:
            check_whole_number("a sample id", sample, 0, 2**32 - 1)
        return itertools.chain.from_iterable(
            self._decode_batch(encoded[batch], samples[batch], checked)
            for batch in _batches(encoded, batch_size)
        )

    def stream(self, prompt: Prompt, **options: Any) -> "Stream":
        """Text as each round commits it. Joined, the pieces are `generate`'s text."""
        checked = Options.from_keywords(options)
        settings = checked.settings(self.end_tokens)
        outputs = self.engine.run([self.encode(prompt)], [0], settings, rounds=1)
        return Stream(self._result(output, 0, checked) for output in outputs)

    def encode(self, prompt: Prompt) -> list[int]:
        """The prompt's ids, or an InputError if it cannot be decoded from as it is."""
        return self._encoder.encode(prompt)

    def without_draft(self) -> "Decoder":
        """Plain decoding with the same weights, which are shared and not copied."""
        return Decoder(Engine(Parts(self.engine.parts.target)), self.tokenizer, self.end_tokens)

    def _decode_batch(
        self, prompts: list[list[int]], sample_ids: Sequence[int], options: Options
    ) -> Iterator[Result]:
        rounds = CPU_ROUNDS if on_cpu() else ACCELERATOR_ROUNDS
        done = 0
        for output in self.engine.run(
            prompts, sample_ids, options.settings(self.end_tokens), rounds
        ):
            while done < len(prompts) and output.status[done] != Status.RUNNING:
                yield self._result(output, done, options)
                done += 1

    def _result(self, output: Output, row: int, options: Options) -> Result:
        if output.status[row] == Status.NOT_FINITE:
            raise DecodingError("the target gave NaN or infinite logits; check its weights")
        length = int(output.lengths[row])
        tokens = output.tokens[row, :length].tolist()
        sources = [Source(source).name.lower() for source in output.sources[row, :length].tolist()]
        stopped = output.status[row] == Status.STOP
        return Result(
            text=self.tokenizer.decode(tokens[:-1] if stopped else tokens),
            tokens=tokens,
            finish_reason="stop" if stopped else "length",
            stats=Stats.of_row(output, row),
            logprobs=output.logprobs[row, :length].tolist(),
            sources=sources,
            seed=options.seed,
        )


class Stream(Iterator[str]):
    """Pieces of text. Once they have run out, `result` is the whole."""

    def __init__(self, progress: Iterator[Result]) -> None:
        self.result: Result | None = None
        self._pieces = self._split(progress)

    def __next__(self) -> str:
        return next(self._pieces)

    def _split(self, progress: Iterator[Result]) -> Iterator[str]:
        sent = 0
        for latest in progress:
            # A character whose bytes have not all arrived decodes as U+FFFD for now.
            settled = latest.text.rstrip("\ufffd")
            if len(settled) > sent:
                yield settled[sent:]
                sent = len(settled)
        self.result = latest
        if rest := latest.text[sent:]:
            yield rest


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
