"""Stop strings, found as the tokens arrive."""

from collections.abc import Sequence

from spec_jax.text.detokenizer import Detokenizer, TokenKinds


class StopWatcher:
    """Looks at each token in turn, so that it does not matter where a round ended."""

    def __init__(self, kinds: TokenKinds, stops: Sequence[str]) -> None:
        self._detokenizer = Detokenizer(kinds, hold_bytes=False)
        self._stops, self._longest = stops, max(map(len, stops))
        self._tail = ""  # As much of the text as a stop string could begin in.

    def sees_stop(self, token: int) -> bool:
        text = self._tail + self._detokenizer.add(token)
        self._tail = text[max(len(text) - self._longest + 1, 0) :]
        return find_stop(text + self._detokenizer.pending, self._stops) is not None


def find_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the earliest one begins."""
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def find_opening(text: str, stops: Sequence[str]) -> int:
    """Where the text's longest ending that could become a stop string begins, or its length."""
    first = len(text)
    for stop in stops:
        start = text.find(stop[0], max(len(text) - len(stop), 0))
        while 0 <= start < first and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        first = min(first, start) if start >= 0 else first
    return first
