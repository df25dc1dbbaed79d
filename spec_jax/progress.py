"""Progress: a bar on a terminal, and a log line now and then where standard error is a file."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

LINE_SECONDS = 30
PATIENCE = 2  # The seconds for which a wait needs no explanation.

_one_wait = threading.Lock()


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n and msg is None:
            settings = self.format_dict | {"ncols": 0}  # With no width, tqdm leaves the bar out.
            if layout := settings["bar_format"]:  # But it would then ignore this too.
                settings |= {"ncols": None, "bar_format": layout.replace("|{bar}|", "")}
            log.info("%s", self.format_meter(**settings))


def progress_bar(hidden: bool = False, **settings: Any) -> tqdm:
    """A `tqdm` with these settings, shown if the log is."""
    hidden = hidden or not log.isEnabledFor(logging.INFO)
    if _is_watched():
        return tqdm(disable=hidden, **settings)
    return _Lines(disable=hidden, mininterval=LINE_SECONDS, maxinterval=LINE_SECONDS, **settings)


@contextlib.contextmanager
def minutes_of_sound() -> Iterator[Callable[[float, float], None]]:
    """Shows a bar, and yields a function to call with the seconds that are done and in all."""
    layout = "{percentage:3.0f}%|{bar}| {n:.1f}/{total:.1f} min of sound [{elapsed}<{remaining}]"
    with progress_bar(total=0, unit_scale=1 / 60, bar_format=layout) as bar:

        def show(seconds_done: float, seconds_total: float) -> None:
            bar.total = seconds_total
            bar.update(seconds_done - bar.n)

        yield show


class AboveBars(logging.Handler):
    """Writes each message on a line of its own, and draws any bar again below it."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.isatty():
            tqdm.write(self.format(record), file=sys.stderr)
        else:
            print(self.format(record), file=sys.stderr, flush=True)


@contextlib.contextmanager
def waiting(
    purpose: str, steps: int | None = None, hidden: bool = False
) -> Iterator[Callable[[], object]]:
    """Shows what a wait is for, once it has lasted two seconds. A wait inside another is not shown.

    It is a bar on a terminal or in a notebook, and otherwise one line of the log.

    Args:
        purpose: As in "Loading the weights".
        steps: How many there are, if that is known. Call what this yields after each.
        hidden: Show nothing.
    """
    is_quiet = logging.getLogger("spec_jax").level > logging.INFO
    if hidden or is_quiet or not _one_wait.acquire(blocking=False):
        yield lambda: None
        return
    ended, done = threading.Event(), list[None]()
    counted = "{l_bar}{bar}| {n}/{total} [{elapsed}]" if steps else "{desc} [{elapsed}]"

    def show() -> None:
        if not _is_watched():
            if not ended.wait(PATIENCE):
                log.info("%s", purpose)
            return
        with tqdm(
            desc=purpose, total=steps, bar_format=counted, delay=PATIENCE, miniters=0, leave=False
        ) as bar:
            while not ended.wait(0.25):
                bar.update(len(done) - bar.n)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield lambda: done.append(None)
    finally:
        ended.set()
        _one_wait.release()
        thread.join()


def _is_watched() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules
