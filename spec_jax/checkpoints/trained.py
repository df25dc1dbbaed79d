"""The folder of a trained draft.

`draft.json` says what it is and which target it was made for, `weights.safetensors` holds its
parameters under their own names, and `vocabulary.json` the target's piece for each id.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from spec_jax.checkpoints.checkpoint import Checkpoint, digest_of
from spec_jax.durable import read_versioned, replace_text, replacing
from spec_jax.errors import InputError
from spec_jax.hardware.choice import Placement
from spec_jax.hardware.mesh import put
from spec_jax.models.config import Config
from spec_jax.models.families import families
from spec_jax.models.head import Head
from spec_jax.models.head_config import HeadConfig

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS, VOCABULARY = "draft.json", "weights.safetensors", "vocabulary.json"
WORK = "training"  # What a run needs to carry on. A finished draft does without it.


def is_trained(name: str | os.PathLike[str]) -> bool:
    folder = Path(name).expanduser()
    return any((folder / sign).is_file() for sign in (DESCRIPTION, f"{WORK}/run.json"))


def write_draft(
    folder: Path,
    config: Config | HeadConfig,
    tensors: Mapping[str, np.ndarray],
    target: Checkpoint,
    vocabulary: Mapping[int, str],
) -> None:
    with replacing(folder / WEIGHTS) as unfinished:
        # Through Python, so that a full disk is an OSError.
        laid_out = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        unfinished.write_bytes(safetensors.numpy.save(laid_out))
    replace_text(folder / VOCABULARY, json.dumps(vocabulary))
    description = {
        "format_version": FORMAT_VERSION,
        "target": {"name": target.name, "digest": target.digest()},
        "config": _describe(config),
    }
    replace_text(folder / DESCRIPTION, json.dumps(description, indent=2) + "\n")


class TrainedDraft:
    """Opened and checked, with no weights read yet."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self._folder = os.fspath(name), Path(name).expanduser()
        if not (self._folder / DESCRIPTION).exists():
            raise InputError(f"the training in {name} has not finished; run it again to carry on")
        stored = read_versioned(self._folder / DESCRIPTION, FORMAT_VERSION)
        try:
            self.config: Config | HeadConfig = _parse(stored["config"])
            self._made_for = stored["target"]["name"], stored["target"]["digest"]
            pieces = json.loads((self._folder / VOCABULARY).read_bytes())
            self.vocabulary = {int(id_): piece for id_, piece in pieces.items()}
            with safetensors.safe_open(self._folder / WEIGHTS, "numpy") as file:
                for key, shape in self.config.parameter_shapes().items():
                    if tuple(file.get_slice(key).get_shape()) != shape:
                        raise ValueError(f"{key} should have the shape {shape}")
        except (OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(f"the draft {name} is damaged or incomplete ({error})") from error

    def read(self, name: str) -> np.ndarray:
        with safetensors.safe_open(self._folder / WEIGHTS, "numpy") as file:
            return np.asarray(file.get_tensor(name))

    def digest(self) -> str:
        return digest_of(map(self.read, sorted(self.config.parameter_shapes())))

    def check_made_for(self, target: Checkpoint) -> None:
        name, digest = self._made_for
        if digest != target.digest(recorded=digest):
            raise InputError(
                f"the head {self.name} was trained for {name} and reads its hidden states, but "
                f"{target.name} has other weights; train a head for this target or, if the model "
                "has been updated on the hub, give its earlier commit as revision"
            )

    def load_head(self, placement: Placement) -> Head:
        config = self.config
        assert isinstance(config, HeadConfig)
        params = {key: placement.place(key, self.read(key)) for key in config.parameter_shapes()}
        shortlist = put(self.read("shortlist"), placement.mesh) if config.shortlist else None
        return Head(config, placement.backend, traverse_util.unflatten_dict(params, "/"), shortlist)


def _describe(config: Config | HeadConfig) -> dict[str, Any]:
    if isinstance(config, HeadConfig):
        return {"kind": "head"} | dataclasses.asdict(config) | {"target": _describe(config.target)}
    return {"kind": config.kind} | dataclasses.asdict(config)


def _parse(stored: dict[str, Any]) -> Any:
    fields: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
    if (kind := fields.pop("kind")) == "head":
        return HeadConfig(**fields | {"target": _parse(fields["target"])})
    classes = {family.config_class.kind: family.config_class for family in families().values()}
    return classes[kind].from_json(fields)
