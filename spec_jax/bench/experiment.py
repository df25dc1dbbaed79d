"""One benchmark: every draft, temperature, γ and rule, against the fastest plain decoding."""

import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from spec_jax.bench import step_costs
from spec_jax.bench.machine import describe_machine, peak_memory
from spec_jax.bench.summary import Case, Runs, outputs, summarize, total_stats
from spec_jax.bench.timing import Timing, interleave, time_engine
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Drafter, Settings
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.lengthened import Lengthened
from spec_jax.drafters.tree import Tree
from spec_jax.errors import InputError
from spec_jax.hardware.kernel.calls import KernelBackend
from spec_jax.limits import MAX_BATCH_SIZE, check_whole_number
from spec_jax.loading.prepared import Prepared, prepare
from spec_jax.loading.rules import name_verifier
from spec_jax.models.linen import LinenModel
from spec_jax.runtime.engine import Engine, bucket
from spec_jax.text.options import Options
from spec_jax.text.prompts import PromptEncoder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A list that is left empty takes the one value given to `load` or `generate`."""

    drafts: Sequence[str] = ()
    gammas: Sequence[int | str] = ()
    trees: Sequence[int | None] = ()
    verifiers: Sequence[str] = ()
    leniences: Sequence[float] = ()  # Lossy rules, measured beside the verifiers.
    temperatures: Sequence[float] = ()
    repeats: int = 3
    batch_size: int = 1
    xla_baseline: bool = True  # On a CPU, also time plain decoding without the kernel.

    def __post_init__(self) -> None:
        check_whole_number("repeats", self.repeats, 1, 1000)
        check_whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        for name in ("drafts", "gammas", "trees", "verifiers", "leniences", "temperatures"):
            if not isinstance(getattr(self, name), list | tuple):
                raise InputError(f"{name} must be a list, not {getattr(self, name)!r}")

    def loadings(self, shared: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments of `load` for each contender."""
        rules: list[dict[str, Any]] = [{"verifier": name} for name in self.verifiers]
        rules += [{"lenience": value} for value in self.leniences]
        lists = {"draft": self.drafts, "gamma": self.gammas, "tree": self.trees}
        choices = [[{name: value} for value in values] or [{}] for name, values in lists.items()]
        return [
            shared | draft | gamma | tree | rule
            for draft, gamma, tree, rule in itertools.product(*choices, rules or [{}])
        ]


class Batch(NamedTuple):
    prompts: list[list[int]]
    sample_ids: range


def run_experiment(
    experiment: Experiment,
    encode_prompts: Callable[[PromptEncoder], list[list[int]]],
    loading: dict[str, Any],
    decoding: dict[str, Any],
    score: Callable[[list[str]], dict[str, float]] = lambda texts: {},
    load_target: Callable[[Prepared], LinenModel] = Prepared.load_target,
) -> dict[str, Any]:
    """The report, ready for JSON. `loading` is for `load`, and `decoding` for `generate`."""
    loadings = experiment.loadings(loading)
    if any(each.get("draft") is None for each in loadings):
        raise InputError("there is no draft to measure; give one with --draft")
    options = {
        temperature: Options.from_keywords({"seed": 0} | decoding | {"temperature": temperature})
        for temperature in experiment.temperatures or [decoding.get("temperature", 0.0)]
    }
    shared = next(iter(options.values()))
    if shared.stops:
        raise InputError("a benchmark times the loop alone, which has no stop strings; unbind them")
    prepared = [(str(each["draft"]), prepare(**each)) for each in loadings]
    common = prepared[0][1]
    prompts = encode_prompts(common.encoder.for_chat(shared.chat))
    size = experiment.batch_size
    batches = [
        Batch(prompts[first : first + size], range(first, min(first + size, len(prompts))))
        for first in range(0, len(prompts), size)
    ]
    settings = {t: o.settings(common.target.end_tokens, common.encoder) for t, o in options.items()}

    engines = _load_engines(load_target(common), prepared)
    compile_times = {key: _warm_up(engine, batches, settings) for key, engine in engines.items()}
    memory = peak_memory()  # Before the XLA baseline brings a second copy of the target.
    if Case(None, "kernel") in engines and experiment.xla_baseline:
        # XLA pays for padding where the kernel does not, so it gets the tightest shapes.
        stock = Parts(dataclasses.replace(common, kernel=False).load_target())
        xla = Engine(stock, common.mesh, shortest_bucket=16, capacity=shared.max_new_tokens)
        engines[Case(None, "xla")] = xla
        compile_times[Case(None, "xla")] = _warm_up(xla, batches, settings)

    cases = {key._replace(temperature=t): each for key, each in engines.items() for t in settings}
    contenders = {
        case: functools.partial(_time_batch, engine, settings[case.temperature])
        for case, engine in cases.items()
    }
    runs = interleave(contenders, batches, experiment.repeats)
    costs = _measure_costs(cases, runs, batches[0], settings)
    rows = [
        case._asdict()
        | summarize(case, runs, costs)
        | score([common.encoder.tokenizer.decode(tokens) for tokens in outputs(runs[case])])
        | {"compile_seconds": compile_times[case._replace(temperature=0.0)]}
        for case in cases
    ]
    return {
        "format_version": FORMAT_VERSION,
        "machine": describe_machine(),
        "loading": {name: str(value) for name, value in loading.items()},
        "decoding": {name: str(v) if callable(v) else v for name, v in decoding.items()},
        "experiment": dataclasses.asdict(experiment),
        "prompts": len(prompts),
        "prompt_tokens": sum(map(len, prompts)),
        "peak_memory_bytes": memory,
        "plain": [_rename(row, "backend") for row in rows if row["draft"] is None],
        "speculative": [_rename(row, "gamma") for row in rows if row["draft"] is not None],
    }


def _load_engines(target: LinenModel, prepared: list[tuple[str, Prepared]]) -> dict[Case, Engine]:
    """All share one copy of the target, and each draft's share one copy of it."""
    backend = "kernel" if isinstance(target.module.backend, KernelBackend) else "xla"
    engines = {Case(None, backend): prepared[0][1].engine(target, None)}
    drafts = {name: each.load_draft() for name, each in dict(prepared).items()}
    for name, each in prepared:
        case = Case(name, each.gamma, tree=each.tree, verifier=name_verifier(each.verifier))
        engines[case] = each.engine(target, drafts[name])
    return engines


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
        count = 1 + round(stats.drafted / stats.rounds)
        plain = engine.with_parts(Parts(engine.parts.target))
        steady = engine.with_parts(engine.parts._replace(drafter=_steady(engine.parts.drafter)))
        probes: dict[Hashable, step_costs.Probe] = {
            "step": step_costs.scoring_probe(plain, batch.prompts, chosen, 1),
            "verification": step_costs.scoring_probe(engine, batch.prompts, chosen, count),
            "guess": step_costs.guessing_probe(steady, batch.prompts, chosen),
        }
        times = step_costs.median_times(probes)
        costs[case] = times["guess"] / times["step"], times["verification"] / times["step"]
    return costs


def _steady(drafter: Any) -> Drafter:
    """A short chain of the same guesses, which never stops to save time."""
    if isinstance(drafter, Lengthened):
        return _steady(drafter.chain)
    return Chain(drafter.guesser, 4) if isinstance(drafter, Chain | Tree) else drafter


def _rename(row: dict[str, Any], variant: str) -> dict[str, Any]:
    return {variant if key == "variant" else key: value for key, value in row.items()}
