"""What a benchmark comes to: the speed-up, whether the text was identical, and what to use."""

import shlex
from typing import Any

from spec_jax.bench.report import format_speedup
from spec_jax.bench.timing import speedup
from spec_jax.bench.whole_jobs import is_plain

Row = dict[str, Any]

NO_GAIN = "no draft, since none was faster than plain decoding"


def experiment_verdict(report: dict[str, Any]) -> str:
    """For each temperature in a `report` of `run_experiment`, from its fastest lossless row."""
    temperatures = dict.fromkeys(row["temperature"] for row in report["speculative"])
    verdicts = []
    for temperature in temperatures:
        rows = [row for row in report["speculative"] if row["temperature"] == temperature]
        best = max(rows, key=lambda r: (not _is_lossy(r), r["end_to_end_speedup"]["overall"]))
        speed = best["end_to_end_speedup"]
        where = f"batch size {report['experiment']['batch_size']}, temperature {temperature:g}"
        verdicts.append(
            _lines(
                f"{format_speedup(speed)} end to end, at {where}",
                _text(best["identical"], report["prompts"], _is_lossy(best)),
                _flags(best, report) if speed["overall"] > 1 else NO_GAIN,
            )
        )
    return "\n\n".join(verdicts)


def jobs_verdict(report: dict[str, Any], draft: str, comparable: bool, lossy: bool) -> str:
    """For each kind of job in a `report` of `time_jobs`, from the fastest with and without a draft.

    Args:
        report: Its files' batch sizes are compared with one another.
        draft: The name of the draft that was timed.
        comparable: Whether a draft should leave each text as it is, and not just its distribution.
        lossy: Whether the rule was.
    """
    kinds: dict[str, dict[bool, list[Row]]] = {}
    for row in report["jobs"]:
        setting, job = row["setting"], row["job"]
        if job in ("generate", "whole", "stop string"):  # They show what a server or stream costs.
            continue
        is_file = setting.startswith("batch ")
        kind = "a file" if is_file else "a stream" if job == "streamed" else setting
        sides = kinds.setdefault(kind, {False: [], True: []})
        sides[not is_plain(setting, job)].append(row)
    verdicts = []
    for kind, sides in kinds.items():
        plain, drafted = (min(rows, key=lambda row: sum(_paces(row))) for rows in sides.values())
        speed = speedup(_paces(plain), _paces(drafted))
        pays = speed["overall"] > 1
        settings = f"--draft={shlex.quote(draft)}" if pays else NO_GAIN
        size = (drafted if pays else plain)["setting"].removeprefix("batch ")
        if size.isdecimal():
            settings = f"--batch_size={size} {'' if pays else 'and '}{settings}"
        text = _text(drafted["as_plain"] if comparable else None, drafted["prompts"], lossy)
        verdicts.append(_lines(f"{format_speedup(speed)} for {kind}", text, settings))
    return "\n\n".join(verdicts)


def _lines(speed: str, text: str, settings: str) -> str:
    return f"Speed-up: {speed}\nText:     {text}\nUse:      {settings}"


def _text(identical: int | None, prompts: int, lossy: bool) -> str:
    if identical is None:
        return (
            "LOSSY, so not the target's own" if lossy else "other samples of the same distribution"
        )
    if identical == prompts:
        found = f"identical to plain decoding on {identical} of {prompts} prompts"
    else:
        found = f"DIFFERENT from plain decoding on {prompts - identical} of {prompts} prompts"
    return found + ", under a LOSSY rule" * lossy


def _flags(row: Row, report: dict[str, Any]) -> str:
    """Those that choose this row. A tree that nobody asked for will be chosen again by itself."""
    flags = {"draft": row["draft"], "gamma": row["gamma"]}
    if row["tree"] in report["experiment"]["trees"] or "tree" in report["loading"]:
        flags["tree"] = row["tree"]
    if _is_lossy(row):
        flags["lenience"] = row["verifier"].removeprefix("lossy ")
    elif row["temperature"] and row["verifier"] != "coupled":
        flags["verifier"] = row["verifier"]
    return shlex.join(f"--{name}={value}" for name, value in flags.items() if value is not None)


def _is_lossy(row: Row) -> bool:
    return bool(row["verifier"].startswith("lossy"))


def _paces(row: Row) -> list[float]:
    return [seconds / row["tokens"] for seconds in row["seconds"]]
