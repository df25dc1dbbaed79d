"""The server's life: listen, load and warm up, decode, and finish what is in flight."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Iterator

import uvicorn

from spec_jax.errors import InputError
from spec_jax.serve.app import Service
from spec_jax.serve.options import ServeOptions
from spec_jax.serve.worker import Worker
from spec_jax.text.decoder import Decoder

log = logging.getLogger(__name__)

READING_SECONDS = 10  # For clients to read their last answers, once the server is stopping.
UNREAD_SECONDS = 60  # A client that takes no data for this long is dropped, with what it was owed.


class Server(uvicorn.Server):
    """Takes its port at once, so that a port in use is reported before any weights are read.

    Args:
        load: Gives the decoder. It is called while /health already answers 503.
        options: The server's.
        model: The name that clients know the model by.
        api_key: What they must send, if anything.
    """

    def __init__(
        self,
        load: Callable[[], Decoder],
        options: ServeOptions,
        model: str,
        api_key: str | None = None,
    ) -> None:
        self.service = Service(options, model, api_key)
        self._load, self._options = load, options
        self._failure: BaseException | None = None
        self._settled = threading.Event()  # It is ready, or never will be.
        self._thread = threading.Thread(target=self._work, daemon=True)
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        try:
            self._socket = socket.create_server((options.host, options.port), family=family)
        except OSError as error:
            raise InputError(
                f"cannot listen on {options.host}, port {options.port}: {error.strerror}"
            ) from None
        # Inherited by each connection. Without it, a body waits 40 ms behind its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Only Linux has it.
            self._socket.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000
            )
        self.port: int = self._socket.getsockname()[1]
        host = f"[{options.host}]" if family == socket.AF_INET6 else options.host
        self.url = f"http://{host}:{self.port}"
        # An access log would hold whatever a client put in a URL.
        config = uvicorn.Config(
            self.service.app(),
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_graceful_shutdown=READING_SECONDS,
        )
        super().__init__(config)

    @property
    def is_working(self) -> bool:
        """After `serve_forever`, whether loading or compiling has been left unfinished."""
        return self._thread.is_alive()

    def serve_forever(self) -> None:
        """Until SIGTERM or Ctrl-C, if this is the main thread, or until `should_exit` is set."""
        self._thread.start()
        try:
            self.run([self._socket])
        finally:
            if worker := self.service.worker:
                worker.stop()
            if worker or self._failure:
                self._thread.join()
        if self._failure:
            raise self._failure

    @contextlib.contextmanager
    def in_background(self) -> Iterator["Server"]:
        """Serves from another thread, for as long as the block lasts.

        The block begins once every program is compiled.
        """

        def serve() -> None:
            with contextlib.suppress(Exception):  # It is raised in the caller's thread.
                self.serve_forever()

        (thread := threading.Thread(target=serve)).start()
        try:
            self._settled.wait()
            if not self._failure and (worker := self.service.worker):
                worker.compiler.join()
                yield self
        finally:
            self.should_exit = True
            thread.join()
        if self._failure:
            raise self._failure

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own time limit then applies to slow readers, and never to decoding."""
        for listener in self.servers:
            listener.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()  # After its current request.
        while self.service.is_busy and self.is_working and not self.force_exit:
            await asyncio.sleep(0.05)
        await super().shutdown(sockets)

    def _work(self) -> None:
        try:
            log.info("Listening on %s", self.url)
            worker = Worker(self._load(), self._options, self.service.metrics)
            worker.warm_up()
            if not self.should_exit:
                self.service.worker = worker
                log.info("Ready")
                worker.compiler.start()
                self._settled.set()
                worker.run()
        except BaseException as error:
            self._failure, self.should_exit = error, True
        finally:
            self._settled.set()
