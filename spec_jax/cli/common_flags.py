"""Flags that several commands share. Each has the name of its Python argument."""

import json
from typing import Any

from absl import flags

from spec_jax.data.prompt_files import FORMAT_FIELDS
from spec_jax.data.prompt_records import FileFormat
from spec_jax.declarations import descriptions
from spec_jax.errors import InputError
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import Options


def flags_of(options: type) -> dict[str, tuple[Any, str]]:
    """For the fields of a dataclass that the shell can give."""
    found = {}
    for name, (kind, description) in descriptions(options).items():
        default = getattr(options, name, None)
        shown = "" if default in (None, "", ()) or kind == "bool" else f" [{default}]"
        if kind is not None:
            definer = flags.DEFINE_string if kind == "json" else getattr(flags, f"DEFINE_{kind}")
            found[name] = definer, description + shown
    return found


LOADING = tuple(flags_of(LoadOptions))
DECODING = tuple(flags_of(Options))
DATA = ("input", *FORMAT_FIELDS, "limit", "cut_to", "tfds_data_dir")
TRUTH = {"true": True, "false": False}  # For flags that also take a word.

_DEFINITIONS: dict[str, tuple[Any, str]] = {
    **flags_of(LoadOptions),
    **flags_of(Options),
    **flags_of(FileFormat),
    "batch_size": (flags.DEFINE_integer, "The most prompts to decode at once."),
    "input": (flags.DEFINE_string, "Prompts, in a .txt, .jsonl, .json, .csv or .tsv file."),
    "limit": (flags.DEFINE_integer, "Use only this many prompts, from the start."),
    "cut_to": (flags.DEFINE_integer, "Cut longer prompts to this many tokens."),
    "tfds_data_dir": (flags.DEFINE_string, "Where TensorFlow Datasets keeps its data."),
    "shard_id": (flags.DEFINE_integer, "Which of spec_jax.infer.num_shards this run is."),
    "repeats": (flags.DEFINE_integer, "Passes over the prompts. [3]"),
    "xla_baseline": (flags.DEFINE_bool, "--noxla_baseline skips plain XLA on a CPU."),
    "overwrite": (flags.DEFINE_bool, "Replace output that exists."),
}


def define(values: flags.FlagValues, *names: str) -> None:
    define_each(values, {name: _DEFINITIONS[name] for name in names})


def define_each(values: flags.FlagValues, definitions: dict[str, tuple[Any, str]]) -> None:
    """With no defaults, so that those of the Python functions are the only ones."""
    for name, (definer, description) in definitions.items():
        definer(name, None, description, flag_values=values)


def given(values: flags.FlagValues, *names: str, declared: type = Options) -> dict[str, Any]:
    """The flags that were set, as keyword arguments. `declared` says which of them are JSON."""
    found: dict[str, Any] = {
        name: values[name].value for name in names if values[name].value is not None
    }
    if isinstance(found.get("gamma"), str):
        found["gamma"] = number_or_word(found["gamma"])
    for name in {"bitwise", "early_stopping"} & found.keys():
        found[name] = TRUTH.get(found[name].lower(), found[name])
    described = descriptions(LoadOptions) | descriptions(declared)
    for name in {name for name in described if described[name].flag == "json"} & found.keys():
        try:
            found[name] = json.loads(found[name])
        except ValueError as error:
            raise InputError(f"--{name} is not valid JSON ({error})") from None
    return found


def number_or_word(text: str) -> Any:
    return int(text) if text.removeprefix("-").isdecimal() else text


def refuse_words(words: list[str]) -> None:
    if words:
        raise InputError(f"unexpected argument {words[0]!r}; this command takes only flags")
