"""Every name, argument, flag and gin binding that a release documented is still there."""

import json
from pathlib import Path

import pytest

import spec_jax
from spec_jax.cli.path import SHIPPED
from tests.releases import surface

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))
}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def each_of(part):
    """Runs a test for each entry in that part of each release, with its name and what it was."""
    cases = [
        pytest.param(name, then, id=f"{commit}-{name}")
        for commit, release in RELEASES.items()
        for name, then in release[part].items()
    ]
    return pytest.mark.parametrize("name, then", cases)


def check_parameters(then, now):
    assert then.items() <= now.items()
    added = [now[name] for name in now.keys() - then.keys() if not now[name].startswith("VAR_")]
    assert not [each for each in added if each.endswith("required")]
    positional = [name for name in then if then[name].startswith("POSITIONAL")]
    assert list(now)[: len(positional)] == positional


@each_of("names")
def test_names_and_signatures(name, then):
    assert surface.resolve(name)
    for member, parameters in then.items():
        check_parameters(parameters, surface.describe(name, member))


@each_release
def test_exports(release):
    assert [name for name in release["exports"] if not hasattr(spec_jax, name)] == []


@each_of("flags")
def test_flags(name, then):
    assert then.items() <= surface.command_flags(name).items()


@each_of("bindings")
def test_gin_bindings(name, then):
    def defaults(parameters):  # Gin passes everything by name.
        return {key: "KEYWORD " + value.partition(" ")[2] for key, value in parameters.items()}

    check_parameters(defaults(then), defaults(surface.bindings(name)))


@each_release
def test_gin_files(release):
    assert [name for name in release["gin files"] if not (SHIPPED / name).is_file()] == []
