"""What `spec-jax generate` does with its prompts.

An output file grows in order, and a run that carries on writes it again from the journal.
"""

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from spec_jax.data.prompt_files import Records
from spec_jax.data.prompt_records import Record
from spec_jax.durable import append_line
from spec_jax.errors import InputError, naming
from spec_jax.hardware.mesh import in_every_process
from spec_jax.jobs.answer_file import AnswerFile, holds_start_of
from spec_jax.jobs.answer_lines import Answer, AnswerLines, answer_of, line_encoder
from spec_jax.jobs.identity import digest
from spec_jax.jobs.job import Job
from spec_jax.jobs.journal import Journal
from spec_jax.jobs.upgrades import FORMATS_UNDER_ANY_NAME
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.progress import progress_bar
from spec_jax.spool import Spool
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.prompts import EncodedPrompt
from spec_jax.text.result import Result, Stats

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Generation(AnswerFile):
    """A command's prompts and options.

    Attributes:
        records: The prompts.
        source: Their file's name, for messages.
        loading: Arguments of `load`.
        keywords: Options of `generate`.
        batch_size: As for `generate`.
        form: The output's format, as for `AnswerLines`.
        targets: What the records' targets are for: "score" scores them in place of generating, and
            "predict" takes them as predictions.
    """

    records: Records
    source: str | None
    loading: LoadOptions
    keywords: Mapping[str, Any]
    batch_size: int | None = None
    form: str = "jsonl"
    targets: str | None = None

    def prepare(self, loader: Loader) -> tuple[Options, Spool[EncodedPrompt]]:
        """Checks all that can be checked before the weights are read."""
        options = loader.options_of(self.keywords)
        encoder = loader.encoder.for_options(options)
        prompts = encoder.encode_each((each.prompt, self._place(each)) for each in self.records)
        if self.targets == "score":
            targets = ((each.target, self._place(each)) for each in self.records)
            prompts = encoder.with_targets(prompts, targets)
        elif self.targets == "predict":
            prompts = encoder.with_predictions(prompts, [each.target for each in self.records])
        if self.form == "text" and options.num_return_sequences > 1:
            raise InputError(
                "text has one line for each prompt; for several answers, write a .jsonl or .csv "
                "file, or give --output_format=jsonl"
            )
        if loader.encoder.has_chat_template and not options.chat:
            log.info("This model has a chat template. To give it instructions, add --chat.")
        return options, prompts

    def _place(self, record: Record) -> str | None:
        return self.source and record.place(self.source)

    def _answer(self, result: Result, options: Options) -> Answer:
        return answer_of(result, options, self.targets == "score")

    def _lines(self, options: Options, **changes: Any) -> AnswerLines:
        count, is_scored = options.num_return_sequences, self.targets == "score"
        lines = AnswerLines(self.records, self.form, count, is_scored)
        return dataclasses.replace(lines, **changes)

    def _has_written(self, output: Path, journal: Journal, options: Options) -> bool:
        for form in dict.fromkeys([self.form, *FORMATS_UNDER_ANY_NAME]):
            lines = self._lines(options, form=form).of(journal.records())
            if holds_start_of(output, map(line_encoder(self.records, form), lines)):
                return True
        return False

    def to_stream(self, write: Callable[[str], None], is_terminal: bool) -> None:
        """Writes each line once those before it are finished."""
        job, options, prompts = self.load()
        decoder = job.decoder
        in_every_process(np.zeros(len(prompts), bool), decoder.engine.mesh)  # As in `_carry_on`.
        lines = self._lines(options, ascii_only=is_terminal)
        with progress_bar(is_terminal, total=len(prompts), unit="prompt") as progress:
            results = decoder.run(prompts, options, self.batch_size, on_finish=progress.update)
            for line in lines.of(self._answer(result, options) for result in results):
                write(line)
        end(job, lines.stats, lines.cut_short, lines.joined)

    def _identity(self, prompts: Spool[EncodedPrompt]) -> dict[str, Any]:
        scored = (each.target for each in prompts)
        return {"the targets' digest": digest(scored) if self.targets == "score" else None}

    def _decode(
        self,
        decoder: Decoder,
        prompts: Spool[EncodedPrompt],
        options: Options,
        is_done: Callable[[int], bool],
    ) -> Iterator[tuple[int, Answer]]:
        results = decoder.as_finished(prompts, options, self.batch_size, is_done=is_done)
        return ((index, self._answer(result, options)) for index, result in results)

    def _write(
        self, job: Job, output: Path, answers: Iterator[Answer], options: Options
    ) -> Callable[[], None]:
        lines, encode = self._lines(options), line_encoder(self.records, self.form)
        _write_file(output, map(encode, lines.of(answers)))
        return lambda: end(job, lines.stats, lines.cut_short, lines.joined)


def end(job: Job, stats: Stats, cut_short: int, joined: int = 0) -> None:
    """The counts are those of `AnswerLines`."""
    if joined:
        log.warning("%d answer(s) had line breaks, which were written as spaces", joined)
    if cut_short:
        log.warning(
            "%d answer(s) stopped at the token limit: --max_new_tokens, or the context", cut_short
        )
    job.stats = stats
    job.end()


def _write_file(output: Path, lines: Iterator[bytes]) -> None:
    """The file is not touched until there is a line to write."""
    first = next(lines)
    with output.open("wb", 0) as file:
        for line in itertools.chain([first], lines):
            append_line(file, line)
        with naming(output):
            os.fsync(file.fileno())
