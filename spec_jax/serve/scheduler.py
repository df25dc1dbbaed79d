"""The one thread that decodes. It never waits for a client."""

import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from spec_jax.core.loop import Status
from spec_jax.errors import DecodingError, InputError
from spec_jax.hardware import costs
from spec_jax.runtime.fixed_session import FixedSession
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request, Update
from spec_jax.runtime.shapes import BeamKind, Shape, bucket
from spec_jax.serve.errors import ApiError, log_failure
from spec_jax.serve.metrics import Metrics
from spec_jax.serve.options import ServeOptions
from spec_jax.text.answer import Answer
from spec_jax.text.decoder import Decoder
from spec_jax.text.presets import resolve_options
from spec_jax.text.result import Result

log = logging.getLogger(__name__)

LONE_ROUNDS = 4  # In a dispatch for a single answer that is not streamed. A newcomer waits for it.
RETRY_SECONDS = 5  # How often an idle server whose decoding has failed tries it again.


class QueueFullError(Exception):
    pass


class Progress(NamedTuple):
    """What one of a job's answers has gained."""

    number: int  # Its place in the job.
    tokens: list[int]
    logprobs: list[float]
    result: Result | None  # Once it is finished.


@dataclasses.dataclass(eq=False)
class Job:
    """One HTTP request's answers. `report` must not block, and gets nothing after an exception."""

    requests: list[Request]
    answers: list[Answer]
    report: Callable[[Progress | Exception], object]
    streams: bool = False
    arrived: float = dataclasses.field(default_factory=time.perf_counter)
    has_begun: bool = False
    choices_per_row: int = 1  # Each counts against the queue.


