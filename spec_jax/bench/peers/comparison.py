"""spec_jax beside its peers: the same weights, prompts and threads, in one interleaved run."""

import contextlib
import dataclasses
import functools
import logging
import operator
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spec_jax.bench.machine import describe_machine
from spec_jax.bench.peers import (
    with_checkout,
    with_ctranslate2,
    with_llama_cpp,
    with_t5x,
    with_transformers,
)
from spec_jax.bench.peers.peer import Job, Translate, TranslateAll, UnavailableError
from spec_jax.bench.timing import interleave
from spec_jax.durable import temporary
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.limits import MAX_BATCH_SIZE, check_whole_number
from spec_jax.loading.prepared import Prepared
from spec_jax.runtime.shapes import SHORTEST_BUCKET, bucket
from spec_jax.tables import markdown_table
from spec_jax.text.decoder import Decoder

log = logging.getLogger(__name__)

# These take a list of prompts, so they can be given a whole file. The others take one prompt.
LIST_PEERS = {"ctranslate2": with_ctranslate2, "checkout": with_checkout}
PEERS = LIST_PEERS | {
    "t5x": with_t5x,
    "transformers": with_transformers,
    "llama_cpp": with_llama_cpp,
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Outputs are compared with plain decoding in the first of `dtypes`."""

    peers: Sequence[str]
    dtypes: Sequence[str]
    max_new_tokens: int
    # With any, the prompts are one file. We use our default batch size, and peers try these.
    file_batch_sizes: Sequence[int] = ()
    repeats: int = 1
    llama_cpp: Path | None = None
    checkout: Path | None = None
    num_beams: int = 1
    beam_rules: str = "transformers"  # Ours. Each peer has its own.

    def __post_init__(self) -> None:
        if unknown := set(self.peers) - set(PEERS):
            raise InputError(f"unknown peer {min(unknown)!r}; the peers are {', '.join(PEERS)}")
        check_whole_number("repeats", self.repeats, 1, 1000)
        for size in self.file_batch_sizes:
            check_whole_number("a peer's batch size", size, 1, MAX_BATCH_SIZE)

    def run(self, prepared: Prepared, prompts: list[list[int]]) -> dict[str, Any]:
        contenders, first = self._ours(prepared), f"spec_jax, {self.dtypes[0]}"
        lengths = dict(zip(map(tuple, prompts), map(len, contenders[first](prompts)), strict=True))
        items = [prompts] if self.file_batch_sizes else [[prompt] for prompt in prompts]
        with contextlib.ExitStack() as cleanup:
            job = Job(
                prepared=prepared,
                draft=str(prepared.options.draft),
                max_new_tokens=self.max_new_tokens,
                num_beams=self.num_beams,
                threads=host.thread_count(),
                scratch=cleanup.enter_context(temporary(Path(tempfile.mkdtemp()))),
                answer_lengths=lengths,
                file_batch_sizes=self.file_batch_sizes,
                llama_cpp=self.llama_cpp,
                checkout=self.checkout,
                cleanup=cleanup,
            )
            for name in self.peers:
                try:
                    contenders |= _theirs(name, job)
                except (UnavailableError, ModuleNotFoundError) as error:
                    log.warning("Skipping %s: %s", name, error)
            _warm_up(contenders, job, prompts)
            timed = {name: functools.partial(_timed, each) for name, each in contenders.items()}
            runs = interleave(timed, items, self.repeats)

        outputs = {name: [ids for each, _ in run[0] for ids in each] for name, run in runs.items()}
        rows = [
            {
                "name": name,
                "seconds": sum(seconds for each in run for _, seconds in each) / self.repeats,
                "tokens": sum(map(len, outputs[name])),
                "identical": sum(map(operator.eq, outputs[name], outputs[f"{first}, plain"])),
            }
            for name, run in runs.items()
        ]
        return {
            "format_version": 1,
            "machine": describe_machine(),
            "prompts": len(prompts),
            "whole_file": bool(self.file_batch_sizes),
            "num_beams": self.num_beams,
            "dtypes": list(self.dtypes),
            "rows": rows,
        }

    def _ours(self, prepared: Prepared) -> dict[str, TranslateAll]:
        def translate(decoder: Decoder, prompts: list[list[int]]) -> list[list[int]]:
            size = None if self.file_batch_sizes else 1
            options: Any = {"num_beams": self.num_beams, "beam_rules": self.beam_rules}
            results = decoder.results(
                prompts, batch_size=size, max_new_tokens=self.max_new_tokens, **options
            )
            return [result.tokens for result in results]

        decoders = {}
        for dtype in self.dtypes:
            decoders[f"spec_jax, {dtype}"] = decoder = prepared.placed(dtype=dtype).load()
            if dtype == self.dtypes[0] or dtype != "int8":
                decoders[f"spec_jax, {dtype}, plain"] = decoder.without_draft()
        return {name: functools.partial(translate, each) for name, each in decoders.items()}


def _theirs(peer: str, job: Job) -> dict[str, TranslateAll]:
    if job.num_beams > 1 and peer in ("checkout", "llama_cpp"):
        raise UnavailableError("it is not run with beams")
    if peer in LIST_PEERS:
        return dict(LIST_PEERS[peer].list_contenders(job))
    if job.file_batch_sizes:
        raise UnavailableError("it is run only on one prompt at a time")

    def in_turn(translate: Translate, prompts: list[list[int]]) -> list[list[int]]:
        return [translate(prompt) for prompt in prompts]

    found = PEERS[peer].contenders(job)
    return {name: functools.partial(in_turn, each) for name, each in found.items()}


def _warm_up(contenders: dict[str, TranslateAll], job: Job, prompts: list[list[int]]) -> None:
    """Every shape that anything compiles."""
    ours = {bucket(len(prompt), SHORTEST_BUCKET): prompt for prompt in prompts}
    t5x = {with_t5x.width(len(p), job.answer_lengths[tuple(p)]): p for p in prompts}
    for name, translate in contenders.items():
        log.info("Warming up %s", name)
        items = [[prompt] for prompt in t5x.values()] if name == "T5X" else [prompts[:1]]
        if name.startswith("spec_jax"):
            items = [prompts] if job.file_batch_sizes else [[prompt] for prompt in ours.values()]
        for item in items:
            translate(item)


def _timed(translate: TranslateAll, prompts: list[list[int]]) -> tuple[list[list[int]], float]:
    time.sleep(0.02)  # The last contender's threads stop spinning.
    began = time.perf_counter()
    return translate(prompts), time.perf_counter() - began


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
