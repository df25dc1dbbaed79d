"""Keeps compiled programs on disk, so that a later process neither traces nor compiles them.

JAX's own compilation cache knows a program by its traced form, and so must trace it every time.
Here a program's name is a hash of what decides that form: its description, our source code, and
the versions and settings of JAX. The folder is the processor's own. So a stale file is never
found, and a file with the wrong checksum is never loaded.
"""

import contextlib
import dataclasses
import enum
import hashlib
import logging
import os
import pickle
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from spec_jax.durable import replacing, writing_alone
from spec_jax.errors import InputError
from spec_jax.hardware import host

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MOST_BYTES = 2 << 30  # Beyond this, the programs that have gone unused for longest are deleted.
LOADED = "/spec_jax/program_loaded"  # A `jax.monitoring` event, as JAX has for each compilation.
FOUND_BY_JAX = "/jax/compilation_cache/cache_hits"
# Settings of JAX that change no program.
UNRELATED_SETTINGS = ("jax_log", "jax_compilation_cache", "jax_persistent_cache", "jax_explain")
PLAIN_TYPES = (type(None), bool, int, float, str, bytes, Path, np.generic, np.dtype, enum.Enum)


def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


_SOURCE = _source_digest()  # At import, since the files may be edited or upgraded while this runs.
_this_thread = threading.local()


def _note_event(event: str, **_: Any) -> None:
    if event == FOUND_BY_JAX:
        _this_thread.found_by_jax = True


jax.monitoring.register_event_listener(_note_event)


class _ForeignError(Exception):
    """The value has code that is not ours, and which may differ in the next process."""


def name_of(key: Any) -> str | None:
    """The name under which to keep something, or None if it must not be kept by this key."""
    if jax.process_count() > 1:  # They compile together, and leave keeping to JAX.
        return None
    device = jax.devices()[0]
    settings = {k: v for k, v in jax.config.values.items() if not k.startswith(UNRELATED_SETTINGS)}
    surroundings = (
        (FORMAT_VERSION, _SOURCE, sys.version, np.__version__, flax.__version__),
        (jax.__version__, jaxlib.__version__, device.client.platform_version, device.device_kind),
        (sorted(settings.items()), *map(os.environ.get, ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))),
    )
    try:
        return hashlib.sha256(repr((surroundings, _describe(key))).encode()).hexdigest()[:32]
    except _ForeignError:
        return None


def load_program(name: str | None) -> jax.stages.Compiled | None:
    """None if there is no such program that is whole."""
    began = time.perf_counter()
    if (stored := read(name)) is None:
        return None
    ids, (code, arguments, results) = stored
    try:
        by_id = {device.id: device for device in jax.devices()}
        devices = [by_id[each] for each in ids]
        compiled = serialize_executable.deserialize_and_load(
            code, arguments, results, execution_devices=devices
        )
    except Exception as error:  # XLA has the last word on whether it can run here.
        log.debug("The stored program %s does not load: %s", name, error)
        return None
    jax.monitoring.record_event_duration_secs(LOADED, time.perf_counter() - began)
    return compiled


def compile_and_keep(name: str | None, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    _this_thread.found_by_jax = False
    compiled = lowered.compile()
    # A CPU program that came from JAX's own cache would be serialized without its machine code.
    if name and not _this_thread.found_by_jax:
        try:
            executable: Any = compiled.runtime_executable()
            ids = [device.id for device in executable.local_devices()]
            write(name, (ids, serialize_executable.serialize(compiled)))
        except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
            log.debug("A program cannot be stored: %s", error)
    return compiled


def read(name: str | None) -> Any:
    """What `write` was given, or None if the file is missing or damaged."""
    if name is None:
        return None
    try:
        content = (path := _folder() / name).read_bytes()
        if content[:32] != _checksum(name, content[32:]):
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return pickle.loads(zlib.decompress(content[32:]))
    except (OSError, ImportError, AttributeError):  # The last two are for a caller's own classes.
        return None


def write(name: str | None, value: Any) -> None:
    """Keeps it if it can. A full disk, or a value that cannot be pickled, only costs time later."""
    if name is None:
        return
    try:
        content, path = zlib.compress(pickle.dumps(value), 1), _folder() / name
        path.parent.mkdir(exist_ok=True)
        with writing_alone(path), replacing(path, sync=False) as unfinished:
            unfinished.write_bytes(_checksum(name, content) + content)
        _delete_oldest()
    except (OSError, InputError, pickle.PicklingError, AttributeError, TypeError) as error:
        log.debug("The program %s cannot be stored: %s", name, error)


def _folder() -> Path:
    return host.cache_folder() / "programs"


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _delete_oldest() -> None:
    files = [(entry.stat(), entry.path) for entry in os.scandir(_folder())]
    total = 0
    for facts, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (total := total + facts.st_size) > MOST_BYTES:
            os.unlink(path)


def _describe(value: Any) -> Any:
    """Nested lists of strings, which are the same for an equal value in any process."""
    if isinstance(value, PLAIN_TYPES):
        return repr(value)
    if isinstance(value, Mesh):
        return repr((value.shape, value.device_ids.tolist(), value.axis_types))
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [_describe(value.node_data()), *map(_describe, value.children())]
    if isinstance(value, type):
        if value not in (tuple, list, dict, type(None)) and not _is_ours(value):
            raise _ForeignError
        return f"{value.__module__}.{value.__qualname__}"
    kind = _describe(type(value))
    if isinstance(value, tuple | list):
        return [kind, *map(_describe, value)]
    if isinstance(value, dict):
        return [kind, *map(_describe, value.items())]
    if dataclasses.is_dataclass(value):
        fields = (each for each in dataclasses.fields(value) if each.compare and each.repr)
        return [kind, *(_describe(getattr(value, each.name)) for each in fields)]
    return [kind, _describe(vars(value))]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("spec_jax.")
