"""How many rows fit on a device, beside the weights.

The plan goes by the device's whole memory and not by what is free just now, so that a run makes
the same batches each time. It is for rows that reach their token limit.
"""

import math
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from spec_jax.errors import InputError
from spec_jax.hardware.costs import backend_of
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.hardware.memory import describe_room, device_bytes
from spec_jax.hardware.mesh import from_first_process
from spec_jax.hardware.xla import query_block
from spec_jax.models.config import Config

ROWS_SHARE = 0.5  # Of what the weights leave. The rest is for a prefill, and for other programs.
PREFIX_CACHE_SHARE, LARGEST_PREFIX_CACHE = 0.1, 4 << 30  # Likewise, unless a size is given.
FLOAT_BYTES = 4
# Arrays with a block of logits for each row that a round holds at once: the target's and their
# processed form and, when sampling, their filtered form, the noise and the draft's.
GREEDY_COPIES, SAMPLING_COPIES = 2, 5
SCORES_COPIES = 2  # Through XLA, of one layer's attention scores. The kernel never stores them.
HIDDEN_COPIES = 5  # Of a layer's input, for each token.


class Plan(NamedTuple):
    """Bytes on one device."""

    weights: float
    row: float  # Its state, and its share of a round's temporaries.
    prefill: float  # The temporaries of the prompts that are read together.

    def peak(self, rows: int) -> float:
        return self.weights + rows * self.row + self.prefill

    @property
    def budget(self) -> float:
        """For all the rows."""
        free = device_bytes() - self.weights
        return min(ROWS_SHARE * free, free - self.prefill)

    def check_one_row(self) -> None:
        if self.peak(1) > (room := device_bytes()):
            raise InputError(
                f"one prompt of this length and token limit needs {self.peak(1) / 1e9:.1f} GB with "
                f"the weights, and {describe_room(room)}; lower max_new_tokens, "
                "num_beams or tree, shorten the prompt, or use a smaller dtype, a mesh or "
                "memory_limit"
            )

    def most_rows(self, mesh: Mesh | None) -> int:
        """A power of two for each device, or an InputError if not even one row fits."""
        self.check_one_row()
        rows = 2 ** int(math.log2(min(max(self.budget / self.row, 1), 2**30)))
        return int(from_first_process(lambda: rows, mesh))


def row_bytes(
    row: Any, target: Any, block: int, slots: int, sampled: bool, mesh: Mesh | None
) -> float:
    """For one row of a batch.

    Args:
        row: The shapes of its state.
        target: The model.
        block: The tokens that a pass of the target takes for it.
        slots: Those that they may attend to.
        sampled: Whether it may sample.
        mesh: The devices, if there are several.
    """
    ways = 1 if mesh is None else mesh.shape["model"]  # They share out the target's cache.
    shared_out = bytes_of(row.cache) + pass_bytes(target, block, slots)
    logits = (
        (SAMPLING_COPIES if sampled else GREEDY_COPIES) * FLOAT_BYTES * block * target.vocab_size
    )
    return float(shared_out / ways + bytes_of(row._replace(cache=None)) + logits)


def pass_bytes(model: Any, tokens: int, slots: int) -> float:
    """The temporaries of a pass over one row's tokens. 0 for a caller's own model."""
    if (config := config_of(model)) is None:
        return 0
    return _pass_bytes(config, isinstance(model.module.backend, KernelBackend), tokens, slots)


def prefix_cache_bytes(weights: float) -> int:
    """The prefix cache's size, if the caller has not chosen one."""
    return int(min(PREFIX_CACHE_SHARE * max(device_bytes() - weights, 0), LARGEST_PREFIX_CACHE))


def is_small(target: Any, weights: float, prompt: int, slots: int) -> bool:
    """Whether one row surely fits, which saves tracing the models to plan for it."""
    if (config := config_of(target)) is None:  # Nothing is known of a caller's own model.
        return True
    own = FLOAT_BYTES * config.cached_numbers(prompt, slots) + pass_bytes(target, prompt, prompt)
    return 8 * own < device_bytes() - weights


def config_of(model: Any) -> Config | None:
    """None for a caller's own model."""
    return model.module.config if backend_of(model) else None


def _pass_bytes(config: Config, kernel: bool, tokens: int, slots: int) -> float:
    floats = tokens * (HIDDEN_COPIES * config.width + (2 + config.gated) * config.mlp_width)
    relative = config.position_buckets > 0
    if not kernel:  # T5's position bias is one more array like the scores, made from a one-hot.
        arrays = (
            max(SCORES_COPIES * config.heads, config.position_buckets) + relative * config.heads
        )
        floats += min(tokens, query_block(slots)) * slots * arrays
    return FLOAT_BYTES * floats + tokens * slots * (1 + relative)  # The mask, and T5's buckets.


def bytes_of(tree: Any) -> int:
    """What its arrays take on one device. One that occurs twice counts once."""

    def on_one_device(array: Any) -> int:
        sharding = getattr(array, "sharding", None)
        if getattr(sharding, "memory_kind", None) == "pinned_host":
            return 0
        shape = array.shape if sharding is None else sharding.shard_shape(array.shape)
        return int(math.prod(shape) * array.dtype.itemsize)

    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")}
    return sum(map(on_one_device, arrays.values()))
