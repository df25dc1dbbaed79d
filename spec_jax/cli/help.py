"""A command's --help: its own flags first, and then those that it shares with other commands."""

import textwrap
from collections.abc import Callable
from typing import Any

from absl import flags

from spec_jax.cli import common_flags, gin_flags, process_flags
from spec_jax.data.prompt_files import FORMAT_FIELDS

WIDTH, HELP_COLUMN = 100, 26
# Each heading, and what defines its flags.
SHARED: dict[str, Callable[[flags.FlagValues], None]] = {
    "Models": lambda values: common_flags.define(values, *common_flags.LOADING),
    "Decoding": lambda values: common_flags.define(values, *common_flags.DECODING),
    "The format of --input": lambda values: common_flags.define(values, *FORMAT_FIELDS),
    "Gin": gin_flags.define,
    "Several processes": process_flags.define,
}


def format_flags(values: flags.FlagValues) -> str:
    """The flags of `values` under their headings, each in the order of its definition."""
    shared, headings = flags.FlagValues(), dict[str, str]()
    for heading, define in SHARED.items():
        define(shared)
        headings |= {name: heading for name in shared if name not in headings}
    groups: dict[str, list[str]] = {each: [] for each in ("Flags", *SHARED)}
    for flag in {values[name].name: values[name] for name in values}.values():
        # A command may give a shared name a meaning of its own, as `bench` makes a list of --draft.
        is_shared = flag.name in shared and shared[flag.name].help == flag.help
        groups[headings[flag.name] if is_shared else "Flags"].append(_describe(flag))
    return "\n\n".join("\n".join([f"{name}:", *lines]) for name, lines in groups.items() if lines)


def _describe(flag: "flags.Flag[Any]") -> str:
    default = "" if flag.default in (None, False, []) else f" [{flag.default_unparsed}]"
    description = flag.help.partition(";\n")[0] + default  # The rest is absl's own.
    name = f"  --{flag.name} ".ljust(HELP_COLUMN)
    return textwrap.fill(
        description, WIDTH, initial_indent=name, subsequent_indent=" " * HELP_COLUMN
    )
