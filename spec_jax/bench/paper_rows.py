"""The rows of Table 2 in Leviathan et al.: their figures, and the table of ours beside them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spec_jax.bench.experiment import Experiment
from spec_jax.bench.machine import Report
from spec_jax.bench.report import format_alpha
from spec_jax.data.sources import Data
from spec_jax.loading.options import LoadOptions
from spec_jax.tables import markdown_table


class Task(NamedTuple):
    seqio_name: str
    prefix: str  # How T5's prompts for it begin.


TASKS = {
    "ende": Task("spec_jax_wmt14_ende", "translate English to German:"),
    "cnndm": Task("spec_jax_cnn_dailymail", "summarize:"),
}
# α and the measured speed-up, for T5 v1.1 XXL on a TPU v4.
PUBLISHED = {
    "ende_small_t0": (0.75, 3.4),
    "ende_base_t0": (0.80, 2.8),
    "ende_large_t0": (0.82, 1.7),
    "ende_small_t1": (0.62, 2.6),
    "ende_base_t1": (0.68, 2.4),
    "ende_large_t1": (0.71, 1.4),
    "cnndm_small_t0": (0.65, 3.1),
    "cnndm_base_t0": (0.73, 3.0),
    "cnndm_large_t0": (0.74, 2.2),
    "cnndm_small_t1": (0.53, 2.3),
    "cnndm_base_t1": (0.55, 2.2),
    "cnndm_large_t1": (0.56, 1.7),
}


@dataclasses.dataclass(frozen=True)
class Row:
    """The settings of one measurement."""

    name: str  # The task, the draft's size and the temperature, as in ende_small_t0.
    bindings: dict[str, dict[str, Any]]  # What a config gives to load, generate, data and bench.

    @property
    def task(self) -> str:
        return self.name.split("_")[0]

    @property
    def size(self) -> str:
        return self.name.split("_")[1]

    @property
    def data(self) -> Data:
        return Data(**self.bindings["data"])

    @property
    def source(self) -> str:
        """The file or task that the prompts come from."""
        data = self.data
        return str(data.input or data.tfrecords or f"{data.task} ({data.split})")

    @property
    def decoding(self) -> dict[str, Any]:
        return self.data.decoding_defaults() | self.bindings["generate"]

    @property
    def experiment(self) -> Experiment:
        return Experiment(**self.bindings["bench"])

    @property
    def loadings(self) -> list[LoadOptions]:
        return self.experiment.loadings(self.bindings["load"])

    def for_t5x(self) -> "Row":
        """T5X's baseline, which rows that differ only in the draft share."""
        task, _, temperature = self.name.split("_")
        models = {key: self.bindings["load"].get(key) for key in ("target", "tokenizer")}
        others = {key: self.bindings[key] for key in ("data", "generate")}
        return Row(f"{task}_t5x_{temperature}", {"load": models} | others)


def format_table(rows: Sequence[Row], ours: Mapping[str, Report], t5x: Mapping[str, Report]) -> str:
    """Markdown: the figures, and then what each row was measured with.

    Args:
        rows: The rows to show.
        ours: The report of each row, by its name.
        t5x: T5X's reports, for the rows that have one.
    """
    figures = [_figures(row.name, ours[row.name], t5x.get(row.name)) for row in rows]
    settings = [_settings(row, ours[row.name]) for row in rows]
    return (
        f"{markdown_table(figures)}\n\n"
        "The paper's figures are for T5 v1.1 XXL and its drafts, fine-tuned on WMT EnDe or "
        "CNN/DailyMail, against T5X on one TPU v4. Ours are for:\n\n"
        f"{markdown_table(settings)}"
    )


def _figures(name: str, report: Report, t5x: Report | None) -> dict[str, str]:
    row, (alpha, speedup) = report["speculative"][0], PUBLISHED[name]
    over_t5x = t5x and f"{t5x['total_ms_per_token'] / row['total_ms_per_token']:.2f}×"
    return {
        "row": name,
        "γ": str(row["gamma"]),
        "α": format_alpha(row["alpha"]),
        "c": f"{row['c']:.3f}",
        "decoding": f"{row['decoding_speedup']['overall']:.2f}×",
        "end to end": f"{row['end_to_end_speedup']['overall']:.2f}×",
        "end to end over T5X": over_t5x or "not run",
        "the paper's α": f"{alpha:.2f}",
        "the paper's speed-up": f"{speedup}×",
    }


def _settings(row: Row, report: Report) -> dict[str, str]:
    load = row.bindings["load"]
    mesh = f", mesh {load['mesh']}" if load.get("mesh") else ""
    return {
        "row": row.name,
        "target": f"{load['target']} ({load.get('dtype', 'auto')})",
        "draft": f"{report['speculative'][0]['draft']} ({load.get('draft_dtype', 'auto')})",
        "data": row.source,
        "prompts": str(report["prompts"]),
        "device": report["machine"]["device"] + mesh,
    }
