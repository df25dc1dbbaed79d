"""Programs that are kept on disk. A new process is simulated by emptying the cache in memory."""

import collections
import dataclasses
import os

import jax
import numpy as np
import pytest

from spec_jax import Parts, Request, RowOptions, Session
from spec_jax.hardware import host
from spec_jax.runtime import program_store, programs
from spec_jax.runtime.engine import Engine
from tests import tiny
from tests.runtime.test_session import Refillable, finish
from tests.tables import naive_greedy, table

MODEL = tiny.tiny_model(dataclasses.replace(tiny.T5, decoder_layers=1))


@pytest.fixture
def restart(monkeypatch, empty_program_cache, compilations):
    """Decodes as a new process would. Returns the tokens, and what it had to do for them."""

    def decode(model=MODEL):
        monkeypatch.setattr(programs, "_recent", collections.OrderedDict())
        compilations.clear()
        session = Session(Engine(Parts(model), None, 4, 6), [-1], 1)
        return finish(session, [Request([1, 2], RowOptions(6))])[0].tokens, set(compilations)

    return decode


def test_a_restart_neither_traces_nor_compiles_and_damage_is_made_good(restart, tmp_path):
    tokens, work = restart()
    assert "compiled" in work and restart() == (tokens, {"loaded"})
    files = sorted((tmp_path / "programs").iterdir(), key=lambda path: path.stat().st_size)
    largest, content = files[-1], files[-1].read_bytes()
    flipped = content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]
    for damaged in (flipped, files[-2].read_bytes()):  # The second is whole, but is another's.
        largest.write_bytes(damaged)
        assert program_store.read(largest.name) is None
    assert restart() == (tokens, {"traced", "compiled", "loaded"})
    assert restart() == (tokens, {"loaded"})


def test_a_process_compiles_once_before_it_loads_any_program(restart, compilations):
    restart()
    programs._start_compiler.cache_clear()
    restart()
    assert compilations[:3] == ["traced", "compiled", "loaded"]
    assert restart()[1] == {"loaded"}


def test_other_weights_share_a_program_and_get_their_own_text(restart):
    """A table's weights are its logits."""
    first, second = (Refillable(table(vocab=12, seed=seed).logits) for seed in (0, 1))
    tokens = restart(first)[0]
    own, work = restart(second)
    assert own == naive_greedy(second, [1, 2], 6) != tokens and "compiled" not in work


def test_a_name_depends_on_all_that_could_change_the_program(monkeypatch):
    def name(config=tiny.T5):
        return program_store.name_of(Engine(Parts(tiny.tiny_model(config))).signature)

    names = [name(), name(dataclasses.replace(tiny.T5, max_distance=64))]
    assert name() == names[0]
    for owner, attribute in [(program_store, "_SOURCE"), (jax, "__version__")]:
        monkeypatch.setattr(owner, attribute, "another")
        names.append(name())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    names.append(name())
    with jax.default_matmul_precision("bfloat16"):
        names.append(name())
    assert len(set(names)) == 6 and None not in names
    before = host.wanted_cache_folder()
    monkeypatch.setattr(host, "processor", lambda: {"name": "another", "features": ""})
    assert host.wanted_cache_folder() != before


def test_a_callers_own_code_is_traced_again_since_it_may_have_changed(restart, monkeypatch):
    model = Refillable(table(vocab=12).logits)
    tokens, _ = restart(model)
    assert tokens == naive_greedy(model, [1, 2], 6)
    assert restart(model) == (tokens, {"traced", "loaded"})
    score = Refillable.score

    def reversed_score(self, cache, block):
        scores = score(self, cache, block)
        return scores._replace(logits=-scores.logits)

    monkeypatch.setattr(Refillable, "score", reversed_score)
    assert restart(model)[0] == naive_greedy(Refillable(-model.logits), [1, 2], 6)


def test_the_oldest_are_deleted_and_a_full_disk_is_no_error(restart, monkeypatch, tmp_path):
    monkeypatch.setattr(program_store, "MOST_BYTES", 2500)
    for name in "abc":
        program_store.write(name, np.random.default_rng(0).bytes(1000))
        os.utime(tmp_path / "programs" / name, (ord(name), ord(name)))
    assert sorted(path.name for path in (tmp_path / "programs").iterdir()) == ["b", "c"]

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    program_store.write("d", b"")
    assert program_store.read("d") is None


@dataclasses.dataclass(frozen=True)
class Adding(programs.Program):
    amount: int

    def function(self, engine):
        return lambda parts, x: x @ x + self.amount

    def arguments(self, engine):
        return (np.ones((1, 1), np.float32),)

    def __str__(self):
        return "a sum"


def test_an_interrupted_preparation_is_tried_again(restart, monkeypatch):
    engine, lower = Engine(Parts(MODEL)), Adding.lower

    def interrupted(self, engine):
        if self.amount == 2:
            raise KeyboardInterrupt
        return lower(self, engine)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Adding, "lower", interrupted)
        programs.prepare(engine, map(Adding, (1, 2, 3, 3)))
    assert [Adding(n).run(engine, np.ones((1, 1), np.float32)) for n in (1, 2, 3)] == [2, 3, 4]


def test_a_pinned_program_outlasts_the_others_and_settings_have_their_own(restart, monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 1)
    monkeypatch.setattr(programs, "_recent", collections.OrderedDict())
    engine = Engine(Parts(MODEL))
    pinned, other = (programs.prepare(engine, [Adding(n)], pin=n == 5)[0] for n in (5, 6))
    with jax.default_matmul_precision("highest"):
        assert programs.prepare(engine, [Adding(6)])[0] is not other
    assert programs.prepare(engine, [Adding(5)])[0] is pinned
