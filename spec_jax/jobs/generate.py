"""What `spec-jax generate` does with its prompts.

Until an output file is finished, a hidden folder beside it holds a journal of the answers. The file
grows in order meanwhile, and a run that carries on writes it again from the journal.
"""

import contextlib
import dataclasses
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from spec_jax.data.prompt_files import Records
from spec_jax.data.prompt_records import Record
from spec_jax.durable import append_line, work_folder
from spec_jax.errors import InputError, naming
from spec_jax.hardware.mesh import in_every_process
from spec_jax.jobs.answer_lines import Answer, AnswerLines, answer_of, line_encoder
from spec_jax.jobs.identity import decoding_identity, default_settings, digest
from spec_jax.jobs.job import Job
from spec_jax.jobs.journal import Journal, discard, has_begun, stored_run
from spec_jax.jobs.manifest import ChangedRunError, Manifest
from spec_jax.jobs.resumable import ResumableRun, open_models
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
class Generation:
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
        """Whether `output` holds only the journal's answers, so that replacing it loses none."""
        for form in dict.fromkeys([self.form, *FORMATS_UNDER_ANY_NAME]):
            lines = self._lines(options, form=form).of(journal.records())
            if _holds_start_of(output, map(line_encoder(self.records, form), lines)):
                return True
        return False

    def load(self) -> tuple[Job, Options, Spool[EncodedPrompt]]:
        """For a run that is not stored. The options have their seed."""
        job = Job(Loader.of(self.loading))
        options, prompts = self.prepare(job.loader)
        return job, _with_seed(job.decoder, options), prompts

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

    def to_file(self, output: Path, overwrite: bool) -> None:
        """Carries on an unfinished run into `output`. Only `overwrite` replaces anything else."""
        try:
            self._run(output, overwrite)
        except ChangedRunError as error:
            if not overwrite:
                raise InputError(
                    f"the unfinished {output} {error.change}; change it back to carry on, or "
                    "give --overwrite to start again"
                ) from None
            self._run(output, overwrite, start_again=True)

    def _run(self, output: Path, overwrite: bool, start_again: bool = False) -> None:
        path = work_folder(output) / "answers.jsonl"
        stored = Manifest() if start_again else stored_run(path)
        loader = open_models(self.loading, stored)
        options, prompts = self.prepare(loader)
        # A seed that is drawn is known only later, so every seed is recorded with the models.
        settings = decoding_identity(loader, dataclasses.replace(options, seed=None), stored)
        settings["the prompts' digest"] = digest(each.ids for each in prompts)
        scored = (each.target for each in prompts)
        settings["the targets' digest"] = digest(scored) if self.targets == "score" else None
        with ResumableRun(loader) as run:
            run.lock(output)
            try:
                if start_again:
                    discard(path)
                journal = run.begin(path, settings, default_settings())
                if not overwrite and not self._has_written(output, journal, options):
                    raise InputError(f"{output} exists; choose another name, or pass --overwrite")
                answers = self._carry_on(run, journal, prompts, options, stored.models.get("seed"))
                lines, encode = self._lines(options), line_encoder(self.records, self.form)
                _write_file(output, map(encode, lines.of(answers)))
                discard(path)
            finally:
                if not has_begun(path):
                    shutil.rmtree(path.parent, ignore_errors=True)
        end(run, lines.stats, lines.cut_short, lines.joined)

    def _carry_on(
        self,
        run: ResumableRun,
        journal: Journal,
        prompts: Spool[EncodedPrompt],
        options: Options,
        earlier_seed: int | None,
    ) -> Iterator[Answer]:
        """Yields all the answers in order, each as soon as those before it are stored."""

        def decode(decoder: Decoder) -> Iterator[tuple[int, Answer]]:
            seeded = _with_seed(decoder, options, earlier_seed)
            seed = seeded.seed if seeded.temperature else None
            journal.manifest.confirm({"seed": seed}, run.loader.commits)
            # The processes of a mesh must decode the same prompts, whatever each has stored.
            mine = np.array([index in journal for index in range(len(prompts))])
            done = in_every_process(mine, decoder.engine.mesh)
            results = decoder.as_finished(
                prompts, seeded, self.batch_size, is_done=lambda index: bool(done[index])
            )
            return ((index, self._answer(result, seeded)) for index, result in results)

        count = 0
        # The first turn is for what an earlier run stored.
        for _ in itertools.chain([None], run.carry_on(journal, len(prompts), decode)):
            for answer in journal.records(count):
                count += 1
                yield answer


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


def _with_seed(decoder: Decoder, options: Options, earlier: int | None = None) -> Options:
    seeded = decoder.with_seed(options, earlier)
    if options.seed is None and seeded.seed is not None:
        log.info("Sampling with --seed=%d", seeded.seed)
    return seeded


def _write_file(output: Path, lines: Iterator[bytes]) -> None:
    """The file is not touched until there is a line to write."""
    first = next(lines)
    with output.open("wb", 0) as file:
        for line in itertools.chain([first], lines):
            append_line(file, line)
        with naming(output):
            os.fsync(file.fileno())


def _holds_start_of(output: Path, lines: Iterable[bytes]) -> bool:
    """Whether all that `output` holds, if anything, is the beginning of these lines."""
    with contextlib.suppress(FileNotFoundError), output.open("rb") as file:
        for expected in lines:
            if not expected.startswith(file.read(len(expected))):
                return False
        return not file.read(1)
    return True
