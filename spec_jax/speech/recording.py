"""A recording's samples, and the time at which a player plays each of them.

The samples are all that could be decoded, back to back. A gap in a file's timestamps only moves the
times of what follows, so no timestamp can make us allocate memory.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spec_jax.speech.transcript import LostStretch

RATE = 16_000
JITTER = 0.1  # Seconds by which a timestamp may be off without meaning a gap or an overlap.
# Beyond these seconds, a jump in the timestamps is a new clock and not an overlap or a gap.
LONGEST_OVERLAP, LONGEST_GAP = 5.0, 3600.0
MOST_DRIFT = 0.002  # The share by which a recorder's samples may run ahead of its clock.
UNDECODABLE, MISSING, CUT_SHORT = "cannot be decoded", "missing from the file", "file is cut short"


class Anchor(NamedTuple):
    """A place at which the player's clock jumps. All are in seconds."""

    offset: float  # Into the samples.
    before: float  # The latest time that the player has shown before the jump.
    after: float


@dataclasses.dataclass(frozen=True)
class Recording:
    """The sound as Whisper takes it, with its times and with what was lost."""

    samples: np.ndarray  # 16 kHz, one channel, float32.
    anchors: Sequence[Anchor] = (Anchor(0.0, 0.0, 0.0),)
    lost: Sequence[LostStretch] = ()

    @property
    def duration(self) -> float:
        """The player's time at the end of the last sample."""
        return self.time_at(len(self.samples) / RATE, is_end=True)

    def time_at(self, offset: float, is_end: bool = False) -> float:
        """The player's time, in seconds. It never runs backwards.

        Args:
            offset: Seconds into the samples.
            is_end: At a gap, give the time before the gap and not the one after it.
        """
        find = bisect.bisect_left if is_end else bisect.bisect_right
        anchor = self.anchors[max(find(self.anchors, offset, key=lambda each: each.offset) - 1, 0)]
        return max(anchor.after + offset - anchor.offset, anchor.before)


def joined(parts: Sequence[Recording]) -> Recording:
    """The recordings, played one after another."""
    if len(parts) == 1:
        return parts[0]
    anchors, lost, offset, time = list[Anchor](), list[LostStretch](), 0.0, 0.0
    for part in parts:
        anchors += (Anchor(round(offset + at, 2), time + a, time + b) for at, a, b in part.anchors)
        lost += (LostStretch.rounded(time + x.start, time + x.end, x.reason) for x in part.lost)
        offset, time = offset + len(part.samples) / RATE, time + part.duration
    return Recording(np.concatenate([part.samples for part in parts]), anchors, lost)


@dataclasses.dataclass
class Run:
    """Frames that follow one another with no gap and no error."""

    timestamp: float  # Of the first, in seconds on the file's own clock.
    follows_error: bool
    seconds: float = 0.0


def place_runs(
    runs: Sequence[Run], origin: float, picture_end: float, least_gap: float
) -> tuple[list[Anchor], list[LostStretch]]:
    """Puts the runs on the player's clock, and finds the stretches that were lost between them.

    Args:
        runs: In the file's order.
        origin: The timestamp that a player shows as 0.
        picture_end: The timestamp that the other tracks reach. A gap up to there is always real.
        least_gap: The seconds from which a gap with no error counts as a loss.
    """
    anchors, lost = list[Anchor](), list[LostStretch]()
    shift, first_timestamp = -min(origin, runs[0].timestamp), runs[0].timestamp
    offset = end = latest = overlap = 0.0
    for run, following in itertools.pairwise([*runs, Run(math.inf, False)]):
        jump = run.timestamp + shift - end
        is_stray = abs(following.timestamp + shift - end - run.seconds) <= JITTER < abs(jump)
        # Joined files each begin their clock again.
        is_reset = jump < -JITTER and (
            run.timestamp <= first_timestamp + JITTER
            or overlap - jump > LONGEST_OVERLAP + MOST_DRIFT * offset
        )
        if is_stray:  # The next run carries on as if this one's timestamp had never been.
            jump = 0.0
        elif is_reset or (jump > LONGEST_GAP and run.timestamp > picture_end):
            shift, first_timestamp, jump = shift - jump, run.timestamp, 0.0
        elif run.follows_error and round(jump, 2) > 0:
            lost.append(LostStretch.rounded(end, end + jump, UNDECODABLE))
        elif anchors and jump > least_gap:  # Sound that only starts late is no loss.
            lost.append(LostStretch.rounded(end, end + jump, MISSING))
        nearest = round(offset, 2)  # Whisper's frames are hundredths of a second.
        anchors.append(Anchor(nearest, latest, end + jump + nearest - offset))
        offset, end = offset + run.seconds, end + jump + run.seconds
        latest, overlap = max(latest, end), max(overlap - jump, 0.0)
    return anchors, lost
