"""A checkup's report as text. Any of its parts may be absent."""

from typing import Any

from spec_jax.tables import markdown_table


def format_checkup(report: dict[str, Any]) -> str:
    pair = f", with {report['draft']} drafting for {report['target']}" if "target" in report else ""
    lines = [f"Random weights on {report['machine']['device']}{pair}"]
    lines += [
        _check(name, report[name]) for name in ("bitwise", "bfloat16", "float32") if name in report
    ]
    if bandwidth := report.get("bandwidth"):
        lines.append(
            f"A floor is the time to read a step's {report['dtype']} weights and cache, at the "
            f"{bandwidth['source']} {bandwidth['bytes_per_second'] / 1e9:.0f} GB/s."
        )
    if "passes" in report:
        lines.append(_passes(report["passes"]))
    loops = [
        row for part in ("simulated", "beams") for row in report.get(part, {}).get("loops", [])
    ]
    loops += [report["t5x"]] if "t5x" in report else []
    if loops:
        lines.append(_loops(loops))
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
    lines += [f"Skipped {name}: {why}" for name, why in report.get("skipped", {}).items()]
    return "\n\n".join(lines)


def _check(name: str, check: dict[str, Any]) -> str:
    bits = (
        f" ({check['same_bits']} with the same log-probabilities)" if "same_bits" in check else ""
    )
    partings = "".join(
        f"\n  one first differs at token {each['place']}, where the top two logits are "
        f"{each['margin']:.2g} apart"
        for each in check["differences"]
    )
    return (
        f"{name}: {check['prompts'] - len(check['differences'])} of {check['prompts']} outputs "
        f"equal plain decoding's{bits}, with {check['accepted']} guesses accepted and "
        f"{check['corrected']} corrected{partings}"
    )


def _passes(rows: list[dict[str, Any]]) -> str:
    step = rows[1]["seconds"]
    return markdown_table(
        [
            {
                "pass": row["pass"],
                "ms": f"{1e3 * row['seconds']:.3f}",
                "plain steps": f"{row['seconds'] / step:.3f}",
                "GB/s": f"{row['bytes'] / row['seconds'] / 1e9:.0f}",
                "floor ms": f"{1e3 * row['floor']:.3f}" if row["floor"] else "unknown",
            }
            for row in rows
        ]
    )


def _loops(rows: list[dict[str, Any]]) -> str:
    def times(seconds: float | None, floor: float) -> str:
        return "" if seconds is None else f"{1e3 * seconds:.3f} ms, {seconds / floor:.2f} floors"

    return markdown_table(
        [
            {
                "in the loop": row["pass"],
                "a turn": times(row.get("seconds"), row["floor"]),
                "a token, end to end": times(row["seconds_per_token"], row["floor"]),
            }
            for row in rows
        ]
    )
