"""A checkup's report as text. Any of its parts may be absent."""

from spec_jax.bench.machine import Report
from spec_jax.tables import markdown_table


def format_checkup(report: Report, target: str, draft: str) -> str:
    """The `report`, under the names of its `target` and its `draft`."""
    lines = [f"Random weights on {report['machine']['device']}, with {draft} drafting for {target}"]
    lines += [_check(key, report[key]) for key in ("bitwise", "float32") if key in report]
    bandwidth = report["bandwidth"]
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
            f"SIMULATED acceptance, α = {loop['alpha']:g} and γ = {loop['gamma']}: "
            f"{loop['tokens_per_round']:.2f} tokens a round, decoding "
            f"{loop['decoding_speedup']:.2f}× as fast, "
            f"and {loop['end_to_end_speedup']:.2f}× end to end"
        )
    if beams := report.get("beams"):
        lines.append(
            f"With an ASSUMED {beams['assumed_steps_per_round']:.2f} steps a round from "
            f"{beams['guesses']} guesses, a search with {beams['num_beams']} beams would decode "
            f"{beams['decoding_speedup']:.2f}× as fast"
        )
    lines += [f"Skipped {name}: {why}" for name, why in report["skipped"].items()]
    return "\n\n".join(lines)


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
