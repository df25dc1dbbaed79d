"""An inference run with `t5x.infer`'s files and records, for those who cannot install T5X."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from spec_jax.data.examples import Examples
from spec_jax.data.prompt_records import without_collisions
from spec_jax.data.remote import is_url
from spec_jax.data.sources import Data
from spec_jax.durable import replace_text
from spec_jax.errors import InputError
from spec_jax.hardware.mesh import from_first_process, is_first_process, make_mesh
from spec_jax.jobs.answer_lines import top_logprobs
from spec_jax.jobs.bucket import Bucket
from spec_jax.jobs.identity import as_gin, decoding_identity, default_settings, digest, settings_of
from spec_jax.jobs.journal import Journal, Record, stored_run
from spec_jax.jobs.manifest import Manifest, manifest_of
from spec_jax.jobs.resumable import ResumableRun, open_models
from spec_jax.jobs.upgrades import OTHER_FIELDS_DIGEST
from spec_jax.limits import MAX_NEW_TOKENS, check_batch_size, check_whole_number
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.runtime.options import TOKEN_RULES
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.result import Result
from spec_jax.text.tokenizer import first_difference

log = logging.getLogger(__name__)

MODES = ("predict", "predict_with_aux", "score")
CONFIG_NAMES = ("config.gin", "spec_jax_config.gin")  # The second is for when the first is taken.
CONFIG_HEADING = "# The operative configuration, defaults included.\n"
OWN_CONFIG = re.compile(re.escape(CONFIG_HEADING) + r"(import \S+\n)?(spec_jax\.\w+\.\w+ = .*\n)+")


@dataclasses.dataclass(frozen=True)
class Run:
    output_dir: str
    mode: str = "predict"
    batch_size: int | None = None  # The most rows at once. By default, what suits the device.
    shard_id: int = 0
    num_shards: int = 1
    output_ids: bool = False  # Adds `prediction_tokens` to each record.

    def __post_init__(self) -> None:
        if not isinstance(self.output_dir, str):
            raise InputError(f"INFER_OUTPUT_DIR must be a folder or a URL, not {self.output_dir!r}")
        if self.mode not in MODES:
            raise InputError(f"unknown mode {self.mode!r}; use {', '.join(MODES)}")
        check_batch_size(self.batch_size)
        check_whole_number("num_shards", self.num_shards, 1, 99_999)
        check_whole_number("shard_id", self.shard_id, 0, self.num_shards - 1)

    def path(self, name: str) -> Path:
        shard = f"-{self.shard_id:05}-of-{self.num_shards:05}"
        return Path(self.output_dir).expanduser() / f"{name}{shard}"

    def output(self, task: Examples, mode: str | None = None) -> Path:
        return self.path(f"{task.name}-{mode or self.mode}.jsonl")

    def metrics(self, task: Examples) -> Path:
        return self.path(f"{task.name}-metrics.json")

    def names(self, task: Examples) -> list[str]:
        """Those of the task's files in this shard, whatever the mode."""
        return [self.metrics(task).name, *(self.output(task, mode).name for mode in MODES)]


def infer(run: Run, data: Data, loading: LoadOptions, keywords: Mapping[str, Any]) -> None:
    """Everything is checked before a weight is read. Called again, it carries on.

    Args:
        run: Where and what to write. Only a mesh's first process touches that folder.
        data: The examples.
        loading: Arguments of `load`.
        keywords: Options of `generate`, which may build on the checkpoint's own.
    """
    tasks, mesh = data.read(run.shard_id, run.num_shards), make_mesh(loading.mesh)
    with contextlib.ExitStack() as stack:
        local, bucket = run, None
        if is_url(run.output_dir):
            names = (*CONFIG_NAMES, *(name for task in tasks for name in run.names(task)))
            bucket = stack.enter_context(Bucket.open(run.output_dir, names))
            from_first_process(bucket.download, mesh)
            local = dataclasses.replace(run, output_dir=str(bucket.local))
        sent = from_first_process(lambda: [stored_run(local.output(t)) for t in tasks], mesh)
        stored = [Manifest(*each) for each in sent]
        # The tasks of a mixture are decoded in turn, so the first is the one that began the run.
        loader = _open_models(loading, tasks, stored[0])
        options = _options(loader, keywords, stored[0])
        resumable = stack.enter_context(ResumableRun(loader))
        parts = [
            _Task(local, data, options, resumable, task, manifest)
            for task, manifest in zip(tasks, stored, strict=True)
        ]
        own = digest(part.settings for part in parts)
        if from_first_process(lambda: own, mesh) != own:
            raise InputError("this process has other settings, models or examples than process 0")
        journals: dict[_Task, Journal] = {}  # Only the first process has them.

        def begin() -> list[str]:
            """Returns a digit for each example of each task, which is 1 if it is done."""
            config = _config_path(local) if run.shard_id == 0 else None
            journals.update((part, part.begin()) for part in parts)
            for part in parts:
                part.remove_stale_files(journals[part])
            if config:
                _write_config(config, load=loading, generate=options, data=data, infer=run)
            if bucket:  # One that cannot be written to fails here, before any work.
                bucket.upload()
            return [
                "".join("01"[i in journals[part]] for i in range(len(part.prompts)))
                for part in parts
            ]

        for part, done in zip(parts, from_first_process(begin, mesh), strict=True):
            if is_first_process(mesh):
                part.finish(journals[part], done, bucket)
            elif "0" in done:
                collections.deque(part.answers(resumable.decoder, done), maxlen=0)
    resumable.end()


