"""What `plan` is asked: the hardware, the lengths and the way of drafting."""

import dataclasses
import math
import numbers

from spec_jax.checkpoints.offloading import Offloading
from spec_jax.errors import InputError
from spec_jax.hardware.choice import default_storage, parse_dtype
from spec_jax.hardware.mesh import MeshOption, mesh_shape
from spec_jax.limits import (
    MAX_BATCH_SIZE,
    MAX_BEAMS,
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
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


@dataclasses.dataclass(frozen=True)
class Question:
    chip: str = "v4"
    mesh: MeshOption = None  # By default the target is split over as many devices as it can be.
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
        if (used := math.prod(self.mesh_shape)) != (devices := self.hardware.devices):
            raise InputError(f"the mesh has {used} devices, and {self.chip} has {devices}")
        if self.memory_limit is not None and devices > 1:
            raise InputError(f"memory_limit is for one device, and {self.chip} has {devices}")

    @property
    def hardware(self) -> Slice:
        return Slice.named(self.chip)

    @property
    def mesh_shape(self) -> tuple[int, int]:
        return mesh_shape(self.hardware.devices if self.mesh is None else self.mesh)

    @property
    def rows(self) -> int:
        """The batch, rounded up as the Decoder rounds it."""
        data = self.mesh_shape[0]
        return data * bucket(math.ceil(self.batch_size / data))

    @property
    def capacity(self) -> int:
        """The room for one output, likewise."""
        least = BEAM_CAPACITY if self.num_beams > 1 else DEFAULT_CAPACITY
        return bucket(self.max_new_tokens, least)

    def with_default_mesh(self, target: Config) -> "Question":
        """A slice with more devices than the target has heads gets several copies of it."""
        devices, most = self.hardware.devices, math.gcd(*target.split_sizes.values())
        if self.mesh is not None or devices <= target.heads or devices % most:
            return self
        return dataclasses.replace(self, mesh=f"data={devices // most},model={most}")

    def share(self, config: Config, draft: bool) -> Share:
        """With lengths rounded up as the Decoder rounds them."""
        data, model = self.mesh_shape
        return Share(
            config,
            parse_dtype(self.draft_dtype if draft else self.dtype)
            or default_storage(draft, self.hardware.chip),
            ways=1 if draft else model,
            rows=self.rows // data,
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
