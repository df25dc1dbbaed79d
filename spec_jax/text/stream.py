"""Text in pieces, as it becomes final."""

from collections.abc import Callable, Generator, Iterator
from typing import Self

from spec_jax.core.loop import Status
from spec_jax.runtime.session import Session
from spec_jax.text.answer import Answer
from spec_jax.text.detokenizer import Detokenizer
from spec_jax.text.result import Result
from spec_jax.text.stops import as_shown, find_opening


class Stream(Iterator[str]):
    """Pieces of text. Once they have run out, `result` is the whole.

    Its memory is freed when it ends, is closed, leaves a `with` block, or is no longer referred to.

    Args:
        pieces: Yields the text, and returns the result.
        finish: Adds what the result says of its prompt.
    """

    def __init__(
        self,
        pieces: Generator[str, None, Result],
        finish: Callable[[Result], Result] = lambda result: result,
    ) -> None:
        self.result: Result | None = None
        self._pieces, self._finish = pieces, finish

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = self.result or (end.value and self._finish(end.value))
            raise

    def close(self) -> None:
        """Stops decoding. If that is before the end, `result` stays None."""
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SettledText:
    """An answer's text as its tokens come. What a later token could take back is held."""

    def __init__(self, answer: Answer) -> None:
        self._renderer, self._stops = answer.renderer, as_shown(answer.renderer, answer.stops)
        self._detokenizer = Detokenizer(answer.renderer, hold_bytes=True)
        self._sent, self._held = 0, ""

    def add(self, tokens: list[int]) -> str:
        """The text that these settle, if the answer is still running after them."""
        text = self._held + "".join(map(self._detokenizer.add, tokens))
        end = self._renderer.settled(text[: find_opening(text, self._stops)])
        piece, self._held = self._renderer.tidy(text[:end]), text[end:]
        self._sent += len(piece)
        return piece

    def rest(self, result: Result) -> str:
        return result.text[self._sent :]


def pieces(session: Session, answer: Answer) -> Generator[str, None, Result]:
    """Runs a session of one request."""
    text = SettledText(answer)
    with session:
        while True:
            (update,) = session.step()
            answer.add(update)
            if answer.status != Status.RUNNING:
                break
            if piece := text.add(update.tokens):
                yield piece
    result = answer.result()
    if rest := text.rest(result):
        yield rest
    return result


def in_one_piece(results: Iterator[Result]) -> Generator[str, None, Result]:
    """For the one result of a decoding whose text is known only at its end."""
    (result,) = results
    if result.text:
        yield result.text
    return result
