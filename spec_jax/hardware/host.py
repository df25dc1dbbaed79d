"""Facts about this computer, and the folder where what is compiled for it is kept."""

import contextlib
import functools
import hashlib
import logging
import math
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import jax

from spec_jax.errors import InputError

log = logging.getLogger(__name__)

MOST_DEFAULT_THREADS = 16  # Memory is saturated well before, and products are too small to split.
CGROUP = Path("/sys/fs/cgroup")
# A container's quota of processor time and its period, in versions 2 and 1 of cgroups.
CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def thread_count() -> int:
    """SPEC_JAX_THREADS, or else the cores that this process may really use."""
    if chosen := os.environ.get("SPEC_JAX_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise InputError(f"SPEC_JAX_THREADS is {chosen!r}; set it to a number from 1 to 1024")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, MOST_DEFAULT_THREADS]
    for files in CPU_QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / f).read_text() for f in files).split())
            if quota > 0:  # Version 1 writes -1 for no quota.
                limits.append(math.ceil(quota / period))
    return min(limits)


def can_call_host() -> bool:
    """Whether a program can call back into Python. That needs a CPU device beside any other."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def refuse_forked_process() -> None:
    """Call before using JAX. A fork copies none of its threads, and would wait for them forever."""
    if _first_process() != os.getpid():
        raise InputError(
            "this process was forked from one that had started JAX, which cannot work; start it "
            'with multiprocessing.get_context("spawn")'
        )


@functools.cache
def _first_process() -> int:
    return os.getpid()


@functools.cache
def processor() -> dict[str, str]:
    """The processor's `name` and instruction set `features`, as far as they can be told."""
    facts = {"name": platform.machine(), "features": ""}
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        facts["name"] = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines():
            key, _, value = (part.strip() for part in line.partition(":"))
            if key in ("model name", "flags", "Features"):
                facts["name" if key == "model name" else "features"] = value
    return facts


def wanted_cache_folder() -> Path:
    """One folder for each kind of processor, since machines may share a home directory."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    root = Path(os.environ.get("SPEC_JAX_CACHE") or home / "spec_jax")
    return root / hashlib.sha256(repr(processor()).encode()).hexdigest()[:12]


@functools.cache
def cache_folder() -> Path:
    """`wanted_cache_folder` or, if that cannot be written to, one that lasts for this process."""
    if why := why_unwritable(folder := wanted_cache_folder()):
        log.warning(
            "Cannot write to %s (%s), so every run compiles afresh. "
            "Set SPEC_JAX_CACHE to a writable folder.",
            *(folder.parent, why),
        )
        return Path(_temporary_folder().name)
    return folder


def why_unwritable(folder: Path) -> str | None:
    """Makes the folder if need be. None if files can be made in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="spec_jax-")


def keep_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set it up already.

    It is for what `runtime.program_store` does not keep: training, and jobs of several processes.
    """
    # Only process 0 writes to that cache. GPU processes share out their autotuning as they compile,
    # so one that missed the cache would wait for ever for one that found its program there.
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        # JAX keeps only what took a second, and a small model's prefill takes less.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.15)
