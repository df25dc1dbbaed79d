"""Table 2 of Leviathan et al., row by row. Each result is kept in a file, so a run can resume."""

import functools
import gc
import hashlib
import importlib.util
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from spec_jax.bench import paper_checks
from spec_jax.bench.experiment import Experiment, run_experiment
from spec_jax.bench.machine import FORMAT_VERSION
from spec_jax.bench.paper_rows import Bindings, Report, RowName, format_table, name_data
from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.bench.peers.with_t5x import Decode, load_t5x, time_t5x
from spec_jax.data.examples import Download, Example, Examples
from spec_jax.data.sources import Data
from spec_jax.durable import read_versioned, replace_text, writing_alone
from spec_jax.errors import InputError
from spec_jax.hardware.choice import on_cpu
from spec_jax.loading.loader import Loader, prepare
from spec_jax.models.linen import LinenModel
from spec_jax.spool import Spool
from spec_jax.text.options import Options, check_early
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TABLE = "table.md"


def run_rows(rows: Mapping[str, Bindings], folder: Path) -> str:
    """Checks and measures the rows, and returns their table. The arguments are `Paper`'s."""
    paper = Paper(rows, folder)
    for line in paper.check():
        log.info("%s", line)
    return paper.run()


class Paper:
    """A run of some of the table's rows.

    Args:
        rows: The settings of each row, by its name in `PUBLISHED`.
        folder: For each row's report and for the table. Reports that it holds are reused.
    """

    def __init__(self, rows: Mapping[str, Bindings], folder: Path) -> None:
        paper_checks.check_tasks(rows)
        self._rows, self._folder = rows, folder
        self._sets: dict[str, list[Examples]] = {}
        stored = {name: self._stored(name, name, bound) for name, bound in rows.items()}
        self._pending = {name: rows[name] for name, report in stored.items() if report is None}

    def check(self) -> Iterator[str]:
        """Yields lines on what the run will fetch and need. It fetches only small files."""
        kept = len(self._rows) - len(self._pending)
        yield f"rows    {len(self._pending)} to measure, {kept} kept"
        if not self._pending:
            return
        downloads: dict[str, list[Download]] = {}
        for name, bound in self._pending.items():
            data = Data(**bound["data"])
            Experiment(**bound["bench"])
            check_early(data.decoding_defaults() | bound["generate"])
            if (source := name_data(data)) not in downloads:
                downloads[source] = data.downloads()
                yield from map(paper_checks.describe_download, downloads[source])
                if not downloads[source]:
                    yield f"data    {source}: {len(_examples(self._read(name)))} prompts"
        weights = paper_checks.find_weights(self._pending)
        yield from (paper_checks.describe_weights(*each) for each in weights.items())
        yield paper_checks.check_memory(self._pending, weights)
        paper_checks.check_disk([each for some in downloads.values() for each in some], weights)
        if not any(each.download for each in weights.values()):
            self._open_models()
        yield f"T5X     {self._why_no_t5x() or 'installed, and timed last'}"

    def run(self) -> str:
        """Measures the rows that are not kept, and saves and returns the table.

        T5X runs afterwards and not in turns, since a chip has no room for two copies of 11B.
        It runs in this process, since another could not open a TPU that this one holds.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        with writing_alone(self._folder / TABLE):
            for name in self._pending:  # A download that fails should do so before the first hour.
                self._read(name)
            ours = self._measure_rows()
            gc.collect()
            self._save_table(ours, {})  # T5X may yet run out of memory.
            return self._save_table(ours, self._measure_t5x_rows())

    def _open_models(self) -> None:
        """Finds models that do not go together, which a later row would find hours in."""
        tokenizers: dict[object, Tokenizer] = {}
        for bound in self._pending.values():
            for options in Experiment(**bound["bench"]).loadings(bound["load"]):
                if (key := repr((options.target, options.draft))) not in tokenizers:
                    tokenizers[key] = Loader.of(options).encoder.tokenizer
                sets = self._sets.get(repr(Data(**bound["data"])), [])  # Unless yet to be fetched.
                paper_checks.check_vocabulary(sets, tokenizers[key])

    def _why_no_t5x(self) -> str | None:
        if any(bound["load"].get("mesh") for bound in self._rows.values()):
            return "not timed, since it would have one device where the rows have a mesh"
        if importlib.util.find_spec("t5x") is None:
            return "not timed, since it is not installed; docs/t5x.md has the command"
        return None

    def _read(self, row: str) -> list[Examples]:
        task, data = RowName.of(row).task, Data(**self._rows[row]["data"])
        if (key := repr(data)) not in self._sets:
            self._sets[key] = data.read()
            paper_checks.check_prompts(task, _examples(self._sets[key]))
        return self._sets[key]

    def _encode(self, row: str, encoder: PromptEncoder) -> Spool[list[int]]:
        paper_checks.check_vocabulary(self._read(row), encoder.tokenizer)
        return Data(**self._rows[row]["data"]).encode(_examples(self._read(row)), encoder)

    def _file_digest(self, row: str) -> str | None:
        """Of a row's prompts, if they are in a file, which can change under the same name."""
        file = self._rows[row]["data"].get("input")
        if not (file and Path(file).expanduser().exists()):
            return None
        prompts = [example.prompt for example in _examples(self._read(row))]
        return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16]

    def _stored(self, stem: str, row: str, bound: Bindings) -> Report | None:
        if not (path := self._folder / f"{stem}.json").exists():
            return None
        report = read_versioned(path, FORMAT_VERSION)
        if report.get("bindings") != repr(bound):
            raise InputError(f"{path} was measured with other settings; use another --output_dir")
        then, now = report.get("prompts_digest"), self._file_digest(row)
        if then and now and then != now:
            raise InputError(f"{path} was measured on other prompts; use another --output_dir")
        return report

    def _kept(self, stem: str, row: str, bound: Bindings, measure: Callable[[], Report]) -> Report:
        if (report := self._stored(stem, row, bound)) is None:
            log.info("Measuring %s", stem)
            report = measure() | {"bindings": repr(bound), "prompts_digest": self._file_digest(row)}
            replace_text(self._folder / f"{stem}.json", json.dumps(report, indent=2) + "\n")
        return report

    def _save_table(self, ours: Mapping[str, Report], t5x: Mapping[str, Report]) -> str:
        table = format_table(self._rows, ours, t5x)
        replace_text(self._folder / TABLE, table + "\n")
        return table

    def _measure_rows(self) -> dict[str, Report]:
        targets: dict[str, LinenModel] = {}

        def load_once(loader: Loader) -> LinenModel:
            if (key := f"{loader.target.name} {loader.options.dtype}") not in targets:
                targets.clear()
                gc.collect()  # A chip has no room for the last task's target beside this one's.
                targets[key] = loader.load_target()
            return targets[key]

        def measure(name: str) -> Report:
            bound = self._rows[name]
            data, experiment = Data(**bound["data"]), Experiment(**bound["bench"])
            encode = functools.partial(self._encode, name)
            decoding = data.decoding_defaults() | bound["generate"]
            return run_experiment(
                experiment, encode, bound["load"], decoding, load_target=load_once
            )

        return {
            name: self._kept(name, name, bound, functools.partial(measure, name))
            for name, bound in self._rows.items()
        }

    def _measure_t5x_rows(self) -> dict[str, Report]:
        """Rows that differ only in the draft share a measurement."""
        loaded: dict[str, tuple[Loader, Decode]] = {}

        def measure(name: str, bound: Bindings) -> Report:
            if (key := repr(bound["load"])) not in loaded:
                loaded.clear()
                gc.collect()
                loader, dtype = prepare(**bound["load"]), "float32" if on_cpu() else "bfloat16"
                loaded[key] = loader, load_t5x(loader.target, dtype)
            loader, decode = loaded[key]
            decoding = Data(**bound["data"]).decoding_defaults() | bound["generate"]
            options = Options.from_keywords(decoding)
            prompts = list(self._encode(name, loader.encoder))
            seconds = time_t5x(decode, prompts, options.max_new_tokens, options.temperature)
            return {"format_version": FORMAT_VERSION, "total_ms_per_token": 1e3 * seconds}

        reports, skipping = {}, self._why_no_t5x()
        for name, bound in self._rows.items():
            task, _, temperature = RowName.of(name)
            models = {key: bound["load"].get(key) for key in ("target", "tokenizer")}
            plain = {"load": models, "data": bound["data"], "generate": bound["generate"]}
            stem = f"{task}_t5x_{temperature}"
            if skipping and not (self._folder / f"{stem}.json").exists():
                continue
            try:
                reports[name] = self._kept(
                    stem, name, plain, functools.partial(measure, name, plain)
                )
            except (UnavailableError, ModuleNotFoundError) as error:
                log.warning("Skipping T5X: %s", error)
                break
        return reports


def _examples(sets: list[Examples]) -> list[Example]:
    return [example for each in sets for example in each.examples]
