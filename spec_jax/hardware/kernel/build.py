"""Compiles the kernel on first use, for this processor and this jaxlib, and registers it."""

import ctypes
import functools
import hashlib
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import jax
import jaxlib

from spec_jax.durable import temporary
from spec_jax.hardware import host
from spec_jax.progress import waiting

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
HANDLERS = [
    f"spec_jax_{name}"
    for name in ("linear", "normalize", "attend", "write", "copy_rows", "allocate", "after")
]
FLAGS = ("-std=c++17", "-O2", "-fPIC", "-pthread", "-ffp-contract=off", "-w")
# Tried in turn: x86-64's spelling, Arm's, and what every processor of the kind can run.
TUNINGS = (("-march=native",), ("-mcpu=native",), ())
# With its own hidden copy of the C++ library, the kernel loads in a process that has an older one,
# as conda's Pythons do. Not every toolchain can link that way, and then the shared one is used.
LINKINGS = (("-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL"), ())
SELF_TEST = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).spec_jax_self_test())"
CAUSE = re.compile(r"error:|cannot find|undefined", re.IGNORECASE)

_loading = threading.Lock()


class BuildError(Exception):
    pass


def load_kernel() -> ctypes.CDLL | None:
    """The library, ready for use. If there can be none, says why, once."""
    with _loading:
        return _load_once()


@functools.cache
def _load_once() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(build(host.cache_folder())))
    except (BuildError, OSError) as error:
        log.warning(
            "The CPU kernel is unavailable: %s. Results are the same through XLA, but a draft will "
            "gain little or nothing. It needs a working g++ or clang++, which CXX may name.",
            error,
        )
        return None
    library.spec_jax_start(host.thread_count())
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.spec_jax_pack.argtypes = [pointer, *[number] * 5, pointer]
    library.spec_jax_offload.argtypes = [ctypes.c_int, pointer, pointer, *[number] * 3, pointer]
    return library


def build(folder: Path) -> Path:
    """The library's path. SPEC_JAX_CXXFLAGS, if set, replaces the tuning for this processor."""
    chosen = os.environ.get("SPEC_JAX_CXXFLAGS")
    tunings = TUNINGS if chosen is None else (tuple(shlex.split(chosen)),)
    sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])]
    recipe = repr((sources, FLAGS, LINKINGS, tunings, jaxlib.__version__))
    library = folder / f"kernel-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if library.exists() and _self_test(library).returncode == 0:
        return library

    compiler = _find_compiler()
    with (
        waiting("Building the CPU kernel (once)"),
        temporary(Path(tempfile.mkdtemp(dir=folder))) as scratch,
    ):
        compiled, built, failures = scratch / "handlers.o", scratch / library.name, []
        source = f"-I{jax.ffi.include_dir()}", "-c", f"{SOURCES}/handlers.cc"
        for tuning in tunings:
            run = _run(*compiler, *FLAGS, *tuning, *source, "-o", compiled)
            if run.returncode != 0:
                failures.append(f"{compiler[0]} failed ({_cause(run)})")
                continue
            link = [*compiler, *FLAGS, *tuning, "-shared", str(compiled), "-o", str(built)]
            if not any((run := _run(*link, *each)).returncode == 0 for each in LINKINGS):
                raise BuildError(f"{compiler[0]} could not link it ({_cause(run)})")
            if (run := _self_test(built)).returncode == 0:
                built.replace(library)  # Atomic, so first runs may race.
                return library
            failures.append(f"it failed its self-test ({_cause(run)})")
            if "OSError" in run.stderr:  # It does not load, which another tuning cannot mend.
                break
    raise BuildError(failures[-1])


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C++ compiler was found (tried {', '.join(c[0] for c in candidates)})")


def _self_test(library: Path) -> subprocess.CompletedProcess[str]:
    """Tries it in another process, where an illegal instruction or a damaged file does no harm."""
    return _run(sys.executable, "-I", "-S", "-c", SELF_TEST, library)


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def _cause(run: subprocess.CompletedProcess[str]) -> str:
    """The line of its output that best says why it failed."""
    if run.returncode < 0:
        return signal.strsignal(-run.returncode) or f"signal {-run.returncode}"
    lines = run.stderr.strip().splitlines() or [f"status {run.returncode}"]
    return next((line for line in lines if CAUSE.search(line)), lines[-1]).strip()
