"""Runs the commands in commands/commands.toml with real T5X, and keeps its files as fixtures.

With T5X on the path: python -m tests.t5x.record_commands [NAME ...]
"""

import json
import shlex
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from flax import serialization, traverse_util

from spec_jax.models.t5 import T5Config

FOLDER = Path(__file__).parent / "commands"
COMMANDS = tomllib.loads((FOLDER / "commands.toml").read_text())


def arguments(name, models, output):
    words = [word.replace("$MODELS", str(models)) for word in shlex.split(COMMANDS[name])]
    return [*words, f"--gin.INFER_OUTPUT_DIR='{output}'"]


def files_in(output):
    """The records in each file. Those of the two files that describe the run are left out."""
    return {
        path.name: None
        if path.name in ("config.gin", "model-info.txt")
        else [json.loads(line) for line in path.read_text().splitlines()]
        for path in sorted(output.glob("[!.]*"))
    }


def add_byte_model(models):
    """A random ByT5, as a legacy checkpoint whose arrays are all inline."""
    random = np.random.RandomState(0)  # Its numbers are the same in every version of NumPy.
    tensors = {
        name: np.float32(name.endswith("scale") + 0.5 * random.normal(size=shape))
        for name, shape in sorted(T5Config(384, 8, 4, 3, 16, 2, 1).parameter_shapes().items())
    }
    state = {"step": np.int32(7), "param_states": {}}
    optimizer = {"target": traverse_util.unflatten_dict(tensors, "/"), "state": state}
    path = models / "bytes/checkpoint_7/checkpoint"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialization.msgpack_serialize({"version": 3, "optimizer": optimizer}))


def record(names):
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(FOLDER.parents[1] / "checkpoints/t5x-checkpoints.tar.gz") as archive:
            archive.extractall(scratch, filter="data")
        add_byte_model(models := Path(scratch, "t5x-checkpoints"))
        for name in names:
            output = Path(scratch, name)
            command = [sys.executable, "-m", "t5x.infer", *arguments(name, models, output)]
            subprocess.run(command, cwd=FOLDER, check=True)
            text = json.dumps(files_in(output), ensure_ascii=False).replace(
                ' {"inputs":', '\n{"inputs":'
            )
            (FOLDER / f"written_by_t5x/{name}.json").write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    record(sys.argv[1:] or COMMANDS)
