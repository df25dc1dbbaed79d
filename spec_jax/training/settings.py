"""What a training run is asked to do, checked."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

from spec_jax.errors import InputError
from spec_jax.limits import MAX_BATCH_SIZE, MAX_GAMMA, check_whole_number

# The arguments of `load` and of `generate` that bear on training.
ARCHITECTURES = ("architecture", "draft_architecture")
PLACES = ("revision", "subfolder", "draft_revision", "draft_subfolder")
LOADING = ("target", "draft", "tokenizer", "dtype", "mesh", "kernel", *ARCHITECTURES, *PLACES)
DECODING: tuple[str, ...] = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "chat")
DECODING += ("source_language", "target_language")
DEFAULTS: dict[str, dict[str, Any]] = {
    "distill": {"learning_rate": 2e-3},
    "dspark": {"learning_rate": 1e-2, "block": 3, "layers": 2, "rank": 64, "shortlist": None},
    "medusa": {"learning_rate": 1e-2, "block": 3, "shortlist": None},
}
# These may change when a run is carried on.
ADJUSTABLE = ("output_dir", "answers", "steps", "minutes", "learning_rate", "checkpoint_every")


@dataclasses.dataclass(frozen=True)
class Training:
    """docs/training.md describes each field. Those left at None depend on the method."""

    output_dir: str
    method: str | None = None
    steps: int | None = None
    minutes: float | None = None
    batch_size: int = 8
    learning_rate: float | None = None
    divergence: str = "forward_kl"
    label_weight: float = 0.1
    holdout: int | None = None
    checkpoint_every: int = 200
    answers: str | None = None
    block: int | None = None
    layers: int | Sequence[int] | None = None
    rank: int | None = None
    shortlist: int | None = None

    def __post_init__(self) -> None:
        from spec_jax.training.objective import DIVERGENCES  # Here, so that --help needs no JAX.

        for name, path in {"output_dir": self.output_dir, "answers": self.answers or "."}.items():
            if not isinstance(path, str) or not path or "://" in path:
                raise InputError(f"{name} must be a local path, not {path!r}")
        if self.method not in (None, *DEFAULTS):
            raise InputError(f"unknown method {self.method!r}; use {', '.join(DEFAULTS)}")
        if self.divergence not in [*DIVERGENCES]:
            known = ", ".join(DIVERGENCES)
            raise InputError(f"unknown divergence {self.divergence!r}; use {known}")
        check_whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_whole_number("checkpoint_every", self.checkpoint_every, 1, 2**31 - 1)
        ranges = {"block": (1, MAX_GAMMA), "rank": (0, 4096)}
        for name in ("steps", "holdout", "block", "rank", "shortlist"):
            if (value := getattr(self, name)) is not None:
                check_whole_number(name, value, *ranges.get(name, (1, 2**31 - 1)))
        for name in ("minutes", "learning_rate"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} must be a positive number, not {value!r}")
        if not (isinstance(self.label_weight, numbers.Real) and 0 <= self.label_weight <= 1):
            raise InputError(f"label_weight must be from 0 to 1, not {self.label_weight!r}")

    def settled(self, has_draft: bool) -> "Training":
        """With its method chosen, and that method's defaults filled in."""
        method = self.method or ("distill" if has_draft else "dspark")
        if has_draft != (method == "distill"):
            raise InputError(
                f"the method {method} makes a head from the target alone; leave the draft out"
                if has_draft
                else "distillation starts from a small model; give one as the draft"
            )
        given = {key: getattr(self, key) for key in DEFAULTS["dspark"]}
        given = {key: value for key, value in given.items() if value is not None}
        if stray := sorted(given.keys() - DEFAULTS[method].keys()):
            raise InputError(f"the method {method} has no {stray[0]}; leave it out")
        return dataclasses.replace(self, method=method, **DEFAULTS[method] | given)
