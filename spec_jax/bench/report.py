"""A benchmark's report as a table and as a plot."""

import itertools
from pathlib import Path
from typing import Any

from spec_jax.bench.machine import name_machine
from spec_jax.errors import InputError
from spec_jax.tables import markdown_table


def format_report(report: dict[str, Any]) -> str:
    plain = [
        {"plain decoding": row["backend"], "temp": f"{row['temperature']:g}", **_times(row)}
        for row in report["plain"]
    ]
    speculative = [
        {
            "draft": row["draft"],
            "temp": f"{row['temperature']:g}",
            "γ": f"{row['gamma']}, tree of {row['tree']}" if row["tree"] else str(row["gamma"]),
            **_rounds(row),
            "decoding": format_speedup(row["decoding_speedup"]),
            "end to end": format_speedup(row["end_to_end_speedup"]),
            **_times(row),
            "identical": ""
            if row["identical"] is None
            else f"{row['identical']}/{report['prompts']}",
        }
        for row in report["speculative"]
    ]
    memory = ", ".join(f"{n / 1e9:.2f} GB ({at})" for at, n in report["peak_memory_bytes"].items())
    title = f"{report['loading']['target']} on {name_machine(report['machine'])}"
    tables = [markdown_table(plain), markdown_table(speculative)]
    if cost := report.get("beam_step_cost"):
        tables.append(f"A plain beam step takes {cost:.2f}× a plain step for a prompt a beam.")
    if fetched := report.get("offloaded_step_bytes"):
        rate = fetched / report["experiment"]["batch_size"]
        rate /= report["plain"][0]["decoding_ms_per_token"] / 1000
        disk = report["disk_bytes_per_second"]
        tables.append(
            f"A step fetches {fetched / 1e9:.2f} GB, at {rate / 1e9:.2f} GB/s in plain decoding."
            + (f" The disk alone read {disk / 1e9:.2f} GB/s." if disk else "")
        )
    return "\n\n".join([title, *tables, f"Peak memory: {memory}"])


def _rounds(row: dict[str, Any]) -> dict[str, str]:
    if "steps_per_round" in row:
        guesses = row["drafted"] / row["rounds"]
        return {
            "guesses/round": f"{guesses:.1f}",
            "beam steps/round": f"{row['steps_per_round']:.2f}",
        }
    return {
        "rule": row["verifier"],
        "α": format_alpha(row["alpha"]),
        "c": f"{row['c']:.3f}",
        "verify": f"{row['verification_cost']:.2f}",
        "tokens/round": f"{row['tokens_per_round']:.2f}",
        "expected": "" if row["tree"] else f"{row['expected_speedup']:.2f}×",
    }


def _times(row: dict[str, Any]) -> dict[str, str]:
    return {
        "ms/token": f"{row['decoding_ms_per_token']:.1f}",
        "first token": f"{row['first_token_seconds']:.2f} s",
        "compile": f"{row['compile_seconds']:.1f} s",
    } | ({"BLEU": f"{row['bleu']:.1f}"} if "bleu" in row else {})


def format_alpha(alpha: float | None) -> str:
    """It is None where nothing was guessed."""
    return "" if alpha is None else f"{alpha:.2f}"


def format_speedup(ratio: dict[str, float]) -> str:
    """A `ratio` from `timing.speedup`, with its range if the passes differ."""
    spread = (
        f" ({ratio['least']:.2f}-{ratio['most']:.2f})" if ratio["least"] < ratio["most"] else ""
    )
    return f"{ratio['overall']:.2f}×{spread}"


def check_plotting(path: Path) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError('a plot needs matplotlib: pip install ".[bench]"') from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot is a .png, .svg or .pdf file")


def plot_report(report: dict[str, Any]) -> Any:
    """A figure of decoding speed-up against γ, measured beside predicted."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()

    def series(row: dict[str, Any]) -> str:
        shape = f", tree of {row['tree']}" if row["tree"] else ""
        rule = f", {row['verifier']}" if row["temperature"] or "lossy" in row["verifier"] else ""
        return f"{row['draft']}, temperature {row['temperature']:g}{shape}{rule}"

    groups = itertools.groupby(sorted(report["speculative"], key=series), series)
    for index, (label, group) in enumerate(groups):
        rows, colour = list(group), f"C{index}"
        fixed = sorted((row for row in rows if row["gamma"] != "auto"), key=lambda r: r["gamma"])
        gammas = [row["gamma"] for row in fixed]
        measured = [row["decoding_speedup"]["overall"] for row in fixed]
        axes.plot(gammas, measured, "o-", color=colour, label=label)
        axes.plot(
            gammas, [row.get("expected_speedup") for row in fixed], "x--", color=colour, alpha=0.6
        )
        for row in rows:
            if row["gamma"] == "auto" and not row["tree"]:
                point = row["drafted"] / row["rounds"], row["decoding_speedup"]["overall"]
                axes.plot(*point, "*", color=colour, markersize=14)
    axes.plot([], [], "x--", color="grey", label="predicted from α and c")
    axes.plot([], [], "*", color="grey", markersize=12, label="γ = auto, at its mean length")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="γ, tokens drafted in a round", ylabel="decoding speed-up", ylim=(0, None))
    axes.set_title(report["loading"]["target"])
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure
