"""Examples from seqio tasks and TFRecord files. Importing this imports TensorFlow."""

import contextlib
import functools
import hashlib
import importlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
import tensorflow_datasets as tfds

from spec_jax.checkpoints.store import check_reachable
from spec_jax.data.examples import Download, Example, Examples, bleu
from spec_jax.data.options import DataOptions
from spec_jax.data.vocabulary import SeqioTokenizer
from spec_jax.errors import InputError
from spec_jax.spool import Spool


def read_tasks(data: DataOptions, shard_id: int, num_shards: int) -> list[Examples]:
    shard = seqio.ShardInfo(shard_id, num_shards)
    return [_read_task(task, data, shard) for task in _find_tasks(data)]


def find_downloads(data: DataOptions) -> Iterator[Download]:
    """The tasks' data sets that are still to be fetched. Each comes whole, with all its splits."""
    for task in _find_tasks(data):
        if not isinstance(task.source, seqio.TfdsDataSource):
            continue
        name, folder = task.source.tfds_dataset.get_split_params(data.split)
        if name is None:  # The source names a prepared folder.
            continue
        with _explaining_tfds_faults(name):
            # Not the source's own builder: seqio would keep it, and go on finding no splits in it.
            builder = tfds.builder(name, data_dir=folder)
            if not builder.is_prepared():
                size = sum(int(file.size) for file in (builder.url_infos or {}).values())
                yield Download(name, size or None, str(builder.data_dir_root))


@contextlib.contextmanager
def _explaining_tfds_faults(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:  # TFDS imports what it needs as it goes.
        raise InputError(
            f'preparing {name} needs {error.name}: pip install it, or ".[seqio]" again'
        ) from error
    except Exception as error:  # From the network, a checksum, an archive or the disk.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"TensorFlow Datasets could not prepare {name} ({type(error).__name__}: {cause}); "
            "try again, point --tfds_data_dir at a prepared copy, or give a file of prompts"
        ) from error


def _find_tasks(data: DataOptions) -> list[Any]:
    if data.tfds_data_dir:
        check_reachable(data.tfds_data_dir)
        seqio.set_tfds_data_dir_override(data.tfds_data_dir)
    if data.module:
        sys.path.append(os.getcwd())  # As under `python -m t5x.infer`.
        try:
            importlib.import_module(data.module)
        except ModuleNotFoundError as error:
            raise InputError(f"cannot import {data.module}: {error}") from error
    if data.task not in {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}:
        raise InputError(
            f"no task or mixture is called {data.task!r}; "
            "set MIXTURE_OR_TASK_MODULE to the module that registers it"
        )
    tasks = list(seqio.get_subtasks(seqio.get_mixture_or_task(data.task)))
    for task in tasks:
        _check_task(task, data)
    return tasks


def _check_task(task: Any, data: DataOptions) -> None:
    if data.split not in task.splits:
        raise InputError(f"{task.name} has no split {data.split!r}, only {', '.join(task.splits)}")
    if task.output_features["inputs"].vocabulary != task.output_features["targets"].vocabulary:
        raise InputError(
            f"{task.name} has two vocabularies; T5 shares one between inputs and targets"
        )


def _read_task(task: Any, data: DataOptions, shard: Any) -> Examples:
    # Asked for a shard, seqio would list a data set's files before it had fetched them.
    if isinstance(task.source, seqio.TfdsDataSource):
        name, folder = task.source.tfds_dataset.get_split_params(data.split)
        # TFDS prints its progress, and standard output is for results.
        with _explaining_tfds_faults(name or folder), contextlib.redirect_stdout(sys.stderr):
            task.source.get_dataset(data.split, shuffle=False)
    dataset = task.get_dataset(
        data.feature_lengths and dict(data.feature_lengths),
        data.split,
        shuffle=False,
        seed=0,
        shard_info=shard,
        trim_output_features=False,  # seqio would silently cut off an input's end token.
    )
    rows = Spool(itertools.islice(dataset.as_numpy_iterator(), data.limit))
    examples = Spool(
        Example(
            prompt=row["inputs"].tolist(),
            target=row["targets"].tolist() if "targets" in row else None,
            shown={key: _plain(row[key]) for key in row if key.endswith("_pretokenized")},
            place=f"{task.name}, example {index}",
        )
        for index, row in enumerate(rows)
    )
    metrics = functools.partial(_task_metrics, task, rows) if task.predict_metric_fns else bleu
    tokenizer = SeqioTokenizer(task.output_features["targets"].vocabulary)
    return Examples(task.name, examples, metrics, tokenizer)


def _task_metrics(
    task: Any, rows: Spool[Any], examples: Iterable[Example], predictions: Iterable[str]
) -> dict[str, float]:
    if not rows or any(example.target is None for example in examples):
        return {}
    vocabulary = task.output_features["targets"].vocabulary
    targets = [
        task.postprocess_fn(
            _plain(row.get("targets_pretokenized", b""))
            or vocabulary.decode(row["targets"].tolist()),
            example=row,
            is_target=True,
        )
        for row in rows
    ]
    answers = [
        task.postprocess_fn(text, example=row, is_target=False)
        for text, row in zip(predictions, rows, strict=True)
    ]
    values: dict[str, Any] = {}
    for metric in task.predict_metric_fns:
        values |= metric(targets, answers)
    # seqio wraps some values; those that are pictures or text have no place in the report.
    unwrapped = {name: getattr(value, "value", value) for name, value in values.items()}
    return {
        name: float(v) for name, v in unwrapped.items() if isinstance(v, int | float | np.number)
    }


def read_tfrecords(data: DataOptions, shard_id: int, num_shards: int) -> list[Examples]:
    if data.tfrecord_type != "tfrecord":
        raise InputError(f"the file type {data.tfrecord_type!r} cannot be read; use 'tfrecord'")
    patterns = [data.tfrecords] if isinstance(data.tfrecords, str) else list(data.tfrecords or ())
    check_reachable(*patterns)
    files = []
    for pattern in patterns:
        if not (matches := sorted(tf.io.gfile.glob(pattern))):
            raise InputError(f"no file matches {pattern}")
        files += matches
    examples = itertools.chain.from_iterable(
        _read_tfrecord(file, data.inputs_key, data.targets_key) for file in files
    )
    shard = Spool(itertools.islice(examples, shard_id, data.limit, num_shards))
    # T5X's name for such a task, so that the output files have the same names.
    identity = ":".join([*patterns, data.inputs_key, data.targets_key or ""]).encode()
    name = f"infer_{hashlib.md5(identity, usedforsecurity=False).hexdigest()[:10]}"
    return [Examples(name, shard, bleu)]


def _read_tfrecord(file: str, inputs_key: str, targets_key: str | None) -> Iterator[Example]:
    def text(features: Any, key: str, place: str) -> str:
        if key not in features or len(features[key].bytes_list.value) != 1:
            raise InputError(f"{place} has no text feature {key!r}; it has {', '.join(features)}")
        try:
            return str(features[key].bytes_list.value[0].decode())
        except UnicodeDecodeError:
            raise InputError(f"{place}: {key} is not UTF-8") from None

    index = 0
    try:
        for record in tf.data.TFRecordDataset(file).as_numpy_iterator():
            features = tf.train.Example.FromString(record).features.feature
            place = f"{file}, record {index}"
            target = text(features, targets_key, place) if targets_key else None
            yield Example.of_text(text(features, inputs_key, place), target, place)
            index += 1
    except tf.errors.DataLossError as error:
        raise InputError(f"{file} is damaged after {index} records") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()
