"""How much memory there is, so that what cannot fit is refused before the system kills it."""

import contextlib
import math
import os
from pathlib import Path

import jax

from spec_jax.errors import InputError
from spec_jax.hardware.host import CGROUP

GPU_MEMORY_SHARE = 0.75  # What JAX takes of a card, unless it is told otherwise.
PINNED_LIMIT, DEFAULT_PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
MEMINFO = Path("/proc/meminfo")
# A container's limit, its use, and its statistics, in versions 2 and 1 of cgroups.
CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def check_memory(needed: float, purpose: str, remedy: str) -> None:
    if needed > (available := available_bytes()):
        raise InputError(
            f"{purpose} needs {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are "
            f"available; {remedy}"
        )


def check_device_memory(needed: float, purpose: str, remedy: str) -> None:
    """`check_memory`, for what goes on one device of the default backend."""
    if jax.default_backend() == "cpu":
        check_memory(needed, purpose, remedy)
    elif needed > (room := device_bytes()):
        raise InputError(
            f"{purpose} needs {needed / 1e9:.1f} GB of memory, and {describe_room(room)}; {remedy}"
        )


def check_pinned_memory(needed: float, purpose: str, remedy: str) -> None:
    """`check_memory`, for the host's memory that an accelerator reads from."""
    check_memory(needed, purpose, remedy)
    limit = int(os.environ.get(PINNED_LIMIT) or DEFAULT_PINNED_GIB)
    if jax.default_backend() == "gpu" and needed > limit * 2**30:
        raise InputError(
            f"{purpose} needs {needed / 2**30:.1f} GiB of pinned memory, and JAX allows {limit}; "
            f"set {PINNED_LIMIT}={math.ceil(needed / 2**30) + 1} before starting, or {remedy}"
        )


def describe_room(room: float) -> str:
    """Says that one device has `room` bytes and, for a GPU, how to get more of it."""
    if jax.default_backend() != "gpu":
        return f"the device has {room / 1e9:.1f} GB"
    return (
        f"JAX offers {room / 1e9:.1f} GB of the card ({GPU_MEMORY_SHARE:.0%} by default, and more "
        "with XLA_PYTHON_CLIENT_MEM_FRACTION=0.95)"
    )


def device_bytes() -> float:
    """All of one device's memory. For a CPU that is the computer's, or its container's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return float(limit)
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file, _, _ in CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            found.append(int((CGROUP / file).read_text()))
    return min(found)


def available_bytes() -> float:
    """Infinite where the system does not say."""
    found = [math.inf]
    with contextlib.suppress(OSError, KeyError, ValueError):
        system = _table(MEMINFO)
        found.append(1024 * (system["MemAvailable:"] + system["SwapFree:"]))
    for limit, used, statistics in CGROUP_FILES:
        with contextlib.suppress(OSError, KeyError, ValueError):
            table = _table(CGROUP / statistics)
            evictable = table["active_file"] + table["inactive_file"]
            free = int((CGROUP / limit).read_text()) - int((CGROUP / used).read_text())
            found.append(free + evictable)
    return min(found)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
