"""Continuous batching: requests take free rows between dispatches, and leave as they finish.

Every decision follows from the requests and their order, and none from a clock.
"""

import itertools
from collections.abc import Sequence
from typing import Self

from spec_jax.core.loop import Status
from spec_jax.errors import InputError
from spec_jax.hardware import costs, host
from spec_jax.limits import MAX_BATCH_SIZE, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, check_whole_number
from spec_jax.runtime.batch import Batch
from spec_jax.runtime.beam_batch import BeamBatch
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.options import as_list
from spec_jax.runtime.requests import Request, Update
from spec_jax.runtime.shapes import SMALL_BATCH, Shape, bucket

# A prefill is cheaper by the token for several prompts than for one, so new requests wait until
# this share of the rows is free.
REFILL_SHARE = 1 / 4
MOST_PADDING = 4  # A request does not join rows with more than this many times the room it needs.


class Session:
    """Decodes requests side by side, each with its own options. For one thread at a time.

    Requests join in the order in which they were submitted. One that needs more room than the
    running rows have, or has another `logits_fn` or kind of beam search, waits for them to finish.

    Args:
        engine: The models, as `decoder.engine`.
        end_tokens: The ids that end a request, as `decoder.end_tokens`. -1 matches nothing.
        batch_size: The most requests to run at once. Fewer run if the memory would not hold them.
    """

    def __init__(self, engine: Engine, end_tokens: Sequence[int], batch_size: int) -> None:
        host.refuse_forked_process()
        check_whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        if not isinstance(ends := as_list(end_tokens), list):
            raise InputError(f"end_tokens must be a list of ids, not {end_tokens!r:.60}")
        for id_ in ends:
            check_whole_number("an end token", id_, -1, engine.parts.target.vocab_size - 1)
        self.batch: Batch | None = None
        self._engine, self._end_tokens, self._batch_size = engine, tuple(ends), batch_size
        self._handles = itertools.count()
        self._waiting: dict[int, Request] = {}  # By handle, oldest first.
        self._rows: dict[int, int] = {}  # By handle.
        self._rounds: dict[int, int] = {}  # By handle, for the eager requests that are running.
        self._dispatch_rounds = costs.dispatch_rounds(engine.target_bytes)

    def __len__(self) -> int:
        """The requests that are waiting or running."""
        return len(self._waiting) + len(self._rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, request: Request) -> int:
        """Queues a request, and returns the handle that its updates will carry: 0, 1, 2, ..."""
        if not isinstance(request, Request):
            raise InputError(f"submit takes a Request, not {type(request).__name__}")
        if request.end_tokens:
            raise InputError("this session's rows share its end tokens; give them to Session")
        # Refuses a request that would not fit in memory even alone.
        self._engine.shape(
            1, len(request.ids), request.options.max_new_tokens, request.options.beams
        )
        return self._enqueue(request)

    def _enqueue(self, request: Request) -> int:
        vocab_size = self._engine.parts.target.vocab_size
        if max([*request.ids, *request.prefix, *request.end_tokens]) >= vocab_size:
            raise InputError(f"a request's ids must be from 0 to {vocab_size - 1}")
        request.options.check_ids(vocab_size)
        request.options.check_lossless(self._engine.parts.verifier.lossy)
        handle = next(self._handles)
        self._waiting[handle] = request
        return handle

    def cancel(self, handle: int) -> None:
        """The request gets no more updates, and its row is free. It may already have finished."""
        self._waiting.pop(handle, None)
        self._rounds.pop(handle, None)
        if self.batch is not None and handle in self._rows:
            self.batch.free(self._rows.pop(handle))

    def close(self) -> None:
        """Cancels every request, and gives the rows' memory back."""
        self._waiting, self._rows, self._rounds, self.batch = {}, {}, {}, None

    def step(self, rounds: int = MAX_NEW_TOKENS) -> list[Update]:
        """Admits what it can, and runs a few rounds: at most `rounds`.

        Returns:
            An update for each request that was running.
        """
        check_whole_number("rounds", rounds, 1, 2**31 - 1)
        self.admit()
        if self.batch is None or not self._rows:
            return []
        by_row = self.batch.advance(min(rounds, self._next_rounds()), self._min_running(self.batch))
        updates = []
        for handle, row in list(self._rows.items()):
            update = by_row[row]._replace(handle=handle)
            updates.append(update)
            if handle in self._rounds:
                self._rounds[handle] = update.rounds
            if update.status != Status.RUNNING:
                self.cancel(handle)
        return updates

    def admit(self) -> None:
        """The first half of a step: reads the prompts of the requests that can join now."""
        afresh = bool(self._waiting) and not self._rows and not self._keeps_shape()
        if afresh:
            self._choose_batch()
        if (batch := self.batch) is None or not len(self):
            return
        joining = self._next_in_line(batch, afresh)
        if self._rows and len(joining) > self._free_rows(batch):
            joining = {}
        requests = [*batch.requests.values(), *joining.values()]
        # Those still waiting count as load, or drafting would start whenever a row left.
        load = self._usable_rows(batch) if len(self._waiting) > len(joining) else len(requests)
        batch.set_drafting(any(self._drafts(each, load, batch) for each in requests))
        if not joining:
            return

        all_at_once = afresh and len(joining) == len(self) and batch.shape.rows <= SMALL_BATCH
        small = batch.shape.rows * batch.shape.prompt <= MAX_PROMPT_TOKENS
        if not self._engine.supports_refill or batch.shape.rows == 1 or (all_at_once and small):
            rows = batch.fill(list(joining.values()))
        else:
            rows = self._add_in_groups(batch, list(joining.values()))
        self._seat(joining, rows)

    def _seat(self, joining: dict[int, Request], rows: list[int]) -> None:
        for (handle, request), row in zip(joining.items(), rows, strict=True):
            del self._waiting[handle]
            self._rows[handle] = row
            if request.eager:
                self._rounds[handle] = 0

    def _keeps_shape(self) -> bool:
        """Whether the next request joins the empty batch as it would a running one.

        A draft changes when rows finish. With `bitwise`, that must not change the shapes that a
        request meets, so neither this nor the prompts that are read together may depend on it.
        """
        batch = self.batch
        if batch is None or batch.shape.rows == 1 or not self._engine.supports_refill:
            return False
        return self._engine.is_bitwise(batch.shape.rows) and bool(self._next_in_line(batch))

    def _choose_batch(self) -> None:
        """With room for the first requests in line, as many as will then fit."""
        rows = self._batch_size
        while True:
            first = list(itertools.islice(self._waiting.values(), rows))
            longest = max(len(request.ids) for request in first)
            limit = max(request.options.max_new_tokens for request in first)
            sampled = any(request.options.temperature for request in first)
            shape = self._engine.shape(rows, longest, limit, first[0].options.beams, sampled)
            one_prefill_fits = shape.rows * shape.prompt <= MAX_PROMPT_TOKENS or rows == 1
            if shape.rows >= rows and (self._engine.supports_refill or one_prefill_fits):
                break
            rows = bucket(rows) // 2
        if self.batch is None or self.batch.shape != shape:
            kind = BeamBatch if shape.beams else Batch
            self.batch = kind(self._engine, shape, self._end_tokens, self._dispatch_rounds.usual)

    def _next_in_line(self, batch: Batch, afresh: bool = False) -> dict[int, Request]:
        """The requests to admit next: all that there is room for, and at least a refill's worth.

        `afresh` says that the batch has just been chosen for them.
        """
        if self._rows and not self._engine.supports_refill:
            return {}
        count = max(self._free_rows(batch), self._refill_rows(batch))
        first = next(iter((batch.requests or self._waiting).values())).options

        def can_join(entry: tuple[int, Request]) -> bool:
            ids, options = entry[1].ids, entry[1].options
            own = Shape(1, bucket(len(ids), self._engine.shortest_bucket), options.max_new_tokens)
            needed = own.prompt + self._engine.capacity_for(own.capacity, options.beams)
            return (
                own.prompt <= batch.shape.prompt
                and own.capacity <= batch.shape.capacity
                and (afresh or batch.shape.prompt + batch.shape.capacity <= MOST_PADDING * needed)
                and options.beams == batch.shape.beams
                and options.logits_fn is first.logits_fn
                and (self._engine.supports_refill or options.sampling == first.sampling)
            )

        return dict(itertools.takewhile(can_join, itertools.islice(self._waiting.items(), count)))

    def _add_in_groups(self, batch: Batch, requests: list[Request]) -> list[int]:
        rows: list[int] = []
        while rest := requests[len(rows) :]:
            most = 1 if self._engine.is_bitwise(batch.shape.rows) else self._refill_rows(batch)
            longest = max(len(request.ids) for request in rest[:most])
            fitting = costs.prefill_tokens() // bucket(longest, self._engine.shortest_bucket)
            size = self._engine.pad_rows(max(min(most, fitting), 1))
            rows += batch.add(rest[:size], size)
        return rows

    def _drafts(self, request: Request, load: int, batch: Batch) -> bool:
        pacing = self._engine.pacing(request.options)
        return pacing is None or pacing.pays(load, batch.shape.rows)

    def _usable_rows(self, batch: Batch) -> int:
        return min(self._batch_size, batch.shape.rows)

    def _free_rows(self, batch: Batch) -> int:
        return self._usable_rows(batch) - len(self._rows)

    def _refill_rows(self, batch: Batch) -> int:
        return min(max(int(REFILL_SHARE * batch.shape.rows), 1), self._batch_size)

    def _min_running(self, batch: Batch) -> int:
        """A dispatch ends early once there are rows for those who are next in line."""
        joining = len(self._next_in_line(batch)) if self._waiting else 0
        return min(self._usable_rows(batch) - joining + 1, len(self._rows)) if joining else 1

    def _next_rounds(self) -> int:
        """An eager request's first tokens come at once, and few are wasted if it is cancelled."""
        if not self._rounds:
            return self._dispatch_rounds.usual
        return min(self._dispatch_rounds.eager, 1 + min(self._rounds.values()) // 4)