class Scheduler:
    """Gives each answer a row in one of a few sessions, and steps those in turn.

    A request that finds the server idle gets a session of one row, which drafts as `generate` does
    for one prompt. Others share a full batch, and each kind of beam search has a batch of its own.
    """

    def __init__(self, decoder: Decoder, options: ServeOptions, metrics: Metrics) -> None:
        self.decoder, self._options, self._metrics = decoder, options, metrics
        self.fault: str | None = None  # Why decoding does not work, while it does not.
        engine, defaults = decoder.engine, resolve_options({}, decoder.presets)
        prompt = min(options.max_prompt_tokens, decoder.encoder.context_length or 2**30)

        def session(rows: int, beams: BeamKind | None = None) -> FixedSession:
            fitting = engine.shape(rows, prompt, options.max_new_tokens, beams).rows
            shape = Shape(fitting, bucket(prompt), options.max_new_tokens, beams)
            return FixedSession(engine, decoder.end_tokens, shape, defaults)

        # Rounded down, since a batch's rows are a power of two.
        rows = 1 << (options.batch_size.bit_length() - 1)
        self._lone, self._prober = session(1), session(1)
        self._shared = session(rows) if rows > 1 else self._lone
        self._beams = {
            kind: session(max(rows // bucket(kind.beams), 1), kind) for kind in options.beam_kinds
        }
        self._sessions = list(dict.fromkeys([self._lone, self._shared, *self._beams.values()]))
        self._rounds = costs.dispatch_rounds(engine.target_bytes).eager
        self._inbox = queue.SimpleQueue[Callable[[], None] | None]()
        self._seats: dict[tuple[FixedSession, int], tuple[Job, int]] = {}  # By session and handle.
        self._unfinished: dict[Job, set[tuple[FixedSession, int]]] = {}
        self._lock, self._answers_held, self._rows_held = threading.Lock(), 0, 0

    @property
    def is_idle(self) -> bool:
        return self._answers_held == 0

    def warm_up(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Compiles every program, for two sessions at a time."""

        def warm(session: FixedSession) -> None:
            for _ in session.warm_up():
                if should_stop():
                    return

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(warm, dict.fromkeys([self._shared, *reversed(self._sessions)])))
        if not should_stop():
            self._probe()

    def submit(self, job: Job) -> None:
        """From any thread, for requests that `check` allows. It may raise QueueFullError."""
        with self._lock:
            self.check_room(answers := len(job.requests) * job.choices_per_row)
            self._answers_held += answers
            self._rows_held += len(job.requests)
        self._metrics.queue_depth.inc(len(job.requests))
        self._inbox.put(lambda: self._start(job))

    def check_room(self, answers: int) -> None:
        if self._answers_held + answers > self._options.max_queue:
            raise QueueFullError

    def cancel(self, job: Job) -> None:
        """From any thread. The job may already have ended."""
        self._inbox.put(lambda: self._end(job, "abandoned"))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Decodes until it is stopped."""
        while self._read_inbox():
            for session in self._sessions:
                if len(session):
                    self._step(session)

    def check(self, request: Request) -> None:
        """From any thread. An InputError if the request is beyond this server's limits."""
        beams, most = request.options.beams, self._options.max_prompt_tokens
        if beams and beams not in self._beams:
            raise InputError(
                f"num_beams={beams.beams} with beam_rules={beams.rules} is not served; the server "
                f"was started with --num_beams={self._options.num_beams} "
                f"--beam_rules={self._options.beam_rules}"
            )
        if len(request.ids) > most:
            raise InputError(
                f"the prompt has {len(request.ids)} tokens, where the limit here is {most}; "
                "shorten it, or set truncate_to"
            )
        (self._beams[beams] if beams else self._lone).check(request)

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to decode. False once stopped."""
        while True:
            waiting = sum(session.waiting for session in self._sessions)
            self._metrics.queue_depth.set(self._rows_held - len(self._seats) + waiting)
            self._metrics.running.set(len(self._seats) - waiting)
            if self._seats and self._inbox.empty():
                return True
            try:
                task = self._inbox.get(timeout=RETRY_SECONDS if self.fault else None)
            except queue.Empty:
                task = self._probe
            if task is None:
                return False
            task()

    def _start(self, job: Job) -> None:
        first = job.requests[0]
        alone = len(job.requests) == 1 and not len(self._lone) and not len(self._shared)
        # Other end tokens need a batch to themselves, which must not hold up the shared one.
        session = self._lone if alone or first.end_tokens else self._shared
        session = self._beams[first.options.beams] if first.options.beams else session
        seats = [(session, session.submit(request)) for request in job.requests]
        self._seats |= {seat: (job, number) for number, seat in enumerate(seats)}
        self._unfinished[job] = set(seats)

    def _step(self, session: FixedSession) -> None:
        lone = len(self._seats) == 1 and not any(job.streams for job in self._unfinished)
        try:
            updates = session.step(max(self._rounds, LONE_ROUNDS if lone else 1))
        except Exception as error:  # The batch is lost, but the server carries on.
            session.close()
            self._probe()
            for job in {job for (own, _), (job, _) in self._seats.items() if own is session}:
                self._fail(job, error)
            return
        for update in updates:
            if (seat := (session, update.handle)) in self._seats:  # Its job may have just failed.
                job, number = self._seats[seat]
                try:
                    self._take(seat, job, number, update)
                except Exception as error:
                    self._fail(job, error)

    def _take(self, seat: tuple[FixedSession, int], job: Job, number: int, update: Update) -> None:
        answer, elapsed = job.answers[number], time.perf_counter() - job.arrived
        answer.add(update)
        if update.tokens and not job.has_begun:
            job.has_begun = True
            self._metrics.first_token_seconds.observe(elapsed)
        if answer.status == Status.RUNNING:
            if job.streams:
                job.report(Progress(number, update.tokens, update.logprobs, None))
            return
        if (has_failed := answer.status == Status.NOT_FINITE) or self.fault:
            self._probe()
        if has_failed and not self.fault and job.requests[number].has_builtin_processors:
            self._end(job, "failed")
            job.report(ApiError(400, "the options that ban and force tokens left none to choose"))
            return
        result = answer.result()
        self._metrics.count_answer(len(job.requests[number].ids), result.stats)
        self._release(job, seat)
        if not self._unfinished[job]:
            self._metrics.request_seconds.observe(elapsed)
            self._end(job, "finished")
        job.report(Progress(number, [], [], result))

    def _probe(self) -> None:
        """Decodes one token, to tell a fault of the server's from a fault of one request's."""
        before, self.fault = self.fault, self._why_decoding_fails()
        if self.fault and not before:
            log.error("Decoding does not work: %s", self.fault)

    def _why_decoding_fails(self) -> str | None:
        try:
            with self._prober as session:
                session.submit(Request([0], RowOptions(max_new_tokens=1)))
                (update,) = session.step(rounds=1)
        except Exception as error:  # Its message can hold no client's prompt.
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        return "the target gives NaN logits" if update.status == Status.NOT_FINITE else None

    def _fail(self, job: Job, error: Exception) -> None:
        self._end(job, "failed")
        job.report(DecodingError(log_failure(error)))

    def _end(self, job: Job, outcome: str) -> None:
        if job in self._unfinished:
            for seat in list(self._unfinished[job]):
                self._release(job, seat)
            del self._unfinished[job]
            self._metrics.requests.labels(outcome).inc()

    def _release(self, job: Job, seat: tuple[FixedSession, int]) -> None:
        session, handle = seat
        session.cancel(handle)
        del self._seats[seat]
        self._unfinished[job].remove(seat)
        with self._lock:
            self._answers_held -= job.choices_per_row
            self._rows_held -= 1
