"""Flags that several commands share. Each has the name of its Python argument."""

import json
from typing import Any

from absl import flags

from spec_jax.errors import InputError

LOADING = (
    "target",
    "draft",
    "tokenizer",
    "dtype",
    "draft_dtype",
    "gamma",
    "tree",
    "verifier",
    "lenience",
    "mesh",
    "kernel",
    "architecture",
    "draft_architecture",
)
DECODING = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "chat",
    "min_new_tokens",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "stop",
    "prefix",
)
DATA = ("input", "field", "limit", "cut_to", "tfds_data_dir")

_DEFINITIONS: dict[str, tuple[Any, str]] = {
    "target": (flags.DEFINE_string, "The model whose output you want: a hub name or a folder."),
    "draft": (flags.DEFINE_string, "A small model, a trained folder, lookup, layers:N, and more."),
    "tokenizer": (flags.DEFINE_string, "A hub name, folder or file. [the target's]"),
    "dtype": (flags.DEFINE_string, "The target's weights: float32, bfloat16 or int8. [auto]"),
    "draft_dtype": (flags.DEFINE_string, "The draft's weights, likewise. [auto]"),
    "gamma": (flags.DEFINE_string, "Tokens drafted in a round. [auto]"),
    "verifier": (flags.DEFINE_string, "The rule for sampling: token, block or coupled. [auto]"),
    "tree": (flags.DEFINE_integer, "Draft a tree of this many tokens, in place of a chain."),
    "lenience": (flags.DEFINE_float, "LOSSY: below 1, the output is no longer the target's own."),
    "mesh": (flags.DEFINE_string, "Devices to use, as in model=4 or data=2,model=2."),
    "architecture": (flags.DEFINE_string, "JSON: what the target's tensors cannot tell."),
    "draft_architecture": (flags.DEFINE_string, "The same for the draft."),
    "kernel": (flags.DEFINE_bool, "--nokernel keeps a CPU to plain XLA."),
    "max_new_tokens": (flags.DEFINE_integer, "The most tokens in an answer. [256]"),
    "temperature": (flags.DEFINE_float, "0 is greedy. [0]"),
    "top_k": (flags.DEFINE_integer, "Sample among this many likeliest tokens."),
    "top_p": (flags.DEFINE_float, "Sample among the likeliest tokens with this much probability."),
    "seed": (flags.DEFINE_integer, "Makes sampling repeatable."),
    "chat": (flags.DEFINE_bool, "Put each prompt through the model's chat template."),
    "min_new_tokens": (flags.DEFINE_integer, "No end token before this many others."),
    "repetition_penalty": (flags.DEFINE_float, "Above 1, tokens already used are less likely."),
    "no_repeat_ngram_size": (flags.DEFINE_integer, "No run of this many tokens occurs twice."),
    "stop": (flags.DEFINE_multi_string, "End the answer before this text. May be repeated."),
    "prefix": (flags.DEFINE_string, "What the answer must begin with."),
    "batch_size": (flags.DEFINE_integer, "Prompts decoded together."),
    "input": (flags.DEFINE_string, "Prompts, in a .txt, .jsonl, .json, .csv or .tsv file."),
    "field": (flags.DEFINE_string, "The prompt's key or column. [prompt, inputs or text]"),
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


def given(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    """The flags that were set, as keyword arguments."""
    found: dict[str, Any] = {
        name: values[name].value for name in names if values[name].value is not None
    }
    if isinstance(found.get("gamma"), str):
        found["gamma"] = parse_gamma(found["gamma"])
    for name in {"architecture", "draft_architecture", "layers"} & found.keys():
        try:
            found[name] = json.loads(found[name])
        except ValueError as error:
            raise InputError(f"--{name} is not valid JSON ({error})") from None
    return found


def parse_gamma(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def refuse_words(words: list[str]) -> None:
    if words:
        raise InputError(f"unexpected argument {words[0]!r}; this command takes only flags")
