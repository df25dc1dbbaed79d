"""What a training run is asked to do, checked."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from spec_jax.declarations import Declared, one_of
from spec_jax.errors import InputError
from spec_jax.limits import MAX_BATCH_SIZE, MAX_GAMMA, real, whole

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
DIVERGENCE_NAMES = ("forward_kl", "reverse_kl", "jensen_shannon", "total_variation")
_count = whole(1, 2**31 - 1)
_positive = real(sys.float_info.min, sys.float_info.max, "a positive number")


def _local_path(name: str, path: Any) -> str:
    if not isinstance(path, str) or not path or "://" in path:
        raise InputError(f"{name} must be a local path, not {path!r}")
    return path


@dataclasses.dataclass(frozen=True)
class Training(Declared):
    """docs/training.md says more of each field. Those left at None depend on the method."""

    output_dir: Annotated[str, "The draft's folder.", _local_path]
    method: Annotated[
        str | None,
        "distill, dspark or medusa. [distill with a draft, or dspark]",
        one_of(*DEFAULTS),
    ] = None
    steps: Annotated[int | None, "The most updates. [three passes, or --minutes]", _count] = None
    minutes: Annotated[float | None, "A time budget, for answering and training.", _positive] = None
    batch_size: Annotated[int, "Prompts in an update.", whole(1, MAX_BATCH_SIZE)] = 8
    learning_rate: Annotated[
        float | None, "Relative to a tensor's size. [0.002, for a head 0.01]", _positive
    ] = None
    divergence: Annotated[str, f"{', '.join(DIVERGENCE_NAMES)}.", one_of(*DIVERGENCE_NAMES)] = (
        "forward_kl"
    )
    label_weight: Annotated[float, "The share of cross-entropy in the loss.", real(0, 1)] = 0.1
    holdout: Annotated[
        int | None, "Measure α on this many prompts from the end. [64 at most]", _count
    ] = None
    checkpoint_every: Annotated[int, "Steps between reports and checkpoints.", _count] = 200
    answers: Annotated[
        str | None, "A file for the target's answers, to share between runs.", _local_path
    ] = None
    block: Annotated[int | None, "Tokens that a head proposes. [3]", whole(1, MAX_GAMMA)] = None
    layers: Annotated[
        int | Sequence[int] | None, "A head's layers: how many, or which, as in [0,5]. [2]"
    ] = None
    rank: Annotated[
        int | None, "Of a head's bias from the previous token. [64]", whole(0, 4096)
    ] = None
    shortlist: Annotated[
        int | None, "A head proposes only this many commonest tokens. [all]", _count
    ] = None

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
