"""Two policies for the shapes of batches: fitted to the requests, or fixed as a server's are."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from spec_jax.errors import InputError
from spec_jax.limits import MAX_PROMPT_TOKENS
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import FIXED_END_TOKENS, FIXED_NGRAM, Request, TableSizes
from spec_jax.runtime.scheduler import BatchView, Entry
from spec_jax.runtime.shapes import BeamKind, Shape, bucket

# A pass is cheaper by the token for several prompts than for one, so new requests wait until this
# share of the rows is free.
REFILL_SHARE = 1 / 4
MOST_PADDING = 4  # A request does not join rows with more than this many times the room it needs.
LEAST_TABLE_SIZES = TableSizes(
    bad_words=128, bad_word_length=16, listed_tokens=128, biased_tokens=512
)
SHORTEST_WIDTH, WIDTH_STEP = 128, 8  # A server reads prompts at few widths, since each is compiled.

Assignment = list[tuple[BatchView, list[Entry]]]


@dataclasses.dataclass
class FittedShapes:
    """One batch at a time. Whenever it is empty, it is shaped for the first requests in line."""

    engine: Engine
    batch_size: int
    table_sizes: TableSizes | None = None

    def check(self, request: Request) -> None:
        if request.end_tokens:
            raise InputError("this session's rows share its end tokens; give them to Session")
        _check_prediction(self.engine, request)
        options = request.options
        self.engine.shape(1, len(request.ids), options.max_new_tokens, options.beams)

    def assign(self, line: Iterator[Entry], batches: Mapping[Shape, BatchView]) -> Assignment:
        engine, first = self.engine, list(itertools.islice(line, self.batch_size))
        for batch in batches.values():
            if batch.running or not first:
                return [(batch, self._joining(batch, first) if engine.supports_refill else [])]
            # A draft changes when rows finish. With `bitwise`, that must not change the shapes
            # that a request meets, so it joins an empty batch as it would a running one.
            is_bitwise = engine.supports_refill and engine.is_bitwise(batch.shape.rows)
            if is_bitwise and batch.shape.rows > 1 and (joining := self._joining(batch, first)):
                return [(batch, joining)]
        if not first:
            return []
        shape = self._shape_for(first)
        batch = batches.get(shape, BatchView(shape))._replace(is_new=True)
        return [(batch, self._joining(batch, first))]

    def prompt_width(self, shape: Shape, tokens: int) -> int:
        return bucket(tokens, self.engine.shortest_bucket)

    def refill_rows(self, shape: Shape) -> int:
        rows = max(int(REFILL_SHARE * shape.rows), 1) if self.engine.supports_refill else shape.rows
        return min(rows, self.batch_size)

    def _shape_for(self, line: list[Entry]) -> Shape:
        """With room for the first requests in line, as many as will then fit."""
        rows = self.batch_size
        while True:
            first = [entry.request for entry in line[:rows]]
            longest = max(len(request.ids) for request in first)
            limit = max(request.options.max_new_tokens for request in first)
            sampled = any(request.options.temperature for request in first)
            shape = self.engine.shape(rows, longest, limit, first[0].options.beams, sampled)
            one_pass_fits = shape.rows * shape.prompt <= MAX_PROMPT_TOKENS or rows == 1
            if shape.rows >= rows and (self.engine.supports_refill or one_pass_fits):
                return shape
            rows = bucket(rows) // 2

    def _joining(self, batch: BatchView, line: list[Entry]) -> list[Entry]:
        engine, shape = self.engine, batch.shape
        free = min(self.batch_size, shape.rows) - len(batch.running)
        present = [*batch.running, *line]

        def can_join(entry: Entry) -> bool:
            options, first = entry.request.options, present[0].request.options
            prompt = self.prompt_width(shape, len(entry.prompt))
            needed = prompt + engine.capacity_for(options.max_new_tokens, options.beams)
            return (
                prompt <= shape.prompt
                and options.max_new_tokens <= shape.capacity
                and (batch.is_new or shape.prompt + shape.capacity <= MOST_PADDING * needed)
                and options.beams == shape.beams
                and options.logits_fn is first.logits_fn
                and (engine.supports_refill or options.sampling == first.sampling)
            )

        return list(itertools.takewhile(can_join, line[: max(free, self.refill_rows(shape))]))


class FixedShapes:
    """A few batches whose programs can all be compiled beforehand, and which share the memory.

    A request that finds the others empty gets a batch of one row, in which it runs as `generate`
    would run it. So do requests with end tokens of their own. The rest share a full batch, and each
    kind of beam search has a batch too.

    Args:
        engine: The models. They must support refilling.
        batch_size: The most rows in a batch. It is rounded down to a power of two.
        prompt: The room for each row's prompt.
        capacity: The room for its output.
        beams: The kinds of beam search that requests may ask for.
        defaults: Options that must be among those that fit, such as the checkpoint's own.
    """

    def __init__(
        self,
        engine: Engine,
        batch_size: int,
        prompt: int,
        capacity: int,
        beams: Sequence[BeamKind] = (),
        defaults: RowOptions | None = None,
    ) -> None:
        rows = 1 << (batch_size.bit_length() - 1)
        wanted = [(1, None), (rows, None), *((max(rows // bucket(k.beams), 1), k) for k in beams)]
        self._single, self._shared, *searching = engine.fitting_together(
            [Shape(engine.pad_rows(n), bucket(prompt), capacity, kind) for n, kind in wanted]
        )
        self._engine = engine
        self._searching = {shape.beams: shape for shape in searching}
        self.shapes = list(dict.fromkeys([self._shared, *searching, self._single]))
        self.batch_size = self._shared.rows
        needed = TableSizes.needed_by([defaults or RowOptions()])
        self._sizes = TableSizes(*map(max, LEAST_TABLE_SIZES, needed))
        self.table_sizes: TableSizes | None = self._sizes

    def check(self, request: Request) -> None:
        """Refuses a request that would need another program. Any thread may call it."""
        options, room, shape = request.options, self._sizes, self._single
        _check_prediction(self._engine, request)
        needed = TableSizes.needed_by([options])
        for name, asked, most in [
            ("the prompt's length", len(request.ids), shape.prompt),
            ("the prediction's length", len((request.prediction or [()])[0]), shape.capacity),
            ("max_new_tokens", options.max_new_tokens, shape.capacity),
            ("no_repeat_ngram_size", options.no_repeat_ngram_size, FIXED_NGRAM),
            ("the number of bad_words_ids", needed.bad_words, room.bad_words),
            ("the length of one of bad_words_ids", needed.bad_word_length, room.bad_word_length),
            ("the number of suppress_tokens", needed.listed_tokens, room.listed_tokens),
            ("the number of ids in logit_bias", needed.biased_tokens, room.biased_tokens),
            ("the number of ids in eos_token_id", len(request.end_tokens), FIXED_END_TOKENS),
        ]:
            if asked > most:
                raise InputError(f"{name} is {asked}, where the limit here is {most}")
        if options.beams and (request.end_tokens or request.matcher):
            other = "eos_token_id" if request.end_tokens else "a grammar"
            raise InputError(f"{other} cannot go with num_beams here")
        has_own = options.logits_fn is not None or options.record_rounds
        if has_own or options.beams not in (None, *self._searching):
            raise InputError(
                "this session has no program for logits_fn, record_rounds or those beams"
            )

    def assign(self, line: Iterator[Entry], batches: Mapping[Shape, BatchView]) -> Assignment:
        views = {shape: batches.get(shape, BatchView(shape)) for shape in self.shapes}
        entries = list(line)
        running = len(views[self._single].running) + len(views[self._shared].running)
        is_alone = running + sum(not entry.request.options.beams for entry in entries) == 1
        joining: dict[Shape, list[Entry]] = {shape: [] for shape in self.shapes}
        closed = set()  # Nobody passes a request that must wait for its batch to empty.
        for entry in entries:
            request = entry.request
            shape = self._single if is_alone or request.end_tokens else self._shared
            shape = self._searching[request.options.beams] if request.options.beams else shape
            present = [*views[shape].running, *joining[shape]]
            has_other_ends = present and present[0].request.end_tokens != request.end_tokens
            if len(present) == shape.rows or has_other_ends:
                closed.add(shape)
            if shape not in closed:
                joining[shape].append(entry)
        return [(views[shape], own) for shape, own in joining.items() if own or shape in batches]

    def prompt_widths(self) -> list[int]:
        widths = [min(SHORTEST_WIDTH, self._single.prompt)]
        while widths[-1] < self._single.prompt:
            widths.append(min(WIDTH_STEP * widths[-1], self._single.prompt))
        return widths

    def prompt_width(self, shape: Shape, tokens: int) -> int:
        return next(width for width in self.prompt_widths() if width >= tokens)

    def refill_rows(self, shape: Shape) -> int:
        return 1


def _check_prediction(engine: Engine, request: Request) -> None:
    if request.prediction and not engine.may_steer(request.options):
        raise InputError(
            "a prediction would change the text under this verifier or lenience; leave out the "
            "prediction, or load with the default verifier"
        )
