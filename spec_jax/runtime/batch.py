"""Rows of one shape on the device. It carries out the scheduler's plans, and decides nothing."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from spec_jax.core import loop
from spec_jax.core.protocols import Settings, Tokens
from spec_jax.hardware import costs
from spec_jax.hardware.mesh import fetch, put
from spec_jax.runtime import beam_programs, row_programs
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.programs import program
from spec_jax.runtime.requests import Request, TableSizes, Update
from spec_jax.runtime.row_settings import settings_for
from spec_jax.runtime.scheduler import BatchView, Entry, Prompt, Reading
from spec_jax.runtime.shapes import Shape

PADDING = Request([0])  # What a free row is given.
LOAD_FADING = 0.97  # What a past load counts for after each later step.


class Batch:
    """Each row decodes one request, or holds one request's whole beam search.

    Args:
        engine: The models.
        shape: The rows, and the room in each.
        end_tokens: The ids that end a row.
        table_sizes: As in `ShapePolicy`.
    """

    def __init__(
        self,
        engine: Engine,
        shape: Shape,
        end_tokens: Sequence[int],
        table_sizes: TableSizes | None,
    ) -> None:
        self.shape = shape
        self.entries: dict[int, Entry] = {}  # By row.
        self.state: Any = None  # A `loop.State` or a `BeamState`, from the first reading on.
        self.parts = engine.parts_for(shape)
        self.drafting = False
        self._engine, self._end_tokens, self._table_sizes = engine, end_tokens, table_sizes
        self._programs: Any = beam_programs if shape.beams else row_programs
        self._signature = engine.signature, jax.tree.structure(self.parts)
        self._gamma: int | None = None
        self._recent_load = 0.0
        # The last pass over prompts, for more requests to share: its shape, state and each's row.
        self._kept: tuple[Shape, Any, dict[Prompt, int]] | None = None
        self._half_read: tuple[Prompt, int, Any] | None = None  # Its tokens so far, and its cache.
        # The compiled loop and its arguments, which stay the same until a request joins or leaves.
        self._dispatch: tuple[Callable[..., Any], Any, Any] | None = None

    def view(self) -> BatchView:
        kept = self._kept[2].keys() if self._kept else ()
        half_read = self._half_read and self._half_read[:2]
        running = list(self.entries.values())
        facts = self.drafting, self._gamma, kept, half_read, self._recent_load
        return BatchView(self.shape, running, *facts, is_new=False)

    def set_drafting(self, drafting: bool, gamma: int | None) -> None:
        """A draft that is off is not kept up to date. It reads the rows afresh when it comes on."""
        if gamma != self._gamma:
            self._gamma, self._dispatch = gamma, None
        if drafting == self.drafting:
            return
        self.drafting, self._dispatch, self._kept = drafting, None, None
        if not self.entries:
            self.state = None
            return
        draft_state = None
        if drafting:
            prompts = self._prompts([row.ids for row in self._by_row()], *self.shape[:2])
            start_draft = self._program(row_programs.start_draft)
            draft_state = start_draft(self.parts, self.state, prompts, self._running())
        self.state = self.state._replace(draft_state=draft_state)

    def read(self, reading: Reading) -> None:
        """Makes the pass over its prompts, and gives a row to each request that joins."""
        if reading.fills:
            self.state = None  # Its memory is needed.
            self.state = self._prefill(reading.prompts, self.shape)
            self.entries, self._dispatch = dict(enumerate(reading.joining)), None
            return
        if reading.prompts:
            self._kept, shape = None, Shape(reading.rows, reading.width, capacity=0)
            cache = self._read_chunks(reading, shape) if reading.chunks else None
            if reading.joining:
                rows = {prompt: row for row, prompt in enumerate(reading.prompts)}
                self._kept = shape, self._prefill(reading.prompts, shape, cache), rows
        if reading.joining:
            self._insert(reading.joining)

    def keep_readings_for(self, prompts: Iterable[Prompt]) -> None:
        """Lets go of the readings that none of these prompts could use."""
        if self._kept or self._half_read:
            wanted = set(prompts)
            self._kept = self._kept if self._kept and wanted & self._kept[2].keys() else None
            if self._half_read and self._half_read[0] not in wanted:
                self._half_read = None

    def free(self, handle: int) -> Entry | None:
        """Returns the request's entry, if it had a row here."""
        for row, entry in self.entries.items():
            if entry.handle == handle:
                self._dispatch = None
                return self.entries.pop(row)
        return None

    def advance(self, rounds: int, min_running: int) -> list[Update]:
        """Runs the loop, and returns an update for each running request."""
        self._dispatch = self._dispatch or self._prepare_dispatch()
        advance, parts, constants = self._dispatch
        limits = np.int32(rounds), np.int32(min_running)
        self.state, output = advance(parts, self.state, *constants, *limits)
        output, updates = fetch(output), []
        self._recent_load = max(len(self.entries), LOAD_FADING * self._recent_load)
        for row, entry in self.entries.items():
            updates.append(update := self._programs.update_of(entry.handle, output, row))
            generated = entry.generated + len(update.tokens)
            self.entries[row] = entry._replace(generated=generated, rounds=update.rounds)
        return updates

    def settings(self) -> Settings:
        """The options of every row, as arrays."""
        rows, first = self._by_row(), next(iter(self.entries.values())).request
        sizes = self.shape, self._table_sizes
        return settings_for(self._engine, rows, first, self._end_tokens, *sizes, self.state.text)

    def _prepare_dispatch(self) -> tuple[Callable[..., Any], Any, Any]:
        parts, rows, settings = self.parts, self._by_row(), self.settings()
        if self.shape.beams:
            parts = parts._replace(rules=self._put(beam_programs.rules_of(self.shape.beams, rows)))
        elif self._gamma == 0:
            parts = loop.Parts(parts.target)
        elif self._gamma is not None:
            parts = parts._replace(drafter=parts.drafter.shortened(self._gamma))
        seeds = np.array([divmod(row.options.seed or 0, 2**32) for row in rows], np.uint32)
        sample_ids = np.array([row.sample_id for row in rows], np.uint32)
        leaves, structure = jax.tree.flatten(settings)
        gamma = None if self.shape.beams else parts.drafter.gamma
        most_rounds = costs.dispatch_rounds(self._engine.target_bytes).usual
        key = gamma, structure, tuple(map(np.shape, leaves))
        advance = self._program(self._programs.advance, key, donate_argnums=1, static_argnums=6)
        by_row = [put(each, self._engine.mesh, "data") for each in (seeds, sample_ids)]
        return advance, parts, (self._put(settings), *by_row, self._running(), most_rounds)

    def _prefill(self, prompts: Sequence[Sequence[int]], shape: Shape, cache: Any = None) -> Any:
        key = self._signature, shape, self.drafting, cache is None
        prefill = program(row_programs.prefill, key, static_argnums=(2, 3), donate_argnums=4)
        padded = self._prompts(prompts, *shape[:2])
        return prefill(self.parts, padded, shape.capacity, self.drafting, cache)

    def _read_chunks(self, reading: Reading, shape: Shape) -> Any:
        """Returns the target's cache, which holds the prompt as far as it has been read."""
        (prompt,), size = reading.prompts, costs.chunk_tokens()
        earlier, self._half_read = self._half_read, None
        if earlier is None or earlier[0] != prompt:
            earlier = prompt, 0, self._prefill([prompt[:1]], shape).cache  # It is empty.
        _, start, cache = earlier
        key = self._signature, shape, size
        read = program(row_programs.read_chunk, key, static_argnums=4, donate_argnums=1)
        padded = self._prompts([prompt], *shape[:2])
        for _ in range(reading.chunks):
            cache, start = (
                read(self.parts.target, cache, padded, np.int32(start), size),
                start + size,
            )
        self._half_read = None if reading.joining else (prompt, start, cache)
        return cache

    def _insert(self, joining: Sequence[Entry]) -> None:
        assert self._kept is not None
        shape, new, sources = self._kept
        if self.state is None:
            self.state = self._blank(like=new)
        free = (row for row in range(self.shape.rows) if row not in self.entries)
        rows = dict(zip(free, joining, strict=False))
        copies = np.zeros((self.shape.rows, 2), np.int32)
        copies[: len(rows)] = [(sources[entry.prompt], row) for row, entry in rows.items()]
        insert = self._program(row_programs.insert, shape, donate_argnums=0)
        self.state = insert(self.state, new, copies, np.int32(len(rows)))
        self.entries, self._dispatch = self.entries | rows, None

    def _blank(self, like: Any) -> Any:
        """An empty state of this batch's shape, split over devices as `like` is."""
        row = self._engine.row_shapes(self.shape)
        leaves, structure = jax.tree.flatten(
            row if self.drafting else row._replace(draft_state=None)
        )
        shapes = tuple(
            jax.ShapeDtypeStruct((self.shape.rows, *leaf.shape[1:]), leaf.dtype) for leaf in leaves
        )
        layout = {}
        if self._engine.mesh is not None:
            layout["out_shardings"] = jax.tree.map(lambda array: array.sharding, like)
        return self._program(row_programs.blank, static_argnums=(0, 1), **layout)(shapes, structure)

    def _program(
        self, function: Callable[..., Any], key: Hashable = None, **jit_options: Any
    ) -> Callable[..., Any]:
        whole_key = self._signature, self.shape, self.drafting, key
        return program(function, whole_key, **jit_options)

    def _put(self, arrays: Any) -> Any:
        return jax.tree.map(lambda leaf: put(np.array(leaf), self._engine.mesh), arrays)

    def _by_row(self) -> list[Request]:
        rows = range(self.shape.rows)
        return [self.entries[row].request if row in self.entries else PADDING for row in rows]

    def _running(self) -> Any:
        running = np.array([row in self.entries for row in range(self.shape.rows)])
        return put(running, self._engine.mesh, "data")

    def _prompts(self, prompts: Sequence[Sequence[int]], rows: int, width: int) -> Tokens:
        ids, lengths = np.zeros((rows, width), np.int32), np.ones(rows, np.int32)
        for row, prompt in enumerate(prompts):
            ids[row, : len(prompt)], lengths[row] = prompt, len(prompt)
        return Tokens(put(ids, self._engine.mesh, "data"), put(lengths, self._engine.mesh, "data"))
