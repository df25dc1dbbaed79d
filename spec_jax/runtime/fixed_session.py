"""A session whose programs can all be compiled beforehand, as a server needs."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from spec_jax.core.controls import WhenUsed
from spec_jax.core.protocols import Settings
from spec_jax.core.sampling import Stages
from spec_jax.drafters.pacing import Pacing
from spec_jax.errors import InputError
from spec_jax.runtime.batch import Batch
from spec_jax.runtime.beam_batch import BeamBatch
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request, TableSizes, builtin_processors
from spec_jax.runtime.session import Session
from spec_jax.runtime.shapes import Shape

# What a request may ask for, since these set the shapes of arrays.
END_TOKENS, NGRAM = 8, 16
TABLE_SIZES = TableSizes(bad_words=128, bad_word_length=16, listed_tokens=128)
SHORTEST_WIDTH, WIDTH_STEP = 128, 8  # Prompts are read at few widths, each a program or two.
PATIENCE = 32  # Steps for which the load must be low, before the draft is turned on again.
# The draft must pay at this many times the load, since it also reads each newcomer's prompt.
LOAD_MARGIN = 1.5


def prompt_widths(room: int) -> list[int]:
    widths = [min(SHORTEST_WIDTH, room)]
    while widths[-1] < room:
        widths.append(min(WIDTH_STEP * widths[-1], room))
    return widths


class FixedBatch(Batch):
    """Its settings have one form, whatever the rows ask for. An accelerator's have two."""

    table_sizes = TABLE_SIZES

    def settings(self) -> Settings:
        settings, rows = super().settings(), self._by_row()
        ends = self._end_tokens
        if self.shape.beams is None:  # A beam search's candidates go by the number of end tokens.
            own = next(iter(self.requests.values())).end_tokens or tuple(ends)
            ends = np.array([*own, *[-1] * (max(END_TOKENS, len(ends)) - len(own))], np.int32)
        bound = NGRAM if settings.fixed_length else None
        processors = builtin_processors(rows, ends, self.shape.capacity, bound, self.table_sizes)
        used = any(row.has_builtin_processors for row in rows)
        settings = dataclasses.replace(settings, end_tokens=ends)
        if not settings.fixed_length:
            return dataclasses.replace(settings, controls=(WhenUsed(np.bool_(used), processors),))
        if not used and not any(row.options.temperature for row in rows):
            return settings
        sampler = dataclasses.replace(settings.sampler, stages=Stages(True, True, True))
        return dataclasses.replace(settings, sampler=sampler, controls=processors)

    def _prompt_width(self, longest: int) -> int:
        return next(width for width in prompt_widths(self.shape.prompt) if width >= longest)

    def _steered_scan_length(self, pacing: Pacing) -> int:
        return pacing.scan_length(self.shape.rows)


class FixedBeamBatch(FixedBatch, BeamBatch):
    pass


