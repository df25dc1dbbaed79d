"""The one thread that decodes. It never waits for a client."""

import asyncio
import contextlib
import dataclasses
import logging
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from spec_jax.core.loop import Status
from spec_jax.errors import InputError
from spec_jax.runtime.fixed_shapes import FixedShapes
from spec_jax.runtime.options import RowOptions
from spec_jax.runtime.requests import Request, Update
from spec_jax.runtime.session import Session, check_request
from spec_jax.serve.compiler import BackgroundCompiler
from spec_jax.serve.errors import ApiError, log_failure, queue_full
from spec_jax.serve.metrics import Metrics
from spec_jax.serve.options import ServeOptions
from spec_jax.serve.sizes import Sizes
from spec_jax.text.answer import Answer
from spec_jax.text.decoder import Decoder
from spec_jax.text.presets import resolve_options
from spec_jax.text.result import Result

log = logging.getLogger(__name__)

SINGLE_ROUNDS = 4  # In a dispatch for one answer that is not streamed. A newcomer waits for them.
RETRY_SECONDS = 5  # How often an idle server whose decoding has failed tries it again.


class Progress(NamedTuple):
    """What one of a job's answers has gained."""

    number: int  # Its place in the job.
    update: Update
    result: Result | None = None  # Once it is finished.


class Job:
    """One HTTP request's rows, and the queue that takes their progress back to the event loop.

    It is made in that loop, as the request arrives.
    """

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.answers: list[Answer] = []
        self.streams = False  # Whether to report a row's tokens before it is finished.
        self.prompts, self.choices_per_row = 1, 1  # Each choice counts against the queue.
        self.arrived, self.has_begun = time.perf_counter(), False
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Progress | ApiError]()

    def add(self, request: Request, answer: Answer) -> int:
        """Returns the row's number. `answer` gathers the tokens of `request`."""
        self.requests.append(request)
        self.answers.append(answer)
        return len(self.requests) - 1

    def report(self, event: Progress | ApiError) -> None:
        """From any thread, without blocking."""
        with contextlib.suppress(RuntimeError):  # The server has been forced to stop.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def progress(self) -> Progress:
        """Waits for the next report, and raises it if it is an error."""
        if isinstance(event := await self._events.get(), ApiError):
            raise event
        return event


