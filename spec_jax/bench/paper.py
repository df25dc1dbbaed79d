"""Table 2 of Leviathan et al., row by row. Each result is kept in a file, so a run can resume."""

import functools
import gc
import hashlib
import importlib.util
import json
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from spec_jax.bench import paper_checks
from spec_jax.bench.experiment import run_experiment
from spec_jax.bench.machine import FORMAT_VERSION, Report
from spec_jax.bench.paper_rows import Row, format_table
from spec_jax.bench.peers.peer import UnavailableError
from spec_jax.bench.peers.with_t5x import load_t5x, time_t5x
from spec_jax.checkpoints.store import check_reachable
from spec_jax.data.examples import Download, Example, Examples
from spec_jax.data.remote import is_url
from spec_jax.durable import read_versioned, replace_text, writing_alone
from spec_jax.errors import InputError
from spec_jax.hardware.choice import on_cpu
from spec_jax.loading.loader import Loader, prepare
from spec_jax.text.options import Options, check_early
from spec_jax.text.prompts import PromptEncoder
from spec_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TABLE = "table.md"


class Paper:
    """A run of some of the table's rows.

    Args:
        rows: Each has a name in `PUBLISHED`.
        folder: For each row's report and for the table. Reports that it holds are reused.
    """

    def __init__(self, rows: Sequence[Row], folder: Path) -> None:
        paper_checks.check_tasks(rows)
        self._rows, self._folder = list(map(paper_checks.with_named_draft, rows)), folder
        self._sets: dict[str, list[Examples]] = {}
        self._loaded: dict[Hashable, Any] = {}
        self._pending = [row for row in self._rows if self._stored(row) is None]

    def check(self) -> Iterator[str]:
        """Yields lines on what the run will fetch and need. It fetches only small files."""
        kept = len(self._rows) - len(self._pending)
        yield f"rows    {len(self._pending)} to measure, {kept} kept"
        if not self._pending:
            return
        downloads: dict[str, list[Download]] = {}
        for row in self._pending:
            check_early(row.decoding)
            if row.source not in downloads:
                if not row.data.input:  # TensorFlow takes long to start, and longer to give up.
                    check_reachable(row.bindings["load"].get("target"), row.data.tfds_data_dir)
                downloads[row.source] = row.data.downloads()
                yield from map(paper_checks.describe_download, downloads[row.source])
                if not downloads[row.source]:
                    yield f"data    {row.source}: {len(_examples(self._read(row)))} prompts"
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
            for row in self._pending:  # A download that fails should do so before the first hour.
                self._read(row)
            ours = {row.name: self._kept(row, self._measure) for row in self._rows}
            self._save_table(ours, {})  # T5X may yet run out of memory.
            return self._save_table(ours, self._t5x_reports())

    def _open_models(self) -> None:
        """Finds models that do not go together, which a later row would find hours in."""
        tokenizers: dict[object, Tokenizer] = {}
        for row in self._pending:
            for options in row.loadings:
                if (key := repr((options.target, options.draft))) not in tokenizers:
                    tokenizers[key] = Loader.of(options).encoder.tokenizer
                sets = self._sets.get(repr(row.data), [])  # Unless yet to be fetched.
                paper_checks.check_vocabulary(sets, tokenizers[key])

    def _why_no_t5x(self) -> str | None:
        if any(row.bindings["load"].get("mesh") for row in self._rows):
            return "not timed, since it would have one device where the rows have a mesh"
        if importlib.util.find_spec("t5x") is None:
            return "not timed, since it is not installed; docs/t5x.md has the command"
        return None

    def _read(self, row: Row) -> list[Examples]:
        if (key := repr(row.data)) not in self._sets:
            self._sets[key] = row.data.read()
            paper_checks.check_prompts(row.task, _examples(self._sets[key]))
        return self._sets[key]

    def _encode(self, row: Row, encoder: PromptEncoder) -> list[list[int]]:
        paper_checks.check_vocabulary(self._read(row), encoder.tokenizer)
        return [list(each.ids) for each in row.data.encode(_examples(self._read(row)), encoder)]

    def _file_digest(self, row: Row) -> str | None:
        """Of a row's prompts, if they are in a file, which can change under the same name."""
        name = row.data.input
        if not (name and (is_url(name) or Path(name).expanduser().exists())):
            return None
        prompts = [example.prompt for example in _examples(self._read(row))]
        return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16]

    def _path(self, row: Row) -> Path:
        return self._folder / f"{row.name}.json"

    def _stored(self, row: Row) -> Report | None:
        if not (path := self._path(row)).exists():
            return None
        report = read_versioned(path, FORMAT_VERSION)
        if report.get("bindings") != repr(row.bindings):
            raise InputError(f"{path} was measured with other settings; use another --output_dir")
        then, now = report.get("prompts_digest"), self._file_digest(row)
        if then and now and then != now:
            raise InputError(f"{path} was measured on other prompts; use another --output_dir")
        return report

    def _kept(self, row: Row, measure: Callable[[Row], Report]) -> Report:
        """The row's stored report, which is measured first if there is none."""
        if (report := self._stored(row)) is None:
            log.info("Measuring %s", row.name)
            report = measure(row)
            report |= {"bindings": repr(row.bindings), "prompts_digest": self._file_digest(row)}
            replace_text(self._path(row), json.dumps(report, indent=2) + "\n")
        return report

    def _save_table(self, ours: dict[str, Report], t5x: dict[str, Report]) -> str:
        table = format_table(self._rows, ours, t5x)
        replace_text(self._folder / TABLE, table + "\n")
        return table

    def _load_once(self, key: Hashable, load: Callable[[], Any]) -> Any:
        """Keeps a target for the rows that follow, and only one, as a chip has no room for two."""
        if key not in self._loaded:
            self._loaded.clear()
            gc.collect()
            self._loaded[key] = load()
        return self._loaded[key]

    def _measure(self, row: Row) -> Report:
        def load(loader: Loader) -> Any:
            return self._load_once((loader.target.name, loader.options.dtype), loader.load_target)

        encode, loading = functools.partial(self._encode, row), row.bindings["load"]
        return run_experiment(row.experiment, encode, loading, row.decoding, load_target=load)

    def _measure_t5x(self, row: Row) -> Report:
        loader, dtype = prepare(**row.bindings["load"]), "float32" if on_cpu() else "bfloat16"
        decode = self._load_once(
            (loader.target.name, "T5X"), lambda: load_t5x(loader.target, dtype)
        )
        options = Options.from_keywords(row.decoding)
        prompts = self._encode(row, loader.encoder)
        seconds = time_t5x(decode, prompts, options.max_new_tokens, options.temperature)
        return {"format_version": FORMAT_VERSION, "total_ms_per_token": 1e3 * seconds}

    def _t5x_reports(self) -> dict[str, Report]:
        reports = {}
        try:
            for row in self._rows:
                if self._path(row.for_t5x()).exists() or not self._why_no_t5x():
                    reports[row.name] = self._kept(row.for_t5x(), self._measure_t5x)
        except (UnavailableError, ModuleNotFoundError) as error:
            log.warning("Skipping T5X: %s", error)
        return reports


def _examples(sets: list[Examples]) -> list[Example]:
    return [example for each in sets for example in each.examples]
