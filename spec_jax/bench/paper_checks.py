"""What can be checked of the paper's rows before gigabytes are fetched or a model is loaded."""

import collections
import dataclasses
import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub.constants import HF_HUB_CACHE

from spec_jax.bench.pairs import fitting_pair
from spec_jax.bench.paper_rows import TASKS, Row
from spec_jax.checkpoints.formats import is_t5x, locate
from spec_jax.checkpoints.huggingface import HuggingFaceModel
from spec_jax.checkpoints.repository import Repository
from spec_jax.checkpoints.store import is_remote
from spec_jax.checkpoints.trained import TrainedDraft, is_trained
from spec_jax.checkpoints.weight_files import bytes_to_download
from spec_jax.data.examples import Download, Example, Examples
from spec_jax.errors import InputError
from spec_jax.hardware.choice import MATRICES, SPLITS, Placement, choose_placement, on_cpu
from spec_jax.hardware.memory import available_bytes, describe_room, device_bytes
from spec_jax.hardware.mesh import check_split, make_mesh
from spec_jax.loading.drafts import own_tokenizer, weights_name
from spec_jax.loading.siblings import smaller_sibling
from spec_jax.models.config import Config
from spec_jax.models.head_config import HeadConfig
from spec_jax.text.tokenizer import Tokenizer, first_difference
from spec_jax.text.tokenizer_files import find_tokenizer

log = logging.getLogger(__name__)


class Weights(NamedTuple):
    config: Config | HeadConfig
    download: int  # Bytes that the hub has yet to send.


def check_tasks(rows: Sequence[Row]) -> None:
    """Refuses `rows` in which one task would be measured on the other's data."""
    readers: dict[str, str] = {}
    for row in rows:
        if readers.setdefault(row.source, row.task) != row.task:
            raise InputError(
                f"{row.source} would be the data of both tasks; give --ende_input and "
                "--cnndm_input, or choose one task's --rows"
            )
        data, others = row.data, [TASKS[task].seqio_name for task in TASKS if task != row.task]
        if not (data.input or data.tfrecords) and data.task in others:
            raise InputError(
                f"{data.task} is not the task of {row.name}; unbind it, or change --rows"
            )


def check_prompts(task: str, examples: Sequence[Example]) -> None:
    """Refuses texts that ask for the other task, and warns of those that do not ask for this one.

    Args:
        task: ende or cnndm.
        examples: Its examples.
    """
    prefix, unmarked = TASKS[task].prefix, []
    for example in examples:
        if not isinstance(example.prompt, str) or example.prompt.lstrip().startswith(prefix):
            continue
        for other, (_, theirs) in TASKS.items():
            if other != task and example.prompt.lstrip().lower().startswith(theirs.split()[0]):
                raise InputError(
                    f"{example.place} begins with {theirs.split()[0]!r}, but the row's task is "
                    f"{task}; give prompts that begin with {prefix!r}, or change --rows"
                )
        unmarked.append(example.place)
    if unmarked:
        log.warning(
            "%d of %d %s prompts do not begin with %r, and are used as they are (%s)",
            len(unmarked), len(examples), task, prefix, unmarked[0],
        )  # fmt: skip


def check_vocabulary(sets: Sequence[Examples], tokenizer: Tokenizer) -> None:
    """Refuses a seqio task whose ids the target would misread.

    Args:
        sets: A row's examples.
        tokenizer: Its target's.
    """
    for each in sets:
        pieces = each.tokenizer.vocabulary() if each.tokenizer else {}
        if difference := first_difference(pieces, tokenizer):
            raise InputError(
                f"the task {each.name} does not share the target's vocabulary ({difference}); "
                "give this target its prompts as text, with --ende_input or --cnndm_input"
            )


def with_named_draft(row: Row) -> Row:
    """A row for the small draft, with the target's smallest sibling in place of `draft="auto"`.

    `load` would fall back to lookup, which is not the draft that the row is named for.
    """
    load = row.bindings["load"]
    if load.get("draft") != "auto" or row.size != "small":
        return row
    target = locate(load["target"], load.get("revision"), load.get("subfolder"))
    source = load.get("tokenizer")
    tokenizer = find_tokenizer(source, target.model_type) if source else own_tokenizer(target)
    if (sibling := tokenizer and smaller_sibling(target, tokenizer)) is None:
        raise InputError(f"no smaller sibling of {load['target']} is known; name the --draft")
    return dataclasses.replace(row, bindings=row.bindings | {"load": load | {"draft": sibling}})


def find_weights(rows: Sequence[Row]) -> dict[str, Weights]:
    """Every model of `rows` by its name, from small files alone."""
    loadings = [options for row in rows for options in row.loadings]
    if any(each.has_auto_draft for each in loadings):
        raise InputError("auto is only for the rows of the small draft; name the --draft")
    names = [name for each in loadings for name in (str(each.target), weights_name(each.draft))]
    return {name: _find_weights(name) for name in dict.fromkeys(names) if name is not None}


