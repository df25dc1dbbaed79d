"""Makes every measurement of docs/results.md, and writes the tables there and in the README.

It needs an idle machine with 20 GB of memory, and takes one or two hours on two cores. A report
that is already in the folder is not made again, so it carries on after an interruption.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from spec_jax.bench.machine import name_machine
from spec_jax.bench.peers.accuracy import format_accuracy
from spec_jax.bench.peers.comparison import format_subtitling
from spec_jax.bench.report import format_alpha
from spec_jax.bench.whole_jobs import format_jobs
from spec_jax.durable import replace_text
from spec_jax.tables import markdown_table

ROOT = Path(__file__).parent.parent
T5 = "--target=google-t5/t5-large --draft=google-t5/t5-small"
WHISPER = "--target=openai/whisper-small --draft=openai/whisper-tiny"
NEWS, ARTICLES = "--input=DATA/ende.jsonl", "--input=DATA/summaries.jsonl"
BENCH, PEERS = "spec-jax bench --repeats=1", "spec-jax peers --dtype=auto,int8 --peers=ctranslate2"
LOOP = f"{BENCH} --noxla_baseline"
SUBTITLES = f"{PEERS} --subtitles"
TURBO = (
    "--target=openai/whisper-large-v3-turbo --draft=openai/whisper-tiny "
    "--input=REPORTS/short_talk.wav --reference=REPORTS/short_talk.txt"
)
SCORE = "--target=google/flan-t5-base --input=REPORTS/pairs.jsonl --score"
AVX2 = {"SPEC_JAX_CXXFLAGS": "-mavx2 -mfma -mf16c"}  # For the commands whose names end in _avx2.
# Each of these is one table.
FEATURES = ("predictions", "chat_turns", "speech_decoding", "word_errors")
FEATURES += ("trees", "word_times", "batched_errors")
# DATA and REPORTS stand for those folders. Each command is also given its report as --output.
COMMANDS = {
    **{name: f"feature_speeds.py {name} DATA" for name in ("picture", *FEATURES, "schemas")},
    "one": f"{PEERS},t5x --dtype=auto,float32,int8 {T5} {NEWS} --limit=12",
    "file": f"{PEERS} {T5} {NEWS} --file_batch_sizes=32",
    "beams": f"{PEERS} {T5} {NEWS} --limit=6 --num_beams=4",
    "speech": f"{PEERS} {WHISPER} --input=REPORTS/dense.wav --repeats=2",
    "speech_beams": f"{PEERS} {WHISPER} --input=REPORTS/dense.wav --num_beams=5",
    "speech_long": f"{PEERS} {WHISPER} --input=DATA/audio/long",
    "subtitles_small": f"{SUBTITLES} {WHISPER} --input=REPORTS/talk.wav "
    "--reference=REPORTS/talk.txt",
    "subtitles_turbo": f"{SUBTITLES} {TURBO} --file_batch_sizes=8",
    "bart": f"{PEERS} --target=facebook/bart-large-cnn {ARTICLES} --limit=4 --cut_to=1024 "
    "--generation_config",
    "score": f"{PEERS} {SCORE} --file_batch_sizes=16",
    "file_avx2": f"{PEERS} --peers= {T5} {NEWS} --limit=32 --file_batch_sizes=32",
    "score_avx2": f"{PEERS} --peers= {SCORE} --limit=100 --file_batch_sizes=32",
    "subtitles_turbo_avx2": f"{SUBTITLES} --peers= {TURBO}",
    "table_2": f"{LOOP} {T5} {NEWS} --limit=12 --dtype=float32 --temperature=0,1",
    "summaries": f"{LOOP} {T5},lookup {ARTICLES} --limit=3 --cut_to=512",
    "self": f"{LOOP} --target=google/flan-t5-base --draft=self,google/flan-t5-small {NEWS} "
    "--limit=10",
    "poor": f"{LOOP} --target=google/flan-t5-small --draft=google/flan-t5-base {NEWS} --limit=20",
    "offloading": f"{LOOP} {T5} {NEWS} --limit=3 --dtype=float32 --memory_limit=700MB",
    "file_8": f"{BENCH} {T5} {NEWS} --limit=8 --file_batch_sizes=auto --repeats=3",
    "file_30": f"{BENCH} {T5} {NEWS} --limit=30 --file_batch_sizes=auto --repeats=2",
    "file_30_sampled": f"{BENCH} {T5} {NEWS} --limit=30 --file_batch_sizes=auto --repeats=2 "
    "--temperature=1 --max_new_tokens=96",
    "server": f"{BENCH} {T5} {NEWS} --limit=24 --clients=1,4,16",
    "waits": "waits.py",
}
COMPARED_WITH_CHECKOUT = ("one", "file", "beams", "waits")
DECODERS = {
    "spec_jax, auto": "spec_jax",
    "spec_jax, auto, plain": "spec_jax, no draft",
    "spec_jax, int8": "spec_jax, int8",
    **{
        f"{peer}, {dtype}": f"{peer}, {dtype}"
        for peer in ("CTranslate2", "faster-whisper")
        for dtype in ("float32", "int8")
    },
}
INT8_JOBS = {
    "one": "t5-large, one at a time",
    "file": "t5-large, a file",
    "beams": "t5-large, 4 beams",
    "bart": "BART summaries",
    "score": "scoring",
    "subtitles_small": "whisper-small, subtitles",
    "subtitles_turbo": "whisper-large-v3-turbo, subtitles",
}

Reports = dict[str, Any]


def measure(name: str, data: Path, folder: Path, checkout: Path | None) -> None:
    program, *words = COMMANDS[name].split()
    words = [word.replace("DATA", str(data)).replace("REPORTS", str(folder)) for word in words]
    words += [f"--checkout={checkout}"] if checkout and name in COMPARED_WITH_CHECKOUT else []
    start = ["-m", "spec_jax"] if program == "spec-jax" else [str(ROOT / "scripts" / program)]
    print(f"Measuring {name}", file=sys.stderr, flush=True)
    command = [sys.executable, *start, *words, f"--output={folder / name}.json"]
    subprocess.run(command, check=True, env=os.environ | (AVX2 if name.endswith("_avx2") else {}))


def fastest(report: Any, name: str) -> Any:
    """A contender's row. A peer has one for each arrangement that it was tried in."""
    pattern = f"{name}(, batch .*|, one thread)?"
    rows = [row for row in report["rows"] if re.fullmatch(pattern, row["name"])]
    return min(rows, key=lambda row: time_of(report, row), default=None)


