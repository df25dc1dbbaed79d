"""spec_jax beside its peers: the same weights, prompts and threads, in one interleaved run."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spec_jax.bench.machine import new_report
from spec_jax.bench.peers import contenders as theirs
from spec_jax.bench.peers import with_llama_cpp
from spec_jax.bench.peers.peer import Job, Task, Translate, UnavailableError
from spec_jax.bench.timing import Contender, interleave
from spec_jax.durable import temporary
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.limits import MAX_BATCH_SIZE, check_whole_number
from spec_jax.loading.loader import Loader
from spec_jax.speech.media import RATE
from spec_jax.speech.options import THRESHOLDS
from spec_jax.tables import markdown_table
from spec_jax.text.options import Options

log = logging.getLogger(__name__)

PEERS = {
    "ctranslate2": theirs.ctranslate2,
    "checkout": theirs.checkout,
    "t5x": theirs.t5x,
    "transformers": theirs.transformers,
    "llama_cpp": with_llama_cpp.contenders,
}
FILE_PEERS = ("ctranslate2", "checkout")  # The others are given one prompt at a time.
COMPILING = ("spec_jax", "T5X")  # How the names begin of contenders that compile for each shape.
# One try at each window, so that every contender does the same work. A recording of one window is
# decoded without timestamps, by which its end could be decoded again.
SPEECH = {"language": "en", "temperature": 0, **dict.fromkeys(THRESHOLDS)}
REST_SECONDS = 0.02  # For the last contender's threads to stop spinning.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Outputs are compared with plain decoding in the first of `dtypes`."""

    peers: Sequence[str]
    dtypes: Sequence[str]
    options: Options
    task: Task = "generate"
    # With any, the prompts are one file. We use our default batch size, and peers try these.
    file_batch_sizes: Sequence[int] = ()
    repeats: int = 1
    llama_cpp: Path | None = None
    checkout: Path | None = None

    def __post_init__(self) -> None:
        if unknown := set(self.peers) - set(PEERS):
            raise InputError(f"unknown peer {min(unknown)!r}; the peers are {', '.join(PEERS)}")
        check_whole_number("repeats", self.repeats, 1, 1000)
        for size in self.file_batch_sizes:
            check_whole_number("a peer's batch size", size, 1, MAX_BATCH_SIZE)

    def run(self, loader: Loader, prompts: list[Any]) -> dict[str, Any]:
        """Times every contender with `loader`'s models, and returns the report.

        `prompts` are the inputs of `Translate` for the task.
        """
        contenders, first = self._ours(loader), f"spec_jax, {self.dtypes[0]}"
        items = [prompts] if self.file_batch_sizes else [[prompt] for prompt in prompts]
        with contextlib.ExitStack() as cleanup:
            job = Job(
                loader=loader,
                prompts=prompts,
                task=self.task,
                options=self.options,
                threads=host.thread_count(),
                scratch=cleanup.enter_context(temporary(Path(tempfile.mkdtemp()))),
                ours=contenders[first],
                file_batch_sizes=self.file_batch_sizes,
                llama_cpp=self.llama_cpp,
                checkout=self.checkout,
                cleanup=cleanup,
            )
            for name in self.peers:
                try:
                    if self.file_batch_sizes and name not in FILE_PEERS:
                        raise UnavailableError("it is run only on one prompt at a time")
                    is_plain = self.task == "generate" and not self.options.generation_config
                    if not is_plain and name != "ctranslate2":
                        raise UnavailableError(
                            "it is run only to generate, at the default settings"
                        )
                    contenders |= PEERS[name](job)
                except (UnavailableError, ModuleNotFoundError) as error:
                    log.warning("Skipping %s: %s", name, error)
            for name, translate in contenders.items():
                log.info("Warming up %s", name)
                for item in items if name.startswith(COMPILING) else [prompts[:1]]:
                    translate(item)
            cases: dict[str, Contender[list[list[int]]]] = {
                name: functools.partial(map, each, items) for name, each in contenders.items()
            }
            timed = interleave(cases, self.repeats, REST_SECONDS, len(items))

        outputs = {
            name: [ids for item in passes[0].values for ids in item]
            for name, passes in timed.items()
        }
        rows = [
            {
                "name": name,
                "seconds": sum(each.seconds for each in passes) / self.repeats,
                "tokens": sum(map(len, outputs[name])),
                "identical": sum(
                    map(_agree, outputs[name], outputs.get(f"{first}, plain", outputs[first]))
                ),
            }
            for name, passes in timed.items()
        ]
        return new_report() | {
            "prompts": len(prompts),
            "whole_file": bool(self.file_batch_sizes),
            "num_beams": self.options.num_beams,
            "dtypes": list(self.dtypes),
            "rows": rows,
        }

    def _ours(self, loader: Loader) -> dict[str, Translate]:
        decoders = {}
        for dtype in self.dtypes:
            decoder = loader.placed(dtype=dtype, prefix_cache=0).load()
            decoders[f"spec_jax, {dtype}"] = decoder
            if loader.draft and (dtype == self.dtypes[0] or dtype != "int8"):
                decoders[f"spec_jax, {dtype}, plain"] = decoder.without_draft()
        return {name: functools.partial(self._outputs, each) for name, each in decoders.items()}

    def _outputs(self, decoder: Any, inputs: list[Any]) -> list[list[Any]]:
        size = None if self.file_batch_sizes else 1
        if self.task == "score":
            scored = decoder.score(*zip(*inputs, strict=True), batch_size=size)
            return [result.logprobs for result in scored]
        if self.task == "transcribe":
            options = SPEECH | {"num_beams": self.options.num_beams}
            found = (
                decoder.transcribe((samples, RATE), timestamps=len(samples) > 30 * RATE, **options)
                for samples in map(np.load, inputs)
            )
            return [[t for t in each.tokens if t < decoder.vocabulary.end] for each in found]
        return [result.tokens for result in decoder.run(inputs, self.options, size)]


def _agree(ours: list[Any], theirs: list[Any]) -> bool:
    """Ids must be equal, and log-probabilities within 0.001."""
    return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=0, atol=1e-3)


def format_comparison(report: dict[str, Any]) -> str:
    """Times are by the token, since a decoder that changes the output changes its length."""
    pace = {row["name"]: row["seconds"] / row["tokens"] for row in report["rows"]}
    ours = [f"spec_jax, {dtype}" for dtype in report["dtypes"]]
    return markdown_table(
        [
            {
                "decoder": row["name"],
                "ms/token": f"{1000 * pace[row['name']]:.1f}",
                **{f"over {name}": f"{pace[row['name']] / pace[name]:.2f}×" for name in ours},
                "identical": f"{row['identical']}/{report['prompts']}",
            }
            for row in sorted(report["rows"], key=lambda row: pace[row["name"]])
        ]
    )
