"""Progress: a bar on a terminal, and a log line now and then where standard error is a file."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

LINE_SECONDS = 30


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
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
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
