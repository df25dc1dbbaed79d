"""The loop's parts on their devices, with the sizes that suit them."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from spec_jax.core import loop, optional
from spec_jax.core.beams import BeamParts
from spec_jax.core.bitwise import SPARE_SLOTS
from spec_jax.core.protocols import Drafter, Tokens
from spec_jax.drafters.forest_choice import forest_drafter
from spec_jax.drafters.guess_costs import GuessCosts
from spec_jax.drafters.known_text import most_guesses
from spec_jax.drafters.tree import Tree
from spec_jax.drafters.tree_choice import paying_tree
from spec_jax.hardware import costs, host
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.mesh import put
from spec_jax.hardware.rates import Rates
from spec_jax.limits import MAX_BATCH_SIZE, MAX_PROMPT_TOKENS
from spec_jax.models.linen import LinenModel
from spec_jax.runtime import audio, beam_programs, memory_plan, row_programs
from spec_jax.runtime.audio import EncodedAudio
from spec_jax.runtime.memory_plan import Plan
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.prefix_cache import BLOCK, PrefixCache
from spec_jax.runtime.requests import TimestampIds
from spec_jax.runtime.shapes import (
    BEAM_CAPACITY,
    DEFAULT_CAPACITY,
    SHORTEST_BUCKET,
    SMALL_BATCH,
    BeamKind,
    Shape,
    bucket,
)


class Engine:
    """Threads and sessions may share one. Only its prefix cache holds anything of a request.

    Args:
        parts: The target, the drafter and the verifier.
        mesh: The devices that the weights are on, if there are several.
        shortest_bucket: Prompts are padded to this, or to a double of it.
        capacity: Likewise the room for output.
        bitwise: As for `load`.
        rates: The machine's, which decide the size of a tree or a forest. By default, typical ones.
        prefix_cache: For the target, if it runs on the CPU kernel.
        timestamp_ids: For a target that takes audio.
    """

    def __init__(
        self,
        parts: loop.Parts,
        mesh: Mesh | None = None,
        shortest_bucket: int = SHORTEST_BUCKET,
        capacity: int = DEFAULT_CAPACITY,
        bitwise: bool | str = "auto",
        rates: Rates | None = None,
        prefix_cache: PrefixCache | None = None,
        timestamp_ids: TimestampIds | None = None,
    ) -> None:
        host.refuse_forked_process()
        self.parts = parts
        self.mesh = mesh
        self.shortest_bucket = shortest_bucket
        self.capacity = capacity
        self.bitwise = bitwise
        self.prefix_cache = prefix_cache
        self.timestamp_ids = timestamp_ids
        self._backend = costs.backend_of(parts.target)
        self.rates = rates or costs.typical_rates(self._backend)
        # None unless `gamma` is "auto".
        self.guess_costs: GuessCosts | None = getattr(parts.drafter, "guess_costs", None)
        self.fixed_rounds = costs.has_fixed_rounds(parts.target)
        leaves, structure = jax.tree.flatten(parts)
        # Engines that differ only in the values of their weights share their programs.
        arrays = tuple((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
        self.signature: Hashable = structure, arrays, mesh
        self.target_bytes = memory_plan.bytes_of(parts.target)
        self._weight_bytes = memory_plan.bytes_of(parts)
        self._weight_bytes += prefix_cache.most_bytes if prefix_cache else 0
        self._fitting: set[Shape] = set()  # Single rows, which every request is checked as.
        self._guess_costs: dict[Shape, GuessCosts | None] = {}
        self._row_shapes: dict[tuple[Shape, Shape], Any] = {}

    def with_parts(self, parts: loop.Parts) -> "Engine":
        shared = self.prefix_cache if parts.target is self.parts.target else None
        sizes = self.shortest_bucket, self.capacity
        return Engine(
            parts, self.mesh, *sizes, self.bitwise, self.rates, shared, self.timestamp_ids
        )

    def is_bitwise(self, rows: int) -> bool:
        """Whether a batch of this many rows runs the target on blocks of one width."""
        target, drafter, _ = self.parts
        if not isinstance(target, LinenModel) or isinstance(drafter, Tree):
            return False
        if self.bitwise != "auto":
            return bool(self.bitwise)
        free_rows = self.data_shares * costs.free_block_rows(self._backend)
        return rows <= free_rows and drafter.gamma < SPARE_SLOTS

    def parts_for(self, shape: Shape) -> Any:
        """The `Parts`, or for beams the `BeamParts`, that a batch of this shape runs."""
        if shape.beams is not None:
            return self._beam_parts(shape.beams, shape.rows)
        if tree := self.default_tree(shape.rows):
            return self.parts._replace(drafter=tree)
        if not self.is_bitwise(shape.rows):
            return self.parts
        assert isinstance(self.parts.target, LinenModel)
        target = self.parts.target.replace(block_width=costs.ACCELERATOR_BLOCK)
        return self.parts._replace(target=target)

    def default_tree(self, rows: int) -> Drafter | None:
        """The tree, if any, that takes the place of the drafter's chain in a batch of this size."""
        target, drafter, verifier = self.parts
        if not verifier.coupled or not self._allows_trees:
            return None
        return paying_tree(target, drafter, rows, self.rates)

    @property
    def uses_kernel(self) -> bool:
        return isinstance(self._backend, KernelBackend)

    @property
    def _allows_trees(self) -> bool:
        """XLA cannot make a tree, or a forest, bitwise."""
        return self.bitwise is not True or self.uses_kernel

    def _beam_parts(self, kind: BeamKind, rows: int) -> BeamParts:
        target, drafter, _ = self.parts
        parts = BeamParts(target, beam_programs.rules_of(kind, []))
        if not self._allows_trees:
            return parts
        return parts._replace(
            drafter=forest_drafter(
                target, drafter, kind.beams, rows // self.data_shares, self.rates
            )
        )

    @property
    def audio_positions(self) -> int:
        """The length of the target's encoder if that takes audio, and otherwise 0."""
        config = memory_plan.config_of(self.parts.target)
        return (config.encoder_length or 0) if config and config.takes_audio else 0

    @functools.cached_property
    def silence(self) -> EncodedAudio | None:
        """What a request with no audio hears, if the target takes any. A server warms up on it."""
        if not self.audio_positions:
            return None
        frames = audio.window_frames(self.parts)
        blank = {bins: np.zeros((frames, bins), np.float32) for bins in audio.mel_bins(self.parts)}
        return self.encode_audio(blank)

    def encode_audio(self, features: Mapping[int, np.ndarray]) -> EncodedAudio:
        """Runs the encoder on one window: [frames, bins], for each of `audio.mel_bins`."""
        placed = {bins: put(each[None], self.mesh) for bins, each in features.items()}
        return EncodedAudio(self.parts, placed, self.signature)

    @functools.cached_property
    def supports_refill(self) -> bool:
        return self.parts.supports_refill

    def may_steer(self, options: RowOptions) -> bool:
        """Whether a row with these options has the same text whatever is guessed."""
        verifier = self.parts.verifier
        return (options.temperature == 0 or verifier.coupled) and not verifier.lossy

    def guess_costs_of(self, shape: Shape) -> GuessCosts | None:
        """That of the drafter in a batch of this shape. A tree and a forest have none."""
        if shape not in self._guess_costs:
            self._guess_costs[shape] = (
                None if shape.beams else getattr(self.parts_for(shape).drafter, "guess_costs", None)
            )
        return self._guess_costs[shape]

    def chunk_size(self, width: int) -> int | None:
        """The tokens of a pass, if prompts of this padded width can be read in parts.

        An encoder's cannot.
        """
        config, chunk = memory_plan.config_of(self.parts.target), costs.chunk_tokens()
        if config is None or config.has_encoder or not self.supports_refill:
            return None
        if self.prefix_cache:  # A pass must end within the width, so the last may read some again.
            chunk = min(chunk, max(width // 4, BLOCK))
        return chunk if width > chunk and width % chunk == 0 else None

    def default_batch_size(self, options: RowOptions) -> int:
        """A draft that cannot be cut short as the batch grows pays only in a small one."""
        if options.beams:  # Each beam is a token of the pass.
            return min(
                self.data_shares * bucket(max(costs.full_batch() // options.num_beams, 1)),
                MAX_BATCH_SIZE,
            )
        follows_load = self.guess_costs is not None and self.may_steer(options)
        can_fill = self.supports_refill and (self.parts.drafter.gamma == 0 or follows_load)
        # With `bitwise` every row is a whole block, and the size must not depend on the draft.
        small = self.bitwise is True or not can_fill
        rows = costs.largest_paying_batch() if small else costs.full_batch()
        return min(self.data_shares * rows, MAX_BATCH_SIZE)

    @property
    def data_shares(self) -> int:
        """The devices that a batch is split over."""
        return 1 if self.mesh is None else self.mesh.shape["data"]

    def pad_rows(self, rows: int) -> int:
        return self.data_shares * bucket(math.ceil(rows / self.data_shares))

    def shape(
        self,
        rows: int,
        prompt_tokens: int,
        new_tokens: int,
        beams: BeamKind | None = None,
        sampled: bool = True,
    ) -> Shape:
        """The compiled sizes that hold these, with fewer rows if the memory plan says so.

        It is an InputError if not even one row would fit.
        """
        prompt = bucket(prompt_tokens, self.shortest_bucket)
        shape = Shape(self.pad_rows(rows), prompt, self.capacity_for(new_tokens, beams), beams)
        slots = shape.capacity * (beams.beams if beams else 1)
        alone = shape.rows == self.data_shares
        if alone and (shape in self._fitting or self._is_small(prompt, slots)):
            self._fitting.add(shape)
            return shape
        fitting = self.plan(shape, sampled).most_rows(self.mesh)
        return shape._replace(rows=min(shape.rows, self.data_shares * fitting))

    def holds(self, rows: int, prompt_tokens: int, new_tokens: int) -> bool:
        """Whether the memory plan has room for all these rows."""
        plan = self.plan(Shape(rows, bucket(prompt_tokens), new_tokens))
        return rows * plan.row <= plan.budget

    def fitting_together(self, shapes: Sequence[Shape]) -> list[Shape]:
        """For batches that exist side by side: the largest is halved until they all fit."""
        fitting = [shape._replace(rows=self.shape(*shape).rows) for shape in shapes]
        plans = {shape: self.plan(shape) for shape in fitting}
        each_row = [plans[shape].row / self.data_shares for shape in fitting]
        whole = max(plans.values(), key=lambda plan: plan.prefill)
        while (
            sum(sizes := [s.rows * b for s, b in zip(fitting, each_row, strict=True)])
            > whole.budget
        ):
            reducible = [i for i, shape in enumerate(fitting) if shape.rows > self.data_shares]
            if not reducible:
                whole._replace(row=sum(sizes)).check_one_row()
                break
            largest = max(reducible, key=sizes.__getitem__)
            fitting[largest] = fitting[largest]._replace(rows=fitting[largest].rows // 2)
        return fitting

    def _is_small(self, prompt: int, slots: int) -> bool:
        return memory_plan.is_small(self.parts.target, self._weight_bytes, prompt, slots)

    def plan(self, shape: Shape, sampled: bool = True) -> Plan:
        parts, beams = self.parts_for(shape), shape.beams.beams if shape.beams else 1
        guesses = parts.drafter and (parts.drafter.size if shape.beams else parts.drafter.gamma)
        guesses = guesses if shape.beams else max(guesses, most_guesses(shape.rows))
        block = max(beams + (guesses or 0), optional.block_width(parts.target) or 0)
        slots = shape.prompt + beams * shape.capacity
        row = memory_plan.row_bytes(
            self.row_shapes(shape), parts.target, block, slots, sampled, self.mesh
        )
        together = min(shape.rows, max(MAX_PROMPT_TOKENS // shape.prompt, 1))
        if together < shape.rows or shape.rows > SMALL_BATCH:  # As the scheduler decides.
            together = min(together, max(costs.prefill_tokens() // shape.prompt, 1))
        reading = memory_plan.pass_bytes(parts.target, shape.prompt, shape.prompt)
        ways = 1 if self.mesh is None else self.mesh.shape["model"]
        return Plan(self._weight_bytes, row, -(-together // self.data_shares) * reading / ways)

    def capacity_for(self, new_tokens: int, beams: BeamKind | None) -> int:
        return bucket(new_tokens, min(self.capacity, BEAM_CAPACITY) if beams else self.capacity)

    def row_shapes(self, shape: Shape, sizes: Shape | None = None) -> Any:
        """The state of one row of such a batch, with a ShapeDtypeStruct for each array.

        `sizes` are those of a reading for that batch, in place of the batch's own.
        """
        own = sizes or shape

        def start(parts: Any) -> Any:
            prompts = Tokens(jnp.zeros((1, own.prompt), np.int32), jnp.ones(1, np.int32))
            return row_programs.prefill(parts, prompts, own.capacity, True)

        if (shape, own) not in self._row_shapes:
            self._row_shapes[shape, own] = jax.eval_shape(start, self.parts_for(shape))
        return self._row_shapes[shape, own]
