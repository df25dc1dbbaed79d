"""usage: spec-jax paper --output_dir=DIR [--rows=ende_small_t0,...] [--limit=100]

Runs the rows of Table 2 in Leviathan et al. from configs/paper, against plain decoding and, where
it is installed, T5X. Gin flags apply to every row. Run again, it carries on where it stopped.
"""

from pathlib import Path

from absl import flags

from spec_jax.cli import common_flags, gin_flags
from spec_jax.cli.common_flags import given
from spec_jax.errors import InputError

DATA = ("input", "field", "cut_to", "tfds_data_dir")


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *DATA, "repeats")
    gin_flags.define(values)
    flags.DEFINE_list("rows", [], "Names in configs/paper. [all 12]", flag_values=values)
    flags.DEFINE_integer("limit", 100, "Examples of each task.", flag_values=values)
    flags.DEFINE_string("output_dir", None, "A folder for each row's report.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    if not values.output_dir:
        raise InputError("--output_dir is required")
    from spec_jax.bench.paper import PUBLISHED, run_rows
    from spec_jax.cli.gin_files import read_gin

    rows = {}
    for name in values.rows or PUBLISHED:
        if name not in PUBLISHED:
            raise InputError(f"unknown row {name!r}; the rows are {', '.join(PUBLISHED)}")
        files = [f"configs/paper/{name}.gin", *values.gin_file]
        wanted = ("load", "generate", "data", "bench")
        rows[name] = bound = read_gin(wanted, files, values.gin_bindings, values.gin_search_paths)
        bound["data"] |= given(values, *DATA, "limit")
        bound["bench"] |= given(values, "repeats")
    folder = Path(values.output_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    print(run_rows(rows, folder))
