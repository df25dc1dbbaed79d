"""An inference run with `t5x.infer`'s files and records, for those who cannot install T5X."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from spec_jax.data.examples import Example, Examples
from spec_jax.data.sources import Data
from spec_jax.errors import InputError
from spec_jax.jobs.journal import Journal
from spec_jax.limits import MAX_BATCH_SIZE, check_whole_number
from spec_jax.loading.drafts import Draft
from spec_jax.loading.prepared import Prepared, load, prepare
from spec_jax.runtime.scoring import score_answer
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.tokenizer import first_difference

log = logging.getLogger(__name__)

MODES = ("predict", "predict_with_aux", "score")


@dataclasses.dataclass(frozen=True)
class Run:
    output_dir: str
    mode: str = "predict"
    batch_size: int = 8
    shard_id: int = 0
    num_shards: int = 1
    output_ids: bool = False  # Adds `prediction_tokens` to each record.

    def __post_init__(self) -> None:
        if not isinstance(self.output_dir, str) or "://" in self.output_dir:
            raise InputError(f"INFER_OUTPUT_DIR must be a local folder, not {self.output_dir!r}")
        if self.mode not in MODES:
            raise InputError(f"unknown mode {self.mode!r}; use {', '.join(MODES)}")
        check_whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_whole_number("num_shards", self.num_shards, 1, 99_999)
        check_whole_number("shard_id", self.shard_id, 0, self.num_shards - 1)

    def path(self, name: str) -> Path:
        shard = f"-{self.shard_id:05}-of-{self.num_shards:05}"
        return Path(self.output_dir).expanduser() / f"{name}{shard}"


def infer(run: Run, data: Data, loading: dict[str, Any], decoding: dict[str, Any]) -> None:
    """`loading` is for `load`, and `decoding` for `generate`. All is checked beforehand."""
    options = Options.from_keywords({"seed": 0} | data.decoding_defaults() | decoding)
    if decoding.get("seed", 0) is None and options.temperature:
        raise InputError("a run needs a fixed seed to be resumed; bind spec_jax.generate.seed")
    arguments = inspect.signature(load).bind(**loading)
    arguments.apply_defaults()
    bindings = {
        "load": arguments.arguments,
        "generate": vars(options),
        "data": dataclasses.asdict(data),
        "infer": dataclasses.asdict(run),
    }

    tasks = data.read(run.shard_id, run.num_shards)
    loading = {**loading, "tokenizer": loading.get("tokenizer") or tasks[0].tokenizer}
    prepared = prepare(**loading)
    for task in tasks:
        if task.tokenizer and (
            clash := first_difference(task.tokenizer.vocabulary(), prepared.encoder.tokenizer)
        ):
            raise InputError(f"{task.name} and the model use different vocabularies: {clash}")
    options.settings(prepared.target.end_tokens, prepared.encoder)  # Checks the prefix.
    load_once = functools.cache(prepared.load)
    with contextlib.ExitStack() as stack:
        jobs = []
        for task in tasks:
            prompts = data.encode(task.examples, prepared.encoder.for_chat(options.chat))
            if run.mode == "score" and (bare := [e for e in task.examples if not e.target]):
                raise InputError(f"{bare[0].place} has no target to score")
            settings = _identity(bindings, prepared, task, prompts)
            journal = Journal(run.path(f"{task.name}-{run.mode}.jsonl"), settings)
            jobs.append((task, prompts, stack.enter_context(journal)))
        if run.shard_id == 0:
            _write_config(Path(run.output_dir).expanduser() / "config.gin", bindings)
        for task, prompts, journal in jobs:
            records = _decode_task(run, task, prompts, journal, load_once, options)
            if run.mode != "score":
                _report_metrics(run, task, [record["prediction"] for record in records])


def _identity(
    bindings: dict[str, dict[str, Any]],
    prepared: Prepared,
    task: Examples,
    prompts: list[list[int]],
) -> dict[str, Any]:
    """All that the records depend on. Data is known by its content, so files may move."""
    settings = {
        f"spec_jax.{name}.{key}": _as_gin(value) if callable(value) else value
        for name in ("load", "generate", "infer")
        for key, value in bindings[name].items()
        if key not in ("output_dir", "target", "draft", "tokenizer")
    }
    content = json.dumps([prompts, [(example.shown, example.target) for example in task.examples]])
    return settings | {
        "the examples' digest": hashlib.sha256(content.encode()).hexdigest()[:16],
        "the target's digest": prepared.target.digest(),
        "the draft's digest": prepared.draft.digest()
        if isinstance(prepared.draft, Draft)
        else None,
    }


def _write_config(path: Path, bindings: dict[str, dict[str, Any]]) -> None:
    lines = [
        f"spec_jax.{name}.{key} = {_as_gin(value)}\n"
        for name, values in bindings.items()
        for key, value in values.items()
    ]
    if hook := bindings["generate"]["logits_fn"]:
        lines.insert(0, f"import {hook.__module__}\n")
    path.write_text("# The operative configuration, defaults included.\n" + "".join(lines))


def _as_gin(value: Any) -> str:
    return f"@{value.__module__}.{value.__name__}" if callable(value) else repr(value)


def _decode_task(
    run: Run,
    task: Examples,
    prompts: list[list[int]],
    journal: Journal,
    decoder: Callable[[], Decoder],
    options: Options,
) -> list[dict[str, Any]]:
    records = journal.resume(run.batch_size)
    if journal.path.exists() and len(records) != len(prompts):
        raise InputError(f"{journal.path} has {len(records)} of {len(prompts)} records; delete it")
    hidden = not log.isEnabledFor(logging.INFO)
    with tqdm(desc=task.name, total=len(prompts), initial=len(records), disable=hidden) as progress:
        for first in range(len(records), len(prompts), run.batch_size):
            places = range(first, min(first + run.batch_size, len(prompts)))
            examples, batch = task.examples[first : places.stop], prompts[first : places.stop]
            if run.mode == "score":
                answers = [_score(decoder(), *pair) for pair in zip(examples, batch, strict=True)]
            else:
                # A file's example keeps its sample id however the file is sharded.
                sample_ids = [place * run.num_shards + run.shard_id for place in places]
                answers = _predict(run, task, decoder(), batch, sample_ids, options)
            new = [
                {"inputs": e.shown} | answer for e, answer in zip(examples, answers, strict=True)
            ]
            journal.append(new)
            records += new
            progress.update(len(new))
    journal.finish()
    journal.path.with_name(f"{journal.path.name}.COMPLETED").touch()
    log.info("Wrote %s", journal.path)
    return records


def _predict(
    run: Run,
    task: Examples,
    decoder: Decoder,
    prompts: list[list[int]],
    sample_ids: list[int],
    options: Options,
) -> list[dict[str, Any]]:
    answers = []
    keywords = vars(options) | {"batch_size": run.batch_size, "sample_ids": sample_ids}
    for result in decoder.generate(prompts, **keywords):
        answer: dict[str, Any] = {"prediction": result.text}
        if task.tokenizer and not options.stops:
            answer["prediction"] = task.tokenizer.decode(result.tokens)
        if result.lossy:
            answer["lossy"] = True
        if run.output_ids:
            answer["prediction_tokens"] = result.tokens
        if run.mode == "predict_with_aux":
            counts = dataclasses.asdict(result.stats) | {"finish_reason": result.finish_reason}
            answer["aux"] = {"scores": sum(result.logprobs)} | counts
        answers.append(answer)
    return answers


def _score(decoder: Decoder, example: Example, prompt: list[int]) -> dict[str, Any]:
    answer = decoder.encoder.encode_answer(example.target or [], whole=True)
    if len(prompt) + len(answer) > (decoder.encoder.context_length or math.inf):
        raise InputError(f"{example.place}: input and target exceed the model's context length")
    return {"score": score_answer(decoder.engine.parts.target, prompt, answer)}


def _report_metrics(run: Run, task: Examples, predictions: list[str]) -> None:
    if metrics := task.metrics(task.examples, predictions):
        run.path(f"{task.name}-metrics.json").write_text(json.dumps(metrics) + "\n")
        print(task.name, *(f"{name}={value:.2f}" for name, value in metrics.items()))
