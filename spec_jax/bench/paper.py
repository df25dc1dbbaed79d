"""Table 2 of Leviathan et al., row by row. Each result is kept in a file, so a run can resume."""

import functools
import gc
import json
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from spec_jax.bench.experiment import Experiment, run_experiment
from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.bench.peers.with_t5x import Decode, load_t5x, width
from spec_jax.data.sources import Data
from spec_jax.errors import InputError
from spec_jax.hardware.choice import on_cpu
from spec_jax.loading.prepared import Prepared, prepare
from spec_jax.models.linen import LinenModel
from spec_jax.tables import markdown_table
from spec_jax.text.options import Options

log = logging.getLogger(__name__)

Bindings = dict[str, dict[str, Any]]  # What a config gives to load, generate, data and bench.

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


def run_rows(rows: Mapping[str, Bindings], folder: Path) -> str:
    """T5X runs afterwards and not in turns, since a chip has no room for two copies of 11B."""
    targets: dict[str, LinenModel] = {}

    def load_once(prepared: Prepared) -> LinenModel:
        if (key := f"{prepared.target.name} {prepared.options.dtype}") not in targets:
            targets.clear()
            targets[key] = prepared.load_target()
        return targets[key]

    ours = {
        name: _kept(folder / f"{name}.json", bound, functools.partial(_measure, bound, load_once))
        for name, bound in rows.items()
    }
    targets.clear()
    gc.collect()
    try:
        theirs = _measure_t5x_rows(rows, folder)
    except (UnavailableError, ModuleNotFoundError) as error:
        log.warning("Skipping T5X: %s", error)
        theirs = {}
    return markdown_table([_row(name, ours[name], theirs.get(name)) for name in rows])


def _kept(path: Path, bound: Bindings, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        log.info("Measuring %s", path.stem)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(measure() | {"bindings": repr(bound)}, indent=2) + "\n")
        partial.replace(path)
    report: dict[str, Any] = json.loads(path.read_bytes())
    if report.get("bindings") != repr(bound):
        raise InputError(f"{path} was measured with other settings; use another --output_dir")
    return report


def _measure(bound: Bindings, load_target: Callable[[Prepared], LinenModel]) -> dict[str, Any]:
    data = Data(**bound["data"])
    encode = functools.partial(data.encode, data.examples())
    decoding = data.decoding_defaults() | bound["generate"]
    experiment = Experiment(**bound["bench"])
    return run_experiment(experiment, encode, bound["load"], decoding, load_target=load_target)


def _measure_t5x_rows(rows: Mapping[str, Bindings], folder: Path) -> dict[str, dict[str, Any]]:
    """Rows that differ only in the draft share a measurement."""

    @functools.lru_cache(maxsize=1)
    def load(target: str, tokenizer: str | None) -> tuple[Prepared, Decode]:
        prepared = prepare(target, tokenizer=tokenizer)
        return prepared, load_t5x(prepared.target, "float32" if on_cpu() else "bfloat16")

    def measure(bound: Bindings) -> dict[str, Any]:
        return _measure_t5x(bound, *load(**bound["load"]))

    reports = {}
    for name, bound in rows.items():
        task, _, temperature = name.split("_")
        models = {key: bound["load"].get(key) for key in ("target", "tokenizer")}
        plain = {"load": models, "data": bound["data"], "generate": bound["generate"]}
        path = folder / f"{task}_t5x_{temperature}.json"
        reports[name] = _kept(path, plain, functools.partial(measure, plain))
    return reports


def _measure_t5x(bound: Bindings, prepared: Prepared, decode: Decode) -> dict[str, Any]:
    data = Data(**bound["data"])
    prompts = data.encode(data.examples(), prepared.encoder)
    options = Options.from_keywords(data.decoding_defaults() | bound["generate"])

    def answer(prompt: list[int]) -> list[int]:
        return decode(prompt, width(len(prompt)), options.max_new_tokens, options.temperature)

    for prompt in {width(len(prompt)): prompt for prompt in prompts}.values():
        answer(prompt)  # Compiles.
    began = time.perf_counter()
    tokens = sum(len(answer(prompt)) for prompt in prompts)
    return {"format_version": 1, "total_ms_per_token": 1e3 * (time.perf_counter() - began) / tokens}


def _row(name: str, report: dict[str, Any], t5x: dict[str, Any] | None) -> dict[str, str]:
    row, (alpha, speedup) = report["speculative"][0], PUBLISHED[name]
    over_t5x = t5x and f"{t5x['total_ms_per_token'] / row['total_ms_per_token']:.2f}×"
    return {
        "row": name,
        "γ": str(row["gamma"]),
        "α": f"{row['alpha']:.2f}",
        "c": f"{row['c']:.3f}",
        "decoding": f"{row['decoding_speedup']['overall']:.2f}×",
        "end to end": f"{row['end_to_end_speedup']['overall']:.2f}×",
        "end to end over T5X": over_t5x or "not run",
        "the paper's α": f"{alpha:.2f}",
        "the paper's speed-up": f"{speedup}×",
    }
