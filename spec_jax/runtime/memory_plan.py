"""How many rows fit on a device, beside the weights.

The plan goes by the device's whole memory and not by what is free just now, so that a run makes
the same batches each time. It is for rows that reach their token limit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from spec_jax.drafters.known_text import most_guesses
from spec_jax.errors import InputError
from spec_jax.hardware.memory import describe_room, device_bytes
from spec_jax.hardware.mesh import from_first_process
from spec_jax.hardware.xla import query_block
from spec_jax.limits import MAX_PROMPT_TOKENS
from spec_jax.models.sizes import bytes_of
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import PartsVariant
from spec_jax.runtime.requests import Request
from spec_jax.runtime.row_programs import StateShape
from spec_jax.runtime.shapes import BEAM_CAPACITY, SMALL_BATCH, BeamKind, Shape, bucket

ROWS_SHARE = 0.5  # Of what the weights leave. The rest is for a prefill, and for other programs.
PREFIX_CACHE_SHARE, LARGEST_PREFIX_CACHE = 0.1, 4 << 30  # Likewise, unless a size is given.
FLOAT_BYTES = 4
# Arrays with a block of logits for each row that a round holds at once: the target's and their
# processed form and, when sampling, their filtered form, the noise and the draft's.
GREEDY_COPIES, SAMPLING_COPIES = 2, 5
SCORES_COPIES = 2  # Of one layer's attention scores, if the backend stores them.
HIDDEN_COPIES = 5  # Of a layer's input, for each token.


class Plan(NamedTuple):
    """Bytes on one device."""

    weights: float
    row: float  # Its state, and its share of a round's temporaries.
    prefill: float  # The temporaries of the prompts that are prefilled together.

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


def shape_for(
    engine: Engine, rows: int, prompt_tokens: int, new_tokens: int, beams: BeamKind | None = None
) -> Shape:
    """The compiled sizes that hold these, whether or not they fit."""
    least = min(engine.capacity, BEAM_CAPACITY) if beams else engine.capacity
    prompt = bucket(prompt_tokens, engine.shortest_bucket)
    return Shape(engine.pad_rows(rows), prompt, bucket(new_tokens, least), beams)


def fitting(engine: Engine, shape: Shape, sampled: bool = True) -> Shape:
    """The shape, with fewer rows if need be. It is an InputError if not even one row would fit."""
    if shape.rows == engine.data_shares and surely_fits(engine, shape):
        return shape
    most = engine.data_shares * plan(engine, shape, sampled).most_rows(engine.mesh)
    return shape._replace(rows=min(shape.rows, most))


def check_fits(engine: Engine, request: Request) -> None:
    """Refuses a request that would not fit even by itself."""
    options = request.options
    fitting(engine, shape_for(engine, 1, len(request.ids), options.max_new_tokens, options.beams))


def holds(engine: Engine, shape: Shape) -> bool:
    """Whether there is room for all of its rows."""
    whole = plan(engine, shape)
    return shape.rows * whole.row <= whole.budget


def fitting_together(engine: Engine, shapes: Sequence[Shape]) -> list[Shape]:
    """For batches that exist side by side: the largest is halved until they all fit."""
    found = [fitting(engine, shape) for shape in shapes]
    plans = [plan(engine, shape) for shape in found]
    each_row = [each.row / engine.data_shares for each in plans]
    whole = max(plans, key=lambda each: each.prefill)
    while sum(sizes := [s.rows * b for s, b in zip(found, each_row, strict=True)]) > whole.budget:
        reducible = [i for i, shape in enumerate(found) if shape.rows > engine.data_shares]
        if not reducible:
            whole._replace(row=sum(sizes)).check_one_row()
            break
        largest = max(reducible, key=sizes.__getitem__)
        found[largest] = found[largest]._replace(rows=found[largest].rows // 2)
    return found


def surely_fits(engine: Engine, shape: Shape) -> bool:
    """Whether one row fits with much to spare, which saves tracing the models to plan for it."""
    if engine.config is None:  # Nothing is known of a caller's own model.
        return True
    slots = shape.capacity * (shape.beams.beams if shape.beams else 1)
    row = FLOAT_BYTES * engine.config.cached_numbers(shape.prompt, slots)
    row += pass_bytes(engine, shape.prompt, shape.prompt)
    return 8 * row < device_bytes() - engine.weight_bytes


def plan(engine: Engine, shape: Shape, sampled: bool = True) -> Plan:
    """For a batch of this shape, whose rows may sample if `sampled`."""
    parts, shares = PartsVariant.of(engine, shape), engine.data_shares
    guesses = max(parts.most_guesses, 0 if shape.beams else most_guesses(shape.rows))
    block = max(parts.beams + guesses, parts.block_width or 0)
    ways = 1 if engine.mesh is None else engine.mesh.shape["model"]
    one_row_each = StateShape(parts, shares, shape.prompt, shape.capacity, parts.draft.steps > 0)
    row: float = bytes_of(one_row_each.abstract(engine))
    row += pass_bytes(engine, block, shape.prompt + parts.beams * shape.capacity) / ways
    logits = FLOAT_BYTES * block * engine.parts.target.vocab_size
    row += (SAMPLING_COPIES if sampled else GREEDY_COPIES) * logits

    together = min(shape.rows, max(MAX_PROMPT_TOKENS // shape.prompt, 1))
    if together < shape.rows or shape.rows > SMALL_BATCH:  # As the scheduler decides.
        together = min(together, max(engine.traits.prefill_tokens // shape.prompt, 1))
    prefill = math.ceil(together / shares) * pass_bytes(engine, shape.prompt, shape.prompt) / ways
    return Plan(engine.weight_bytes, row, prefill)


def pass_bytes(engine: Engine, tokens: int, slots: int) -> int:
    """The temporaries of the target's pass over one row's tokens. 0 for a caller's own model."""
    if (config := engine.config) is None:
        return 0
    floats = tokens * (HIDDEN_COPIES * config.width + (2 + config.gated) * config.mlp_width)
    relative = config.position_buckets > 0
    if engine.traits.stores_scores:
        # T5's position bias is one more array like the scores, made from a one-hot.
        arrays = max(SCORES_COPIES * config.heads, config.position_buckets)
        floats += min(tokens, query_block(slots)) * slots * (arrays + relative * config.heads)
    return FLOAT_BYTES * floats + tokens * slots * (1 + relative)  # The mask, and T5's buckets.


def prefix_cache_bytes(weights: float) -> int:
    """The prefix cache's size, if the caller has not chosen one."""
    return int(min(PREFIX_CACHE_SHARE * max(device_bytes() - weights, 0), LARGEST_PREFIX_CACHE))
