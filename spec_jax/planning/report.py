"""A plan as text."""

from typing import Any

from spec_jax.drafters.records import DraftShape
from spec_jax.planning.chips import GIB, KERNEL_SECONDS
from spec_jax.planning.plan import estimated_seconds
from spec_jax.tables import markdown_table

COMPILED = (
    "Memory and cycles are the TPU compiler's figures, and a round counts its bookkeeping too. "
    "Times take a plain step to last as long as its roofline."
)
COUNTED = (
    "Memory and kernels are the GPU compiler's figures, and the verification's kernels are all "
    "those of a round outside the draft's steps. A time is an estimate: the roofline, and "
    f"{KERNEL_SECONDS * 1e6:g} µs for each kernel."
)
ROOFLINE = (
    "Nothing was compiled, so this is the roofline alone, which flatters small drafts and counts "
    'only caches as temporaries. To compile, pip install ".[tpu]" or ".[cuda]".'
)


def format_plan(plan: dict[str, Any]) -> str:
    question, rows = plan["question"], plan["drafts"]
    acceptance = f"α = {question['alpha']:g}"
    if (beams := question["num_beams"]) > 1:
        acceptance = f"{beams} beams, with t5-small's steps a round for t5-large"
    title = (
        f"ESTIMATES, not measurements: {plan['target']} on {question['chip']}, "
        f"{question['input_length']} input tokens, batch {question['batch_size']}, "
        f"{acceptance}. Memory and work are for each device, and tokens/s for the whole batch."
    )
    passes = {"plain step": rows[0]["passes"]["plain step"]}
    for row in rows:
        passes[f"{row['draft']}, one step"] = row["passes"]["draft step"]
        passes[f"verifying {row['draft']}"] = row["passes"]["verification"]
    has_kernels = any("kernels" in each for each in passes.values())
    work = [
        {
            "pass": name,
            "GB read": f"{each['bytes'] / 1e9:.3f}",
            "GFLOP": f"{each['operations'] / 1e9:.2f}",
            "roofline ms": f"{each['seconds'] * 1e3:.3f}",
        }
        | _compiled_columns(each, has_kernels)
        for name, each in passes.items()
    ]
    gains = [
        {
            "draft": row["draft"],
            **{f"{name} GiB": _gib(size) for name, size in row["memory_bytes"].items()},
            f"fits {_gib(plan['capacity_bytes'])} GiB": "yes" if row["fits"] else "NO",
            "c": f"{row['c']:.3f}",
            "verify": f"{row['verification_cost']:.2f}",
            "guesses": name_shape(DraftShape(row["gamma"], row["tree"] or 0)),
            "tokens/round": f"{row['tokens_per_round']:.2f}",
            "round": f"{row['tokens_per_round'] / row['speedup']:.2f}",
            "speed-up": f"{row['speedup']:.2f}×",
            "ms/token": f"{1e3 * row['seconds_per_token']:.2f}",
            "tokens/s": f"{row['tokens_per_second']:.1f}",
            "plain tokens/s": f"{row['plain_tokens_per_second']:.1f}",
        }
        for row in rows
    ]
    notes = [] if plan["compiled"] else [ROOFLINE]
    if any(row["compiled"] for row in rows):
        notes.append(COUNTED if has_kernels else COMPILED)
    notes += [
        f"With {row['draft']}, {_gib(row['host_bytes'])} GiB stay on the host, and times are the "
        "roofline's with PCIe's published rate."
        for row in rows
        if "host_bytes" in row
    ]
    if not all(row["fits"] for row in rows):
        notes.append(
            "What does not fit has roofline figures only; try a larger slice, --dtype=int8 or "
            "--memory_limit."
        )
    return "\n\n".join(
        [title, markdown_table(work), markdown_table(gains), " ".join(notes).strip()]
    )


def name_shape(shape: DraftShape) -> str:
    if shape.nodes:
        return f"a tree of {shape.nodes} in {shape.steps} passes"
    return f"a chain of {shape.steps}" if shape.steps else "no draft"


def _compiled_columns(work: dict[str, Any], has_kernels: bool) -> dict[str, str]:
    if not has_kernels:
        return {"M cycles": f"{work['cycles'] / 1e6:.2f}" if "cycles" in work else ""}
    milliseconds = f"{estimated_seconds(work) * 1e3:.3f}"
    return {"kernels": str(work.get("kernels", "")), "estimated ms": milliseconds}


def _gib(size: float | None) -> str:
    return "too many" if size is None else f"{size / GIB:.2f}".removesuffix(".00")
