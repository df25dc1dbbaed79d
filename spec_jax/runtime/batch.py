"""Rows of one shape on the device. It carries out the scheduler's plans, and decides nothing."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from spec_jax.core import loop
from spec_jax.core.protocols import Settings, Tokens
from spec_jax.hardware import costs
from spec_jax.hardware.mesh import fetch, put
from spec_jax.runtime import beam_programs, prefix_cache, row_programs
from spec_jax.runtime.audio import Memories
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.programs import program
from spec_jax.runtime.requests import Prompt, Request, TableSizes, Update
from spec_jax.runtime.row_settings import extras_for, settings_for
from spec_jax.runtime.scheduler import BatchView, Entry, Reading, least_cached
from spec_jax.runtime.shapes import Shape

PADDING = Request([0])  # What a free row is given.
LOAD_FADING = 0.97  # What a past load counts for after each later step.


class _PartlyRead(NamedTuple):
    prompt: Prompt
    tokens: int  # Those that `cache` holds.
    cache: Any  # The target's. None if it must read the whole prompt in one pass.
    cached_tokens: int = 0  # Those that came from the prefix cache.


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
        self._half_read: _PartlyRead | None = None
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
            by_row = [row.prompt for row in self._by_row()]
            prompts = self._prompts(by_row, *self.shape[:2])
            heard = self._heard(by_row, self.shape.rows)
            start_draft = self._program(row_programs.start_draft)
            draft_state = start_draft(self.parts, self.state, prompts, self._running(), heard)
        self.state = self.state._replace(draft_state=draft_state)

    def read(self, reading: Reading) -> None:
        """Makes the pass over its prompts, and gives a row to each request that joins."""
        joining = reading.joining
        if reading.fills:
            self.state = None  # Its memory is needed.
            self.state = self._prefill(reading.prompts, self.shape)
            self.entries, self._dispatch = dict(enumerate(joining)), None
        elif reading.prompts:
            self._kept, shape, cache = None, Shape(reading.rows, reading.width, capacity=0), None
            if reading.resumes:
                _, _, cache, count = self._resume(reading, shape)
                joining = [entry._replace(cached_tokens=count) for entry in joining]
            if joining:
                rows = {prompt: row for row, prompt in enumerate(reading.prompts)}
                self._kept = shape, self._prefill(reading.prompts, shape, cache), rows
        if joining and not reading.fills:
            self._insert(joining)
        if any(entry.request.start_token is not None for entry in joining):
            self._write_start_tokens()
        for row, entry in self.entries.items():
            if entry.prompt in reading.prompts:
                self._remember(row)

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
                self._remember(row)  # With its answer, which a chat's next turn will begin with.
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
            top = entry.request.options.top_logprobs
            update = self._programs.update_of(entry.handle, output, row, top)
            updates.append(update._replace(cached_tokens=entry.cached_tokens))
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
        gamma, top = None, 0
        if not self.shape.beams:
            known, top = extras_for(parts, rows, self.shape, self._table_sizes)
            gamma = parts.drafter.gamma, _form(known and known.replace(drafter=None))
            if known:
                known = self._put(known.replace(drafter=None)).replace(drafter=parts.drafter)
                parts = parts._replace(drafter=known)
        seeds = np.array([divmod(row.options.seed or 0, 2**32) for row in rows], np.uint32)
        sample_ids = np.array([row.sample_id for row in rows], np.uint32)
        most_rounds = costs.dispatch_rounds(self._engine.target_bytes).usual
        records = any(row.options.record_rounds for row in rows)
        sizes = row_programs.UpdateSizes(most_rounds, top, records)
        key = gamma, sizes, _form(settings)
        advance = self._program(self._programs.advance, key, donate_argnums=1, static_argnums=6)
        by_row = [put(each, self._engine.mesh, "data") for each in (seeds, sample_ids)]
        return advance, parts, (self._put(settings), *by_row, self._running(), sizes)

    def _prefill(self, prompts: Sequence[Prompt], shape: Shape, cache: Any = None) -> Any:
        key = self._signature, shape, self.drafting, cache is None
        prefill = program(row_programs.prefill, key, static_argnums=(2, 3), donate_argnums=4)
        padded = self._prompts(prompts, *shape[:2])
        heard = self._heard(prompts, shape.rows)
        return prefill(self.parts, padded, shape.capacity, self.drafting, cache, heard)

    def _heard(self, prompts: Sequence[Prompt], rows: int) -> list[Memories]:
        """Each row's audio, if the models take any. A row that has none is given another's."""
        any_audio = (
            next((each.audio for each in prompts if each.audio), None) or self._engine.silence
        )
        if any_audio is None:
            return []
        windows = [each.audio or any_audio for each in prompts] + [any_audio] * (
            rows - len(prompts)
        )
        return [each.memories(self.drafting and bool(self.parts.drafter)) for each in windows]

    def _resume(self, reading: Reading, shape: Shape) -> _PartlyRead:
        """Reads on in chunks, from where this prompt was left or from the prefix cache."""
        (prompt,), size = reading.prompts, self._engine.chunk_size(shape.prompt)
        read, self._half_read = self._half_read, None
        if read is None or read.prompt != prompt:
            read = self._restored(prompt, shape, size)
        if size is None:
            return read
        key = self._signature, shape, size
        read_chunk = program(row_programs.read_chunk, key, static_argnums=4, donate_argnums=1)
        padded = self._prompts([prompt], *shape[:2])
        end = len(prompt) - 1 if reading.joining else read.tokens + costs.chunk_tokens()
        while read.tokens < end:
            start = min(read.tokens, shape.prompt - size)
            cache = read_chunk(self.parts.target, read.cache, padded, np.int32(start), size)
            read = _PartlyRead(prompt, start + size, cache, min(read.cached_tokens, start))
        self._half_read = None if reading.joining else read
        return read

    def _restored(self, prompt: Prompt, shape: Shape, chunk_size: int | None) -> _PartlyRead:
        """The target's cache, with as much of the prompt as the prefix cache holds."""
        store = self._engine.prefix_cache
        count, parts = store.find(prompt) if store else (0, [])
        if chunk_size is None:
            if not (store and store.has_encoder and parts):
                return _PartlyRead(prompt, 0, None)
            like = self._engine.row_shapes(self.shape, shape).cache
            return _PartlyRead(prompt, count, prefix_cache.encoder_cache(parts[0], like), count)
        cache = self._prefill([Prompt(prompt.ids[:1])], shape).cache  # It is empty.
        restore = program(row_programs.restore, (self._signature, shape), donate_argnums=0)
        for start, run in prefix_cache.in_runs(parts, chunk_size) if parts else ():
            cache = restore(cache, run, np.int32(start))
        return _PartlyRead(prompt, count, cache, count)

    def _remember(self, row: int) -> None:
        """Adds what the target has read in this row to the prefix cache."""
        if (store := self._engine.prefix_cache) is None:
            return
        text = self.entries[row].prompt
        if not store.has_encoder:
            ids, length = (np.asarray(each)[row] for each in self.state.text)
            text = Prompt(tuple(ids[:length].tolist()), text.cache_key)
        if store.opening(text, least_cached(self._engine, self._table_sizes is not None)):
            store.add(text, self.state.cache, row)

    def _insert(self, joining: Sequence[Entry]) -> None:
        assert self._kept is not None
        shape, new, sources = self._kept
        if self.state is None:
            self.state = self._blank(like=new)
        free = (row for row in range(self.shape.rows) if row not in self.entries)
        rows = dict(zip(free, joining, strict=False))
        copies = np.zeros((self.shape.rows, 3), np.int32)
        for copy, (row, entry) in zip(copies, rows.items(), strict=False):
            copy[:] = (
                sources[entry.prompt],
                row,
                max(len(entry.prompt), self._engine.audio_positions),
            )
        insert = self._program(row_programs.insert, shape, donate_argnums=0)
        self.state = insert(self.state, new, copies, np.int32(len(rows)))
        self.entries, self._dispatch = self.entries | rows, None

    def _write_start_tokens(self) -> None:
        """A cache never holds the last token, so a new row's only token can still be replaced."""
        ids = fetch(self.state.text.ids)
        for row, entry in self.entries.items():
            if entry.request.start_token is not None:
                ids[row, 0] = entry.request.start_token
        text = self.state.text._replace(ids=put(ids, self._engine.mesh, "data"))
        self.state = self.state._replace(text=text)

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

    def _prompts(self, prompts: Sequence[Prompt], rows: int, width: int) -> Tokens:
        ids, lengths = np.zeros((rows, width), np.int32), np.ones(rows, np.int32)
        for row, prompt in enumerate(prompts):
            ids[row, : len(prompt)], lengths[row] = prompt.ids, len(prompt)
        return Tokens(put(ids, self._engine.mesh, "data"), put(lengths, self._engine.mesh, "data"))


def _form(arrays: Any) -> Hashable:
    """All of a pytree that a program is compiled for."""
    leaves, structure = jax.tree.flatten(arrays)
    return structure, tuple(map(np.shape, leaves))
