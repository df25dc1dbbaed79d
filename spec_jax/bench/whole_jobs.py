"""Times what a caller waits for, from ids to text: a whole file, or a stream."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spec_jax.bench.machine import describe_machine
from spec_jax.bench.timing import time_in_turns
from spec_jax.tables import markdown_table
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.result import Result, Stats

FORMAT_VERSION = 1
UNLIKELY_STOP = "\ue000\ue001"  # From Unicode's private use area.

Prompts = Sequence[Sequence[int]]
Pause = Callable[[], object]
Job = Callable[[Pause], list[Result]]  # It pauses after each prompt, so that others take a turn.
# For each setting, its jobs by name. The first is the baseline of the others.
Jobs = Mapping[str, Mapping[str, Job]]


def file_jobs(
    decoder: Decoder, prompts: Prompts, options: Options, batch_sizes: Sequence[int | None]
) -> Jobs:
    """All the prompts as one file, with and without the draft. None is the default size."""

    def run(decoder: Decoder, batch_size: int | None, pause: Pause) -> list[Result]:
        return list(decoder.run(prompts, options, batch_size, on_finish=pause))

    decoders = {"no draft": decoder.without_draft(), "draft": decoder}
    return {
        f"batch {size or 'auto'}": {
            name: functools.partial(run, each, size) for name, each in decoders.items()
        }
        for size in batch_sizes
    }


def streaming_jobs(decoder: Decoder, prompts: Prompts, options: Options) -> Jobs:
    """One prompt at a time: whole, streamed, and watched for a stop string that never comes."""

    def run(decoder: Decoder, options: Options, pause: Pause) -> list[Result]:
        return list(decoder.run(prompts, options, batch_size=1, on_finish=pause))

    def stream(decoder: Decoder, pause: Pause) -> list[Result]:
        results = []
        for prompt in prompts:
            "".join(pieces := decoder.stream_ids(prompt, options))
            results += [pieces.result] if pieces.result else []
            pause()
        return results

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
        results = {name: job(lambda: None) for name, job in named.items()}
        passes = [time_in_turns(named) for _ in range(repeats)]
        seconds = {name: [each[name] for each in passes] for name in named}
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
