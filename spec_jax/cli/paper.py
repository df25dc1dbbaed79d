"""usage: spec-jax paper --output_dir=DIR [--rows=ende_small_t0,...] [--limit=100] [--dry_run]

Runs the rows of Table 2 in Leviathan et al. from configs/paper, against plain decoding and, where
it is installed, T5X. It first checks data, checkpoints and memory, and says what it will fetch.
Flags apply to every row. In --target and --draft, {task} stands for a row's ende or cnndm, and
{size} for its small, base or large. Run again, it carries on where it stopped.
"""

import logging
from pathlib import Path
from typing import Any

from absl import flags

from spec_jax.cli import common_flags, gin_flags
from spec_jax.cli.common_flags import given
from spec_jax.errors import InputError

log = logging.getLogger(__name__)

DATA = ("input", "field", "cut_to", "tfds_data_dir")
LOADING = ("tokenizer", "dtype", "draft_dtype", "mesh", "architecture", "draft_architecture")
INPUTS = {
    "ende_input": (flags.DEFINE_string, "A prompt file for the ende rows, in place of WMT14."),
    "cnndm_input": (flags.DEFINE_string, "The same for the cnndm rows and CNN/DailyMail."),
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, "target", "draft", *LOADING, *DATA, "repeats")
    common_flags.define_each(values, INPUTS)
    gin_flags.define(values)
    flags.DEFINE_list("rows", [], "Names in configs/paper. [all 12]", flag_values=values)
    flags.DEFINE_integer("limit", 100, "Examples of each task.", flag_values=values)
    flags.DEFINE_string("output_dir", None, "For the reports and table.md.", flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Stop after the checks.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    if not values.output_dir:
        raise InputError("--output_dir is required")
    if "://" in values.output_dir:
        raise InputError(f"--output_dir must be a folder on this machine, not {values.output_dir}")
    from spec_jax.bench.paper import TABLE, Paper
    from spec_jax.bench.paper_rows import Row

    rows = [Row(name, _bind_row(name, values)) for name in _choose_rows(values)]
    folder = Path(values.output_dir).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder as --output_dir")
    paper = Paper(rows, folder)
    for line in paper.check():
        if values.dry_run:
            print(line, flush=True)
        else:
            log.info("%s", line)
    if not values.dry_run:
        print(paper.run())
        log.info("Saved as %s", folder / TABLE)


def _choose_rows(values: flags.FlagValues) -> list[str]:
    from spec_jax.bench.paper_rows import PUBLISHED, TASKS

    names = list(dict.fromkeys(values.rows or PUBLISHED))
    for name in names:
        if name not in PUBLISHED:
            raise InputError(f"unknown row {name!r}; the rows are {', '.join(PUBLISHED)}")
    tasks, sizes, _ = map(set, zip(*(name.split("_") for name in names), strict=True))
    if values.input and given(values, *INPUTS):
        raise InputError("--input is for every row; drop it beside --ende_input or --cnndm_input")
    for task in TASKS.keys() - tasks:
        if given(values, f"{task}_input"):
            raise InputError(f"none of --rows would read --{task}_input; add one, or drop the flag")
    if values.draft and "{size}" not in values.draft and len(sizes) > 1:
        raise InputError(
            "the rows have drafts of several sizes, and --draft names one; put {size} in it, "
            "as in google-t5/t5-{size}, or choose one size's --rows"
        )
    return names


def _bind_row(name: str, values: flags.FlagValues) -> dict[str, dict[str, Any]]:
    from spec_jax.checkpoints.formats import is_t5x
    from spec_jax.cli.gin_files import read_gin

    config, (task, size, _) = f"configs/paper/{name}.gin", name.split("_")
    wanted, files = ("load", "generate", "data", "bench"), [config, *values.gin_file]
    bound = read_gin(wanted, files, values.gin_bindings, values.gin_search_paths)
    bound["data"] |= given(values, *DATA, "limit")
    if (file := values[f"{task}_input"].value) is not None:
        if not file:
            raise InputError(f"--{task}_input is empty; give a prompt file, or drop the flag")
        bound["data"]["input"] = file
    bound["bench"] |= given(values, "repeats")

    load = bound["load"]
    for role, model in given(values, "target", "draft").items():
        load[role] = model.replace("{task}", task).replace("{size}", size)
    if values.target:
        # What the config says of its own target does not hold for this one. A T5X checkpoint
        # brings no tokenizer, so it keeps T5's.
        stock = read_gin(["load"], [config])["load"]
        for key in ("architecture",) if is_t5x(load["target"]) else ("architecture", "tokenizer"):
            if load.get(key) == stock.get(key):
                load[key] = None
    load |= given(values, *LOADING)
    return bound
