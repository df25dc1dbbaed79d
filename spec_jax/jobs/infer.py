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
from spec_jax.jobs import t5x_records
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
T5X_CONFIG_HEADING = "# A T5X command, as spec-jax read it. The lines below have the digest {}.\n"
MODEL_INFO = "model-info.txt"
RESTORE_DTYPES = (None, "float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Run:
    output_dir: str
    mode: str = "predict"
    batch_size: int | None = None  # The most rows at once. By default, what suits the device.
    shard_id: int = 0
    num_shards: int = 1
    output_ids: bool = False  # Adds `prediction_tokens` to each record.
    file_extension: str = "jsonl"
    restore_dtype: str | None = None  # Every parameter of the target is first rounded to this.
    t5x_format: bool = False  # Write the files and fields that T5X does, and no others.
    # These two go with `t5x_format`.
    all_decodes: int | None = None  # List this many decodes, as T5X's `return_all_decodes` does.
    rescale_log_probs: bool = False  # Score a sample after the temperature and the filters.

    def __post_init__(self) -> None:
        if not isinstance(self.output_dir, str):
            raise InputError(f"INFER_OUTPUT_DIR must be a folder or a URL, not {self.output_dir!r}")
        if self.mode not in MODES:
            raise InputError(f"unknown mode {self.mode!r}; use {', '.join(MODES)}")
        if not re.fullmatch(r"[\w.-]+", str(self.file_extension)):
            raise InputError(f"{self.file_extension!r} cannot be a file's extension")
        if self.restore_dtype not in RESTORE_DTYPES:
            known = ", ".join(map(repr, RESTORE_DTYPES))
            raise InputError(f"weights cannot be restored as {self.restore_dtype!r}; use {known}")
        if (self.all_decodes or self.rescale_log_probs) and not self.t5x_format:
            raise InputError("all_decodes and rescale_log_probs need t5x_format")
        check_batch_size(self.batch_size)
        check_whole_number("num_shards", self.num_shards, 1, 99_999)
        check_whole_number("shard_id", self.shard_id, 0, self.num_shards - 1)

    @property
    def has_metrics(self) -> bool:
        return self.mode != "score" and not self.t5x_format

    def path(self, name: str) -> Path:
        shard = f"-{self.shard_id:05}-of-{self.num_shards:05}"
        return Path(self.output_dir).expanduser() / f"{name}{shard}"

    def output(self, task: Examples, mode: str | None = None) -> Path:
        return self.path(f"{task.name}-{mode or self.mode}.{self.file_extension}")

    def metrics(self, task: Examples) -> Path:
        return self.path(f"{task.name}-metrics.json")

    def names(self, task: Examples) -> list[str]:
        """Those of the task's files in this shard, whatever the mode."""
        return [self.metrics(task).name, *(self.output(task, mode).name for mode in MODES)]


def infer(
    run: Run,
    data: Data,
    loading: LoadOptions,
    keywords: Mapping[str, Any],
    t5x_config: str | None = None,
) -> None:
    """Everything is checked before a weight is read. Called again, it carries on.

    Args:
        run: Where and what to write. Only a mesh's first process touches that folder.
        data: The examples.
        loading: Arguments of `load`.
        keywords: Options of `generate`, which may build on the checkpoint's own.
        t5x_config: For a run that a T5X command gave, the gin text that repeats that command.
    """
    tasks, mesh = data.read(run.shard_id, run.num_shards), make_mesh(loading.mesh)
    with contextlib.ExitStack() as stack:
        local, bucket = run, None
        if is_url(run.output_dir):
            names = (
                *CONFIG_NAMES,
                MODEL_INFO,
                *(name for task in tasks for name in run.names(task)),
            )
            bucket = stack.enter_context(Bucket.open(run.output_dir, names))
            from_first_process(bucket.download, mesh)
            local = dataclasses.replace(run, output_dir=str(bucket.local))
        sent = from_first_process(lambda: [stored_run(local.output(t)) for t in tasks], mesh)
        stored = [Manifest(*each) for each in sent]
        # The tasks of a mixture are decoded in turn, so the first is the one that began the run.
        loader = _open_models(loading, tasks, stored[0], run.restore_dtype)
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
                bound = {"load": loading, "generate": options, "data": data, "infer": run}
                _write_config(config, _signed(t5x_config) if t5x_config else _as_config(bound))
                # One that is there may be a training job's.
                if run.t5x_format and not (info := config.with_name(MODEL_INFO)).exists():
                    replace_text(info, t5x_records.model_info(loader.target.config))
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


def _open_models(
    loading: LoadOptions, tasks: list[Examples], stored: Manifest, restore_dtype: str | None
) -> Loader:
    tokenizer = loading.tokenizer or tasks[0].tokenizer
    loader = open_models(dataclasses.replace(loading, tokenizer=tokenizer), stored, restore_dtype)
    for task in tasks:
        if task.tokenizer and (
            clash := first_difference(task.tokenizer.vocabulary(), loader.encoder.tokenizer)
        ):
            raise InputError(f"{task.name} and the model use different vocabularies: {clash}")
    return loader


def _options(loader: Loader, keywords: Mapping[str, Any], stored: Manifest) -> Options:
    """A run keeps the banned and forced tokens that it was begun with, or its lack of them."""
    keywords = dict(keywords)
    # A task's vocabulary may end a text with another token than T5's.
    end_token = getattr(loader.encoder.tokenizer, "end_token", None)
    if end_token and end_token not in loader.target.end_tokens:
        keywords.setdefault("eos_token_id", end_token)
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
        if not path.exists() or _is_own_config(path.read_text("utf-8", "replace")):
            return path
    raise InputError(f"spec_jax did not write {path} as it is now; move it, or use another folder")


def _is_own_config(text: str) -> bool:
    return bool(OWN_CONFIG.fullmatch(text)) or text == _signed(text.partition("\n")[2])


def _signed(t5x_config: str) -> str:
    """Its lines can have any form, so only a digest shows that nobody has added to them."""
    return T5X_CONFIG_HEADING.format(digest([t5x_config])) + t5x_config


def _as_config(bound: Mapping[str, Any]) -> str:
    lines = [
        f"spec_jax.{name}.{key} = {as_gin(value)}\n"
        for name, options in bound.items()
        for key, value in vars(options).items()
    ]
    if hook := bound["generate"].logits_fn:
        lines.insert(0, f"import {hook.__module__}\n")
    return CONFIG_HEADING + "".join(lines)


def _write_config(path: Path, text: str) -> None:
    if path.name != CONFIG_NAMES[0]:
        log.warning("%s is another's, so this run's is %s", path.with_name(CONFIG_NAMES[0]), path)
    replace_text(path, text)


def _check_metrics_are_ours(run: Run, task: Examples) -> None:
    """Both modes that predict write their metrics under one name."""
    has_run = any(manifest_of(run.output(task, mode)).exists() for mode in MODES[:2])
    if run.has_metrics and run.metrics(task).exists() and not has_run:
        raise InputError(f"spec_jax did not write {run.metrics(task)}; use another output folder")


def _refuse_padding(task: Examples, mode: str) -> None:
    """T5X masks id 0 wherever it is, and here every id that is given is read."""
    for example in task.examples:
        for ids in (example.prompt, example.target if mode == "score" else None):
            if isinstance(ids, list) and 0 in ids:
                raise InputError(f"{example.place} has the padding id, 0; give it unpadded")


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
        self._target_length = (data.feature_lengths or {}).get("targets")
        if run.t5x_format:
            _refuse_padding(task, run.mode)
        if run.mode == "score":
            most = min(self._target_length or MAX_NEW_TOKENS, MAX_NEW_TOKENS)
            targets = ((example.target, example.place) for example in task.examples)
            self.prompts = encoder.with_targets(self.prompts, targets, most)
            if data.trim and (full := sum(len(each.target) == most for each in self.prompts)):
                total = len(self.prompts)
                log.warning("%d of %d targets were cut to, or just fill, their length", full, total)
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
        if self.run.has_metrics and not any(path.exists() for path in others):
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
        if self.run.has_metrics and (found := self.task.metrics(self.task.examples, predictions)):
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
            options = self.options
            uses_scores = run.mode == "predict_with_aux" or options.num_return_sequences > 1
            if run.rescale_log_probs and uses_scores:
                options = t5x_records.with_rescaled_scores(options)
            results = decoder.as_finished(
                self.prompts,
                options,
                run.batch_size,
                # A file's example keeps its sample id however the file is sharded.
                sample_ids=itertools.count(run.shard_id, run.num_shards),
                is_done=is_done,
                same_stats=run.mode == "predict_with_aux" and not run.t5x_format,
            )
        for index, result in results:
            self.resumable.stats += result.stats
            yield index, self._record(result)

    def _record(self, result: Result) -> Record:
        if self.run.mode == "score":
            return {"score": result.score} | top_logprobs(result)
        if self.run.t5x_format:
            return self._t5x_record(result)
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

    def _t5x_record(self, result: Result) -> Record:
        run, options = self.run, self.options
        if run.rescale_log_probs and not (options.temperature or options.beams):
            # A greedy choice is certain.
            result = Result.first_of([dataclasses.replace(result, score=0.0)])
        length = self._target_length or options.max_new_tokens
        record = t5x_records.prediction_record(result, self._text, run.all_decodes, length)
        wanted = {"prediction_tokens": run.output_ids, "aux": run.mode == "predict_with_aux"}
        record = {name: value for name, value in record.items() if wanted.get(name, True)}
        return record | ({"lossy": True} if result.lossy else {}) | top_logprobs(result)

    def _text(self, result: Result) -> str:
        plain = self.options.skip_special_tokens and not self.options.clean_up_tokenization_spaces
        if self.task.tokenizer and plain and not self.options.stops:
            return self.task.tokenizer.decode(result.tokens)
        return result.text
