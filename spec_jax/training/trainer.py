"""The training loop: its pace, its reports, and when it stops."""

import contextlib
import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from spec_jax.durable import replace_text
from spec_jax.errors import TrainingError
from spec_jax.progress import progress_bar
from spec_jax.training.batches import Batches
from spec_jax.training.objective import Tally
from spec_jax.training.settings import Training
from spec_jax.training.snapshots import Progress
from spec_jax.training.steps import Learner, Steps

log = logging.getLogger(__name__)

DEFAULT_PASSES = 3
WARM_UP_STEPS = 20
COOLING = 0.5  # The last share of a run, in which the rate falls to a twentieth.
COLUMNS = ("step", "seconds", "training_loss", "held_out_loss", "held_out_alpha")
BAR = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"


@dataclasses.dataclass
class Trainer:
    training: Training
    steps: Steps
    lessons: Batches
    held_out: Batches
    key: jax.Array
    progress: Progress
    save: Callable[[Learner], None]
    began: float  # On the monotonic clock, had the run been made in one sitting.

    def run(self, learner: Learner) -> Learner:
        progress = self.progress
        if not progress.curves:
            self._report(learner, [])
        self._write_curves()
        tallies: list[Tally] = []
        bar = progress_bar(desc="training", total=1, initial=self._done(), bar_format=BAR)
        with bar, _held_signals() as stop:
            while self._done() < 1:
                learner, tally = self._step(learner)
                tallies.append(tally)
                bar.set_postfix(step=progress.step, loss=tally.loss / tally.weight, refresh=False)
                bar.update(self._done() - bar.n)
                if progress.step % self.training.checkpoint_every == 0 and not stop.is_set():
                    bar.clear()
                    self._report(learner, tallies)
                    tallies = []
                if stop.is_set():
                    log.info("\nSaving step %d. The same command will carry on.", progress.step)
                    self._checkpoint(learner)
                    raise KeyboardInterrupt
        if progress.curves[-1]["step"] != progress.step:
            self._report(learner, tallies)
        return learner

    def _done(self) -> float:
        """The share of the run that is over, by steps or by time, whichever is further."""
        training, progress = self.training, self.progress
        usual = math.inf if training.minutes else DEFAULT_PASSES * len(self.lessons)
        share = progress.step / (training.steps or usual)
        if training.minutes and progress.step:
            allowed = max(60 * training.minutes - progress.preparation, 1e-9)
            share = max(share, (progress.seconds - progress.preparation) / allowed)
        return min(share, 1.0)

    def _step(self, learner: Learner) -> tuple[Learner, Tally]:
        step = self.progress.step
        pace = min((step + 1) / WARM_UP_STEPS, 1, max((1 - self._done()) / COOLING, 0.05))
        rate = np.float32(pace * (self.training.learning_rate or 0))
        batch, key = self.lessons.at(step), jax.random.fold_in(self.key, step)
        learner, tally = self.steps.update(learner, batch, key, rate)
        tally = jax.tree.map(float, tally)
        self._require_finite(tally.loss)
        self.progress.step, self.progress.seconds = step + 1, time.monotonic() - self.began
        return learner, tally

    def _report(self, learner: Learner, recent: list[Tally]) -> None:
        """Judges the weights on the held-out prompts, and keeps them."""
        batches = map(self.held_out.at, range(len(self.held_out)))
        held = _total([self.steps.tally(learner.trained, b, self.key) for b in batches])
        self._require_finite(held.loss)
        progress = self.progress
        progress.seconds = time.monotonic() - self.began
        loss, alpha = float(held.loss / held.weight), float(held.accepted / held.judged)
        point = {"step": progress.step, "seconds": progress.seconds}
        if recent:
            seen = _total(recent)
            point["training_loss"] = float(seen.loss / seen.weight)
        progress.curves.append(point | {"held_out_loss": loss, "held_out_alpha": alpha})
        log.info("Step %d: held-out α %.3f, loss %.3f", progress.step, alpha, loss)
        self._checkpoint(learner)
        self._write_curves()

    def _checkpoint(self, learner: Learner) -> None:
        self._require_finite(sum(float(leaf.sum()) for leaf in jax.tree.leaves(learner)))
        self.save(learner)

    def _write_curves(self) -> None:
        rows = [
            [f"{point[name]:.8g}" if name in point else "" for name in COLUMNS]
            for point in self.progress.curves
        ]
        text = "".join(",".join(row) + "\n" for row in [COLUMNS, *rows])
        replace_text(Path(self.training.output_dir).expanduser() / "curves.csv", text)

    def _require_finite(self, value: float | jax.Array) -> None:
        if not math.isfinite(value):
            raise TrainingError(
                f"the loss is not finite at step {self.progress.step}, so training stopped, and "
                f"the last good checkpoint in {self.training.output_dir} is kept; "
                "run again with a lower learning_rate"
            )


def _total(tallies: list[Tally]) -> Tally:
    return Tally(*np.array(jax.device_get(tallies), np.float64).sum(0))


@contextlib.contextmanager
def _held_signals() -> Iterator[threading.Event]:
    """Turns Ctrl-C, or a pre-emption's notice, into a request. A second one interrupts."""
    requested = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}

    def request(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    for number in usual:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