def _open_models(loading: LoadOptions, tasks: list[Examples], stored: Manifest) -> Loader:
    tokenizer = loading.tokenizer or tasks[0].tokenizer
    loader = open_models(dataclasses.replace(loading, tokenizer=tokenizer), stored)
    for task in tasks:
        if task.tokenizer and (
            clash := first_difference(task.tokenizer.vocabulary(), loader.encoder.tokenizer)
        ):
            raise InputError(f"{task.name} and the model use different vocabularies: {clash}")
    return loader


def _options(loader: Loader, keywords: Mapping[str, Any], stored: Manifest) -> Options:
    """A run keeps the banned and forced tokens that it was begun with, or its lack of them."""
    keywords = dict(keywords)
    for name in TOKEN_RULES if stored.settings else ():
        if keywords.get(name) is None:
            keywords[name] = stored.settings.get(f"spec_jax.generate.{name}") or ()
    options = loader.options_of(keywords)
    if options.seed is None and options.temperature:
        raise InputError("a run needs a fixed seed to be resumed; bind spec_jax.generate.seed")
    return options


def _config_path(run: Run) -> Path:
    """A training job's folder, for one, has a config.gin of its own."""
    for path in (Path(run.output_dir).expanduser() / name for name in CONFIG_NAMES):
        if not path.exists() or OWN_CONFIG.fullmatch(path.read_text("utf-8", "replace")):
            return path
    raise InputError(f"spec_jax did not write {path} as it is now; move it, or use another folder")


def _write_config(path: Path, **bound: Any) -> None:
    lines = [
        f"spec_jax.{name}.{key} = {as_gin(value)}\n"
        for name, options in bound.items()
        for key, value in vars(options).items()
    ]
    if hook := bound["generate"].logits_fn:
        lines.insert(0, f"import {hook.__module__}\n")
    if path.name != CONFIG_NAMES[0]:
        log.warning("%s is another's, so this run's is %s", path.with_name(CONFIG_NAMES[0]), path)
    replace_text(path, CONFIG_HEADING + "".join(lines))


def _check_metrics_are_ours(run: Run, task: Examples) -> None:
    """Both modes that predict write their metrics under one name."""
    has_run = any(manifest_of(run.output(task, mode)).exists() for mode in MODES[:2])
    if run.mode != "score" and run.metrics(task).exists() and not has_run:
        raise InputError(f"spec_jax did not write {run.metrics(task)}; use another output folder")


