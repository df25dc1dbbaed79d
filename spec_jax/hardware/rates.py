"""The few rates of a machine that decide how much to guess.

They are measured once and kept in the cache, so that no later decision depends on a clock.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from spec_jax.durable import read_versioned, replace_text, writing_alone
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.hardware.backend import STORAGE_BYTES, Backend, Projection, Storage
from spec_jax.hardware.choice import STORAGES
from spec_jax.hardware.costs import Rates
from spec_jax.hardware.kernel.on_disk import disk_rate
from spec_jax.hardware.xla import OnHost
from spec_jax.progress import waiting

FORMAT_VERSION = 2
VARIABLE = "SPEC_JAX_RATES"
DEPTH = 2048  # Of the matrices that are timed.
STREAMED_BYTES = 256 << 20  # More than a processor's or a card's caches hold.
CHAINED_PRODUCTS = 200
TRIALS = 5  # The fastest counts, since other work can only slow one down.


def measured_rates(backend: Backend, offloaded: Any = None) -> Rates:
    """This machine's, or else those in SPEC_JAX_RATES.

    Args:
        backend: The target's.
        offloaded: One of its matrices that is on disk or on the host, if any is.
    """
    if given := os.environ.get(VARIABLE):
        try:
            values = json.loads(given)
        except ValueError as error:
            raise InputError(f"{VARIABLE} is not valid JSON ({error})") from None
        return Rates.checked(values, VARIABLE)
    backend = backend.on_one_device()
    machine = f"{jax.devices()[0].device_kind}, {host.thread_count()} threads, {backend}"
    rates = backend.traits.typical_rates._asdict()
    rates |= _remembered(machine, lambda: _measure(backend))
    if isinstance(offloaded, OnHost):
        rates |= _remembered(f"{machine}, host", lambda: {"offload": _host_link_rate()})
    elif offloaded is not None and offloaded.path.stat().st_size >= STREAMED_BYTES:
        path = offloaded.path
        disk = f"disk {path.stat().st_dev}"
        rates |= _remembered(disk, lambda: {"offload": disk_rate(path, 4 * STREAMED_BYTES)})
    return Rates.checked(rates, _file())


def _file() -> Path:
    return host.cache_folder() / "rates.json"


def _remembered(key: str, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    def stored() -> dict[str, Any]:
        with contextlib.suppress(InputError):  # Missing or damaged, so it is made again.
            return read_versioned(_file(), FORMAT_VERSION)
        return {"format_version": FORMAT_VERSION}

    # Two processes that measured at once would slow each other, and then disagree.
    with writing_alone(_file(), wait=True) if key not in stored() else contextlib.nullcontext():
        if key not in (content := stored()):
            with waiting("Measuring this machine's rates (once)"):
                content[key] = measure()
            replace_text(_file(), json.dumps(content, indent=2))
    return dict(content[key])


def _measure(backend: Backend) -> dict[str, float]:
    """Times the backend's own products: of one row, of many rows, and of a tiny matrix."""
    usual = STORAGES[backend.traits.timed_storage]
    columns = STREAMED_BYTES // (DEPTH * STORAGE_BYTES[usual])

    def seconds(
        rows: int, depth: int, columns: int, repeats: int, storage: Storage = usual
    ) -> float:
        """For one product. They are chained, so that the time of a dispatch is shared out."""
        ones = np.broadcast_to(np.array(1 / depth, jnp.dtype(usual)), (columns, depth))
        matrix = backend.place_matrix(ones, storage, transposed=True)

        @jax.jit
        def chain(matrix: Any, x: jax.Array) -> Any:
            def multiply(_: Any, x: jax.Array) -> jax.Array:
                (y,) = backend.project(x, jnp.ones((1, rows), bool), [Projection(matrix)])
                return y if columns == depth else lax.optimization_barrier(y)[..., :depth]

            return lax.fori_loop(0, repeats, multiply, x)

        x = jnp.ones((1, rows, depth), jnp.float32)
        return _fastest(lambda: chain(matrix, x)) / repeats

    rows, repeats = (64, 1) if backend.traits.on_host else (4096, 32)
    many_rows = rows, DEPTH, DEPTH, 4 * repeats
    in_floats = seconds(*many_rows)
    in_int8 = seconds(*many_rows, "int8") if backend.traits.integer_products else in_floats
    return {
        "memory": STREAMED_BYTES / seconds(1, DEPTH, columns, repeats),
        "arithmetic": rows * DEPTH**2 / in_floats,
        "int8_gain": in_floats / in_int8,
        "operation": seconds(1, 128, 128, CHAINED_PRODUCTS),
    }


def _host_link_rate() -> float:
    values = OnHost.of(
        np.ones((DEPTH, STREAMED_BYTES // (4 * DEPTH)), np.float32), "float32"
    ).values
    fetch = jax.jit(lambda values: jax.device_put(values, jax.memory.Space.Device).max())
    return STREAMED_BYTES / _fastest(lambda: fetch(values))


def _fastest(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(1 + TRIALS):  # The first call compiles.
        began = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - began)
    return min(times[1:])
