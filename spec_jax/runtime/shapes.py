"""The few sizes that programs are compiled for."""

from typing import NamedTuple

SHORTEST_BUCKET = 64
DEFAULT_CAPACITY = 512  # Any token limit up to this shares one compilation.
SMALL_BATCH = 8  # Up to this, requests that all fit at once share one prefill.
BEAM_CAPACITY = 128  # In place of `DEFAULT_CAPACITY`, since each beam needs that room.


class BeamKind(NamedTuple):
    """What a beam search's program is compiled for. Its other options are traced."""

    beams: int
    rules: str


class Shape(NamedTuple):
    rows: int
    prompt: int  # The room for each row's prompt.
    capacity: int  # And for its output.
    beams: BeamKind | None = None


def bucket(size: int, least: int = 1) -> int:
    """`least`, doubled until it holds `size`."""
    while least < size:
        least *= 2
    return least
