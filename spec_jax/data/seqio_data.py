"""Examples from seqio tasks and TFRecord files. Importing this imports TensorFlow."""

import contextlib
import functools
import hashlib
import importlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
import tensorflow_datasets as tfds

from spec_jax.checkpoints.store import check_reachable, is_remote
from spec_jax.data.examples import Download, Example, Examples, bleu
from spec_jax.data.options import DataOptions
from spec_jax.data.user_modules import importing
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
        with importing(data.module):
            importlib.import_module(data.module)
    names = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if not isinstance(data.task, seqio.Task | seqio.Mixture) and data.task not in names:
        raise InputError(
            f"no task or mixture is called {data.task!r}; "
            "set MIXTURE_OR_TASK_MODULE to the module that registers it"
        )
    tasks = list(seqio.get_subtasks(seqio.maybe_get_mixture_or_task(data.task)))
    for task in tasks:
        _check_task(task, data)
    return tasks


def _check_task(task: Any, data: DataOptions) -> None:
    if data.split not in task.splits:
        raise InputError(f"{task.name} has no split {data.split!r}, only {', '.join(task.splits)}")
    if missing := {"inputs", "targets"} - task.output_features.keys():
        raise InputError(f"{task.name} has no feature {min(missing)!r}, which T5 needs")
    if data.use_cached and not task.cache_dir:
        raise InputError(f"seqio has no cache of {task.name}; bind use_cached = False")
    vocabulary = task.output_features["targets"].vocabulary
    check_reachable(_file_of(vocabulary))
    # Only the task's vocabulary is used, so a model's is not fetched just to be compared.
    for own in (each for each in data.vocabularies if not is_remote(_file_of(each))):
        with _reading(f"the vocabulary of the model or of {task.name}"):
            if own != vocabulary:
                raise InputError(
                    f"the model's vocabulary is {own}, and that of {task.name} is {vocabulary}; "
                    "bind VOCABULARY to the task's"
                )
    with _reading(f"the vocabulary of {task.name}"):
        is_shared = task.output_features["inputs"].vocabulary == vocabulary
    if not is_shared:
        raise InputError(
            f"{task.name} has two vocabularies; T5 shares one between inputs and targets"
        )


def _file_of(vocabulary: Any) -> str | None:
    return getattr(vocabulary, "sentencepiece_model_file", None)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """TensorFlow has errors of its own for a file that is missing, damaged or of another form."""
    try:
        yield
    except tf.errors.OpError as error:
        # The cause lies between the names of TensorFlow's own nodes and iterators.
        cause = re.sub(r"\{\{.*?\}\}|Error in .*Iterator::\S+|\[\[(?s:.*)", "", error.message)
        raise InputError(f"cannot read {what}: {' '.join(cause.split())}") from error


def _read_task(task: Any, data: DataOptions, shard: Any) -> Examples:
    # Asked for a shard, seqio would list a data set's files before it had fetched them.
    if isinstance(task.source, seqio.TfdsDataSource):
        name, folder = task.source.tfds_dataset.get_split_params(data.split)
        # TFDS prints its progress, and standard output is for results.
        with _explaining_tfds_faults(name or folder), contextlib.redirect_stdout(sys.stderr):
            task.source.get_dataset(data.split, shuffle=False)
    with _reading(task.name):
        dataset = task.get_dataset(
            data.feature_lengths and dict(data.feature_lengths),
            data.split,
            use_cached=data.use_cached,
            shuffle=False,
            seed=data.seed,
            shard_info=shard,
            trim_output_features=data.trim,
        )
        rows = Spool(itertools.islice(dataset.as_numpy_iterator(), data.limit))
    examples = Spool(
        Example(
            prompt=row["inputs"].tolist(),
            target=row["targets"].tolist() if "targets" in row else None,
            shown={key: _plain(row[key]) for key in row if _is_shown(key, data.shown_features)},
            place=f"{task.name}, example {index}",
        )
        for index, row in enumerate(rows)
    )
    metrics = functools.partial(_task_metrics, task, rows) if task.predict_metric_fns else bleu
    tokenizer = SeqioTokenizer(task.output_features["targets"].vocabulary)
    return Examples(task.name, examples, metrics, tokenizer)


def _is_shown(feature: str, chosen: Sequence[str] | None) -> bool:
    if chosen is None:
        return feature.endswith("_pretokenized")
    return chosen == "all" or feature in chosen or feature.removesuffix("_pretokenized") in chosen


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
    patterns = [data.tfrecords] if isinstance(data.tfrecords, str) else list(data.tfrecords or ())
    examples = itertools.chain.from_iterable(
        _read_tfrecord(file, data.inputs_key, data.targets_key)
        for file in _find_tfrecords(patterns, data.tfrecord_type)
    )
    shard = Spool(itertools.islice(examples, shard_id, data.limit, num_shards))
    return [Examples(_name_of_files(patterns, data.inputs_key, data.targets_key), shard, bleu)]


def task_of_files(
    paths: Sequence[str],
    file_type: str,
    inputs_key: str,
    targets_key: str | None,
    features: Mapping[str, Any],
    task_id: str | None,
) -> Any:
    """Returns the seqio task that a T5X command makes of TFRecord files.

    Unlike `read_tfrecords`, seqio interleaves several files, and may give a shard whole files.
    The arguments are those of T5X's `create_task_from_tfexample_file`.
    """
    patterns = [paths] if isinstance(paths, str) else list(paths)
    _find_tfrecords(patterns, file_type)
    keys = {"inputs": inputs_key, "targets": targets_key}
    texts = {key: tf.io.FixedLenFeature([], tf.string) for key in keys.values() if key}
    rename = functools.partial(seqio.preprocessors.rekey, key_map=keys)
    # T5X hashes a lone path as the list of its characters.
    name = f"infer_{task_id}" if task_id else _name_of_files(paths, inputs_key, targets_key)
    source = seqio.TFExampleDataSource({"infer": paths}, texts)
    return seqio.Task(name, source, features, [rename, seqio.preprocessors.tokenize_and_append_eos])


def _find_tfrecords(patterns: Sequence[str], file_type: str) -> list[str]:
    if file_type != "tfrecord":
        raise InputError(f"the file type {file_type!r} cannot be read; use 'tfrecord'")
    check_reachable(*patterns)
    files = []
    for pattern in patterns:
        if not (matches := sorted(tf.io.gfile.glob(pattern))):
            raise InputError(f"no file matches {pattern}")
        files += matches
    return files


def _name_of_files(patterns: Iterable[str], inputs_key: str, targets_key: str | None) -> str:
    """T5X's name for their task, so that the output files have the same names."""
    identity = ":".join([*patterns, inputs_key, targets_key or ""]).encode()
    return f"infer_{hashlib.md5(identity, usedforsecurity=False).hexdigest()[:10]}"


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