def _find_weights(name: str) -> Weights:
    if is_trained(name):
        return Weights(TrainedDraft(name).config, 0)
    if not is_t5x(name):
        model = HuggingFaceModel(Repository(name))
        if size := bytes_to_download(model.base):
            return Weights(model.config, size)
    return Weights(locate(name)().config, 0)


def describe_weights(name: str, weights: Weights) -> str:
    """One line on the size of the model `name`, and on where its `weights` will come from."""
    count = sum(map(math.prod, weights.config.parameter_shapes().values()))
    if is_remote(name):
        origin = f"up to {format_bytes(4 * count)} to read from the bucket at each load"
    elif weights.download:
        origin = f"{format_bytes(weights.download)} to fetch into {HF_HUB_CACHE}"
    else:
        origin = "on this machine"
    return f"model   {name}: {count / 1e6:,.0f} M parameters, {origin}"


def describe_download(download: Download) -> str:
    """One line on a data set's `download`."""
    size = f"about {format_bytes(download.size)}" if download.size else "an unknown size"
    return f"data    {download.name}: {size} to fetch and prepare in {download.folder}"


def check_disk(data: Sequence[Download], weights: Mapping[str, Weights]) -> None:
    """Refuses downloads that cannot fit. Unpacking a data set takes more room still.

    Args:
        data: The data sets to fetch.
        weights: From `find_weights`.
    """
    models = [Download(name, each.download, HF_HUB_CACHE) for name, each in weights.items()]
    needed: collections.Counter[int] = collections.Counter()  # For each disk.
    for name, size, folder in [*data, *models]:
        if not size or "://" in folder:
            continue
        path = Path(folder).expanduser().absolute()
        existing = next(each for each in (path, *path.parents) if each.exists())
        needed[disk := existing.stat().st_dev] += size
        if needed[disk] > (free := shutil.disk_usage(existing).free):
            raise InputError(
                f"with {name}, the downloads need {format_bytes(needed[disk])}, and {folder} has "
                f"{format_bytes(free)} free; free some, or move it with --tfds_data_dir or HF_HOME"
            )


def check_memory(rows: Sequence[Row], weights: Mapping[str, Weights]) -> str:
    """Refuses a row whose weights alone cannot fit, and returns a line on the largest.

    Args:
        rows: The rows to measure.
        weights: From `find_weights`.
    """
    needs = {row.name: _weight_bytes(row, weights) for row in rows}
    name = max(needs, key=needs.__getitem__)
    room = available_bytes() if on_cpu() else device_bytes()
    finding = f"the weights of {name} take at least {format_bytes(needs[name])}" + (
        f", and {format_bytes(room)} are available"
        if on_cpu()
        else f" on each device, and {describe_room(room)}"
    )
    if needs[name] > room:
        remedy = "bind spec_jax.bench.xla_baseline=False" if on_cpu() else "split it with --mesh"
        target, draft = fitting_pair()
        raise InputError(
            f"{finding}; give a smaller pair, such as --target={target} --draft={draft}, "
            f"or {remedy}"
        )
    return f"memory  {finding}"


def _weight_bytes(row: Row, weights: Mapping[str, Weights]) -> int:
    options = row.loadings[0]
    mesh, target = make_mesh(options.mesh), weights[str(options.target)].config
    ways = 1 if mesh is None else mesh.shape["model"]
    if not isinstance(target, HeadConfig):  # `load` refuses a head as the target.
        check_split(ways, str(options.target), target.split_sizes)

    placement = choose_placement(options.dtype, kernel=options.kernel, mesh=mesh)
    total = _placed_bytes(target, placement, ways)
    if placement.backend.traits.packs_weights and row.experiment.xla_baseline:
        total += _placed_bytes(target, choose_placement(options.dtype, kernel=False), ways)
    placement = choose_placement(options.draft_dtype, kernel=options.kernel, draft=True, mesh=mesh)
    for name in {weights_name(each.draft) for each in row.loadings}:
        total += _placed_bytes(weights[name].config, placement, 1) if name else 0
    # CPU devices all draw on the one memory.
    return total * mesh.size if mesh is not None and on_cpu() else total


def _placed_bytes(config: Config | HeadConfig, placement: Placement, ways: int) -> int:
    """Of the matrices on one device. Where their values decide the storage, the least it can be."""
    count = 0
    for name, shape in config.parameter_shapes().items():
        *_, owner, leaf = ["", *name.split("/")]
        if leaf in MATRICES:
            count += math.prod(shape) // (ways if owner in SPLITS else 1)
    return count * np.dtype(placement.storage or "bfloat16").itemsize


def format_bytes(size: float) -> str:
    """A `size` in gigabytes, or in megabytes if it is small."""
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
