"""Describes what a release offers. To pin one: python -m tests.releases.surface > NAME.json"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil

import gin
from absl import flags

from spec_jax.cli.main import COMMANDS
from spec_jax.cli.path import SHIPPED

NAMES = {
    "": "load Decoder Result Stats decode draft_scan verify_step InputError DecodingError",
    ".core.loop": "Parts start advance Output Status State",
    ".core.protocols": "Prefill Scores Settings Tokens Block Model Drafter Round Proposal Outcome "
    "Verdict Verifier",
    ".core.sampling": "Sampler Noise",
    ".core.verifiers": "TokenVerifier",
    ".core.drafting": "Guess Guesser",
    ".drafters.chain": "Chain",
    ".drafters.model": "ModelGuesser",
    ".models.linen": "LinenModel",
    ".models.t5_config": "T5Config",
    ".models.causal_config": "CausalConfig",
    ".models.head_config": "HeadConfig",
    ".notebook": "pick_models coloured histogram",
    ".bench.experiment": "Experiment run_experiment",
    ".bench.report": "format_report plot_report",
}
UNDOCUMENTED = ("settle", "run", "stream_ids", "with_seed")  # Methods that only the package calls.
CONFIGURABLES = ("load", "generate", "data", "infer", "train", "bench")


def parameters(function):
    """The kind and the default of each, in order. A default that is an object is only noted."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, str | float | int | tuple | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return {each.name: f"{each.kind.name} {default(each.default)}" for each in found}


def describe(thing):
    """The parameters of a function, or of a class and each of its public members."""
    if not inspect.isclass(thing):
        return {"()": parameters(thing)}
    if issubclass(thing, enum.Enum):
        return {member.name: {"value": member.value} for member in thing}
    members = {
        name: parameters(getattr(thing, name)) if callable(getattr(thing, name)) else {}
        for name in list(vars(thing))
        if not name.startswith("_")
        and name not in [*getattr(thing, "__annotations__", ()), *UNDOCUMENTED]
    }
    if issubclass(thing, tuple):  # Callers unpack it, so it can gain no field.
        members["fields"] = {"all": " ".join(thing._fields)}
    if issubclass(thing, tuple) or dataclasses.is_dataclass(thing):
        members["()"] = parameters(thing)
    return members


def command_flags(command):
    values = flags.FlagValues()
    importlib.import_module(f"spec_jax.cli.{command}").define_flags(values)
    return {name: f"{values[name].flag_type()} {values[name].default!r}" for name in sorted(values)}


def bindings(name):
    importlib.import_module("spec_jax.cli.gin_files")
    wrapper = gin.get_configurable(f"spec_jax.{name}")
    return parameters(wrapper.__base__ if inspect.isclass(wrapper) else wrapper)


def surface():
    package = importlib.import_module("spec_jax")
    return {
        "names": {
            f"spec_jax{module}:{name}": describe(pkgutil.resolve_name(f"spec_jax{module}:{name}"))
            for module, names in NAMES.items()
            for name in names.split()
        },
        "modules": [each.name for each in pkgutil.walk_packages(package.__path__, "spec_jax.")],
        "flags": {command: command_flags(command) for command in COMMANDS},
        "bindings": {name: bindings(name) for name in CONFIGURABLES},
        "gin files": sorted(
            str(path.relative_to(SHIPPED))
            for folder in ("gin", "configs")
            for path in (SHIPPED / folder).rglob("*.gin")
        ),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
