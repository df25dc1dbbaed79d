"""Every name, argument, flag and gin binding that the last release documented is still there."""

import json
from pathlib import Path

import pytest

import spec_jax
from spec_jax.cli.path import SHIPPED
from tests.releases import surface

RELEASE = json.loads(Path(__file__).with_name("9410c9c.json").read_text())


def check_parameters(then, now):
    assert then.items() <= now.items()
    added = [now[name] for name in now.keys() - then.keys() if not now[name].startswith("VAR_")]
    assert not [each for each in added if each.endswith("required")]
    positional = [name for name in then if then[name].startswith("POSITIONAL")]
    assert list(now)[: len(positional)] == positional


@pytest.mark.parametrize("name", RELEASE["names"])
def test_names_and_signatures(name):
    for member, then in RELEASE["names"][name].items():
        check_parameters(then, surface.describe(name, member))


def test_exports():
    assert [name for name in RELEASE["exports"] if not hasattr(spec_jax, name)] == []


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
