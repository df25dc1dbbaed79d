"""How every report begins: its format, and what it was measured on."""

import importlib.metadata
import platform
import resource
import sys
from typing import Any

import jax

import spec_jax
from spec_jax.hardware import host

FORMAT_VERSION = 1

Report = dict[str, Any]  # Or a part of one. It is ready for JSON.


def new_report() -> Report:
    return {"format_version": FORMAT_VERSION, "machine": describe_machine()}


def describe_machine() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "flax")}
    return {
        "device": jax.devices()[0].device_kind,
        "processor": host.processor()["name"],
        "threads": host.thread_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), "spec_jax": spec_jax.__version__}
        | versions,
    }


def name_machine(machine: dict[str, Any]) -> str:
    """One line, from what `describe_machine` gave."""
    device, versions = machine["device"], machine["versions"]
    if device == "cpu":
        device = f"{machine['processor']}, {machine['threads']} threads"
    return f"{device}, Python {versions['python']}, jax {versions['jax']}"


def peak_memory() -> dict[str, int]:
    """Bytes, since the process began."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if device := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        peaks["device"] = device
    return peaks