def time_of(report: Any, row: Any) -> float:
    """A subtitling job is timed whole, and any other by the token."""
    return float(row["seconds"]) if report["task"] == "subtitle" else pace(row)


def pace(row: Any) -> float:
    return float(1000 * row["seconds"] / row["tokens"])


def beside_peers(reports: Reports, columns: dict[str, str]) -> str:
    def cell(report: Any, name: str) -> str:
        if (row := fastest(report, name)) is None:
            return ""
        ratio, count = pace(row) / pace(fastest(report, "spec_jax, auto")), report["prompts"]
        same = "" if row["identical"] == count else f"; {row['identical']} of {count} the same"
        return f"{pace(row):.1f}" + (f" ({ratio:.2f}×{same})" if name != "spec_jax, auto" else "")

    rows = [
        {"decoder": shown} | {title: cell(reports[key], name) for key, title in columns.items()}
        for name, shown in DECODERS.items()
    ]
    return markdown_table([row for row in rows if any(list(row.values())[1:])])


def in_int8(report: Any) -> dict[str, Any]:
    """The rows of our int8 and of the peer's."""
    peer = "faster-whisper" if report["task"] == "subtitle" else "CTranslate2"
    return {name: fastest(report, f"{name}, int8") for name in ("spec_jax", peer)}


def int8_speeds(reports: Reports) -> str:
    def over(report: Any, other: Any) -> str:
        return f"{time_of(report, other) / time_of(report, fastest(report, 'spec_jax, int8')):.2f}×"

    def over_default(report: Any) -> str:
        return over(report, fastest(report, "spec_jax, auto")) if report else ""

    return markdown_table(
        [
            {
                "job": job,
                "over our default": over_default(reports[name]),
                "the same, with AVX2 alone": over_default(reports.get(f"{name}_avx2")),
                "over the peer's int8": over(reports[name], [*in_int8(reports[name]).values()][1]),
            }
            for name, job in INT8_JOBS.items()
        ]
    )


def int8_accuracy(reports: Reports) -> str:
    def lines(name: str, measures: list[str]) -> list[dict[str, str]]:
        rows = [fastest(reports[name], "spec_jax, auto"), *in_int8(reports[name]).values()]
        cells = dict(zip(("exact", "our int8", "the peer's int8"), rows, strict=True))
        return [
            {"job": INT8_JOBS[name], "measure": measure}
            | {title: format_accuracy(row)[measure] for title, row in cells.items()}
            for measure in measures
        ]

    shown = {"file": ["BLEU", "chrF"], "beams": ["chrF"], "bart": ["chrF"], "score": ["error"]}
    shown |= {"subtitles_small": ["word errors"], "subtitles_turbo": ["word errors"]}
    return markdown_table([line for each in shown.items() for line in lines(*each)])


def beside_t5x(report: Any) -> str:
    if (t5x := fastest(report, "T5X")) is None:
        sys.exit("The report one.json has no T5X. Install it, delete that report, and run again.")
    blank = dict.fromkeys(("from the kernel", "from the draft", "in all"), "")
    rows = [{"decoder": "T5X, float32", "ms a token": f"{pace(t5x):.1f}"} | blank]
    for dtype, name in {"float32": "float32", "auto": "default settings"}.items():
        plain, drafted = (pace(fastest(report, f"spec_jax, {dtype}{x}")) for x in (", plain", ""))
        gains = (
            f"{pace(t5x) / plain:.1f}×",
            f"{plain / drafted:.1f}×",
            f"**{pace(t5x) / drafted:.1f}×**",
        )
        own = {"decoder": f"spec_jax, {name}", "ms a token": f"{drafted:.1f}"}
        rows.append(own | dict(zip(blank, gains, strict=True)))
    return markdown_table(rows)


