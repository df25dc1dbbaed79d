"""The policy for files and single calls: a batch is shaped for the requests at hand."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from spec_jax.errors import InputError
from spec_jax.limits import MAX_BATCH_SIZE, MAX_PROMPT_TOKENS
from spec_jax.runtime import memory_plan
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.features import Features
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.parts_variants import is_bitwise
from spec_jax.runtime.plans import Assignment, BatchView, Entry, Habits
from spec_jax.runtime.requests import Request
from spec_jax.runtime.shapes import Shape, bucket

# A pass is cheaper by the token for several prompts than for one, so new requests wait until this
# share of the rows is free.
REFILL_SHARE = 1 / 4
MOST_PADDING = 4  # A request does not join rows with more than this many times the room it needs.
# Where padding is free, a single row has at least this much room, so that most calls share a loop.
ROOMY_PROMPT, ROOMY_CAPACITY = 512, 1024


def default_batch_size(engine: Engine, options: RowOptions) -> int:
    """A draft that cannot be cut short as the batch grows pays only in a small one."""
    traits, policy = engine.traits, engine.policy
    if options.beams:  # Each beam is a token of the pass.
        rows = bucket(max(traits.full_batch // options.num_beams, 1))
    else:
        adapts = policy.gamma > 0 and engine.is_deterministic(options)
        can_fill = engine.supports_refill and (adapts or not policy.given.steps)
        # With `bitwise` every row is a whole block, and the size must not depend on the draft.
        rows = (
            traits.full_batch if can_fill and engine.bitwise is not True else traits.drafting_batch
        )
    return min(engine.data_shares * rows, MAX_BATCH_SIZE)


class FittedShapes:
    """One batch at a time. Whenever it is empty, it is shaped for the first requests in line.

    Args:
        engine: The models.
        end_tokens: The session's.
        batch_size: The most rows.
    """

    habits = Habits()

    def __init__(self, engine: Engine, end_tokens: Sequence[int], batch_size: int) -> None:
        self._engine, self._end_tokens, self.batch_size = engine, end_tokens, batch_size

    def check(self, request: Request) -> None:
        if request.end_tokens:
            raise InputError("this session's rows share its end tokens; give them to Session")
        memory_plan.check_fits(self._engine, request)

    def assign(self, line: Iterator[Entry], batches: Mapping[Shape, BatchView]) -> list[Assignment]:
        engine, first = self._engine, list(itertools.islice(line, self.batch_size))
        for batch in batches.values():
            joining = self._joining(batch, first) if engine.supports_refill else []
            # A draft changes when rows finish. With `bitwise`, that must not change the shapes
            # that a request meets, so it joins an empty batch as it would a running one.
            keeps_shape = joining and batch.shape.rows > 1 and is_bitwise(engine, batch.shape.rows)
            if batch.running or not first or keeps_shape:
                return [Assignment(batch, joining)]
        if not first:
            return []
        shape = self._shape_for(first)
        batch = batches.get(shape, BatchView(shape))._replace(is_new=True)
        return [Assignment(batch, self._joining(batch, first))]

    def features(self, shape: Shape, requests: Sequence[Request]) -> Features:
        static_loops = self._engine.traits.static_loops
        return Features.needed_by(requests, shape, len(self._end_tokens), static_loops)

    def may_skip_draft(self, shape: Shape) -> bool:
        return True

    def prompt_width(self, shape: Shape, tokens: int) -> int:
        return bucket(tokens, self._engine.shortest_bucket)

    def refill_rows(self, shape: Shape) -> int:
        refills = self._engine.supports_refill
        return min(
            max(int(REFILL_SHARE * shape.rows), 1) if refills else shape.rows, self.batch_size
        )

    def _shape_for(self, line: list[Entry]) -> Shape:
        """With room for the first requests in line, as many as will then fit."""
        engine, rows = self._engine, self.batch_size
        while True:
            first = [entry.request for entry in line[:rows]]
            longest = max(len(request.ids) for request in first)
            limit = max(request.options.max_new_tokens for request in first)
            sampled = any(request.options.temperature for request in first)
            wanted = memory_plan.shape_for(engine, rows, longest, limit, first[0].options.beams)
            shape = memory_plan.fitting(engine, wanted, sampled)
            one_pass_fits = shape.rows * shape.prompt <= MAX_PROMPT_TOKENS or rows == 1
            if shape.rows >= rows and (engine.supports_refill or one_pass_fits):
                return self._with_spare_room(shape)
            rows = bucket(rows) // 2

    def _with_spare_room(self, shape: Shape) -> Shape:
        engine = self._engine
        # The prompts of a model that takes audio all have one width as it is.
        is_free = (
            engine.traits.skips_padding and engine.supports_refill and not engine.audio_positions
        )
        if shape.rows > 1 or shape.beams or not is_free:
            return shape
        roomy = Shape(1, max(shape.prompt, ROOMY_PROMPT), max(shape.capacity, ROOMY_CAPACITY))
        return roomy if memory_plan.surely_fits(engine, roomy) else shape

    def _joining(self, batch: BatchView, line: list[Entry]) -> list[Entry]:
        engine, shape = self._engine, batch.shape
        free = min(self.batch_size, shape.rows) - len(batch.running)
        present = [*batch.running, *line]

        def can_join(entry: Entry) -> bool:
            options, first = entry.request.options, present[0].request.options
            sizes = len(entry.prompt), options.max_new_tokens, options.beams
            _, prompt, capacity, _ = memory_plan.shape_for(engine, 1, *sizes)
            return (
                prompt <= shape.prompt
                and options.max_new_tokens <= shape.capacity
                and (
                    batch.is_new
                    or shape.prompt + shape.capacity <= MOST_PADDING * (prompt + capacity)
                )
                and options.beams == shape.beams
                and options.logits_fn is first.logits_fn
                and (engine.supports_refill or options.sampling == first.sampling)
            )

        return list(itertools.takewhile(can_join, line[: max(free, self.refill_rows(shape))]))
