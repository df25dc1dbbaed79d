"""What a first user of an accelerator meets, on stand-in devices."""

import itertools
import types

import jax
import pytest

from spec_jax import InputError
from spec_jax.bench.checkup import Checkup
from spec_jax.cli.model_sizes import find_config
from spec_jax.hardware import host, memory
from spec_jax.hardware.mesh import make_mesh


class Device(types.SimpleNamespace):
    __hash__ = object.__hash__


def tpus(kind, *sides):
    shared = {"platform": "tpu", "core_on_chip": 0, "process_index": 0, "client": None}
    places = itertools.product(*map(range, sides[::-1]))
    return [Device(id=n, device_kind=kind, coords=p[::-1], **shared) for n, p in enumerate(places)]


GPUS = [
    Device(
        id=n,
        platform="gpu",
        device_kind="H100",
        process_index=n // 8,
        slice_index=n // 8,
        client=None,
    )
    for n in range(16)
]


@pytest.mark.parametrize(
    "devices, data, model",
    [(GPUS, 2, 8), (tpus("TPU v4", 4, 4, 4), 8, 8), (tpus("TPU v6 lite", 4, 4, 1), 2, 8)],
)
def test_meshes_over_hosts_and_parts_of_a_torus(devices, data, model):
    mesh = make_mesh({"data": data, "model": model}, devices)
    assert mesh.devices.shape == (data, model) and set(mesh.devices.flat) == set(devices)


def test_a_mesh_that_cannot_be_laid_out():
    with pytest.raises(InputError, match="cannot lay the mesh"):
        make_mesh(3, tpus("TPU v4", 2, 2, 1))


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(memory, "device_bytes", lambda: 12e9)
    monkeypatch.setattr(memory, "available_bytes", lambda: 1e12)


def test_a_cards_limits_name_their_variables(on_a_gpu, monkeypatch):
    with pytest.raises(InputError, match=r"75% by default.*XLA_PYTHON_CLIENT_MEM_FRACTION"):
        memory.check_device_memory(13e9, "it", "give up")
    with pytest.raises(InputError, match="XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=71"):
        memory.check_pinned_memory(70 * 2**30, "it", "give up")
    monkeypatch.setenv(memory.PINNED_LIMIT, "71")
    memory.check_pinned_memory(70 * 2**30, "it", "give up")


@pytest.mark.parametrize("processes, is_kept", [(1, True), (2, False)])
def test_several_gpu_hosts_have_no_compilation_cache(on_a_gpu, monkeypatch, processes, is_kept):
    settings = {"jax_compilation_cache_dir": None}
    config = types.SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(jax, "config", config)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    host.keep_compilations()
    assert (settings["jax_compilation_cache_dir"] is not None) == is_kept


@pytest.mark.parametrize("gigabytes, fitting", [(12, "xl"), (18, "xl"), (32, "xxl")])
def test_the_checkups_target_fits(monkeypatch, gigabytes, fitting):
    monkeypatch.setattr("spec_jax.bench.checkup.device_bytes", lambda: gigabytes * 1e9)
    small = find_config("small")
    assert fitting == next(s for s in ("xxl", "xl") if Checkup(find_config(s), small, small).fits)
