"""What `plan` is asked: the hardware, the lengths and the way of drafting."""

import dataclasses
import math
import numbers

from spec_jax.checkpoints.offloading import Offloading
from spec_jax.drafters.policy import FOREST_DEPTH, DraftShape
from spec_jax.errors import InputError
from spec_jax.hardware.choice import default_storage, parse_dtype
from spec_jax.hardware.mesh import MeshOption, mesh_shape
from spec_jax.hardware.traits import ACCELERATOR
from spec_jax.limits import (
    MAX_BATCH_SIZE,
    MAX_BEAMS,
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
    MAX_TREE,
    check_gamma,
    check_tree,
    check_whole_number,
    parse_size,
)
from spec_jax.loading.rules import choose_verifier
from spec_jax.models.config import Config
from spec_jax.planning.chips import Slice
from spec_jax.planning.roofline import Share
from spec_jax.runtime.shapes import BEAM_CAPACITY, DEFAULT_CAPACITY, SHORTEST_BUCKET, bucket

USUAL_GUESSES = 8  # In a forest, for each beam.


@dataclasses.dataclass(frozen=True)
class Question:
    chip: str = "v4"
    mesh: MeshOption = None  # By default the target is split over as many chips as it can be.
    input_length: int = 512
    max_new_tokens: int = 256
    batch_size: int = 1
    alpha: float = 0.75
    gamma: int | str = "auto"
    tree: int | None = None
    verifier: str = "auto"
    dtype: str = "auto"
    draft_dtype: str = "auto"
    num_beams: int = 1
    memory_limit: int | str | None = None

    def __post_init__(self) -> None:
        check_whole_number("input_length", self.input_length, 1, MAX_PROMPT_TOKENS)
        check_whole_number("max_new_tokens", self.max_new_tokens, 1, MAX_NEW_TOKENS)
        check_whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_whole_number("num_beams", self.num_beams, 1, MAX_BEAMS)
        check_gamma(self.gamma)
        check_tree(self.tree)
        choose_verifier(self.verifier, for_tree=self.tree is not None)
        if not isinstance(self.alpha, numbers.Real) or not 0 <= self.alpha <= 1:
            raise InputError(f"alpha is a probability, from 0 to 1, not {self.alpha!r}")
        if (used := math.prod(self.mesh_shape)) != (chips := self.hardware.chips):
            raise InputError(f"the mesh has {used} chips, and {self.chip} has {chips}")
        if self.memory_limit is not None and chips > 1:
            raise InputError("memory_limit offloads from one chip; leave it out, or name one chip")

    @property
    def hardware(self) -> Slice:
        return Slice.named(self.chip)

    @property
    def mesh_shape(self) -> tuple[int, int]:
        return mesh_shape(self.hardware.chips if self.mesh is None else self.mesh)

    @property
    def forest(self) -> DraftShape | None:
        """The guesses of a beam search."""
        if self.num_beams == 1:
            return None
        deepest = FOREST_DEPTH if self.gamma == "auto" else int(self.gamma)
        size = self.tree or min(USUAL_GUESSES * self.num_beams, MAX_TREE)
        return DraftShape.forest(size, self.num_beams, deepest)

    @property
    def capacity(self) -> int:
        """The room for one output, rounded up as the Decoder rounds it."""
        return bucket(self.max_new_tokens, BEAM_CAPACITY if self.forest else DEFAULT_CAPACITY)

    @property
    def block(self) -> int:
        """The tokens in a verification. All are computed, whether they are used or not."""
        if self.forest:
            return self.num_beams + self.forest.nodes
        return 1 + (
            self.tree or (ACCELERATOR.widest_block - 1 if self.gamma == "auto" else int(self.gamma))
        )

    def with_default_mesh(self, target: Config) -> "Question":
        """A slice with more chips than the target has heads gets several copies of it."""
        chips, most = self.hardware.chips, math.gcd(*target.split_sizes.values())
        if self.mesh is not None or chips <= target.heads or chips % most:
            return self
        return dataclasses.replace(self, mesh=f"data={chips // most},model={most}")

    def share(self, config: Config, draft: bool) -> Share:
        """With lengths rounded up as the Decoder rounds them."""
        data, model = self.mesh_shape
        return Share(
            config,
            parse_dtype(self.draft_dtype if draft else self.dtype)
            or default_storage(draft, self.hardware.chip),
            ways=1 if draft else model,
            rows=bucket(math.ceil(self.batch_size / data)),
            prompt=bucket(self.input_length, SHORTEST_BUCKET),
            output=self.num_beams * self.capacity,
        )

    def target_share(self, target: Config, draft: Config) -> Share:
        """With what `memory_limit` offloads, beside this draft."""
        share = self.share(target, draft=False)
        if self.memory_limit is None:
            return share
        limit = parse_size("memory_limit", self.memory_limit)
        taken = Offloading.uniform(draft, self.share(draft, True).storage, to_disk=False).total
        offloading = Offloading.uniform(target, share.storage, to_disk=False)
        offloading.check("the target", limit, taken)
        return dataclasses.replace(share, offloaded=tuple(offloading.offloaded(limit - taken)))
