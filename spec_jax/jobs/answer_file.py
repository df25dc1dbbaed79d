"""A resumable run that answers prompts into one file, as `generate` and `translate` do.

Until the file is finished, a hidden folder beside it holds a journal of the answers.
"""

import abc
import contextlib
import dataclasses
import itertools
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from spec_jax.durable import work_folder
from spec_jax.errors import InputError
from spec_jax.hardware.mesh import in_every_process
from spec_jax.jobs.answer_lines import Answer
from spec_jax.jobs.identity import decoding_identity, default_settings, digest
from spec_jax.jobs.job import Job
from spec_jax.jobs.journal import Journal, discard, has_begun, stored_run
from spec_jax.jobs.manifest import ChangedRunError, Manifest
from spec_jax.jobs.resumable import ResumableRun, open_models
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.spool import Spool
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.prompts import EncodedPrompt

log = logging.getLogger(__name__)


class AnswerFile(abc.ABC):
    """A subclass says what the prompts are, how they are answered, and what the file holds."""

    UNIT: ClassVar = "prompt"  # For the progress bar.
    loading: LoadOptions

    @abc.abstractmethod
    def prepare(self, loader: Loader) -> tuple[Options, Spool[EncodedPrompt]]:
        """Checks all that can be checked before the weights are read."""

    @abc.abstractmethod
    def _identity(self, prompts: Spool[EncodedPrompt]) -> dict[str, Any]:
        """What the answers depend on, beside the models, the options and the prompts' ids."""

    @abc.abstractmethod
    def _decode(
        self,
        decoder: Decoder,
        prompts: Spool[EncodedPrompt],
        options: Options,
        is_done: Callable[[int], bool],
    ) -> Iterator[tuple[int, Answer]]:
        """As `Decoder.as_finished`."""

    @abc.abstractmethod
    def _has_written(self, output: Path, journal: Journal, options: Options) -> bool:
        """Whether `output` holds only the journal's answers, so that replacing it loses none."""

    @abc.abstractmethod
    def _write(
        self, job: Job, output: Path, answers: Iterator[Answer], options: Options
    ) -> Callable[[], None]:
        """Writes the answers, which come in order. Returns what to call once the run has ended."""

    def load(self) -> tuple[Job, Options, Spool[EncodedPrompt]]:
        """For a run that is not stored. The options have their seed."""
        job = Job(Loader.of(self.loading))
        options, prompts = self.prepare(job.loader)
        return job, _with_seed(job.decoder, options), prompts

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
        settings |= self._identity(prompts)
        with ResumableRun(loader) as run:
            run.lock(output)
            try:
                if start_again:
                    discard(path)
                journal = run.begin(path, settings, default_settings())
                if not overwrite and not self._has_written(output, journal, options):
                    raise InputError(f"{output} exists; choose another name, or pass --overwrite")
                answers = self._carry_on(run, journal, prompts, options, stored.models.get("seed"))
                end = self._write(run, output, answers, options)
                discard(path)
            finally:
                if not has_begun(path):
                    shutil.rmtree(path.parent, ignore_errors=True)
        end()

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
            return self._decode(decoder, prompts, seeded, lambda index: bool(done[index]))

        count = 0
        # The first turn is for what an earlier run stored.
        steps = run.carry_on(journal, len(prompts), decode, unit=self.UNIT)
        for _ in itertools.chain([None], steps):
            for answer in journal.records(count):
                count += 1
                yield answer


def _with_seed(decoder: Decoder, options: Options, earlier: int | None = None) -> Options:
    seeded = decoder.with_seed(options, earlier)
    if options.seed is None and seeded.seed is not None:
        log.info("Sampling with --seed=%d", seeded.seed)
    return seeded


def holds_start_of(output: Path, lines: Iterable[bytes]) -> bool:
    """Whether all that `output` holds, if anything, is the beginning of these lines."""
    with contextlib.suppress(FileNotFoundError), output.open("rb") as file:
        for expected in lines:
            if not expected.startswith(file.read(len(expected))):
                return False
        return not file.read(1)
    return True