class _Task:
    """One task of a run, with its examples encoded and checked."""

    def __init__(
        self,
        run: Run,
        data: Data,
        options: Options,
        resumable: ResumableRun,
        task: Examples,
        stored: Manifest,
    ) -> None:
        # A run keeps the batch size that it was begun with, which may have been a default.
        size = run.batch_size or stored.settings.get("spec_jax.infer.batch_size")
        self.run, self.options, self.task = dataclasses.replace(run, batch_size=size), options, task
        self.resumable, loader = resumable, resumable.loader
        encoder = loader.encoder.for_options(options)
        self.prompts = data.encode(task.examples, encoder)
        if run.mode == "score":
            most = min((data.feature_lengths or {}).get("targets", MAX_NEW_TOKENS), MAX_NEW_TOKENS)
            targets = ((example.target, example.place) for example in task.examples)
            self.prompts = encoder.with_targets(self.prompts, targets, most)
        shown = ((example.shown, example.target) for example in task.examples)
        self.settings = decoding_identity(loader, options, stored) | settings_of(infer=self.run)
        self.settings["the examples' digest"] = digest((each.ids for each in self.prompts), shown)
        self.settings[OTHER_FIELDS_DIGEST] = digest(example.others for example in task.examples)
        self._marker = Path(f"{run.output(task)}.COMPLETED")

    def begin(self) -> Journal:
        _check_metrics_are_ours(self.run, self.task)
        defaults = default_settings() | settings_of(infer=Run(""))
        return self.resumable.begin(self.run.output(self.task), self.settings, defaults)

    def remove_stale_files(self, journal: Journal) -> None:
        """Those of an earlier run whose output has since been deleted or cut."""
        if journal.is_finished and len(journal) == len(self.prompts):
            return
        self._marker.unlink(missing_ok=True)
        others = (self.run.output(self.task, mode) for mode in MODES[:2] if mode != self.run.mode)
        if self.run.mode != "score" and not any(path.exists() for path in others):
            self.run.metrics(self.task).unlink(missing_ok=True)

    def finish(self, journal: Journal, done: str, bucket: Bucket | None) -> None:
        total, count = len(self.prompts), len(journal)
        if journal.end > total or (journal.is_finished and count < total):
            raise InputError(f"{journal.path} has {count} of {total} records; delete it")
        if count == total:
            self.resumable.confirm(journal.manifest)
        else:
            decode = functools.partial(self.answers, done=done)
            for _ in self.resumable.carry_on(journal, total, decode, self.task.name):
                if bucket:
                    bucket.upload_if_due()
        journal.finish(self._with_inputs)
        self._marker.touch()
        if bucket:
            bucket.upload()
        log.info("Wrote %s", f"{bucket.url}/{journal.path.name}" if bucket else journal.path)
        predictions = (record["prediction"] for record in journal.records())
        if self.run.mode != "score" and (
            found := self.task.metrics(self.task.examples, predictions)
        ):
            replace_text(self.run.metrics(self.task), json.dumps(found) + "\n")
            print(self.task.name, *(f"{name}={value:.2f}" for name, value in found.items()))

    def _with_inputs(self, answers: Iterator[Record]) -> Iterator[Record]:
        for example, answer in zip(self.task.examples, answers, strict=True):
            inputs = example.shown | without_collisions(example.others, example.shown)
            yield {"inputs": inputs} | answer

    def answers(self, decoder: Decoder, done: str) -> Iterator[tuple[int, Record]]:
        """Each with its index, for the examples whose digit in `done` is 0."""
        run, is_done = self.run, lambda index: done[index] == "1"
        if run.mode == "score":
            results = decoder.without_draft().as_finished(
                self.prompts, self.options.for_scoring(1), run.batch_size, is_done=is_done
            )
        else:
            results = decoder.as_finished(
                self.prompts,
                self.options,
                run.batch_size,
                # A file's example keeps its sample id however the file is sharded.
                sample_ids=itertools.count(run.shard_id, run.num_shards),
                is_done=is_done,
                same_stats=run.mode == "predict_with_aux",
            )
        for index, result in results:
            self.resumable.stats += result.stats
            yield index, self._record(result)

    def _record(self, result: Result) -> Record:
        if self.run.mode == "score":
            return {"score": result.score} | top_logprobs(result)
        answer: dict[str, Any] = {"prediction": self._text(result)}
        if self.options.num_return_sequences > 1:
            answer["sequences"] = [
                {"prediction": self._text(each), "score": each.score}
                | ({"prediction_tokens": each.tokens} if self.run.output_ids else {})
                for each in result.sequences
            ]
        if result.truncated and self.options.truncate_to:
            answer["truncated"] = result.truncated
        if result.unknown_characters:
            answer["unknown_characters"] = result.unknown_characters
        if result.lossy:
            answer["lossy"] = True
        if self.run.output_ids:
            answer["prediction_tokens"] = result.tokens
        if self.run.mode == "predict_with_aux":
            counts = result.stats.counts | {"finish_reason": result.finish_reason}
            answer["aux"] = {"scores": result.score} | counts
        return answer | top_logprobs(result)

    def _text(self, result: Result) -> str:
        plain = self.options.skip_special_tokens and not self.options.clean_up_tokenization_spaces
        if self.task.tokenizer and plain and not self.options.stops:
            return self.task.tokenizer.decode(result.tokens)
        return result.text
