"""The HTTP routes."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

import anyio.to_thread
import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from spec_jax.errors import InputError
from spec_jax.serve import access
from spec_jax.serve.audio import AudioForm, next_step
from spec_jax.serve.bodies import Body, ChatBody, CompletionBody
from spec_jax.serve.choices import Json
from spec_jax.serve.completion import Completion
from spec_jax.serve.errors import ApiError, log_failure, queue_full
from spec_jax.serve.metrics import Metrics
from spec_jax.serve.options import (
    MAX_BODY_BYTES,
    MAX_UPLOAD_BYTES,
    MAX_UPLOADS,
    RECORDINGS_AT_ONCE,
    ServeOptions,
)
from spec_jax.serve.worker import Job, Worker
from spec_jax.speech.transcript import Passage, Transcript

BODY_SECONDS, UPLOAD_SECONDS = 30, 300  # For a client to send its request, or its recording.
ENCODING_THREADS = 4  # A body of the largest size takes hundreds of megabytes to tokenize.
Handler = Callable[[Request], Awaitable[Response]]


class Service:
    """Answers 503 until it is given a `worker` that is warmed up.

    Args:
        options: The server's.
        model: The name that clients know the model by.
        api_key: What they must send for the routes under /v1, if anything.
    """

    def __init__(self, options: ServeOptions, model: str, api_key: str | None = None) -> None:
        self.worker: Worker | None = None
        self.metrics = Metrics()
        self._handling = 0  # Requests whose response has not begun.
        self._options, self._model, self._api_key = options, model, api_key
        self._encoders = anyio.CapacityLimiter(ENCODING_THREADS)
        self._recordings = asyncio.Semaphore(RECORDINGS_AT_ONCE)
        created = int(time.time())
        self._card = {"id": model, "object": "model", "created": created, "owned_by": "spec_jax"}
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.

    @property
    def is_busy(self) -> bool:
        """Whether a request is still being read or decoded."""
        return self.worker is not None and (self._handling > 0 or not self.worker.is_idle)

    def app(self) -> FastAPI:
        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        for path, handler in {
            "/completions": functools.partial(self._complete, CompletionBody),
            "/chat/completions": functools.partial(self._complete, ChatBody),
            "/audio/transcriptions": functools.partial(self._transcribe, "transcribe"),
            "/audio/translations": functools.partial(self._transcribe, "translate"),
        }.items():
            v1.add_api_route(path, self._counted(handler), methods=["POST"])
        v1.add_api_route("/models", self._models)
        v1.add_api_route("/models/{name:path}", self._one_model)
        # FastAPI's own pages would load scripts from other hosts.
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._check_source)])
        if origins := self._options.origins:
            app.add_middleware(
                CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
            )
        app.include_router(v1)
        app.add_api_route("/health", self._health)
        app.add_api_route("/metrics", self._report_metrics)
        for kind in (ApiError, HTTPException):
            app.add_exception_handler(kind, self._error_response)
        return app

    async def _check_key(self, request: Request) -> None:
        access.check_key(request.headers, self._api_key)

    async def _check_source(self, request: Request) -> None:
        access.check_source(request.headers, self._options, self._api_key is not None)

    async def _health(self) -> Response:
        if self._ready().fault:  # It may name files, and this route needs no key.
            raise ApiError(503, "decoding does not work; the server's log has the cause")
        return _json({"status": "ok"})

    async def _report_metrics(self) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _one_model(self, name: str) -> Response:
        self._check_model(name)
        return _json(self._card)

    def _counted(self, handler: Handler) -> Handler:
        """The route for `handler`. It counts the requests that are open, and those that fail."""

        async def route(request: Request) -> Response:
            self._handling += 1
            try:
                return await handler(request)
            except Exception as error:  # Left to uvicorn, it would be logged with its message.
                raise self._as_api_error(error) from None
            finally:
                self._handling -= 1

        return route

    async def _complete(self, kind: type[Body], request: Request) -> Response:
        job, worker = Job(), self._ready()
        # Each request holds a body, so those that are still being read count against the queue too.
        if self._handling > self._options.max_queue:
            raise queue_full()
        encode = functools.partial(anyio.to_thread.run_sync, limiter=self._encoders)
        body: Body = await encode(
            kind.parse, await _read_body(request, MAX_BODY_BYTES, BODY_SECONDS)
        )
        self._check_model(body.model)
        worker.check_room(1)  # Before the work of encoding.
        try:
            completion: Completion = await encode(Completion, body, job, worker, self._model)
        except InputError as error:
            raise body.refusal(error) from None
        worker.submit(job)

        async def watch() -> None:  # A response that has been sent counts as a disconnection too.
            while (await request.receive())["type"] != "http.disconnect":
                pass
            worker.cancel(job)
            job.report(_gone())

        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_stream(completion, job), 200, headers, "text/event-stream")
        choices = [part async for part in _parts(completion, job)]
        content = await run_in_threadpool(completion.response, choices)
        return Response(content, media_type="application/json")

    async def _transcribe(self, task: str, request: Request) -> Response:
        worker = self._ready()
        if not worker.decoder.encoder.takes_audio:
            raise ApiError(400, "this model takes text; use /v1/completions", "model")
        if self._handling > min(self._options.max_queue, MAX_UPLOADS):
            raise ApiError(
                429, f"{MAX_UPLOADS} recordings are waiting; try again", code="rate_limit_exceeded"
            )
        form = await AudioForm.parse(
            request.headers, await _read_body(request, MAX_UPLOAD_BYTES, UPLOAD_SECONDS)
        )
        self._check_model(form.model)
        parts = self._transcript_parts(form, task, request)
        part = await anext(parts)  # So that a mistake has its status, even in a stream.
        if form.stream:
            events, headers = (
                self._stream_transcript(form, part, parts),
                {"Cache-Control": "no-cache"},
            )
            return StreamingResponse(events, 200, headers, "text/event-stream")
        while isinstance(part, Passage):
            part = await anext(parts)
        return await run_in_threadpool(form.response, part, task)

    async def _transcript_parts(
        self, form: AudioForm, task: str, request: Request
    ) -> AsyncGenerator[Passage | Transcript, None]:
        """Yields the passages and then the transcript. It never waits for them to be read."""
        parts = asyncio.Queue[Passage | None]()
        work = asyncio.create_task(self._run_transcription(form, task, request, parts.put_nowait))
        work.add_done_callback(lambda _: parts.put_nowait(None))
        try:
            while passage := await parts.get():
                yield passage
            yield work.result()
        except InputError as error:
            raise form.refusal(error) from None
        finally:
            work.cancel()

    async def _run_transcription(
        self, form: AudioForm, task: str, request: Request, report: Callable[[Passage], None]
    ) -> Transcript:
        worker = self._ready()
        async with self._recordings:
            transcription = await run_in_threadpool(form.transcription, worker.decoder, task)
            # The encoder runs in such a thread too, beside the rounds of other recordings.
            while steps := await run_in_threadpool(transcription.begin):
                result = None
                while not isinstance(
                    step := await run_in_threadpool(next_step, steps, result), Passage
                ):
                    if await request.is_disconnected():
                        raise _gone()
                    worker.check(step)
                    job = Job()
                    job.add(step, worker.decoder.answer_for(step))
                    worker.submit(job)
                    result = (await job.progress()).result
                for passage in transcription.finish(step):
                    report(passage)
        return transcription.transcript()

    async def _stream_transcript(
        self,
        form: AudioForm,
        first: Passage | Transcript,
        rest: AsyncGenerator[Passage | Transcript, None],
    ) -> AsyncIterator[str]:
        """Server-sent events. The status has been sent by then, so an error is an event too."""
        self._handling += 1  # It holds its recording, and between windows the worker is idle.
        try:
            async with contextlib.aclosing(rest):
                async for event in form.events(first, rest):
                    yield _event(json.dumps(event))
        except Exception as error:
            yield _event(json.dumps(self._as_api_error(error).body()))
        finally:
            self._handling -= 1

    def _as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        self.metrics.requests.labels("failed").inc()
        return ApiError(500, f"the request failed: {log_failure(error)}")

    def _ready(self) -> Worker:
        if self.worker is None:
            raise ApiError(503, "the server is starting; try again")
        return self.worker

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ApiError(404, f"the only model here is {self._model}", "model", "model_not_found")

    async def _error_response(self, request: Request, error: Exception) -> Response:
        headers = dict(getattr(error, "headers", None) or {})
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        assert isinstance(error, ApiError)
        if request.method == "POST" and error.status not in (499, 500):
            self.metrics.requests.labels("refused").inc()
        headers |= {"Retry-After": "1"} if error.status in (429, 503) else {}
        return _json(error.body(), error.status, headers)


async def _read_body(request: Request, most_bytes: int, seconds: float) -> bytes:
    too_large = ApiError(413, f"the body is over the limit of {most_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for piece in request.stream():
                content += piece
                if len(content) > most_bytes:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {seconds} seconds") from None
    except ClientDisconnect:
        raise _gone() from None
    return bytes(content)


async def _parts(completion: Completion, job: Job) -> AsyncIterator[Json]:
    while completion.unfinished:
        event = await job.progress()
        if event.result is None:
            parts = completion.parts(event)
            await asyncio.sleep(0)  # Or a long backlog of events would hold up the other requests.
        else:  # A whole answer may take long to put into words.
            parts = await run_in_threadpool(completion.parts, event)
        for part in parts:
            yield part


async def _stream(completion: Completion, job: Job) -> AsyncIterator[str]:
    """Server-sent events. The status has been sent by then, so an error is an event too."""
    try:
        async for part in _parts(completion, job):
            yield _event(json.dumps(completion.chunk(part)))
        if completion.streams_usage:
            yield _event(completion.response([]))
    except ApiError as error:
        yield _event(json.dumps(error.body()))
    yield _event("[DONE]")


def _gone() -> ApiError:
    return ApiError(499, "the client has left")


def _event(data: str) -> str:
    return f"data: {data}\n\n"


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # In ASCII, since an error may quote text that is not valid Unicode.
    return Response(json.dumps(content), status, headers, "application/json")