class Worker:
    """Steps one session, whose shapes are fixed, and reports each job's progress."""

    def __init__(self, decoder: Decoder, options: ServeOptions, metrics: Metrics) -> None:
        if options.num_beams is None:  # People seldom search with a decoder-only model.
            options = dataclasses.replace(options, num_beams="4" * decoder.encoder.has_encoder)
        self.decoder, self.options, self._metrics = decoder, options, metrics
        self.fault: str | None = None  # Why decoding does not work, while it does not.
        self.sizes = Sizes.of(decoder, options)
        room = options.batch_size, self.sizes.prompt, self.sizes.answer, options.beam_kinds
        usual = decoder.sample_request(resolve_options({}, decoder.presets))
        others = decoder.other_programs()
        self._policy = FixedShapes(decoder.engine, decoder.end_tokens, *room, usual, others)
        self._trial = decoder.sample_request(RowOptions(max_new_tokens=1))
        self._session = self._new_session()
        self.compiler = BackgroundCompiler(decoder.engine, self._policy, self._note_compiled)
        self._is_stalled = False  # Every request is waiting for a program.
        self._inbox = queue.SimpleQueue[Callable[[], None] | None]()
        self._places: dict[int, tuple[Job, int]] = {}  # Each answer's job and number, by handle.
        self._unfinished: dict[Job, int] = {}  # Each job's answers, from the moment it is taken.

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def warm_up(self) -> None:
        """Compiles what the commonest request needs, and tries it."""
        self.compiler.compile_now(self._policy.programs_for(self._trial))
        self._metrics.programs_pending.set(len(self._policy.pending))
        self._probe()

    def submit(self, job: Job) -> None:
        """For requests that `check` allows. Only the event loop calls it, so it needs no lock."""
        self.check_room(self._queue_share(job, len(job.requests)))
        self._unfinished[job] = len(job.requests)
        self._metrics.queue_depth.inc(len(job.requests))
        self._inbox.put(lambda: self._start(job))

    def check_room(self, answers: int) -> None:
        held = sum(self._queue_share(*each) for each in list(self._unfinished.items()))
        if held + answers > self.options.max_queue:
            raise queue_full()

    def cancel(self, job: Job) -> None:
        """From any thread. The job may already have ended."""
        self._inbox.put(lambda: self._end(job, "abandoned"))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Decodes until it is stopped."""
        try:
            while self._read_inbox():
                self._step()
        finally:
            self.compiler.stop()

    def check(self, request: Request) -> None:
        """From any thread. An InputError if the request is beyond this server's limits."""
        beams, most = request.options.beams, self.sizes.prompt
        if beams and beams not in self.options.beam_kinds:
            raise InputError(
                f"num_beams={beams.beams} with beam_rules={beams.rules} is not served; the server "
                f"was started with --num_beams={self.options.num_beams} "
                f"--beam_rules={self.options.beam_rules}"
            )
        if len(request.ids) > most:
            raise InputError(
                f"the prompt has {len(request.ids)} tokens, where the limit here is {most}; "
                "shorten it, set truncate_to, or start the server with more --max_prompt_tokens"
            )
        predicted = len(request.prediction.ids) if request.prediction else 0
        lengths = {"max_new_tokens": request.options.max_new_tokens, "the prediction": predicted}
        for name, length in lengths.items():
            if length > self.sizes.answer:
                raise InputError(
                    f"{name} is {length} tokens, where the limit here is {self.sizes.answer}; "
                    "lower it, or start the server with more --max_new_tokens"
                )
        check_request(self.decoder.engine, request)
        self._policy.check(request)

    def _new_session(self) -> Session:
        engine, ends = self.decoder.engine, self.decoder.end_tokens
        return Session(engine, ends, self._policy.batch_size, self._policy)

    def _note_compiled(self) -> None:
        """Wakes this thread, since a request may have been waiting."""
        self._inbox.put(lambda: self._metrics.programs_pending.set(len(self._policy.pending)))

    def _queue_share(self, job: Job, rows: int) -> int:
        """A list of prompts counts for at most half of the queue, so that others can still come."""
        each_prompt = job.choices_per_row * len(job.requests) // job.prompts
        return min(rows * job.choices_per_row, max(each_prompt, self.options.max_queue // 2))

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to decode. False once stopped."""
        while True:
            running = len(self._session) - self._session.waiting
            self._metrics.queue_depth.set(sum(list(self._unfinished.values())) - running)
            self._metrics.running.set(running)
            if self._places and self._inbox.empty() and not self._is_stalled:
                return True
            try:
                task = self._inbox.get(timeout=RETRY_SECONDS if self.fault else None)
            except queue.Empty:
                task = self._probe
            if task is None:
                return False
            self._is_stalled = False
            task()

    def _start(self, job: Job) -> None:
        for number, request in enumerate(job.requests):
            if self._policy.pending:
                is_alone = len(job.requests) == 1 and not self._places
                self.compiler.hurry(self._policy.programs_for(request, is_alone))
            self._places[self._session.submit(request, group=job)] = job, number

    def _step(self) -> None:
        jobs = {job for job, _ in self._places.values()}
        is_single = len(self._places) == 1 and not any(job.streams for job in jobs)
        try:
            rounds = max(self.decoder.engine.eager_rounds, SINGLE_ROUNDS if is_single else 1)
            updates = self._session.step(rounds)
            self._is_stalled = self._session.is_stalled
        except Exception as error:  # The rows are lost, but the server carries on.
            self._session.close()
            self._probe()
            for job in jobs:
                self._fail(job, error)
            return
        for update in updates:
            if update.handle in self._places:  # Its job may have just failed.
                job, number = self._places[update.handle]
                try:
                    self._take(job, number, update)
                except Exception as error:
                    self._fail(job, error)

    def _take(self, job: Job, number: int, update: Update) -> None:
        answer, elapsed = job.answers[number], time.perf_counter() - job.arrived
        answer.add(update)
        if update.tokens and not job.has_begun:
            job.has_begun = True
            self._metrics.first_token_seconds.observe(elapsed)
        if answer.status == Status.RUNNING:
            if job.streams:
                job.report(Progress(number, update))
            return
        if (has_failed := answer.status == Status.NOT_FINITE) or self.fault:
            self._probe()
        request = job.requests[number]
        if has_failed and not self.fault and (request.has_builtin_processors or request.matcher):
            self._end(job, "failed")
            job.report(ApiError(400, "the options that ban and force tokens left none to choose"))
            return
        result = answer.result()
        self._metrics.count_answer(len(request.ids), result.stats)
        self._release(job, update.handle)
        if not self._unfinished[job]:
            self._metrics.request_seconds.observe(elapsed)
            self._end(job, "finished")
        job.report(Progress(number, update, result))

    def _probe(self) -> None:
        """Decodes one token, to tell a fault of the server's from a fault of one request's."""
        before, self.fault = self.fault, self._why_decoding_fails()
        if self.fault and not before:
            log.error("Decoding does not work: %s", self.fault)

    def _why_decoding_fails(self) -> str | None:
        try:
            with self._new_session() as session:
                session.submit(self._trial)
                (update,) = session.step(rounds=1)
        except Exception as error:  # Its message can hold no client's prompt.
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        return "the target gives NaN logits" if update.status == Status.NOT_FINITE else None

    def _fail(self, job: Job, error: Exception) -> None:
        self._end(job, "failed")
        job.report(ApiError(500, f"decoding failed: {log_failure(error)}"))

    def _end(self, job: Job, outcome: str) -> None:
        if job in self._unfinished:
            for handle in [each for each, (own, _) in self._places.items() if own is job]:
                self._release(job, handle)
            del self._unfinished[job]
            self._metrics.requests.labels(outcome).inc()

    def _release(self, job: Job, handle: int) -> None:
        self._session.cancel(handle)
        del self._places[handle]
        self._unfinished[job] -= 1