def drafts(reports: Reports, cases: dict[str, str], with_formula: bool = False) -> str:
    def line(case: str, report: Any, row: Any) -> dict[str, str]:
        formula = {"c": f"{row['c']:.3f}", "expected": f"{row['expected_speedup'] or 0:.2f}×"}
        return {
            "case": case.format(**row),
            "draft": row["draft"].rpartition("/")[2],
            "α": format_alpha(row["alpha"]),
            "tokens a round": f"{row['tokens_per_round']:.1f}",
            **(formula if with_formula else {}),
            "decoding": f"{row['decoding_speedup']['overall']:.2f}×",
            "end to end": f"{row['end_to_end_speedup']['overall']:.2f}×",
            "identical": f"{row['identical']} of {report['prompts']}",
        }

    return markdown_table(
        [line(cases[k], reports[k], row) for k in cases for row in reports[k]["speculative"]]
    )


def tables(reports: Reports) -> dict[str, str]:
    """By the names of their places in the pages."""
    jobs = [
        row | {"setting": setting.format(row["setting"])}
        for name, setting in {
            "file_8": "a file of 8",
            "file_30": "a file of 30",
            "file_30_sampled": "a file of 30, sampled",
            "server": "{}",
        }.items()
        for row in reports[name]["jobs"]
    ]
    machines = {name_machine(report["machine"]) for report in reports.values()}
    if len(machines) > 1:
        sys.exit(f"The reports are of several machines: {'; '.join(machines)}. Use another folder.")
    versions = ", ".join(f"{k} {v}" for k, v in reports["picture"]["versions"].items())
    return {
        "machine": f"{machines.pop()}. The other packages are {versions}.",
        "t5x": beside_t5x(reports["one"]),
        "peers": beside_peers(
            reports, {"one": "one at a time", "file": "a file", "beams": "4 beams, one at a time"}
        ),
        "int8 speeds": int8_speeds(reports),
        "int8 accuracy": int8_accuracy(reports),
        "table 2": drafts(reports, {"table_2": "temperature {temperature:g}"}, with_formula=True),
        "drafts": drafts(
            reports,
            {
                "summaries": "t5-large, summaries",
                "self": "flan-t5-base, translation",
                "poor": "flan-t5-small, translation",
                "offloading": "t5-large in float32 within 700 MB, translation",
            },
        ),
        "waits": markdown_table(
            [{"wait": row["wait"], "seconds": row["seconds"]} for row in reports["waits"]["found"]]
        ),
        "jobs": format_jobs({"jobs": jobs}),
        "speech": beside_peers(
            reports,
            {"speech": "30 s", "speech_beams": "30 s, 5 beams", "speech_long": "long clips"},
        ),
        "subtitles small": format_subtitling(reports["subtitles_small"]),
        "subtitles turbo": format_subtitling(reports["subtitles_turbo"]),
        "other tasks": beside_peers(reports, {"bart": "BART summaries", "score": "scoring"}),
        **{name.replace("_", " "): markdown_table(reports[name]["found"]) for name in FEATURES},
        **{name: markdown_table(rows) for name, rows in reports["schemas"]["found"].items()},
    }


def write_tables(page: Path, by_name: dict[str, str]) -> None:
    """Each goes between `<!-- its name -->` and `<!-- end -->`."""
    place = re.compile(r"(<!-- (?!end)(.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    text = place.sub(lambda at: f"{at[1]}\n{by_name[at[2]]}\n\n{at[3]}", page.read_text("utf-8"))
    replace_text(page, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that docs/results.md describes.")
    parser.add_argument("reports", type=Path, help="A folder for the reports.")
    parser.add_argument("--checkout", type=Path, help="Another spec_jax, for the reports alone.")
    parser.add_argument(
        "--only", nargs="+", choices=COMMANDS, help="Make these, and write no page."
    )
    given = parser.parse_args()
    given.reports.mkdir(parents=True, exist_ok=True)
    for name in given.only or COMMANDS:
        if not (given.reports / f"{name}.json").exists():
            measure(name, given.data, given.reports, given.checkout)
    if not given.only:
        texts = {name: (given.reports / f"{name}.json").read_text("utf-8") for name in COMMANDS}
        made = tables({name: json.loads(text) for name, text in texts.items()})
        for page in ("docs/results.md", "README.md"):
            write_tables(ROOT / page, made)
        replace_text(ROOT / "docs/rounds.svg", json.loads(texts["picture"])["found"])


if __name__ == "__main__":
    main()
