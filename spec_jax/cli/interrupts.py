"""Ends a command cleanly on Ctrl-C and SIGTERM, even while JAX keeps Python from running."""

import os
import signal
import threading
import time
from typing import NoReturn

from spec_jax.durable import remove_unfinished

GRACE_SECONDS = 1.0  # For Python to stop in its own way.


class Terminated(KeyboardInterrupt):
    """SIGTERM, as an exception, so that the command cleans up as it does for Ctrl-C."""


def watch_for_interrupts() -> None:
    """Output is stored as it is finished, so leaving abruptly loses none of it."""
    signal.signal(signal.SIGTERM, _terminate)
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    threading.Thread(target=_watch, args=(readable,), daemon=True).start()


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _watch(signals: int) -> None:
    while True:
        number = os.read(signals, 1)[0]
        # Another handler means that somebody has work to save first.
        if signal.getsignal(number) in (signal.default_int_handler, _terminate):
            time.sleep(GRACE_SECONDS)
            if threading.main_thread().is_alive():
                os.write(2, b"\nspec-jax: interrupted\n")
            remove_unfinished()
            os._exit(128 + number)
