"""Cases that time what a caller waits for, from ids to text: a whole file, or a stream."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spec_jax.bench.machine import new_report
from spec_jax.bench.report import format_speedup
from spec_jax.bench.timing import Contender, interleave, speedup
from spec_jax.tables import markdown_table
from spec_jax.text.decoder import Decoder
from spec_jax.text.options import Options
from spec_jax.text.result import Result, Stats

UNLIKELY_STOP = "\ue000\ue001"  # From Unicode's private use area.

Prompts = Sequence[Sequence[int]]
# For each setting, its jobs by name, of which the first is the baseline. A job yields the index
# and the result of each prompt.
Jobs = Mapping[str, Mapping[str, Contender[tuple[int, Result]]]]


def file_jobs(
    decoder: Decoder, prompts: Prompts, options: Options, batch_sizes: Sequence[int | None]
) -> Jobs:
    """The `prompts` as one file, without and with the draft, at each of `batch_sizes`.

    A size of None is the default one.
    """
    return {
        f"batch {size or 'auto'}": {
            name: functools.partial(each.as_finished, prompts, options, size)
            for name, each in {"no draft": decoder.without_draft(), "draft": decoder}.items()
        }
        for size in batch_sizes
    }


def streaming_jobs(decoder: Decoder, prompts: Prompts, options: Options) -> Jobs:
    """The `prompts` one at a time: whole, streamed, and watched for a stop string in vain."""

    def stream(decoder: Decoder) -> Iterator[tuple[int, Result]]:
        for index, prompt in enumerate(prompts):
            "".join(pieces := decoder.stream_ids(prompt, options))
            assert pieces.result is not None
            yield index, pieces.result

    watching = dataclasses.replace(options, stop=UNLIKELY_STOP)
    return {
        name: {
            "whole": functools.partial(each.as_finished, prompts, options, 1),
            "streamed": functools.partial(stream, each),
            "stop string": functools.partial(each.as_finished, prompts, watching, 1),
        }
        for name, each in {"no draft": decoder.without_draft(), "draft": decoder}.items()
    }


def is_plain(setting: str, job: str) -> bool:
    """Whether the job of these names decodes with no draft."""
    return "no draft" in f"{setting} {job}"


def time_jobs(jobs: Jobs, repeats: int) -> dict[str, Any]:
    """Times `repeats` passes of the `jobs`, and returns the report."""
    rows = []
    plain: dict[int, Result] = {}  # Of the latest job that had no draft.
    for setting, named in jobs.items():
        timed, baseline = interleave(named, repeats), next(iter(named))
        expected = dict(timed[baseline][0].values)
        for name, passes in timed.items():
            first = passes[0]
            identical = sum(each.tokens == expected[index].tokens for index, each in first.values)
            plain = dict(first.values) if is_plain(setting, name) else plain
            as_plain = sum(plain[i].tokens == each.tokens for i, each in first.values if i in plain)
            rows.append(
                {"setting": setting, "job": name, "baseline": baseline}
                | {"seconds": [each.seconds for each in passes]}
                | {"prompts": len(first.values), "identical": identical, "as_plain": as_plain}
                | sum((result.stats for _, result in first.values), Stats()).as_dict()
            )
    return new_report() | {"jobs": rows}


def format_jobs(report: dict[str, Any]) -> str:
    """A `report` of `time_jobs` as a table. Speeds are by the token, as samples' lengths vary."""
    rows = {(row["setting"], row["job"]): row for row in report["jobs"]}

    def line(row: dict[str, Any]) -> dict[str, str]:
        base = rows[row["setting"], row["baseline"]]
        theirs, own = ([s / each["tokens"] for s in each["seconds"]] for each in (base, row))
        return {
            "setting": row["setting"],
            "job": row["job"],
            "ms/token": f"{1000 * sum(own) / len(own):.3g}",
            "tokens/round": f"{row['tokens_per_round']:.2f}",
            "speed": "" if row is base else format_speedup(speedup(theirs, own)),
            "identical": "" if row is base else f"{row['identical']}/{row['prompts']}",
        }

    return markdown_table([line(row) for row in rows.values()])
