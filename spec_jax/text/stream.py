"""Text in pieces, as it becomes final."""

from collections.abc import Iterator, Sequence

from spec_jax.text.result import Result


class Stream(Iterator[str]):
    """Pieces of text. Once they have run out, `result` is the whole."""

    def __init__(self, progress: Iterator[Result], stops: Sequence[str] = ()) -> None:
        self.result: Result | None = None
        self._openings = {stop[:size] for stop in stops for size in range(1, len(stop))}
        self._pieces = self._split(progress)

    def __next__(self) -> str:
        return next(self._pieces)

    def _split(self, progress: Iterator[Result]) -> Iterator[str]:
        sent = 0
        for latest in progress:
            # A character whose bytes have not all arrived decodes as U+FFFD for now.
            text = latest.text.rstrip("\ufffd")
            held = max((len(part) for part in self._openings if text.endswith(part)), default=0)
            if piece := text[sent : len(text) - held]:
                yield piece
                sent += len(piece)
        self.result = latest
        if rest := latest.text[sent:]:
            yield rest
