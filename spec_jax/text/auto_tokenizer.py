"""Tokenizers that transformers' `AutoTokenizer` builds, and the cache that keeps them.

Importing transformers takes seconds, and memory that is never given back. So a process of its own
builds each tokenizer once, and this process runs the result with the tokenizers library alone.
"""

import contextlib
import gzip
import hashlib
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spec_jax.durable import replacing, writing_alone
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.progress import waiting
from spec_jax.text import with_transformers
from spec_jax.text.tokenizer import JsonTokenizer

log = logging.getLogger(__name__)

CACHE_VERSION = 1  # Raise it when `with_transformers.build` makes something else of the same files.
LIBRARIES = ("transformers", "tokenizers", "sentencepiece")


def auto_tokenizer(name: str, files: Mapping[str, bytes], **arguments: Any) -> JsonTokenizer:
    """Returns the tokenizer that transformers makes of some files, from the cache if it is there.

    Args:
        name: What messages call the tokenizer.
        files: The content of each file, by the name that transformers knows it by.
        **arguments: Further arguments for `AutoTokenizer.from_pretrained`.
    """
    files = {**files, with_transformers.ARGUMENTS_FILE: json.dumps(arguments).encode()}
    digests = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
    versions = [CACHE_VERSION, *map(importlib.metadata.version, LIBRARIES)]
    key = hashlib.sha256(json.dumps([digests, versions], sort_keys=True).encode()).hexdigest()
    path = host.cache_folder() / "tokenizers" / f"{key}.json.gz"
    # gzip's checksum finds even the damage that would leave the JSON valid.
    with contextlib.suppress(OSError, EOFError, zlib.error, ValueError):
        return JsonTokenizer(name, *json.loads(gzip.decompress(path.read_bytes())))
    # In a folder of their own, transformers can read only the files that the key covers.
    with tempfile.TemporaryDirectory() as folder:
        for file, content in files.items():
            Path(folder, file).parent.mkdir(exist_ok=True)
            Path(folder, file).write_bytes(content)
        with waiting(f"Building the tokenizer of {name} (once)"):
            _build_in_subprocess(Path(folder))
        built = Path(folder, with_transformers.RESULT_FILE).read_bytes()
    try:
        path.parent.mkdir(exist_ok=True)
        with writing_alone(path, wait=True), replacing(path, sync=False) as unfinished:
            unfinished.write_bytes(gzip.compress(built, compresslevel=1))
    except (OSError, InputError) as error:
        log.warning("The tokenizer was not cached, so the next run builds it again: %s", error)
    return JsonTokenizer(name, *json.loads(built))


def _build_in_subprocess(folder: Path) -> None:
    # -P keeps the script's neighbours, such as tokenizer.py, from hiding other modules.
    command = [sys.executable, "-P", with_transformers.__file__, str(folder)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].replace(str(folder), "its folder")
        raise ValueError(cause or f"transformers ended with the status {done.returncode}")
