"""spec_jax beside its peers: the same weights, prompts and threads, in one interleaved run."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from spec_jax.bench.machine import Report, new_report
from spec_jax.bench.peers import contenders as theirs
from spec_jax.bench.peers import with_llama_cpp
from spec_jax.bench.peers.accuracy import accuracy, format_accuracy
from spec_jax.bench.peers.peer import PEER_DTYPES, Job, Translate, UnavailableError
from spec_jax.bench.timing import interleave
from spec_jax.errors import InputError
from spec_jax.limits import MAX_BATCH_SIZE, check_whole_number
from spec_jax.speech.extra import import_extra
from spec_jax.speech.media import RATE
from spec_jax.speech.options import THRESHOLDS
from spec_jax.tables import markdown_table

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
SPEECH = {"language": "en", "temperature": 0, "vad_filter": False, **dict.fromkeys(THRESHOLDS)}
REST_SECONDS = 0.02  # For the last contender's threads to stop spinning.


def compare(job: Job, peers: Sequence[str], dtypes: Sequence[str], repeats: int) -> Report:
    """Times every contender, and returns the report.

    Args:
        job: The models and the inputs.
        peers: Names in `PEERS`. One that cannot do the job is skipped.
        dtypes: Our own contenders. Outputs are compared with plain decoding in the first.
        repeats: The passes over the inputs.
    """
    if unknown := set(peers) - set(PEERS):
        raise InputError(f"unknown peer {min(unknown)!r}; the peers are {', '.join(PEERS)}")
    if unknown := set(job.peer_dtypes) - set(PEER_DTYPES):
        raise InputError(f"a peer's dtype is {' or '.join(PEER_DTYPES)}, not {min(unknown)!r}")
    check_whole_number("repeats", repeats, 1, 1000)
    for size in job.file_batch_sizes:
        check_whole_number("a peer's batch size", size, 1, MAX_BATCH_SIZE)

    contenders, first = _ours(job, dtypes), f"spec_jax, {dtypes[0]}"
    for name in peers:
        try:
            contenders |= _start_peer(name, dataclasses.replace(job, ours=contenders[first]))
        except (UnavailableError, ModuleNotFoundError) as error:
            log.warning("Skipping %s: %s", name, error)
    turns = [job.prompts] if job.file_batch_sizes else [[prompt] for prompt in job.prompts]
    for name, translate in contenders.items():
        log.info("Warming up %s", name)
        for prompts in turns if name.startswith(COMPILING) else [job.prompts[:1]]:
            translate(prompts)
    cases = {name: functools.partial(map, each, turns) for name, each in contenders.items()}
    timed = interleave(cases, repeats, REST_SECONDS, len(turns))

    outputs = {name: [ids for turn in timed[name][0].values for ids in turn] for name in timed}
    if job.task == "subtitle":
        outputs = {name: list(map(_words_in, files)) for name, files in outputs.items()}
    expected = outputs.get(f"{first}, plain", outputs[first])
    rows = [
        {
            "name": name,
            "seconds": fmean(each.seconds for each in passes),
            "tokens": sum(map(len, outputs[name])),
            "identical": sum(map(_agree, outputs[name], expected)),
            **accuracy(job, outputs[name], expected),
        }
        for name, passes in timed.items()
    ]
    return new_report() | {
        "prompts": len(job.prompts),
        "whole_file": bool(job.file_batch_sizes),
        "num_beams": job.num_beams,
        "task": job.task,
        "dtypes": list(dtypes),
        "rows": rows,
    }


def _start_peer(name: str, job: Job) -> dict[str, Translate]:
    if job.file_batch_sizes and name not in FILE_PEERS:
        raise UnavailableError("it is run only on one prompt at a time")
    if name != "ctranslate2" and (job.task != "generate" or job.options.generation_config):
        raise UnavailableError("it is run only to generate, at the default settings")
    return PEERS[name](job)


def _ours(job: Job, dtypes: Sequence[str]) -> dict[str, Translate]:
    decoders = {}
    for dtype in dtypes:
        decoder = job.loader.placed(dtype=dtype, prefix_cache=0).load()
        decoders[f"spec_jax, {dtype}"] = decoder
        is_compared = job.task != "subtitle" and (dtype == dtypes[0] or dtype != "int8")
        if job.loader.draft and is_compared:
            decoders[f"spec_jax, {dtype}, plain"] = decoder.without_draft()
    return {name: functools.partial(_outputs, job, each) for name, each in decoders.items()}


def _outputs(job: Job, decoder: Any, inputs: list[Any]) -> list[list[Any]]:
    size = None if job.file_batch_sizes else 1
    if job.task == "score":
        scored = decoder.score(*zip(*inputs, strict=True), batch_size=size)
        return [result.logprobs for result in scored]
    if job.task == "subtitle":
        own = {"language": "en", "num_beams": job.num_beams, "word_timestamps": True}
        return [decoder.transcribe(name, **own).written_as("srt").splitlines() for name in inputs]
    if job.task == "transcribe":
        options = SPEECH | {"num_beams": job.num_beams}
        found = (
            decoder.transcribe((samples, RATE), timestamps=len(samples) > 30 * RATE, **options)
            for samples in map(np.load, inputs)
        )
        return [[t for t in each.tokens if t < decoder.vocabulary.end] for each in found]
    return [result.tokens for result in decoder.run(inputs, job.options, size)]


def _agree(ours: list[Any], theirs: list[Any]) -> bool:
    """Ids and words must be equal, and log-probabilities within 0.001."""
    return len(ours) == len(theirs) and all(
        abs(a - b) <= 1e-3 if isinstance(a, float) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _words_in(srt_lines: list[str]) -> list[str]:
    cues = import_extra("pysubs2").SSAFile.from_string("\n".join(srt_lines), "srt")
    return [word for cue in cues for word in cue.plaintext.split()]


def format_subtitling(report: Report) -> str:
    """Times are of the whole job."""
    first = report["rows"][0]["seconds"]
    return markdown_table(
        [
            {
                "decoder": row["name"],
                "seconds": f"{row['seconds']:.1f} ({row['seconds'] / first:.2f}×)",
                **format_accuracy(row),
            }
            for row in report["rows"]
        ]
    )


def format_comparison(report: Report) -> str:
    """Times are by the token, since a decoder that changes the output changes its length."""
    if report.get("task") == "subtitle":
        return format_subtitling(report)
    pace = {row["name"]: row["seconds"] / row["tokens"] for row in report["rows"]}
    ours = [f"spec_jax, {dtype}" for dtype in report["dtypes"]]
    return markdown_table(
        [
            {
                "decoder": row["name"],
                "ms/token": f"{1000 * pace[row['name']]:.1f}",
                **{f"over {name}": f"{pace[row['name']] / pace[name]:.2f}×" for name in ours},
                "identical": f"{row['identical']}/{report['prompts']}",
                **format_accuracy(row),
            }
            for row in sorted(report["rows"], key=lambda row: pace[row["name"]])
        ]
    )
