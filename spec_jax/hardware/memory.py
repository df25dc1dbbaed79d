"""Refuses what cannot fit in this computer's memory, before the system kills it without a word."""

import contextlib
import math
from pathlib import Path

from spec_jax.errors import InputError

MEMINFO, CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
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
