"""What every peer is given, and the process that it runs in."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from spec_jax.checkpoints.checkpoint import Checkpoint
from spec_jax.hardware import host
from spec_jax.loading.drafts import Draft
from spec_jax.loading.loader import Loader
from spec_jax.text.options import Options

# From some inputs to the output of each. To generate, those are a prompt's ids and the new ids with
# the end token. To score, they are a prompt's and a target's ids, and the log-probabilities. To
# transcribe, they are the name of a .npy file of samples, and the ids of its text. To subtitle,
# they are the name of a recording, and the lines of its SRT file.
Translate = Callable[[list[Any]], list[list[Any]]]
Task = Literal["generate", "score", "transcribe", "subtitle"]
PEER_DTYPES = ("float32", "int8")


class UnavailableError(Exception):
    """The peer is not installed. The message says how to get it."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The work that a peer is timed on. Its processes end when `cleanup` is closed."""

    loader: Loader
    task: Task
    prompts: list[Any]  # The inputs.
    options: Options  # Its `beam_rules` are for spec_jax. Other decoders have their own.
    # With any, the prompts are one file. We use our default batch size, and peers try these.
    file_batch_sizes: Sequence[int]
    llama_cpp: Path | None
    checkout: Path | None
    scratch: Path  # For converted weights.
    cleanup: contextlib.ExitStack
    reference: str | None = None  # To subtitle: what is said, for counting word errors.
    targets: Sequence[str] = ()  # To generate: each input's reference, for BLEU.
    peer_dtypes: Sequence[str] = PEER_DTYPES  # Those of CTranslate2 and faster-whisper.
    ours: Translate | None = None  # Tells a peer that pays for spare room how long the answers are.

    def start_worker(self, loader: str, **settings: Any) -> Callable[..., Any]:
        """Starts worker.py, and waits until the peer is loaded.

        Args:
            loader: The function in worker.py that loads the peer.
            **settings: Its arguments, as JSON can hold them.

        Returns:
            A function that calls, in that process, the function which the loader returned.
        """
        # -P keeps this folder's modules from hiding the peer's own.
        ask = self.start_process(
            loader, [sys.executable, "-P", Path(__file__).with_name("worker.py")]
        )
        if missing := json.loads(ask(json.dumps([loader, settings]))):
            raise UnavailableError(missing)

        def call(*arguments: Any, **keywords: Any) -> Any:
            result, events = json.loads(ask(json.dumps([arguments, keywords])))
            for event, seconds in events.items():  # So that the harness sees a peer compile.
                jax.monitoring.record_event_duration_secs(event, seconds)
            return result

        return call

    def start_process(self, name: str, command: Sequence[Any]) -> Callable[[str], str]:
        """Starts a program that answers each line of its input with a line.

        Args:
            name: What the error calls it if it dies.
            command: The program and its arguments.

        Returns:
            A function that sends it a line and waits for the answer.
        """
        pipe = subprocess.PIPE
        process = subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True)
        self.cleanup.callback(process.communicate)
        self.cleanup.callback(process.kill)

        def ask(line: str) -> str:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):  # It has died, which is reported below.
                print(line, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()).endswith("\n"):
                raise ChildProcessError(f"the peer {name} stopped with status {process.wait()}")
            return answer

        return ask

    @property
    def models(self) -> list[str]:
        """The names of the target and of any draft."""
        draft = self.loader.options.draft
        return [self.loader.target.name, *([str(draft)] if draft else [])]

    @property
    def draft_model(self) -> Checkpoint | None:
        """What another decoder can draft with. It does not know our other drafts, like lookup."""
        return self.loader.draft.checkpoint if isinstance(self.loader.draft, Draft) else None

    @property
    def max_new_tokens(self) -> int:
        return (self.options.after(1) if self.has_encoder else self.options).max_new_tokens

    @property
    def threads(self) -> int:
        return host.thread_count()

    @property
    def num_beams(self) -> int:
        return self.options.num_beams

    @property
    def has_encoder(self) -> bool:
        return self.loader.target.config.has_encoder
