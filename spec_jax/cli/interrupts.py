"""Makes Ctrl-C answer even while JAX is compiling or computing, when Python cannot."""

import os
import signal
import threading
import time

GRACE_SECONDS = 1.0  # For Python to stop in its own way.


def watch_for_interrupts() -> None:
    """Output is written as it is finished, so leaving abruptly loses none of it."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    threading.Thread(target=_watch, args=(readable,), daemon=True).start()


def _watch(signals: int) -> None:
    while True:
        interrupted = os.read(signals, 1)[0] == signal.SIGINT
        # Another handler means that somebody has work to save first.
        if interrupted and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            time.sleep(GRACE_SECONDS)
            if threading.main_thread().is_alive():
                os.write(2, b"\nspec-jax: interrupted\n")
            os._exit(130)
