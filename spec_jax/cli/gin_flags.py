"""T5X's gin flags, and the names that a gin file can bind."""

from typing import Any

from absl import flags

from spec_jax.errors import InputError


def define(values: flags.FlagValues) -> None:
    for name, description in [
        ("gin_file", "A gin file. Later ones override earlier ones."),
        ("gin_bindings", "A binding, such as --gin.NAME=VALUE also gives."),
    ]:
        flags.DEFINE_multi_string(name, [], description, flag_values=values)
    flags.DEFINE_list("gin_search_paths", [], "Folders of gin files.", flag_values=values)


def rewrite(argument: str) -> str:
    """--gin.NAME=VALUE is short for a binding."""
    if not argument.startswith("--gin."):
        return argument
    if "=" not in argument:
        raise InputError(f"{argument} needs a value: {argument}=VALUE")
    return f"--gin_bindings={argument.removeprefix('--gin.')}"


def read(values: flags.FlagValues) -> dict[str, dict[str, Any]]:
    from spec_jax.bench.experiment import Experiment
    from spec_jax.cli.gin_files import read_gin
    from spec_jax.text.loading import load
    from spec_jax.text.options import Options
    from spec_jax.text.prompt_files import PromptFile

    configurables: dict[str, Any] = {
        "load": load,
        "generate": Options,
        "data": PromptFile,
        "bench": Experiment,
    }
    return read_gin(configurables, values.gin_file, values.gin_bindings, values.gin_search_paths)
