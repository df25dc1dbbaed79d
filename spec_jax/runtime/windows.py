"""Cuts a long run of requests into windows, within which they may be reordered.

Each window has a session of its own. So memory does not grow with the run, and what happens in a
window depends on nothing before it, which lets a run be resumed there.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from spec_jax.runtime.requests import Prompt, Request

WINDOW_BATCHES = 8  # Enough that the rows left idle at a window's end cost little.
WINDOW_TOKENS = 32_768  # Long prompts take long, and results wait for their window.

Item = TypeVar("Item")


def windows(requests: Iterable[Request], batch_size: int) -> Iterator[list[Request]]:
    """No request is read before its window is asked for."""
    most = 1 if batch_size == 1 else WINDOW_BATCHES * batch_size  # One row gains nothing by order.
    window, tokens = [], 0
    for request in requests:
        window.append(request)
        tokens += len(request.ids)
        if len(window) == most or (tokens >= WINDOW_TOKENS and len(window) % batch_size == 0):
            yield window
            window, tokens = [], 0
    if window:
        yield window


def longest_first(window: list[Request], batch_size: int) -> list[int]:
    """The order in which to submit a window's requests, as indices.

    Like lengths then share a prefill, and the last to start tend to have the shortest answers.
    A single batch with a `logits_fn` keeps its order, since that function may go by the row.
    """
    if len(window) <= batch_size and window[0].options.logits_fn is not None:
        return list(range(len(window)))
    places: dict[Prompt, int] = {}  # Equal prompts stay together, so that they share a prefill.
    keys = [(-len(each.ids), places.setdefault(each.prompt, len(places))) for each in window]
    return sorted(range(len(window)), key=keys.__getitem__)


def in_order(numbered: Iterable[tuple[int, Item]]) -> Iterator[Item]:
    """Items 0, 1, 2 and so on, each as soon as it and all before it have come."""
    waiting, following = {}, 0
    for index, item in numbered:
        waiting[index] = item
        while following in waiting:
            yield waiting.pop(following)
            following += 1
