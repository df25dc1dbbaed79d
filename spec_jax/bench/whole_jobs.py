"""Times what a caller waits for, from ids to text: a whole file, or a stream."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spec_jax.bench.machine import describe_machine
from spec_jax.bench.timing import interleave
from spec_jax.tables import markdown_table
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.result import Result, Stats

FORMAT_VERSION = 1
UNLIKELY_STOP = "\ue000\ue001"  # From Unicode's private use area.

Prompts = Sequence[Sequence[int]]
Job = Callable[[], list[Result]]
# For each setting, its jobs by name. The first is the baseline of the others.
Jobs = Mapping[str, Mapping[str, Job]]


def file_jobs(
    decoder: Decoder, prompts: Prompts, options: Options, batch_sizes: Sequence[int | None]
) -> Jobs:
    """All the prompts as one file, with and without the draft. None is the default size."""

    def run(decoder: Decoder, batch_size: int | None) -> list[Result]:
        return list(decoder.run(prompts, options, batch_size))

    decoders = {"no draft": decoder.without_draft(), "draft": decoder}
    return {
        f"batch {size or 'auto'}": {
            name: functools.partial(run, each, size) for name, each in decoders.items()
        }
        for size in batch_sizes
    }


def streaming_jobs(decoder: Decoder, prompts: Prompts, options: Options) -> Jobs:
    """One prompt at a time: whole, streamed, and watched for a stop string that never comes."""

    def run(decoder: Decoder, options: Options) -> list[Result]:
        return [result for prompt in prompts for result in decoder.run([prompt], options)]

    def stream(decoder: Decoder) -> list[Result]:
        streams = [decoder.stream_ids(prompt, options) for prompt in prompts]
        for each in streams:
            "".join(each)
        return [each.result for each in streams if each.result]

    watching = dataclasses.replace(options, stop=UNLIKELY_STOP)
    return {
        name: {
            "whole": functools.partial(run, each, options),
            "streamed": functools.partial(stream, each),
            "stop string": functools.partial(run, each, watching),
        }
        for name, each in {"no draft": decoder.without_draft(), "draft": decoder}.items()
    }


def time_jobs(jobs: Jobs, repeats: int) -> dict[str, Any]:
    """The report, ready for JSON. A setting's jobs take turns, after a run of each to compile."""
    rows = []
    for setting, named in jobs.items():
        results = {name: job() for name, job in named.items()}
        timers = {name: functools.partial(_seconds, job) for name, job in named.items()}
        seconds = {name: each[0] for name, each in interleave(timers, range(repeats), 1).items()}
        baseline = next(iter(named))
        for name, own in results.items():
            pairs = zip(own, results[baseline], strict=True)
            rows.append(
                {"setting": setting, "job": name, "baseline": baseline, "seconds": seconds[name]}
                | {"prompts": len(own), "identical": sum(a.tokens == b.tokens for a, b in pairs)}
                | sum((result.stats for result in own), Stats()).as_dict()
            )
    return {"format_version": FORMAT_VERSION, "machine": describe_machine(), "jobs": rows}


def format_jobs(report: dict[str, Any]) -> str:
    """Speeds are by the token, since samples differ in length."""
    rows = {(row["setting"], row["job"]): row for row in report["jobs"]}

    def line(row: dict[str, Any]) -> dict[str, str]:
        base = rows[row["setting"], row["baseline"]]
        lengths = row["tokens"] / base["tokens"]
        ratios = [lengths * a / b for a, b in zip(base["seconds"], row["seconds"], strict=True)]
        overall = lengths * sum(base["seconds"]) / sum(row["seconds"])
        return {
            "setting": row["setting"],
            "job": row["job"],
            "ms/token": f"{1000 * sum(row['seconds']) / len(ratios) / row['tokens']:.3g}",
            "tokens/round": f"{row['tokens_per_round']:.2f}",
            "speed": "" if row is base else f"{overall:.2f}× ({min(ratios):.2f}-{max(ratios):.2f})",
            "identical": "" if row is base else f"{row['identical']}/{row['prompts']}",
        }

    return markdown_table([line(row) for row in rows.values()])


def _seconds(job: Job, _: int) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began
