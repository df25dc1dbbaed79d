import json

import pytest

from spec_jax import InputError
from spec_jax.hardware import host, rates
from spec_jax.hardware.choice import choose_placement
from spec_jax.hardware.costs import TYPICAL_CPU
from spec_jax.hardware.xla import XlaBackend


@pytest.fixture
def cache(monkeypatch, tmp_path):
    choose_placement("auto")  # The kernel is built before the cache moves.
    monkeypatch.delenv(rates.VARIABLE)
    monkeypatch.setattr(host, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(rates, "STREAMED_BYTES", 1 << 24)
    return tmp_path / "rates.json"


@pytest.mark.parametrize("kernel", [True, False])
def test_they_are_measured_once_and_then_read_from_the_cache(cache, monkeypatch, kernel):
    backend = choose_placement("auto", kernel=kernel).backend
    first = rates.measured_rates(backend)
    assert first[:3] != TYPICAL_CPU[:3]
    monkeypatch.setattr(rates, "_measure", lambda backend: pytest.fail("measured again"))
    assert rates.measured_rates(backend) == first


def test_a_damaged_cache_is_made_again(cache):
    cache.write_text("{")
    assert rates.measured_rates(choose_placement("auto").backend).memory > 0
    assert json.loads(cache.read_text())["format_version"] == rates.FORMAT_VERSION


@pytest.mark.parametrize(
    "given",
    ["fast", "[]", '{"memory": 1}', json.dumps(TYPICAL_CPU._asdict() | {"memory": 0})],
)
def test_given_rates_are_checked(monkeypatch, given):
    monkeypatch.setenv(rates.VARIABLE, given)
    with pytest.raises(InputError, match=rates.VARIABLE):
        rates.measured_rates(choose_placement("auto").backend)


def test_a_subclass_of_a_backend_is_timed_as_itself(cache):
    class Counting(XlaBackend):
        def project(self, *arguments, **keywords):
            products.append(self)
            return super().project(*arguments, **keywords)

    products = []
    rates.measured_rates(Counting(model_axis="model"))
    assert products
