"""The policy for a server: a few batches of fixed shapes, whose programs can all be listed."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from spec_jax.drafters.records import NO_DRAFT
from spec_jax.errors import InputError
from spec_jax.hardware.host import can_call_host
from spec_jax.runtime import audio, memory_plan
from spec_jax.runtime.batch import prefill_shape, state_shape
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.features import ALL_STAGES, GREEDY, Features
from spec_jax.runtime.loops import Loop
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.parts_variants import full_load
from spec_jax.runtime.plans import Assignment, BatchView, Entry, Habits
from spec_jax.runtime.prefiller import prefill_programs
from spec_jax.runtime.prefix_cache import BLOCK
from spec_jax.runtime.programs import Program
from spec_jax.runtime.requests import Request, TableSizes
from spec_jax.runtime.row_programs import BlankState, CopyRows, StartDraft
from spec_jax.runtime.shapes import BeamKind, Shape, bucket

# Every loop has room for this many end tokens, n-grams this long, and tables of these sizes.
END_TOKENS, LONGEST_NGRAM = 8, 16
LEAST_TABLE_SIZES = TableSizes(
    bad_words=128, bad_word_length=16, listed_tokens=128, biased_tokens=512
)
SHORTEST_WIDTH, WIDTH_STEP = 128, 8  # Prompts are prefilled at few widths, since each is compiled.
# A preempted request keeps its row's memory, so only this share of a batch may be preempted.
PREEMPTED_SHARE = 1 / 4
SAMPLED = RowOptions(temperature=1.0)


class FixedShapes:
    """A few batches that share the memory.

    A request that finds the others empty gets a batch of one row, in which it runs as `generate`
    would run it. So do requests with end tokens of their own. The rest share a full batch, and each
    kind of beam search has a batch too.

    Args:
        engine: The models. They must support refilling.
        end_tokens: The session's.
        batch_size: The most rows in a batch. It is rounded down to a power of two.
        prompt: The room for each row's prompt.
        capacity: The room for its output.
        beams: The kinds of beam search that requests may ask for.
        usual: A request that must be among those that fit, with the checkpoint's own options.
        others: Programs that any request may need outside the session, as for word times.

    Attributes:
        pending: The programs that are still to be compiled. A request that may need one of them
            is passed over, so that no running row ever waits for a compilation.
    """

    def __init__(
        self,
        engine: Engine,
        end_tokens: Sequence[int],
        batch_size: int,
        prompt: int,
        capacity: int,
        beams: Sequence[BeamKind] = (),
        usual: Request | None = None,
        others: Sequence[Program] = (),
    ) -> None:
        rows = 1 << (batch_size.bit_length() - 1)
        wanted = [(1, None), (rows, None), *((max(rows // bucket(k.beams), 1), k) for k in beams)]
        self._single, self._shared, *searching = memory_plan.fitting_together(
            engine, [Shape(engine.pad_rows(n), bucket(prompt), capacity, k) for n, k in wanted]
        )
        self._engine, self._end_tokens, self._others = engine, end_tokens, others
        self._searching = {shape.beams: shape for shape in searching}
        self.shapes = list(dict.fromkeys([self._shared, *searching, self._single]))
        self.batch_size = max(shape.rows for shape in self.shapes)
        self._usual = usual or Request([0])
        needed = TableSizes.needed_by([self._usual.options])
        self._sizes = TableSizes(*map(max, LEAST_TABLE_SIZES, needed))
        has_encoder = engine.prefix_cache and engine.prefix_cache.has_encoder
        self.habits = Habits(
            chunks_prefill=True,
            reports_at_once=True,
            expects_recent_load=True,
            compiled_ahead=True,
            least_cached=1 if has_encoder else BLOCK,
        )
        self.pending: frozenset[Program] = frozenset()
        self._loops = {shape: self._list_loops(shape) for shape in self.shapes}
        self._programs = functools.cache(self._list_programs)

    def check(self, request: Request) -> None:
        """Refuses a request that would need another program. Any thread may call it."""
        options, room, shape = request.options, self._sizes, self._single
        needed = TableSizes.needed_by([options])
        for name, asked, most in [
            ("the prompt's length", len(request.ids), shape.prompt),
            ("the prediction's length", len((request.prediction or [()])[0]), shape.capacity),
            ("max_new_tokens", options.max_new_tokens, shape.capacity),
            ("no_repeat_ngram_size", options.no_repeat_ngram_size, LONGEST_NGRAM),
            ("the number of bad_words_ids", needed.bad_words, room.bad_words),
            ("the length of one of bad_words_ids", needed.bad_word_length, room.bad_word_length),
            ("the number of suppress_tokens", needed.listed_tokens, room.listed_tokens),
            ("the number of ids in logit_bias", needed.biased_tokens, room.biased_tokens),
            ("the number of ids in eos_token_id", len(request.end_tokens), END_TOKENS),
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

    def assign(self, line: Iterator[Entry], batches: Mapping[Shape, BatchView]) -> list[Assignment]:
        views = {shape: batches.get(shape, BatchView(shape)) for shape in self.shapes}
        entries = list(line)
        plain = [*views[self._single].running, *views[self._shared].running]
        plain += [entry for entry in entries if not entry.request.options.beams]
        sizes = collections.Counter(entry.group for entry in plain)
        served = {entry.group for view in views.values() for entry in view.running}
        joining: dict[Shape, list[Entry]] = {shape: [] for shape in self.shapes}
        preempting: dict[Shape, list[Entry]] = {shape: [] for shape in self.shapes}
        begun, _ = views[self._shared].partial or (None, 0)
        closed = set()  # Nobody passes a request that must wait for its batch to empty.
        for entry in entries:
            # A prompt stays in the batch that has begun to prefill it.
            is_alone = len(plain) == 1 and entry.prompt != begun
            shape = self._shape_for(entry, is_alone, sizes[entry.group] == 1)
            if shape is None or shape in closed:
                continue
            view, present = views[shape], [*views[shape].running, *joining[shape]]
            is_full = len(present) == shape.rows
            if is_full and entry.group not in served and (other := self._to_preempt(view)):
                staying = [each for each in view.running if each is not other]
                views[shape] = view._replace(running=staying, preempted=view.preempted + 1)
                preempting[shape].append(other)
                is_full = False
            if is_full or (present and present[0].request.end_tokens != entry.request.end_tokens):
                closed.add(shape)
            else:
                joining[shape].append(entry)
                served.add(entry.group)
        return [
            Assignment(views[shape], joining[shape], preempting[shape])
            for shape in self.shapes
            if joining[shape] or shape in batches
        ]

    def features(self, shape: Shape, requests: Sequence[Request]) -> Features:
        """The first loop that serves them all. Each has all that those before it have."""
        return self._loops[shape][max(self._loop_index(shape, each) for each in requests)]

    def may_skip_draft(self, shape: Shape) -> bool:
        return self._is_ready(self._programs_to_skip_draft(shape))

    def prompt_width(self, shape: Shape, tokens: int) -> int:
        return next(width for width in self._widths() if width >= tokens)

    def refill_rows(self, shape: Shape) -> int:
        return 1

    def programs(self) -> list[Program]:
        """All that its batches can run. Those that are likeliest to be wanted come first."""
        order = dict.fromkeys([self._single, self._shared, *self.shapes])
        found = self.programs_for(self._usual)
        for shape in (each for each in order if not each.beams):
            found += self._programs(shape, 0, self._widths()[0])
            found += self._programs_to_skip_draft(shape)
        for index in range(max(map(len, self._loops.values()))):
            for shape in (each for each in order if index < len(self._loops[each])):
                found += (
                    p for width in self._widths() for p in self._programs(shape, index, width)
                )
                found += self._programs_to_preempt(shape)
        return list(dict.fromkeys(found))

    def programs_for(self, request: Request, alone: bool = True) -> list[Program]:
        """All that a request may need, when it is `alone` or else beside others."""
        shape = self._single if alone or request.end_tokens else self._shared
        shape = self._searching[request.options.beams] if request.options.beams else shape
        return list(self._programs_in(shape, request))

    def _shape_for(self, entry: Entry, is_alone: bool, is_one_answer: bool) -> Shape | None:
        """The batch that it should join, or None while that one's programs are not compiled."""
        request = entry.request
        if entry.preempted_from:
            return entry.preempted_from
        if request.options.beams:
            choices = [self._searching[request.options.beams]]
        elif request.end_tokens:
            choices = [self._single]
        elif is_alone:
            choices = [self._single, self._shared]
        else:
            choices = [self._shared, self._single] if is_one_answer else [self._shared]
        return next((s for s in choices if self._is_ready(self._programs_in(s, request))), None)

    def _to_preempt(self, batch: BatchView) -> Entry | None:
        """The newest row of the group that holds the most, for a group that holds none."""
        held = collections.Counter(entry.group for entry in batch.running).most_common(1)
        has_room = batch.preempted < max(PREEMPTED_SHARE * batch.shape.rows, 1)
        if not (held and held[0][1] > 1 and has_room):
            return None
        newest = max((e for e in batch.running if e.group == held[0][0]), key=lambda e: e.handle)
        return newest if self._is_ready(self._programs_to_preempt(batch.shape)) else None

    def _is_ready(self, programs: Sequence[Program]) -> bool:
        return not self.pending or self.pending.isdisjoint(programs)

    def _widths(self) -> list[int]:
        widths = [min(SHORTEST_WIDTH, self._single.prompt)]
        while widths[-1] < self._single.prompt:
            widths.append(min(WIDTH_STEP * widths[-1], self._single.prompt))
        return widths

    def _list_loops(self, shape: Shape) -> list[Features]:
        """From the plainest to the fullest. `_loop_index` chooses among them."""
        static_loops, ends = self._engine.traits.static_loops, len(self._end_tokens)
        # A search's candidates go by the number of end tokens, so it gets no spare room for them.
        bare = Features(ends if shape.beams else max(ends, END_TOKENS))
        usual = dataclasses.replace(
            bare,
            stages=GREEDY if shape.beams else ALL_STAGES if static_loops else None,
            tables=self._sizes,
            longest_ngram=LONGEST_NGRAM if static_loops else None,
            timestamps=self._usual.timestamps or None,
            prefix=True,
            skippable=not static_loops,
        )
        # With static loops nothing can be skipped, so plain greedy rows have a loop of their own.
        loops = [bare, usual] if static_loops else [usual]
        if not shape.beams:
            extras = {"known_text": True, "prediction": shape.capacity, "top_logprobs": True}
            loops.append(dataclasses.replace(usual, **extras))  # type: ignore[arg-type]
            if can_call_host() and not self._engine.audio_positions:
                loops.append(dataclasses.replace(loops[-1], grammar=True))
        return loops

    def _loop_index(self, shape: Shape, request: Request) -> int:
        options = request.options
        has_processors = request.has_builtin_processors or bool(request.prefix)
        has_extras = not shape.beams and (request.has_known_text or bool(options.top_logprobs))
        return next(
            index
            for index, loop in enumerate(self._loops[shape])
            if loop.grammar >= (request.matcher is not None)
            and loop.known_text >= has_extras
            and loop.prefix >= (has_processors or options.temperature > 0)
        )

    def _programs_in(self, shape: Shape, request: Request) -> tuple[Program, ...]:
        width = self.prompt_width(shape, len(request.ids))
        return self._programs(shape, self._loop_index(shape, request), width)

    def _list_programs(self, shape: Shape, index: int, width: int) -> tuple[Program, ...]:
        """For a request that needs this loop and this width, whatever else is in its batch."""
        found = self._programs_with(shape, index, width, drafting=True)
        # The plainest request need not wait for its programs without the draft, since the draft
        # stays on until those are ready. Any other request must.
        if self._can_skip_draft(shape) and (index, width) != (0, self._widths()[0]):
            found += self._programs_with(shape, index, width, drafting=False)
        return tuple(found)

    def _programs_with(self, shape: Shape, index: int, width: int, drafting: bool) -> list[Program]:
        engine, state = self._engine, state_shape(self._engine, shape, drafting)
        source = prefill_shape(state, engine.pad_rows(1), width)
        found = audio.encoder_programs(engine) if engine.audio_positions else []
        found += [*self._others, *prefill_programs(engine, source)]
        found += [BlankState(state), CopyRows(state, source)]
        drafts = [NO_DRAFT]
        if state.drafting:
            load = full_load(shape)
            kinds = dict.fromkeys(map(engine.is_deterministic, (RowOptions(), SAMPLED)))
            drafts = [engine.policy.usual_shape(load._replace(deterministic=x)) for x in kinds]
        features = self._loops[shape][index]
        return [*found, *(Loop.of(state, each, features, shape.beams) for each in drafts)]

    def _can_skip_draft(self, shape: Shape) -> bool:
        adapts = self._engine.policy.gamma > 0 and self._engine.is_deterministic(RowOptions())
        return adapts and not shape.beams

    def _programs_to_skip_draft(self, shape: Shape) -> list[Program]:
        if not self._can_skip_draft(shape):
            return []
        start = StartDraft(state_shape(self._engine, shape, drafting=True))
        return [*self._programs_with(shape, 0, self._widths()[0], drafting=False), start]

    def _programs_to_preempt(self, shape: Shape) -> list[Program]:
        found: list[Program] = []
        for drafting in (True, False) if self._can_skip_draft(shape) else (True,):
            whole = state_shape(self._engine, shape, drafting)
            one = whole._replace(rows=self._engine.data_shares)
            found += [BlankState(one), CopyRows(one, whole), CopyRows(whole, one)]
            found += [StartDraft(one)] if drafting and self._can_skip_draft(shape) else []
        return found if shape.rows > 1 else []
