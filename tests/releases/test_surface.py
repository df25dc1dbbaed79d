"""Every name, argument, flag and gin binding that a release offered is still there."""

import importlib.util
import json
import pkgutil
from pathlib import Path

import pytest

import spec_jax
from spec_jax.cli.path import SHIPPED
from tests.releases import surface

RELEASE = json.loads(Path(__file__).with_name("3780c2b.json").read_text())
# Deliberate changes of a default, which no result depends on.
NEW_DEFAULTS = {("batch_size", "8"): "None"}


def check_parameters(then, now, in_order=True):
    for name, description in then.items():
        kind, _, default = str(description).partition(" ")
        assert name in now
        assert now[name] in (description, f"{kind} {NEW_DEFAULTS.get((name, default))}")
    assert not [name for name in now.keys() - then.keys() if now[name].endswith("required")]
    if in_order:
        positional = [name for name in then if str(then[name]).startswith("POSITIONAL")]
        assert list(now)[: len(positional)] == positional


@pytest.mark.parametrize("name", RELEASE["names"])
def test_names_and_signatures(name):
    now = surface.describe(pkgutil.resolve_name(name))
    for member, then in RELEASE["names"][name].items():
        check_parameters(then, now[member])


def test_import_paths():
    assert [name for name in RELEASE["modules"] if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_flags(command):
    assert RELEASE["flags"][command].items() <= surface.command_flags(command).items()


@pytest.mark.parametrize("name", RELEASE["bindings"])
def test_gin_bindings(name):
    def defaults(parameters):  # Gin passes everything by name.
        return {key: "KEYWORD " + value.partition(" ")[2] for key, value in parameters.items()}

    check_parameters(defaults(RELEASE["bindings"][name]), defaults(surface.bindings(name)))


def test_gin_files():
    assert [name for name in RELEASE["gin files"] if not (SHIPPED / name).is_file()] == []


def test_a_moved_module_is_the_new_one():
    from spec_jax.text.loading import load

    from spec_jax.t5x import journal

    assert (load, journal.__name__) == (spec_jax.load, "spec_jax.jobs.journal")
