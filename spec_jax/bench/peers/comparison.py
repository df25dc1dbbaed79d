"""spec_jax beside its peers: the same weights, prompts and threads, in one interleaved run."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spec_jax.bench.machine import describe_machine
from spec_jax.bench.peers import with_ctranslate2, with_llama_cpp, with_t5x, with_transformers
from spec_jax.bench.peers.peer import Job, Translate, UnavailableError
from spec_jax.bench.timing import interleave
from spec_jax.errors import InputError
from spec_jax.hardware import host
from spec_jax.loading.prepared import Prepared
from spec_jax.runtime.engine import SHORTEST_BUCKET, bucket
from spec_jax.tables import markdown_table
from spec_jax.text.decoder import Decoder

log = logging.getLogger(__name__)

PEERS = {
    "ctranslate2": with_ctranslate2,
    "t5x": with_t5x,
    "transformers": with_transformers,
    "llama_cpp": with_llama_cpp,
}


def compare(
    prepared: Prepared,
    draft: str,
    prompts: list[list[int]],
    peers: Sequence[str],
    dtypes: Sequence[str],
    max_new_tokens: int,
    llama_cpp: Path | None,
) -> dict[str, Any]:
    """Outputs are compared with plain decoding in the first of `dtypes`."""
    if unknown := set(peers) - set(PEERS):
        raise InputError(f"unknown peer {min(unknown)!r}; the peers are {', '.join(PEERS)}")

    def ours(decoder: Decoder, prompt: list[int]) -> list[int]:
        return decoder.generate([prompt], max_new_tokens=max_new_tokens)[0].tokens

    contenders: dict[str, Translate] = {}
    for dtype in dtypes:
        decoder = dataclasses.replace(prepared, dtype=dtype).load()
        contenders[f"spec_jax, {dtype}"] = functools.partial(ours, decoder)
        if dtype == dtypes[0] or dtype != "int8":
            contenders[f"spec_jax, {dtype}, plain"] = functools.partial(
                ours, decoder.without_draft()
            )
    first = f"spec_jax, {dtypes[0]}"
    lengths = {tuple(prompt): len(contenders[first](prompt)) for prompt in prompts}

    with contextlib.ExitStack() as cleanup:
        scratch, threads = (
            Path(cleanup.enter_context(tempfile.TemporaryDirectory())),
            host.thread_count(),
        )
        job = Job(prepared, draft, max_new_tokens, threads, scratch, lengths, llama_cpp, cleanup)
        for name in peers:
            try:
                contenders |= PEERS[name].contenders(job)
            except (UnavailableError, ModuleNotFoundError) as error:
                log.warning("Skipping %s: %s", name, error)
        _warm_up(contenders, lengths)
        timed = {name: functools.partial(_timed, each) for name, each in contenders.items()}
        runs = {name: runs[0] for name, runs in interleave(timed, prompts, repeats=1).items()}

    reference = [tokens for tokens, _ in runs[f"{first}, plain"]]
    rows = [
        {
            "name": name,
            "seconds": sum(seconds for _, seconds in run),
            "tokens": sum(len(tokens) for tokens, _ in run),
            "identical": sum(a == b for (a, _), b in zip(run, reference, strict=True)),
        }
        for name, run in runs.items()
    ]
    return {
        "format_version": 1,
        "machine": describe_machine(),
        "prompts": len(prompts),
        "dtypes": list(dtypes),
        "rows": rows,
    }


def _warm_up(contenders: dict[str, Translate], lengths: dict[tuple[int, ...], int]) -> None:
    """One prompt for each shape that anything compiles."""
    ours = {bucket(len(prompt), SHORTEST_BUCKET): prompt for prompt in lengths}
    t5x = {with_t5x.width(len(prompt), answer): prompt for prompt, answer in lengths.items()}
    for name, translate in contenders.items():
        log.info("Warming up %s", name)
        shapes = t5x if name == "T5X" else ours
        for prompt in list(shapes.values())[: None if name.startswith(("spec_jax", "T5X")) else 1]:
            translate(list(prompt))


def _timed(translate: Translate, prompt: list[int]) -> tuple[list[int], float]:
    time.sleep(0.02)  # The last contender's threads stop spinning.
    began = time.perf_counter()
    return translate(prompt), time.perf_counter() - began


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
