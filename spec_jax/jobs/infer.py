"""An inference run with `t5x.infer`'s files and records, for those who cannot install T5X."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from spec_jax.data.examples import Examples
from spec_jax.data.sources import Data
from spec_jax.durable import replace_text
from spec_jax.errors import InputError
from spec_jax.jobs.journal import Journal, stored_settings
from spec_jax.jobs.score_mode import check_scorable, score_example
from spec_jax.limits import check_batch_size, check_whole_number
from spec_jax.loading.drafts import Draft
from spec_jax.loading.options import LoadOptions
from spec_jax.loading.prepared import Prepared
from spec_jax.progress import progress_bar
from spec_jax.spool import Spool
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.result import Result
from spec_jax.text.tokenizer import first_difference

log = logging.getLogger(__name__)

MODES = ("predict", "predict_with_aux", "score")


@dataclasses.dataclass(frozen=True)
class Run:
    output_dir: str
    mode: str = "predict"
    batch_size: int | None = None  # The most rows at once. By default, what suits the device.
    shard_id: int = 0
    num_shards: int = 1
    output_ids: bool = False  # Adds `prediction_tokens` to each record.

    def __post_init__(self) -> None:
        if not isinstance(self.output_dir, str) or "://" in self.output_dir:
            raise InputError(f"INFER_OUTPUT_DIR must be a local folder, not {self.output_dir!r}")
        if self.mode not in MODES:
            raise InputError(f"unknown mode {self.mode!r}; use {', '.join(MODES)}")
        check_batch_size(self.batch_size)
        check_whole_number("num_shards", self.num_shards, 1, 99_999)
        check_whole_number("shard_id", self.shard_id, 0, self.num_shards - 1)

    def path(self, name: str) -> Path:
        shard = f"-{self.shard_id:05}-of-{self.num_shards:05}"
        return Path(self.output_dir).expanduser() / f"{name}{shard}"


def infer(run: Run, data: Data, loading: LoadOptions, options: Options | Mapping[str, Any]) -> None:
    """Everything is checked before a weight is read. Called again, it carries on.

    `options` may be `generate`'s keywords, which lets them build on the checkpoint's own.
    """
    tasks = data.read(run.shard_id, run.num_shards)
    tokenizer = loading.tokenizer or tasks[0].tokenizer
    prepared = Prepared.of(dataclasses.replace(loading, tokenizer=tokenizer)).hashing()
    for task in tasks:
        if task.tokenizer and (
            clash := first_difference(task.tokenizer.vocabulary(), prepared.encoder.tokenizer)
        ):
            raise InputError(f"{task.name} and the model use different vocabularies: {clash}")
    options = prepared.options_of(vars(options) if isinstance(options, Options) else options)
    if options.seed is None and options.temperature:
        raise InputError("a run needs a fixed seed to be resumed; bind spec_jax.generate.seed")
    load_once, fingerprints = functools.cache(prepared.load), functools.cache(prepared.fingerprints)
    with contextlib.ExitStack() as stack:
        jobs = []
        for task in tasks:
            prompts = data.encode(task.examples, prepared.encoder.for_options(options))
            if run.mode == "score":
                check_scorable(prepared, data, zip(task.examples, prompts, strict=True), options)
            path = run.path(f"{task.name}-{run.mode}.jsonl")
            # A run keeps the batch size that it was begun with, which may have been a default.
            stored_size = stored_settings(path).get("spec_jax.infer.batch_size")
            own = dataclasses.replace(run, batch_size=run.batch_size or stored_size)
            defaults = _settings(Run(""), Options(), LoadOptions(""))
            journal = Journal(path, _identity(own, options, prepared, task, prompts), defaults)
            jobs.append(_Job(own, options, task, prompts, stack.enter_context(journal)))
        if run.shard_id == 0:
            bound = {"load": loading, "generate": options, "data": data, "infer": run}
            _write_config(Path(run.output_dir).expanduser() / "config.gin", bound)
        for job in jobs:
            job.finish(load_once, fingerprints)


def _identity(
    run: Run, options: Options, prepared: Prepared, task: Examples, prompts: Spool[list[int]]
) -> dict[str, Any]:
    """All that the records depend on. Data is known by its content, so files may move."""
    shown = ((example.shown, example.target) for example in task.examples)
    draft = prepared.draft
    return _settings(run, options, prepared.options) | {
        "the examples' digest": _digest(prompts, shown),
        "the target's digest": prepared.target.digest(),
        "the draft's digest": draft.digest() if isinstance(draft, Draft) else None,
    }


def _settings(run: Run, options: Options, loading: LoadOptions) -> dict[str, Any]:
    return {
        f"spec_jax.{name}.{key}": _as_gin(value) if callable(value) else value
        for name, bound in {"load": loading, "generate": options, "infer": run}.items()
        for key, value in vars(bound).items()
        if key not in ("output_dir", "target", "draft", "tokenizer")
    }


def _digest(*lists: Iterable[Any]) -> str:
    """The hash of `json.dumps(lists)`, made an item at a time. Stored runs hold it."""
    digest = hashlib.sha256()
    for number, items in enumerate(lists):
        digest.update(b", [" if number else b"[[")
        for index, item in enumerate(items):
            digest.update(f"{', ' if index else ''}{json.dumps(item)}".encode())
        digest.update(b"]")
    digest.update(b"]")
    return digest.hexdigest()[:16]


def _write_config(path: Path, bound: dict[str, Any]) -> None:
    lines = [
        f"spec_jax.{name}.{key} = {_as_gin(value)}\n"
        for name, options in bound.items()
        for key, value in vars(options).items()
    ]
    if hook := bound["generate"].logits_fn:
        lines.insert(0, f"import {hook.__module__}\n")
    replace_text(path, "# The operative configuration, defaults included.\n" + "".join(lines))


def _as_gin(value: Any) -> str:
    return f"@{value.__module__}.{value.__name__}" if callable(value) else repr(value)


@dataclasses.dataclass(frozen=True)
class _Job:
    """One task of a run."""

    run: Run
    options: Options
    task: Examples
    prompts: Spool[list[int]]
    journal: Journal

    def finish(
        self, load: Callable[[], Decoder], fingerprints: Callable[[], dict[str, Any]]
    ) -> None:
        path, total, done = self.journal.path, len(self.prompts), self.journal.resume()
        if done > total or (path.exists() and done < total):
            raise InputError(f"{path} has {done} of {total} records; delete it")
        decoder = load() if done < total else None
        self.journal.confirm_models(fingerprints())
        answer = self._scores if self.run.mode == "score" else self._predictions
        with progress_bar(desc=self.task.name, total=total, initial=done) as progress:
            answers = answer(decoder, done, progress.update) if decoder else iter(())
            pairs = zip(itertools.islice(self.task.examples, done, None), answers, strict=True)
            self.journal.complete({"inputs": example.shown} | each for example, each in pairs)
        path.with_name(f"{path.name}.COMPLETED").touch()
        log.info("Wrote %s", path)
        if self.run.mode != "score":
            predictions = (record["prediction"] for record in self.journal.records())
            _report_metrics(self.run, self.task, predictions)

    def _scores(
        self, decoder: Decoder, done: int, on_finish: Callable[[], object]
    ) -> Iterator[dict[str, Any]]:
        pairs = zip(self.task.examples, self.prompts, strict=True)
        for example, prompt in itertools.islice(pairs, done, None):
            yield {"score": score_example(decoder, example, prompt, self.options)}
            on_finish()

    def _predictions(
        self, decoder: Decoder, done: int, on_finish: Callable[[], object]
    ) -> Iterator[dict[str, Any]]:
        # A file's example keeps its sample id however the file is sharded.
        ids = itertools.count(self.run.shard_id, self.run.num_shards)
        results = decoder.run(self.prompts, self.options, self.run.batch_size, ids, done, on_finish)
        return map(self._prediction, results)

    def _prediction(self, result: Result) -> dict[str, Any]:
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
            counts = dataclasses.asdict(result.stats) | {"finish_reason": result.finish_reason}
            answer["aux"] = {"scores": result.score} | counts
        return answer

    def _text(self, result: Result) -> str:
        plain = self.options.skip_special_tokens and not self.options.clean_up_tokenization_spaces
        if self.task.tokenizer and plain and not self.options.stops:
            return self.task.tokenizer.decode(result.tokens)
        return result.text


def _report_metrics(run: Run, task: Examples, predictions: Iterable[str]) -> None:
    if metrics := task.metrics(task.examples, predictions):
        replace_text(run.path(f"{task.name}-metrics.json"), json.dumps(metrics) + "\n")
        print(task.name, *(f"{name}={value:.2f}" for name, value in metrics.items()))
