"""T5X's gin flags."""

from typing import TYPE_CHECKING

from absl import flags

from spec_jax.errors import InputError

if TYPE_CHECKING:
    from spec_jax.cli.gin_files import Bound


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


def read(values: flags.FlagValues, *wanted: str) -> "Bound":
    """What is bound to each `spec_jax.<name>` that is wanted. The others' macros may stay unset."""
    from spec_jax.cli.gin_files import read_gin

    return read_gin(wanted, values.gin_file, values.gin_bindings, values.gin_search_paths)
