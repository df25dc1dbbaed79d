"""What `spec-jax translate` does with its document. The output file appears once it is whole."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from spec_jax.documents.formats import aligned, scores
from spec_jax.durable import replacing
from spec_jax.hardware.mesh import in_every_process
from spec_jax.jobs.answer_file import AnswerFile, holds_start_of
from spec_jax.jobs.answer_lines import Answer
from spec_jax.jobs.identity import digest
from spec_jax.jobs.job import Job
from spec_jax.jobs.journal import Journal
from spec_jax.jobs.source_files import Source, TableDocument
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.progress import progress_bar
from spec_jax.runtime.windows import in_order
from spec_jax.spool import Spool
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.prompts import EncodedPrompt
from spec_jax.text.translation import Translation, Translator, choose_pair, warn_of

log = logging.getLogger(__name__)


@dataclasses.dataclass
class TranslationJob(AnswerFile):
    """A command's document and options.

    Attributes:
        source: The document.
        loading: Arguments of `load`.
        keywords: Options of `translate`.
        show_scores: Is given the line with BLEU and chrF, if there are references.
        batch_size: As for `generate`.
        reference: A translation of the whole document. A table has its references in a column.
    """

    UNIT: ClassVar = "sentence"

    source: Source
    loading: LoadOptions
    keywords: Mapping[str, Any]
    show_scores: Callable[[str], None]
    batch_size: int | None = None
    reference: str | None = None

    def prepare(self, loader: Loader) -> tuple[Options, Spool[EncodedPrompt]]:
        pair = choose_pair(loader.encoder, loader.target.presets, self.keywords)
        options = loader.options_of(pair.keywords)
        self._language = pair.target
        self._translator = Translator(self.source.document, loader.encoder, options, pair.source)
        return options, self._translator.prompts

    def to_stream(self, write: Callable[[str], object]) -> None:
        """For a run that is not stored."""
        job, options, prompts = self.load()
        decoder = job.decoder
        in_every_process(np.zeros(len(prompts), bool), decoder.engine.mesh)  # As in `_carry_on`.
        answers = self._translator.as_finished(decoder, options, self.batch_size)
        with progress_bar(iterable=answers, total=len(prompts), unit=self.UNIT) as counted:
            translation = self._translator.translation(in_order(counted))
        write(translation.text)
        self._end(job, translation)

    def encoded(self, text: str) -> bytes:
        """Half a surrogate pair, which only JSON can have brought, is escaped as in JSON."""
        return text.encode(self.source.encoding, "backslashreplace")

    def _identity(self, prompts: Spool[EncodedPrompt]) -> dict[str, Any]:
        # The prompts have only markers in place of the markup, which the answers have again.
        return {"the sentences' digest": digest(self._translator.sources)}

    def _decode(
        self,
        decoder: Decoder,
        prompts: Spool[EncodedPrompt],
        options: Options,
        is_done: Callable[[int], bool],
    ) -> Iterator[tuple[int, Answer]]:
        return self._translator.as_finished(decoder, options, self.batch_size, is_done)

    def _has_written(self, output: Path, journal: Journal, options: Options) -> bool:
        is_whole = len(journal) == len(self._translator.prompts)
        text = self._translator.translation(journal.records()).text if is_whole else ""
        return holds_start_of(output, [self.encoded(text)])

    def _write(
        self, job: Job, output: Path, answers: Iterator[Answer], options: Options
    ) -> Callable[[], None]:
        translation = self._translator.translation(answers)
        with replacing(output) as unfinished:
            unfinished.write_bytes(self.encoded(translation.text))
        return lambda: self._end(job, translation)

    def _end(self, job: Job, translation: Translation) -> None:
        warn_of(translation.problems, self.source.name)
        job.stats = translation.stats
        job.end()
        if isinstance(table := self.source.document, TableDocument):
            rows = zip(table.cells, table.records, strict=True)
            pairs = [(cell, record.target) for cell, record in rows if record.target]
            unit, ours, theirs = "row", [cell for cell, _ in pairs], [its for _, its in pairs]
        elif self.reference is not None:
            unit, ours, theirs = aligned(translation.text, self.reference)
        else:
            return
        if ours:
            self.show_scores(f"{scores(ours, theirs, self._language)}, over {len(ours)} {unit}(s)")
