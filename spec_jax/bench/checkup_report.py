"""A checkup's report as text. Any of its parts may be absent."""

from spec_jax.bench.checkup import failures
from spec_jax.bench.machine import Report, name_machine
from spec_jax.drafters.records import DraftShape
from spec_jax.planning.report import name_shape
from spec_jax.tables import markdown_table


def format_checkup(report: Report, target: str, draft: str) -> str:
    """The `report`, under the names of its `target` and its `draft`."""
    machine = report["machine"]
    lines = [
        f"Random weights, with {draft} drafting for {target}, on {name_machine(machine)}, spec_jax "
        f"{machine['versions']['spec_jax']}. Devices: {machine['devices']}, mesh: "
        f"{machine['mesh']}, runtime: {machine['runtime']}.",
        markdown_table([_part_row(report, name) for name in report["part_seconds"]]),
    ]
    lines += [_check(key, report[key]) for key in ("bitwise", "float32") if key in report]
    if bandwidth := report.get("bandwidth"):
        lines.append(
            f"A floor is the time to read a step's {report['dtype']} weights and cache, at the "
            f"{bandwidth['source']} {bandwidth['bytes_per_second'] / 1e9:.0f} GB/s."
        )
    if passes := report.get("passes"):
        step = passes[1]["seconds"]
        lines.append(markdown_table([_pass_row(row, step) for row in passes]))
    loops = [
        row for part in ("simulated", "beams") for row in report.get(part, {}).get("loops", [])
    ]
    loops += [report["t5x"]] if "t5x" in report else []
    if loops:
        lines.append(markdown_table(list(map(_loop_row, loops))))
    if loop := report.get("simulated"):
        lines.append(
            f"Measured on a SYNTHETIC pair, which was built to agree at α = {loop['alpha']:g}. "
            "Speed-ups are over the faster plain step."
        )
        default = loop["default"]
        chosen = DraftShape(default["gamma"], default["tree"] or 0)
        runs = {
            name_shape(DraftShape(loop["gamma"])): loop,
            f"default: {name_shape(chosen)}": default,
        }
        lines.append(markdown_table([_speedup_row(*each) for each in runs.items()]))
    if beams := report.get("beams"):
        lines.append(
            f"With an ASSUMED {beams['assumed_steps_per_round']:.2f} steps a round from "
            f"{beams['guesses']} guesses, a search with {beams['num_beams']} beams would decode "
            f"{beams['decoding_speedup']:.2f}× as fast"
        )
    lines += [f"Skipped {name}: {why}" for name, why in report["skipped"].items()]
    lines += [f"FAILED {name}: {why}" for name, why in failures(report).items()]
    return "\n\n".join(lines)


def _part_row(report: Report, name: str) -> dict[str, str]:
    outcome = "skipped" if name in report["skipped"] else "ok"
    counts = report.get(name) if name.endswith(" check") else None
    return {
        "part": name,
        "outcome": "FAILED" if name in failures(report) else outcome,
        "compared": ", ".join(f"{n} {what}" for what, n in (counts or {}).items()),
        "seconds": f"{report['part_seconds'][name]:.0f}",
    }


def _speedup_row(name: str, run: Report) -> dict[str, str]:
    return {
        "guesses": name,
        "measured α": "" if run["measured_alpha"] is None else f"{run['measured_alpha']:.2f}",
        "guesses/round": f"{run['guesses_per_round']:.1f}",
        "tokens/round": f"{run['tokens_per_round']:.2f}",
        "tokens/s": f"{run['tokens_per_second']:.0f}",
        "decoding": f"{run['decoding_speedup']:.2f}×",
        "end to end": f"{run['end_to_end_speedup']:.2f}×",
    }


def _check(name: str, check: Report) -> str:
    partings = "".join(
        f"\n  one first differs at token {each['place']}, where the top two logits are "
        f"{each['margin']:.2g} apart"
        for each in check["differences"]
    )
    return (
        f"{name}: {check['prompts'] - len(check['differences'])} of {check['prompts']} outputs "
        f"equal plain decoding's ({check['same_bits']} with the same log-probabilities), with "
        f"{check['accepted']} guesses accepted and {check['corrected']} corrected{partings}"
    )


def _pass_row(row: Report, step: float) -> dict[str, str]:
    return {
        "pass": row["pass"],
        "ms": f"{1e3 * row['seconds']:.3f}",
        "plain steps": f"{row['seconds'] / step:.3f}",
        "GB/s": f"{row['bytes'] / row['seconds'] / 1e9:.0f}",
        "floor ms": f"{1e3 * row['floor']:.3f}",
    }


def _loop_row(row: Report) -> dict[str, str]:
    def times(seconds: float | None) -> str:
        return f"{1e3 * seconds:.3f} ms, {seconds / row['floor']:.2f} floors" if seconds else ""

    return {
        "in the loop": row["pass"],
        "a turn": times(row.get("seconds")),
        "a token, end to end": times(row["seconds_per_token"]),
    }
