"""Rows of one shape on the device. It carries out the scheduler's plans, and decides nothing."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spec_jax.core.protocols import Settings
from spec_jax.drafters.records import NO_DRAFT, DraftShape
from spec_jax.hardware.mesh import fetch
from spec_jax.runtime import programs
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.logits_functions import LogitsFunction
from spec_jax.runtime.loops import Loop, RowInputs
from spec_jax.runtime.parts_variants import PartsVariant
from spec_jax.runtime.plans import BatchPlan, BatchView, Entry, PrefillPlan, ShapePolicy
from spec_jax.runtime.prefiller import Prefilled, Prefiller, encoder_outputs
from spec_jax.runtime.requests import PADDING, Prompt, Request, Update
from spec_jax.runtime.row_programs import (
    BlankState,
    CopyRows,
    PrefillPrompts,
    StartDraft,
    StateShape,
    by_row,
)
from spec_jax.runtime.shapes import Shape

LOAD_FADING = 0.97  # What a past load counts for after each later step.
EVERY_SLOT = 2**30


def state_shape(engine: Engine, shape: Shape, drafting: bool | DraftShape) -> StateShape:
    """That of a batch with no draft, with its usual one, or with one of the given shape."""
    draft = drafting if isinstance(drafting, DraftShape) else NO_DRAFT
    parts = PartsVariant.of(engine, shape, draft)
    is_on = draft.steps > 0 or drafting is True
    return StateShape(parts, *shape[:3], is_on and parts.draft.steps > 0)


@dataclasses.dataclass
class Rows:
    """A state on the device, with the requests that it holds.

    A batch has one. So has a request that has been preempted, with just its own row.
    """

    shape: StateShape
    state: Any = None  # None until a row is needed.
    entries: dict[int, Entry] = dataclasses.field(default_factory=dict)  # By row.

    @property
    def requests(self) -> list[Request]:
        rows = range(self.shape.rows)
        return [self.entries[row].request if row in self.entries else PADDING for row in rows]

    def change_draft(self, engine: Engine, like: StateShape) -> None:
        """Gives the drafter the form of state that it has in `like`, or none.

        A draft that is off is not kept up to date. It prefills afresh when it comes on, and when it
        changes between a chain and a tree.
        """
        if (shape := like._replace(rows=self.shape.rows)) == self.shape:
            return
        self.shape = shape
        self.state = self.state._replace(draft_state=None) if self.entries else None
        if self.entries and shape.drafting:
            prompts = [request.prompt for request in self.requests]
            running = by_row(np.array([row in self.entries for row in range(shape.rows)]), engine)
            inputs = encoder_outputs(prompts, shape), shape.padded(engine, prompts), running
            self.state = StartDraft(shape).run(engine, self.state, *inputs)

    def copy_from(
        self, engine: Engine, source: "Rows | Prefilled", joining: Sequence[tuple[int, Entry]]
    ) -> list[int]:
        """Copies each of these rows of `source` to a free row, and returns those rows."""
        if self.state is None:
            self.state = BlankState(self.shape).run(engine)
        free = [row for row in range(self.shape.rows) if row not in self.entries][: len(joining)]
        copies = []
        for row, (source_row, entry) in zip(free, joining, strict=True):
            copies.append((source_row, row, _slots_in_use(engine, entry)))
            self.entries[row] = entry
        program = CopyRows(self.shape, source.shape)
        self.state = program.run(engine, self.state, source.state, program.copies(copies))
        return free


class Batch:
    """Each row decodes one request, or holds one request's whole beam search.

    Args:
        engine: The models.
        shape: The rows, and the room in each.
        end_tokens: The ids that end a row.
        policy: The session's.
    """

    def __init__(
        self, engine: Engine, shape: Shape, end_tokens: Sequence[int], policy: ShapePolicy
    ) -> None:
        self.shape = shape
        self.rows = Rows(state_shape(engine, shape, drafting=False))
        self.prefiller = Prefiller(engine)
        self._engine, self._end_tokens, self._policy = engine, end_tokens, policy
        self._draft, self._recent_load = NO_DRAFT, 0.0
        self._preempted: dict[int, Rows] = {}  # By handle.
        # The loop and its inputs, which stay the same until a request joins or leaves.
        self._dispatch: tuple[Loop, RowInputs] | None = None

    @property
    def entries(self) -> Mapping[int, Entry]:
        """The running requests, by row."""
        return self.rows.entries

    @property
    def parts(self) -> Any:
        """The `Parts` or `BeamParts` that its state is for."""
        return self.rows.shape.parts.apply(self._engine.parts)

    @property
    def settings(self) -> Settings:
        """The options of every row, as arrays."""
        assert self._dispatch is not None
        return self._dispatch[1].settings

    def view(self) -> BatchView:
        return BatchView(
            self.shape,
            list(self.entries.values()),
            self._draft,
            self.prefiller.shareable,
            self.prefiller.partial,
            self._recent_load,
            len(self._preempted),
            is_new=False,
        )

    def carry_out(self, plan: BatchPlan) -> None:
        """Does all of the plan but its rounds."""
        engine, draft = self._engine, plan.decision.shape
        is_changed = draft != self._draft or plan.preempting or plan.returning or plan.prefills
        if self._dispatch and not is_changed:
            return
        self._draft, self._dispatch, shape = draft, None, state_shape(engine, self.shape, draft)
        for entry in plan.preempting:
            self._preempt(entry)
        if shape != self.rows.shape:
            self.prefiller.last = None
        entries = [*self.entries.values(), *plan.joining]
        loop, logits_fn = self._loop_for(entries, shape) if entries else (None, None)
        if loop:  # Whatever must be compiled is compiled side by side.
            programs.prepare(engine, [*self._prefill_programs(plan, loop.state), loop])

        self.rows.change_draft(engine, shape)
        for entry in plan.returning:
            kept = self._preempted.pop(entry.handle)
            kept.change_draft(engine, shape)
            self.rows.copy_from(engine, kept, [(0, entry._replace(preempted_from=None))])
        for prefill in plan.prefills:
            self._prefill(prefill)
        if loop:
            ends = entries[0].request.end_tokens or self._end_tokens
            self._dispatch = loop, loop.inputs(engine, self.rows.requests, ends, logits_fn)

    def advance(self, rounds: int, min_running: int) -> list[Update]:
        """Runs the loop after `carry_out`, and returns an update for each running request."""
        assert self._dispatch is not None
        (loop, inputs), rows = self._dispatch, self.rows
        limits = np.int32(rounds), np.int32(min_running)
        rows.state, output = loop.run(self._engine, rows.state, inputs, *limits)
        output, updates = fetch(output), []
        self._recent_load = max(len(self.entries), LOAD_FADING * self._recent_load)
        for row, entry in self.entries.items():
            update = loop.update(entry.handle, entry.request, output, row)
            updates.append(update._replace(cached_tokens=entry.cached_tokens))
            rows.entries[row] = entry.after(update)
        return updates

    def free(self, handle: int) -> Entry | None:
        """Returns the request's entry, if it had a row here."""
        self._preempted.pop(handle, None)
        for row, entry in self.entries.items():
            if entry.handle == handle:
                self._remember(row)  # With its answer, which a chat's next turn will begin with.
                self._dispatch = None
                return self.rows.entries.pop(row)
        return None

    def _loop_for(
        self, entries: list[Entry], shape: StateShape
    ) -> tuple[Loop, LogitsFunction | None]:
        engine, requests = self._engine, [entry.request for entry in entries]
        features, logits_fn = self._policy.features(self.shape, requests), None
        if (function := requests[0].options.logits_fn) is not None:
            text = shape.abstract(engine).text
            logits_fn = LogitsFunction.of(function, text, engine.parts.target.vocab_size)
            features = dataclasses.replace(features, logits_fn=logits_fn.code)
        return Loop.of(shape, self._draft, features, self.shape.beams), logits_fn

    def _prefill_programs(self, plan: BatchPlan, shape: StateShape) -> list[programs.Program]:
        """Those that the plan is sure to run."""
        found: list[programs.Program] = []
        for prefill in plan.prefills:
            if prefill.fills:
                found.append(PrefillPrompts(shape))
            elif prefill.prompts and not prefill.resumes:
                source = prefill_shape(shape, prefill.rows, prefill.width)
                found += [PrefillPrompts(source), BlankState(shape), CopyRows(shape, source)]
        return found

    def _prefill(self, plan: PrefillPlan) -> None:
        """Makes the pass over its prompts, and gives a row to each request that joins."""
        prefiller, rows = self.prefiller, self.rows
        if plan.fills:
            rows.state = None  # Its memory is needed.
            rows.state = prefiller.prefill(plan.prompts, rows.shape).state
            rows.entries = dict(enumerate(plan.joining))
            taken = list(rows.entries)
        else:
            if plan.prompts:
                prefiller.last, shape = None, prefill_shape(rows.shape, plan.rows, plan.width)
                if plan.resumes:
                    prefiller.last = prefiller.resume(plan.prompts[0], shape, bool(plan.joining))
                else:
                    prefiller.last = prefiller.prefill(plan.prompts, shape)
            if (last := prefiller.last) is None:
                return
            count = last.cached_tokens if plan.prompts else 0
            joining = [(last.rows[e.prompt], e._replace(cached_tokens=count)) for e in plan.joining]
            taken = rows.copy_from(self._engine, last, joining)
        for row in taken if plan.prompts else ():
            self._remember(row)

    def _preempt(self, entry: Entry) -> None:
        """Moves its row out of the batch, exactly as it is."""
        (row,) = (row for row, own in self.entries.items() if own.handle == entry.handle)
        kept = Rows(self.rows.shape._replace(rows=self._engine.data_shares))
        kept.copy_from(self._engine, self.rows, [(row, self.rows.entries.pop(row))])
        self._preempted[entry.handle] = kept

    def _remember(self, row: int) -> None:
        """Adds what the target's cache holds of this row to the prefix cache."""
        if (
            store := self._engine.prefix_cache
        ) is None or not self._engine.traits.caches_whole_rows:
            return
        text, state = self.entries[row].prompt, self.rows.state
        if not store.has_encoder:
            ids, length = (np.asarray(each)[row] for each in state.text)
            text = Prompt(tuple(ids[:length].tolist()), text.cache_key)
        if store.opening(text, self._policy.habits.least_cached):
            store.add_row(text, state.cache, row)


def prefill_shape(batch: StateShape, rows: int, width: int) -> StateShape:
    """That of a pass whose rows are then copied into the batch. It needs no room for output."""
    return batch._replace(rows=rows, prompt=width, capacity=0)


def _slots_in_use(engine: Engine, entry: Entry) -> int:
    if entry.rounds and entry.request.options.beams:  # Its hypotheses lie anywhere in the row.
        return EVERY_SLOT
    return max(len(entry.prompt) + entry.generated + 1, engine.audio_positions)
