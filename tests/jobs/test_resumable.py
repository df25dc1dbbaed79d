"""The run that every resumable job shares, with stand-ins for the models."""

import json
from types import SimpleNamespace

import pytest

from spec_jax import InputError
from spec_jax.durable import work_folder
from spec_jax.hardware.costs import Rates
from spec_jax.jobs.manifest import ChangedRunError, Manifest
from spec_jax.jobs.resumable import ResumableRun
from spec_jax.jobs.upgrades import AUTO_VERIFIER, OTHER_FIELDS_DIGEST


def new_run(target="a"):
    decoder = SimpleNamespace(engine=SimpleNamespace(rates=Rates(1, 1, 1, 1)))
    return ResumableRun(
        SimpleNamespace(load=lambda: decoder, fingerprints=lambda _: {"target": target}, commits={})
    )


def test_a_new_job_is_stopped_and_carried_on_only_as_it_began(tmp_path):
    def job(indices, power=2, target="a"):
        with new_run(target) as run:
            journal = run.begin(tmp_path / "a", {"power": power})
            stored = list(run.carry_on(journal, 3, lambda _: ((i, {"n": i**2}) for i in indices)))
            if len(journal) == 3:
                journal.finish()
        return len(stored)

    assert job([2]) == 1 and not (tmp_path / "a").exists()
    with pytest.raises(ChangedRunError, match="power = 2, and it is now 3"):
        job([0], power=3)
    with pytest.raises(ChangedRunError, match="another target"):
        job([0], target="b")
    assert job([1, 2, 0]) == 2
    assert (tmp_path / "a").read_text() == '{"n": 0}\n{"n": 1}\n{"n": 4}\n'


@pytest.mark.parametrize(
    "take",
    [
        lambda run, path: run.begin(path, {}),
        lambda run, path: (run.lock(path), run.begin(work_folder(path) / "a", {})),
        lambda run, path: (run.lock_folder(path), run.begin(path / "a", {})),
    ],
    ids=["file", "file with a work folder", "folder"],
)
def test_one_lock_keeps_a_second_run_out_until_the_first_ends(take, tmp_path):
    with new_run() as first, new_run() as second:
        take(first, tmp_path / "out")
        assert len(list(tmp_path.rglob("*.lock"))) == 1
        with pytest.raises(InputError, match=r"another run is writing .*/out$"):
            take(second, tmp_path / "out")
    with new_run() as third:
        take(third, tmp_path / "out")
    assert not list(tmp_path.rglob("*.lock"))


def test_a_file_put_in_the_outputs_place_is_not_replaced(tmp_path):
    with new_run() as run:
        journal = run.begin(tmp_path / "a", {})
        list(journal.store([(1, {"n": 1}), (0, {"n": 0})]))
        (tmp_path / "a").write_text("mine\n")
        with pytest.raises(InputError, match="did not write"):
            journal.finish()
        (tmp_path / "a").rename(tmp_path / "moved")
        journal.finish()
    assert (tmp_path / "a").read_text() == '{"n": 0}\n{"n": 1}\n'


def test_a_run_stored_in_format_1_opens(tmp_path):
    (tmp_path / ".spec_jax").mkdir()
    manifest, settings = tmp_path / ".spec_jax/a.json", {"the examples' digest": "0"}
    manifest.write_text(json.dumps({"format_version": 1, "settings": settings}))
    (tmp_path / ".spec_jax/a.partial").write_text('{"inputs": {}, "prediction": "x"}\n{"predi')
    with new_run() as run:
        later = {"a later option": None, OTHER_FIELDS_DIGEST: "1"}
        journal = run.begin(tmp_path / "a", settings | later)
        assert (len(journal), list(journal.records())) == (1, [{"prediction": "x"}])
    manifest.write_text('{"format_version": 99}')
    with new_run() as run, pytest.raises(InputError, match="newer"):
        run.begin(tmp_path / "a", {})


@pytest.mark.parametrize("tree, rule", [(None, "token"), (8, None)])
def test_an_old_run_keeps_the_rule_that_auto_stood_for(tree, rule, tmp_path):
    stored = {"format_version": 2, "settings": {"spec_jax.load.tree": tree}}
    (tmp_path / "a.json").write_text(json.dumps(stored))
    assert Manifest.read(tmp_path / "a.json").models.get(AUTO_VERIFIER) == rule
