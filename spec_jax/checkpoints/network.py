"""Bounds on how long we wait for a hub or a bucket.

A client's own timeout covers one socket operation. It does not cover a name's look-up, the search
for credentials, a host's further addresses or the client's retries, which add up to many minutes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Value = TypeVar("Value")

ANSWER_SECONDS = 18.0  # For a small request. With a command's start, it fails within 30 s.
PROBE_EVERY_SECONDS = 2.0


def in_background(call: Callable[[], Value]) -> Future[Value]:
    """Runs `call` in a daemon thread. An executor's thread would keep the process from ending."""
    future = Future[Value]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def answer(future: Any, seconds: float | None = None) -> Any:
    """The result of a small request, or a TimeoutError.

    Args:
        future: One of Python's or of TensorStore's.
        seconds: The longest wait. By default it is `ANSWER_SECONDS`.
    """
    seconds = seconds or ANSWER_SECONDS
    if not _finishes(future, seconds):
        future.cancel()
        raise TimeoutError(f"no answer in {seconds:g} s")
    return future.result()


def transfer(future: Any, probe: Callable[[], object]) -> Any:
    """The result of a request that may rightly take long. It is awaited while its server answers.

    Args:
        future: One of Python's or of TensorStore's.
        probe: Sends the same server a small request, and raises if it gets no answer.
    """
    while not _finishes(future, PROBE_EVERY_SECONDS):
        try:
            probe()
        except Exception:
            if not future.done():
                future.cancel()
                raise
    return future.result()


def _finishes(future: Any, seconds: float) -> bool:
    try:
        future.exception(timeout=seconds)
    except TimeoutError:
        return False
    return True
