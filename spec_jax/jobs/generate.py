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
from spec_jax.jobs.identity import decoding_identity, default_settings, digest, prepare_run
from spec_jax.jobs.journal import Journal, discard, has_begun, stored_run
from spec_jax.jobs.manifest import RATES, ChangedRunError, Manifest
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.progress import progress_bar
from spec_jax.spool import Spool
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptIds
from spec_jax.text.result import Result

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

    def prepare(self, stored: Manifest) -> tuple[Loader, Options, Spool[PromptIds]]:
        """Checks all that can be checked before the weights are read."""
        loader = prepare_run(self.loading, stored)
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
        return loader, options, prompts

    def _place(self, record: Record) -> str | None:
        return self.source and record.place(self.source)

    def _answer(self, result: Result, options: Options) -> Answer:
        return answer_of(result, options, self.targets == "score")

    def _lines(self, options: Options, **changes: Any) -> AnswerLines:
        count, is_scored = options.num_return_sequences, self.targets == "score"
        lines = AnswerLines(self.records, self.form, count, is_scored)
        return dataclasses.replace(lines, **changes)

    def _has_written(self, output: Path, journal: Journal, options: Options) -> bool:
        """Whether `output` holds only the journal's answers, so that replacing it loses nothing.

        They may be in another format, since JSON lines or text were once written under any name.
        """
        for form in dict.fromkeys([self.form, "jsonl", "text"]):
            lines = self._lines(options, form=form).of(journal.records())
            if _holds_start_of(output, map(line_encoder(self.records, form), lines)):
                return True
        return False

    def load(self) -> tuple[Decoder, Options, Spool[PromptIds]]:
        """For a run that is not stored. The options have their seed."""
        loader, options, prompts = self.prepare(Manifest())
        decoder = loader.load()
        return decoder, _with_seed(decoder, options), prompts

    def to_stream(self, write: Callable[[str], None], is_terminal: bool) -> AnswerLines:
        """Writes each line once those before it are finished."""
        decoder, options, prompts = self.load()
        in_every_process(np.zeros(len(prompts), bool), decoder.engine.mesh)  # As in `_carry_on`.
        lines = self._lines(options, ascii_only=is_terminal)
        with progress_bar(is_terminal, total=len(prompts), unit="prompt") as progress:
            results = decoder.run(prompts, options, self.batch_size, on_finish=progress.update)
            for line in lines.of(self._answer(result, options) for result in results):
                write(line)
        return lines

    def to_file(self, output: Path, overwrite: bool) -> AnswerLines:
        """Carries on an unfinished run into `output`. Only `overwrite` replaces anything else."""
        folder = work_folder(output)
        journal = folder / "answers.jsonl"
        try:
            try:
                lines = self._carry_on(journal, output, overwrite)
            except ChangedRunError as error:
                if not overwrite:
                    raise InputError(
                        f"the unfinished {output} {error.change}; change it back to carry on, or "
                        "give --overwrite to start again"
                    ) from None
                discard(journal)
                lines = self._carry_on(journal, output, overwrite)
            discard(journal)
        finally:
            if not has_begun(journal):
                shutil.rmtree(folder, ignore_errors=True)
        return lines

    def _carry_on(self, path: Path, output: Path, overwrite: bool) -> AnswerLines:
        stored = stored_run(path)
        loader, options, prompts = self.prepare(stored)
        loader = loader.hashing()
        # A seed that is drawn is known only later, so every seed is recorded with the models.
        settings = decoding_identity(loader, dataclasses.replace(options, seed=None), stored)
        settings["the prompts' digest"] = digest(prompts)
        scored = (each.target for each in prompts)
        settings["the targets' digest"] = digest(scored) if self.targets == "score" else None
        with Journal(path, settings, default_settings()) as journal:
            if not overwrite and not self._has_written(output, journal, options):
                raise InputError(f"{output} exists; choose another name, or pass --overwrite")
            decoder = loader.load()
            journal.confirm(loader.fingerprints(), loader.commits)
            options = _with_seed(decoder, options, stored.models.get("seed"))
            seed, rates = options.seed if options.temperature else None, decoder.engine.rates
            journal.confirm({"seed": seed, RATES: rates._asdict()}, loader.commits)
            # The processes of a mesh must decode the same prompts, whatever each has stored.
            mine = np.array([index in journal for index in range(len(prompts))])
            done = in_every_process(mine, decoder.engine.mesh)
            if len(journal):
                log.info("Carrying on with %d of %d answers finished", len(journal), len(prompts))
            results = decoder.as_finished(
                prompts, options, self.batch_size, is_done=lambda index: bool(done[index])
            )
            fresh = ((i, self._answer(result, options)) for i, result in results if not mine[i])
            lines, encode = self._lines(options), line_encoder(self.records, self.form)
            _write_file(output, map(encode, lines.of(_through(journal, fresh, len(prompts)))))
        return lines


def _with_seed(decoder: Decoder, options: Options, earlier: int | None = None) -> Options:
    seeded = decoder.with_seed(options, earlier)
    if options.seed is None and seeded.seed is not None:
        log.info("Sampling with --seed=%d", seeded.seed)
    return seeded


def _through(journal: Journal, fresh: Iterable[tuple[int, Answer]], total: int) -> Iterator[Answer]:
    """Stores the `fresh` answers as they come, and yields all the journal's in order."""
    count = 0
    with progress_bar(total=total, initial=len(journal), unit="prompt") as progress:
        # The first turn is for what an earlier run stored.
        for gained in itertools.chain([0], (1 for _ in journal.store(fresh))):
            progress.update(gained)
            for answer in journal.records(count):
                count += 1
                yield answer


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
