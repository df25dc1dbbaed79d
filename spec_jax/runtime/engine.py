"""The loaded models, with the facts about them that sessions decide by."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from spec_jax.core.loop import Parts
from spec_jax.drafters.guess_source import policy_of
from spec_jax.drafters.policy import DraftPolicy
from spec_jax.drafters.summary import DraftSummary
from spec_jax.hardware import host
from spec_jax.hardware.choice import backend_of
from spec_jax.hardware.costs import Rates
from spec_jax.limits import MAX_BATCH_SIZE
from spec_jax.models.sizes import bytes_of, config_of
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.prefix_cache import PrefixCache
from spec_jax.runtime.shapes import DEFAULT_CAPACITY, SHORTEST_BUCKET, bucket


class Engine:
    """Threads and sessions may share one. Only its prefix cache holds anything of a request.

    Args:
        parts: The target, the drafter and the verifier.
        mesh: The devices that the weights are on, if there are several.
        shortest_bucket: Prompts are padded to this, or to a double of it.
        capacity: Likewise the room for output.
        bitwise: As for `load`.
        rates: The machine's, which decide how much to guess. By default, typical ones.
        prefix_cache: For the target.

    Attributes:
        backend: The target's, with its `traits`.
        config: The target's, or None for a caller's own model.
        policy: Decides how much to guess.
        summary: Adds up what the draft has done.
        weights: The leaves of `parts`, which is how programs take them.
        signature: Equal for engines that differ only in their weights' values. They share programs.
    """

    def __init__(
        self,
        parts: Parts,
        mesh: Mesh | None = None,
        shortest_bucket: int = SHORTEST_BUCKET,
        capacity: int = DEFAULT_CAPACITY,
        bitwise: bool | str = "auto",
        rates: Rates | None = None,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        host.refuse_forked_process()
        self.parts, self.mesh, self.bitwise = parts, mesh, bitwise
        self.shortest_bucket, self.capacity = shortest_bucket, capacity
        self.prefix_cache = prefix_cache
        self.backend, self.config = backend_of(parts.target), config_of(parts.target)
        self.traits = self.backend.traits
        self.rates = rates or self.traits.typical_rates
        self.supports_refill = parts.supports_refill

        self.policy = self._limited(policy_of(parts.target, parts.drafter, self.rates))
        self.summary = DraftSummary(self.policy)

        self.pinned_programs: dict[Hashable, Any] = {}  # See `programs.prepare`.
        self.weights, self.structure = jax.tree.flatten(parts)
        forms = hashlib.sha256(repr(list(map(_form, self.weights))).encode()).hexdigest()
        self.signature: tuple[Hashable, ...] = self.structure, forms, mesh

    def _limited(self, policy: DraftPolicy) -> DraftPolicy:
        """The drafter's policy, with the limits that the verifier, `bitwise` and the mesh set."""
        policy = dataclasses.replace(policy, data_shares=self.data_shares)
        if not self.parts.verifier.coupled:
            policy = dataclasses.replace(policy, tree_depth=0)
        if self.traits.batch_invariant or not self.bitwise:
            return policy
        # In blocks of one width, a wide tree takes several passes, and each fetches what has been
        # offloaded. A beam search's forest cannot be made bitwise at all.
        fetches = bool(policy.costs and policy.costs.target.fetching)
        if self.bitwise != "auto":
            depth = 0 if fetches else policy.tree_depth
            return dataclasses.replace(
                policy, bitwise_rows=MAX_BATCH_SIZE, tree_depth=depth, forest_depth=0
            )
        if fetches and (policy.given.nodes or (policy.gamma and policy.tree_depth)):
            return policy
        return dataclasses.replace(policy, bitwise_rows=self.data_shares * self.traits.bitwise_rows)

    def with_parts(self, parts: Parts) -> "Engine":
        shared = self.prefix_cache if parts.target is self.parts.target else None
        sizes = self.shortest_bucket, self.capacity
        return Engine(parts, self.mesh, *sizes, self.bitwise, self.rates, shared)

    def is_deterministic(self, options: RowOptions) -> bool:
        """Whether a row with these options has the same text whatever is guessed."""
        verifier = self.parts.verifier
        return (options.temperature == 0 or verifier.coupled) and not verifier.lossy

    @property
    def data_shares(self) -> int:
        """The devices that a batch is split over."""
        return 1 if self.mesh is None else self.mesh.shape["data"]

    @property
    def audio_positions(self) -> int:
        """The length of the target's encoder if that takes audio, and otherwise 0."""
        return (self.config.encoder_length or 0) if self.config and self.config.takes_audio else 0

    def pad_rows(self, rows: int) -> int:
        return self.data_shares * bucket(math.ceil(rows / self.data_shares))

    @functools.cached_property
    def weight_bytes(self) -> int:
        """What the models, and the prefix cache when it is full, take on one device."""
        return bytes_of(self.parts) + (self.prefix_cache.most_bytes if self.prefix_cache else 0)

    @functools.cached_property
    def eager_rounds(self) -> int:
        """The rounds in a dispatch, for a caller who is waiting for each token."""
        enough = self.traits.dispatch_bytes // max(bytes_of(self.parts.target), 1)
        return int(min(max(enough, 1), 16))

    @property
    def most_rounds(self) -> int:
        """The rounds in any other dispatch."""
        return max(self.traits.dispatch_rounds, self.eager_rounds)


def _form(leaf: Any) -> tuple[object, ...]:
    """All of a weight that a program is compiled for."""
    return np.shape(leaf), str(getattr(leaf, "dtype", type(leaf))), getattr(leaf, "sharding", None)
