"""A copy on disk of a checkpoint's matrices, in the CPU kernel's layout.

It is one file of panels and scales, and an index in JSON that is written last.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from jaxtyping import Array

from spec_jax.checkpoints.checkpoint import Checkpoint, in_reading_order
from spec_jax.durable import read_versioned, replace_text, replacing, writing_alone
from spec_jax.errors import InputError, naming
from spec_jax.hardware import host
from spec_jax.hardware.backend import Storage
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.kernel.on_disk import DISK_BLOCK, PIECE_BYTES, InFile
from spec_jax.hardware.kernel.panels import Panels, blank_panels
from spec_jax.models.sizes import placed_bytes
from spec_jax.progress import progress_bar

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
FOLDER = "converted"


@dataclasses.dataclass(frozen=True)
class ConvertedCopy:
    """The file from which the kernel reads a model's offloaded matrices."""

    path: Path
    matrices: Mapping[str, InFile]  # An int8 matrix's scales follow its panels.
    unnamed: IO[bytes] | None = None  # If the copy has no name, it lasts while this is open.

    @classmethod
    def of(cls, checkpoint: Checkpoint, storages: Mapping[str, Storage]) -> "ConvertedCopy":
        """The copy of these parameters in these storages, made if it is missing or damaged."""
        key = json.dumps([FORMAT_VERSION, checkpoint.fingerprint(), storages], sort_keys=True)
        folder = host.wanted_cache_folder() / FOLDER
        path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.weights"
        if host.why_unwritable(folder):
            return cls._stored(path) or cls._temporary(checkpoint, storages)
        with writing_alone(path, wait=True):  # Another process may be making the same copy.
            return cls._stored(path) or cls._made(checkpoint, storages, path)

    @classmethod
    def _stored(cls, path: Path) -> "ConvertedCopy | None":
        """None unless the copy is whole."""
        if not (index := path.with_suffix(".json")).exists():
            return None
        with contextlib.suppress(InputError, OSError, KeyError):
            stored, checksum = read_versioned(index, FORMAT_VERSION), 0
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    checksum = zlib.crc32(piece, checksum)
            found = checksum, zlib.crc32(json.dumps(stored["matrices"]).encode())
            if found == (stored["crc32"], stored["index_crc32"]):
                return cls(path, {name: InFile(*each) for name, each in stored["matrices"].items()})
        log.warning("%s is damaged, and will be made again.", path)
        return None

    @classmethod
    def _made(
        cls, checkpoint: Checkpoint, storages: Mapping[str, Storage], path: Path
    ) -> "ConvertedCopy":
        index = path.with_suffix(".json")
        index.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        with replacing(path) as unfinished, unfinished.open("wb") as file:
            matrices, checksum = _convert(checkpoint, storages, file, path.parent)
        content = {"model": checkpoint.name, "crc32": checksum, "matrices": matrices}
        content |= {"index_crc32": zlib.crc32(json.dumps(matrices).encode())}
        replace_text(index, json.dumps({"format_version": FORMAT_VERSION} | content))
        return cls(path, matrices)

    @classmethod
    def _temporary(cls, checkpoint: Checkpoint, storages: Mapping[str, Storage]) -> "ConvertedCopy":
        """A file with no name goes with its process, however that ends."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with naming(folder := Path(tempfile.gettempdir())):
            matrices, _ = _convert(checkpoint, storages, file, folder)
            file.flush()
        return cls(Path(f"/dev/fd/{file.fileno()}"), matrices, file)

    def read(self, name: str) -> Panels:
        matrix = self.matrices[name]
        values = blank_panels(matrix.columns, matrix.depth, matrix.storage)
        with self.path.open("rb") as file:
            file.seek(matrix.offset)
            file.readinto(values.data)
        placed = jax.device_put(values, may_alias=True)
        return Panels(placed, self.scales(name), matrix.columns, matrix.depth)

    def scales(self, name: str) -> Array | None:
        matrix = self.matrices[name]
        if matrix.storage != "int8":
            return None
        offset = matrix.offset + matrix.bytes
        scales: Array = jax.device_put(np.fromfile(self.path, "f4", matrix.columns, offset=offset))
        return scales


def remove_leftovers() -> None:
    """Removes what no later load could use: a killed conversion, or an older version's copy."""
    folder = host.wanted_cache_folder() / FOLDER
    for path in [*folder.glob("*.weights"), *folder.glob(".*.weights.unfinished")]:
        copy = folder / path.name.removeprefix(".").removesuffix(".unfinished")
        if path != copy or _is_useless(copy):
            # The lock is refused while a conversion is under way, and in a read-only folder.
            with contextlib.suppress(InputError, OSError), writing_alone(copy):
                if path != copy:
                    path.unlink()
                elif _is_useless(copy):  # It may have finished since.
                    copy.with_suffix(".json").unlink(missing_ok=True)
                    copy.unlink()


def _is_useless(copy: Path) -> bool:
    index = copy.with_suffix(".json")
    with contextlib.suppress(InputError):  # A newer version's copy stays, as does a damaged one.
        return bool(read_versioned(index, FORMAT_VERSION)["format_version"] < FORMAT_VERSION)
    return not index.exists()


def _convert(
    checkpoint: Checkpoint, storages: Mapping[str, Storage], file: IO[bytes], folder: Path
) -> tuple[dict[str, InFile], int]:
    """Returns where each matrix lies in `file`, which is in `folder`, and the file's checksum."""
    shapes = checkpoint.config.parameter_shapes()
    needed = sum(placed_bytes(name, shapes[name], storage) for name, storage in storages.items())
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"memory_limit needs {needed / 1e9:.1f} GB on disk to copy {checkpoint.name}, and "
            f"{folder} has {free / 1e9:.1f} GB free; set SPEC_JAX_CACHE to another folder"
        )
    log.info("Converting %s into %s, %.1f GB", checkpoint.name, folder, needed / 1e9)
    matrices, checksum = {}, 0
    for name in progress_bar(iterable=in_reading_order(storages), desc="Converting", leave=False):
        tensor, storage = checkpoint.read_checked(name), storages[name]
        panels = KernelBackend().place_matrix(tensor, storage, name.endswith("embedding"))
        matrices[name] = InFile(file.tell(), panels.columns, panels.depth, storage)
        parts: list[Any] = [np.asarray(part).data for part in jax.tree.leaves(panels)]
        # So that the next matrix begins at a block of the disk.
        parts.append(bytes(-sum(part.nbytes for part in parts) % DISK_BLOCK))
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
    return matrices, checksum
