"""Compiles the server's rarer programs after it is ready, on a thread of its own."""

import logging
import threading
from collections.abc import Callable, Iterable

from spec_jax.runtime.engine import Engine
from spec_jax.runtime.fixed_shapes import FixedShapes
from spec_jax.runtime.programs import Program, prepare

log = logging.getLogger(__name__)

AT_ONCE = 4  # Of the programs that requests are waiting for.


class BackgroundCompiler:
    """Works through `policy.pending`, until that is empty.

    Args:
        engine: The models.
        policy: It lists the programs, and passes over a request while one of its own is pending.
        on_progress: It is called, from this thread, whenever some are no longer pending.
    """

    def __init__(
        self, engine: Engine, policy: FixedShapes, on_progress: Callable[[], None]
    ) -> None:
        self._engine, self._policy, self._on_progress = engine, policy, on_progress
        self._order = policy.programs()
        self._wanted: dict[Program, None] = {}  # In the order in which they were asked for.
        self._stopping = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        policy.pending = frozenset(self._order)

    def compile_now(self, programs: list[Program]) -> None:
        """In the calling thread, before `start`."""
        prepare(self._engine, programs, pin=True)
        self._policy.pending -= set(programs)

    def start(self) -> None:
        self._thread.start()

    def hurry(self, programs: Iterable[Program]) -> None:
        """Puts these first, because a request is waiting for them."""
        self._wanted = self._wanted | dict.fromkeys(programs)

    def stop(self) -> None:
        """Waits for the compilation that is under way, which cannot be interrupted."""
        self._stopping = True
        self.join()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _work(self) -> None:
        while (pending := self._policy.pending) and not self._stopping:
            # Unless a request is waiting, they go one at a time, to leave cores for decoding.
            programs = [each for each in self._wanted if each in pending][:AT_ONCE]
            programs = programs or [next(each for each in self._order if each in pending)]
            self._compile(programs)
            self._policy.pending = pending - set(programs)
            self._on_progress()
        if not self._stopping:
            log.info("Every program is compiled")

    def _compile(self, programs: list[Program]) -> None:
        try:
            prepare(self._engine, programs, quietly=True, pin=True)
        except Exception as error:
            if len(programs) == 1:  # A request that needs it tries again, and gets the error.
                log.error("Cannot compile the program for %s: %s", programs[0], error)
            for program in programs if len(programs) > 1 else ():
                self._compile([program])
