"""One benchmark: every draft, temperature and γ, against the fastest plain decoding."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from spec_jax.bench import step_costs
from spec_jax.bench.machine import describe_machine, peak_memory
from spec_jax.bench.summary import Case, Runs, summarize, total_stats
from spec_jax.bench.timing import Timing, interleave, time_engine
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Settings
from spec_jax.drafters.chain import Chain
from spec_jax.errors import InputError
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.limits import MAX_BATCH_SIZE, check_gamma, check_whole_number
from spec_jax.text.engine import Engine, bucket
from spec_jax.text.loading import Prepared, prepare
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A list that is left empty takes the one value given to `load` or `generate`."""

    drafts: Sequence[str] = ()
    gammas: Sequence[int | str] = ()
    temperatures: Sequence[float] = ()
    repeats: int = 3
    batch_size: int = 1
    xla_baseline: bool = True  # On a CPU, also time plain decoding without the kernel.

    def __post_init__(self) -> None:
        check_whole_number("repeats", self.repeats, 1, 1000)
        check_whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        for name in ("drafts", "gammas", "temperatures"):
            if not isinstance(getattr(self, name), list | tuple):
                raise InputError(f"{name} must be a list, not {getattr(self, name)!r}")


class Batch(NamedTuple):
    prompts: list[list[int]]
    sample_ids: range


def run_experiment(
    experiment: Experiment,
    encode_prompts: Callable[[PromptEncoder], list[list[int]]],
    loading: dict[str, Any],
    decoding: dict[str, Any],
) -> dict[str, Any]:
    """The report, ready for JSON. `loading` is for `load`, and `decoding` for `generate`."""
    drafts: Sequence[Any] = experiment.drafts or [loading.get("draft")]
    gammas = experiment.gammas or [loading.get("gamma", "auto")]
    if None in drafts:
        raise InputError("there is no draft to measure; give one with --draft")
    options = {
        temperature: Options.from_keywords({"seed": 0} | decoding | {"temperature": temperature})
        for temperature in experiment.temperatures or [decoding.get("temperature", 0.0)]
    }
    for gamma in gammas:
        check_gamma(gamma)
    shared = {name: value for name, value in loading.items() if name not in ("draft", "gamma")}
    prepared = {str(draft): prepare(draft=draft, **shared) for draft in drafts}
    common = next(iter(prepared.values()))
    prompts = encode_prompts(common.encoder)
    size = experiment.batch_size
    batches = [
        Batch(prompts[first : first + size], range(first, min(first + size, len(prompts))))
        for first in range(0, len(prompts), size)
    ]
    settings = {t: each.settings(common.target.end_tokens) for t, each in options.items()}

    engines = _load_engines(prepared, gammas)
    compile_times = {key: _warm_up(engine, batches, settings) for key, engine in engines.items()}
    memory = peak_memory()  # Before the XLA baseline brings a second copy of the target.
    if (None, "kernel") in engines and experiment.xla_baseline:
        # XLA pays for padding where the kernel does not, so it gets the tightest shapes.
        limit = next(iter(options.values())).max_new_tokens
        stock = Parts(dataclasses.replace(common, kernel=False).load_target())
        engines[None, "xla"] = Engine(stock, shortest_bucket=16, capacity=limit)
        compile_times[None, "xla"] = _warm_up(engines[None, "xla"], batches, settings)

    cases = {Case(*key, t): engine for key, engine in engines.items() for t in settings}
    contenders = {
        case: functools.partial(_time_batch, engine, settings[case.temperature])
        for case, engine in cases.items()
    }
    runs = interleave(contenders, batches, experiment.repeats)
    costs = _measure_costs(cases, runs, batches[0], settings)
    rows = [
        case._asdict()
        | summarize(case, runs, costs)
        | {"compile_seconds": compile_times[case.draft, case.variant]}
        for case in cases
    ]
    return {
        "format_version": FORMAT_VERSION,
        "machine": describe_machine(),
        "loading": {name: str(value) for name, value in loading.items()},
        "decoding": decoding,
        "experiment": dataclasses.asdict(experiment),
        "prompts": len(prompts),
        "prompt_tokens": sum(map(len, prompts)),
        "peak_memory_bytes": memory,
        "plain": [_rename(row, "backend") for row in rows if row["draft"] is None],
        "speculative": [_rename(row, "gamma") for row in rows if row["draft"] is not None],
    }


def _load_engines(
    prepared: dict[str, Prepared], gammas: Sequence[int | str]
) -> dict[tuple[str | None, int | str], Engine]:
    """All share one copy of the target, and each draft's share one copy of it."""
    target = next(iter(prepared.values())).load_target()
    backend = "kernel" if isinstance(target.module.backend, KernelBackend) else "xla"
    engines: dict[tuple[str | None, int | str], Engine] = {(None, backend): Engine(Parts(target))}
    for name, each in prepared.items():
        auto = each.load_drafter(target)
        for gamma in gammas:
            drafter = auto if gamma == "auto" else _fixed(auto, int(gamma))
            engines[name, gamma] = Engine(Parts(target, drafter, each.verifier))
    return engines


def _fixed(drafter: Any, gamma: int) -> Chain:
    return Chain(drafter.guesser, gamma)


def _time_batch(engine: Engine, settings: Settings, batch: Batch) -> Timing:
    return time_engine(engine, *batch, settings)


def _warm_up(engine: Engine, batches: list[Batch], settings: dict[float, Settings]) -> float:
    """Compiles every shape. Returns the time that the first took beyond running it."""
    shapes = {
        (bucket(len(b.prompts)), bucket(max(map(len, b.prompts)), engine.shortest_bucket)): b
        for b in batches
    }
    seconds = []
    for batch in [*shapes.values(), next(iter(shapes.values()))]:
        began = time.perf_counter()
        next(engine.run(*batch, next(iter(settings.values())), rounds=1))
        seconds.append(time.perf_counter() - began)
    return max(seconds[0] - seconds[-1], 0.0)


def _measure_costs(
    cases: dict[Case, Engine], runs: dict[Case, Runs], batch: Batch, settings: dict[float, Settings]
) -> dict[Case, tuple[float, float]]:
    """For each case with a draft, c and the cost of a verification, both in plain steps."""
    log.info("Timing single steps")
    costs = {}
    for case, engine in cases.items():
        if case.draft is None:
            continue
        stats, chosen = total_stats(runs[case]), settings[case.temperature]
        count = 1 + (
            round(stats.drafted / stats.rounds) if case.variant == "auto" else int(case.variant)
        )
        steady = Engine(engine.parts._replace(drafter=_fixed(engine.parts.drafter, 4)))
        probes: dict[Hashable, step_costs.Probe] = {
            "step": step_costs.scoring_probe(
                Engine(Parts(engine.parts.target)), batch.prompts, chosen, 1
            ),
            "verification": step_costs.scoring_probe(engine, batch.prompts, chosen, count),
            "guess": step_costs.guessing_probe(steady, batch.prompts, chosen),
        }
        times = step_costs.median_times(probes)
        costs[case] = times["guess"] / times["step"], times["verification"] / times["step"]
    return costs


def _rename(row: dict[str, Any], variant: str) -> dict[str, Any]:
    return {variant if key == "variant" else key: value for key, value in row.items()}
