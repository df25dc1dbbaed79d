"""What every peer is given, and gives back."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from spec_jax.loading.prepared import Prepared

Translate = Callable[[list[int]], list[int]]  # A prompt's ids to the new ids, with the end token.
TranslateAll = Callable[[list[list[int]]], list[list[int]]]


class UnavailableError(Exception):
    """The peer is not installed. The message says how to get it."""


@dataclasses.dataclass(frozen=True)
class Job:
    prepared: Prepared
    draft: str
    max_new_tokens: int
    num_beams: int
    threads: int
    scratch: Path  # For converted weights.
    answer_lengths: dict[tuple[int, ...], int]  # For peers that pay for spare room.
    file_batch_sizes: Sequence[int]  # For a peer to try. Empty if prompts come one at a time.
    llama_cpp: Path | None
    checkout: Path | None
    cleanup: contextlib.ExitStack  # For processes, which must end with the comparison.

    @property
    def has_encoder(self) -> bool:
        return self.prepared.target.config.has_encoder
