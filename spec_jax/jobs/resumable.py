"""A job that can be stopped at any moment, and carried on by the same command.

A job whose output is a sequence of records needs no more than this:

    stored = journal.stored_run(path)
    loader = open_models(loading, stored)
    ...  # Check the inputs. If sampling has no seed, take the stored run's.
    settings = identity.decoding_identity(loader, options, stored)
    settings["the prompts' digest"] = identity.digest(prompts)
    with ResumableRun(loader) as run:
        journal = run.begin(path, settings, identity.default_settings())
        if len(journal) < total:  # Or the weights would be loaded for nothing.
            for _ in run.carry_on(journal, total, decode):
                pass  # One more record is stored.
        journal.finish()
    run.end()

`decode` should call `Decoder.as_finished` with `is_done=journal.__contains__`, which gives each
answer as an unbroken run would have. It adds each answer's `stats` to `run.stats`.

A job that makes many files, each all at once, calls `lock_folder` and gives each file a
`ManifestFile`, as `transcribe` does.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from spec_jax.durable import work_folder, writing_alone
from spec_jax.errors import InputError
from spec_jax.hardware.costs import Rates
from spec_jax.jobs.job import Job
from spec_jax.jobs.journal import Journal, Record, has_begun
from spec_jax.jobs.manifest import RATES, WORK, Manifest, ManifestFile, Settings
from spec_jax.jobs.upgrade_drafter import as_before_version_4
from spec_jax.jobs.upgrades import AUTO_VERIFIER, EARLIER_STOPPING
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.loading.rules import VERIFIERS
from spec_jax.progress import progress_bar
from spec_jax.text.decoder import Decoder

log = logging.getLogger(__name__)


def open_models(loading: LoadOptions, stored: Manifest, restore_dtype: str | None = None) -> Loader:
    """Opens the models as the `stored` run had them: its commits, its rates and its rules.

    The weights will be hashed as they are loaded, for `ResumableRun.confirm`. With
    `restore_dtype`, the target's are first rounded to that.
    """
    loader = Loader.of(loading, stored.commits())
    if restore_dtype:
        loader = dataclasses.replace(loader, target=loader.target.rounded(restore_dtype))
    loader = loader.hashing()
    if rates := stored.models.get(RATES):
        loader = dataclasses.replace(loader, rates=Rates.checked(rates, "the stored run"))
    if loading.verifier == "auto" and AUTO_VERIFIER in stored.models:
        loader = dataclasses.replace(loader, verifier=VERIFIERS[stored.models[AUTO_VERIFIER]])
    if stored.models.get(EARLIER_STOPPING):
        adjust = functools.partial(as_before_version_4, loader.verifier)
        loader = dataclasses.replace(loader, adjust_drafter=adjust)
    return loader


class ResumableRun(Job):
    """Until its `with` block ends, no other run may write what it has locked or begun."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._locks = contextlib.ExitStack()
        self._locked_folders: list[Path] = []  # What lies in these needs no lock of its own.
        self._fingerprints: dict[str, str | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()

    def lock(self, output: Path) -> None:
        """Locks a file, and with it its `work_folder`."""
        self._lock(output, output)
        self._locked_folders.append(work_folder(output))

    def lock_folder(self, folder: Path) -> None:
        """Makes the folder if need be. The lock is inside it, since its parent may be read-only."""
        self._lock(folder / WORK, folder)
        self._locked_folders.append(folder)

    def begin(self, path: Path, settings: Settings, defaults: Settings | None = None) -> Journal:
        """Opens the journal of `path`, with any records that an earlier run stored.

        Args:
            path: The finished file. It is locked, unless it lies in something that is.
            settings: All that the records depend on, as far as it is known before loading. If
                stored records were made with others, this raises `ChangedRunError`.
            defaults: What a setting must be if the stored run is older, and does not mention it.
        """
        if not any(map(path.is_relative_to, self._locked_folders)):
            self.lock(path)
        manifest = ManifestFile(path, settings, defaults)
        manifest.begin(has_begun(path))
        return Journal(path, manifest)

    def confirm(self, manifest: ManifestFile) -> None:
        """Records the models, or raises `ChangedRunError` if the output was begun with others."""
        if not self._fingerprints:
            self._fingerprints = self.loader.fingerprints(Manifest.read(manifest.path).models)
        models: dict[str, Any] = dict(self._fingerprints)
        if self.is_loaded:
            models[RATES] = self.decoder.engine.rates._asdict()
        manifest.confirm(models, self.loader.commits)

    def carry_on(
        self,
        journal: Journal,
        total: int,
        decode: Callable[[Decoder], Iterable[tuple[int, Record]]],
        label: str | None = None,
        unit: str = "prompt",
    ) -> Iterator[None]:
        """Loads and confirms the models now. Each step of the result stores one more record.

        Args:
            journal: From `begin`.
            total: How many records there will be.
            decode: Gives records with their indices, in any order. It need not give those that the
                journal has, and if it does they are dropped.
            label: For the progress bar.
            unit: What a record answers, for the progress bar.
        """
        decoder = self.decoder  # First, since loading hashes the weights.
        self.confirm(journal.manifest)
        records = decode(decoder)
        if len(journal):
            log.info("Carrying on with %d of %d answers finished", len(journal), total)

        def steps() -> Iterator[None]:
            with progress_bar(desc=label, total=total, initial=len(journal), unit=unit) as bar:
                for _ in journal.store(each for each in records if each[0] not in journal):
                    bar.update()
                    yield

        return steps()

    def _lock(self, path: Path, output: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._locks.enter_context(writing_alone(path, name=output))
        except OSError as error:
            raise InputError(f"cannot write to {output}: {error.strerror}") from error