class FixedSession(Session):
    """A `Session` with one shape, in which any request that fits joins as soon as a row is free.

    Args:
        engine: The models. They must support refilling.
        end_tokens: As for `Session`. A request with others waits for the running rows to finish.
        shape: The rows, and the room in each.
        defaults: Options that must be among those that fit, such as the checkpoint's own.
    """

    def __init__(
        self,
        engine: Engine,
        end_tokens: Sequence[int],
        shape: Shape,
        defaults: RowOptions | None = None,
    ) -> None:
        super().__init__(engine, end_tokens, shape.rows)
        self.shape = shape
        needed = TableSizes.needed_by([defaults or RowOptions()])
        self._table_sizes = TableSizes(*map(max, TABLE_SIZES, needed))
        self._quiet_steps = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def check(self, request: Request) -> None:
        """Refuses a request that would need another program. Any thread may call it."""
        options, room = request.options, self._table_sizes
        needed = TableSizes.needed_by([options])
        for name, asked, most in [
            ("the prompt's length", len(request.ids), self.shape.prompt),
            ("max_new_tokens", options.max_new_tokens, self.shape.capacity),
            ("no_repeat_ngram_size", options.no_repeat_ngram_size, NGRAM),
            ("the number of bad_words_ids", needed.bad_words, room.bad_words),
            ("the length of one of bad_words_ids", needed.bad_word_length, room.bad_word_length),
            ("the number of suppress_tokens", needed.listed_tokens, room.listed_tokens),
            ("the number of ids in eos_token_id", len(request.end_tokens), END_TOKENS),
        ]:
            if asked > most:
                raise InputError(f"{name} is {asked}, where the limit here is {most}")
        if options.beams and request.end_tokens:
            raise InputError("eos_token_id cannot be given with beams here")
        if options.beams != self.shape.beams or options.logits_fn is not None:
            raise InputError("this session has no program for that logits_fn or those beams")

    def submit(self, request: Request) -> int:
        self.check(request)
        return self._enqueue(request)

    def warm_up(self) -> Iterator[None]:
        """Runs every program once, and pauses between them. The session must be empty."""
        beams = self.shape.beams
        greedy = RowOptions(self.shape.capacity)
        if beams:
            greedy = dataclasses.replace(greedy, num_beams=beams.beams, beam_rules=beams.rules)
        kinds = [greedy, dataclasses.replace(greedy, min_new_tokens=1)]
        kinds += [] if beams else [dataclasses.replace(greedy, temperature=1.0)]
        size, pacing = self._engine.data_shares, self._engine.pacing(greedy)
        loads = range(1, self.shape.rows + 1)
        modes = {bool(beams or not pacing or pacing.pays(n, self.shape.rows)) for n in loads}
        for drafting in sorted({True, *modes}):
            for shortest in [0, *prompt_widths(self.shape.prompt)[:-1]]:
                batch = self._new_batch()
                batch.set_drafting(drafting)
                for options in kinds if shortest == 0 else kinds[:1]:
                    if drafting or self._engine.pacing(options):
                        (row,) = batch.add([Request([0] * (shortest + 1), options)], size)
                        batch.advance(rounds=1, min_running=1)
                        batch.free(row)
                        yield
        if False in modes:  # The draft may then start while rows are running.
            batch = self._new_batch()
            batch.add([Request([0], greedy)], size)
            batch.set_drafting(True)
            batch.advance(rounds=1, min_running=1)

    def admit(self) -> None:
        if not len(self):
            return
        self.batch = batch = self.batch or self._new_batch()
        joining = self._next_in_line(batch)
        self._steer(batch, [*batch.requests.values(), *joining.values()])
        for handle, request in joining.items():
            self._seat({handle: request}, batch.add([request], self._engine.data_shares))

    def _new_batch(self) -> Batch:
        kind = FixedBeamBatch if self.shape.beams else FixedBatch
        batch = kind(self._engine, self.shape, self._end_tokens, self._dispatch_rounds.usual)
        batch.table_sizes = self._table_sizes
        return batch

    def _next_in_line(self, batch: Batch, afresh: bool = False) -> dict[int, Request]:
        joining: dict[int, Request] = {}
        ends = next(iter((batch.requests or self._waiting).values())).end_tokens
        for handle, request in self._waiting.items():
            if len(joining) == self._free_rows(batch) or request.end_tokens != ends:
                break
            joining[handle] = request
        return joining

    def _steer(self, batch: Batch, requests: list[Request]) -> None:
        """Clients come and go, and each time the draft starts it must read all the prompts."""
        load = min(int(LOAD_MARGIN * len(requests)), self.shape.rows)
        wanted = any(self._drafts(each, load, batch) for each in requests)
        needed = not all(self._engine.pacing(each.options) for each in requests)
        self._quiet_steps = self._quiet_steps + 1 if wanted else 0
        if not wanted or needed or not batch.requests or self._quiet_steps >= PATIENCE:
            batch.set_drafting(wanted)

    def _min_running(self, batch: Batch) -> int:
        return len(self._rows)  # So that a result is not held back by the other rows.
