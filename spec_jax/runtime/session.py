"""Continuous batching: requests take free rows between dispatches, and leave as they finish."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Self

from spec_jax.core.loop import Source, Status
from spec_jax.drafters.summary import Counts
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.limits import MAX_BATCH_SIZE, MAX_NEW_TOKENS, check_whole_number
from spec_jax.runtime.batch import Batch
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.fitted_shapes import FittedShapes
from spec_jax.runtime.options import as_list
from spec_jax.runtime.plans import BatchPlan, Entry, History, ShapePolicy
from spec_jax.runtime.requests import Request, Update
from spec_jax.runtime.scheduler import schedule
from spec_jax.runtime.shapes import Shape


class Session:
    """Decodes requests side by side, each with its own options. For one thread at a time.

    In each step, `scheduler.schedule` makes a plan, and the batches carry it out. A request that
    needs more room than the running rows have, or has another `logits_fn` or kind of beam search,
    waits for them to finish.

    Args:
        engine: The models, as `decoder.engine`.
        end_tokens: The ids that end a request, as `decoder.end_tokens`. -1 matches nothing.
        batch_size: The most requests to run at once. Fewer run if the memory would not hold them.
        policy: Chooses the batches' shapes, in place of `batch_size`. The server has its own.
    """

    def __init__(
        self,
        engine: Engine,
        end_tokens: Sequence[int],
        batch_size: int,
        policy: ShapePolicy | None = None,
    ) -> None:
        host.refuse_forked_process()
        check_whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        if not isinstance(ends := as_list(end_tokens), list):
            raise InputError(f"end_tokens must be a list of ids, not {end_tokens!r:.60}")
        for id_ in ends:
            check_whole_number("an end token", id_, -1, engine.parts.target.vocab_size - 1)
        self._engine, self._end_tokens = engine, tuple(ends)
        self._policy = policy or FittedShapes(engine, ends, batch_size)
        self._handles, self._history = itertools.count(), History()
        self._waiting: dict[Hashable, dict[int, Entry]] = {}  # By group and handle, oldest first.
        self._groups: dict[int, Hashable] = {}  # Of the waiting requests, by handle.
        self._batches: dict[Shape, Batch] = {}
        # Whether the last step could do nothing, as when a server's programs are still pending.
        self.is_stalled = False

    def __len__(self) -> int:
        """The requests that are waiting or running."""
        return self.waiting + sum(len(batch.entries) for batch in self._batches.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def waiting(self) -> int:
        """The requests that have no row."""
        return len(self._groups)

    @property
    def batch(self) -> Batch | None:
        """The rows on the device, for a session that has one batch at a time."""
        return next(iter(self._batches.values()), None)

    def submit(self, request: Request, group: Hashable = None) -> int:
        """Queues a request, and returns the handle that its updates will carry: 0, 1, 2, ...

        Args:
            request: The prompt and its options.
            group: Requests of one group join in order. A free row goes to the group that holds the
                fewest, so that one caller's long list does not hold up another caller.
        """
        if not isinstance(request, Request):
            raise InputError(f"submit takes a Request, not {type(request).__name__}")
        check_request(self._engine, request)
        self._policy.check(request)
        entry = Entry(next(self._handles), request, request.prompt, group)
        self._waiting.setdefault(group, {})[entry.handle] = entry
        self._groups[entry.handle] = group
        return entry.handle

    def cancel(self, handle: int) -> None:
        """The request gets no more updates, and its row is free. It may already have finished."""
        self._stop_waiting(handle)
        for batch in self._batches.values():
            batch.free(handle)

    def close(self) -> None:
        """Cancels every request, and gives the rows' memory back."""
        self._waiting, self._groups, self._batches = {}, {}, {}

    def step(self, rounds: int = MAX_NEW_TOKENS) -> list[Update]:
        """Admits what it can, and runs a few rounds: at most `rounds`.

        Returns:
            An update for each request that was running.
        """
        check_whole_number("rounds", rounds, 1, 2**31 - 1)
        updates: list[Update] = []
        for plan in (plans := self.admit()):
            if (batch := self._batches[plan.shape]).entries:
                before = list(batch.entries.values())
                own = batch.advance(min(rounds, plan.rounds), plan.min_running)
                self._note_guesses(plan, before, own)
                self._note_finished(batch, own)
                updates += own
        self.is_stalled = not updates and not any(plan.prefills for plan in plans)
        return updates

    def admit(self) -> list[BatchPlan]:
        """The first half of a step: plans it, and prefills the prompts that the plan names."""
        views = {shape: batch.view() for shape, batch in self._batches.items()}
        plans = schedule(self._engine, self._policy, self._waiting, views, self._history)
        # A batch that has no plan is dropped first, since its memory is needed.
        self._batches = {
            plan.shape: self._batches.get(plan.shape)
            or Batch(self._engine, plan.shape, self._end_tokens, self._policy)
            for plan in plans
        }
        for plan in plans:
            (batch := self._batches[plan.shape]).carry_out(plan)
            for entry in plan.joining:
                self._stop_waiting(entry.handle)
            for entry in plan.preempting:  # It goes to the front of its group's line.
                first = {entry.handle: entry._replace(preempted_from=plan.shape)}
                self._waiting[entry.group] = first | self._waiting.get(entry.group, {})
                self._groups[entry.handle] = entry.group
            waiting = (entry for own in self._waiting.values() for entry in own.values())
            batch.prefiller.keep_only_for(entry.prompt for entry in waiting)
        return plans

    def _note_guesses(self, plan: BatchPlan, before: list[Entry], updates: list[Update]) -> None:
        """Adds these rounds to the acceptance rate, and to the summary of the draft's work."""
        total = Counts()
        for entry, update in zip(before, updates, strict=True):
            if update.beams:  # A search reports all its steps at its end.
                total = total.plus(Counts(len(update.beams.sources), update.rounds, update.drafted))
            # Guesses that came with the request say nothing about the draft.
            elif not (plan.shape.beams or entry.request.prediction or entry.request.is_scored):
                accepted = update.sources.count(Source.DRAFT)
                counts = Counts(
                    tokens=len(update.tokens),
                    rounds=update.rounds - entry.rounds,
                    drafted=update.drafted - entry.drafted,
                    agreed=accepted - (update.alternatives - entry.alternatives),
                    judged=accepted + update.sources.count(Source.CORRECTED),
                )
                total = total.plus(counts)
        self._engine.summary.add(plan.decision, total)
        if not plan.shape.beams:
            # With the draft off, any guesses were a grammar's.
            judged = (total.agreed, total.judged) if plan.decision.shape.steps else (0, 0)
            acceptance = self._history.acceptance.after(*judged, total.tokens)
            self._history = self._history._replace(acceptance=acceptance)

    def _note_finished(self, batch: Batch, updates: list[Update]) -> None:
        for update in updates:
            entry = None if update.status == Status.RUNNING else batch.free(update.handle)
            # One token, or a text that was only scored, says nothing of how long answers are.
            if entry and entry.request.options.max_new_tokens > max(len(entry.request.prefix), 1):
                _, answers, tokens = self._history
                self._history = self._history._replace(
                    answers=answers + 1, tokens=tokens + entry.generated
                )

    def _stop_waiting(self, handle: int) -> None:
        if handle in self._groups:
            own = self._waiting[group := self._groups.pop(handle)]
            del own[handle]
            if not own:
                del self._waiting[group]


def check_request(engine: Engine, request: Request) -> None:
    """Refuses a request that these models could not decode in any batch."""
    options, vocab_size = request.options, engine.parts.target.vocab_size
    if (
        max([*request.ids, *request.prefix, *request.end_tokens, request.start_token or 0])
        >= vocab_size
    ):
        raise InputError(f"a request's ids must be from 0 to {vocab_size - 1}")
    options.check_ids(vocab_size)
    options.check_lossless(engine.parts.verifier.lossy)
    if (request.audio is not None) != (engine.audio_positions > 0):
        kind = "audio; use transcribe" if engine.audio_positions else "text, and not audio"
        raise InputError(f"this model takes {kind}")
    if request.prediction and not engine.is_deterministic(options):
        raise InputError(
            "a prediction would change the text under this verifier or lenience; leave out the "
            "prediction, or load with the default verifier"
        )
    if request.matcher and not host.can_call_host():
        raise InputError(
            "a grammar's matcher runs on the CPU, which JAX_PLATFORMS leaves out; add it, as in "
            "JAX_PLATFORMS=cuda,cpu"
        )
