"""One benchmark: every draft, temperature, γ and rule, against the fastest plain decoding."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from spec_jax.bench import loop_cases
from spec_jax.bench.bandwidth import describe_offloading
from spec_jax.bench.loop_cases import Batches
from spec_jax.bench.machine import new_report, peak_memory
from spec_jax.bench.summary import Case, predict, summarize
from spec_jax.bench.timing import median_seconds
from spec_jax.core.loop import Parts
from spec_jax.core.protocols import Drafter
from spec_jax.drafters.chain import Chain
from spec_jax.drafters.chain_with_lookup import ChainWithLookup
from spec_jax.drafters.tree import Tree
from spec_jax.errors import InputError
from spec_jax.limits import MAX_BATCH_SIZE, check_whole_number
from spec_jax.loading.loader import Loader
from spec_jax.loading.options import LoadOptions
from spec_jax.loading.rules import name_verifier
from spec_jax.models.linen import LinenModel
from spec_jax.runtime.engine import Engine
from spec_jax.runtime.parts_variants import is_bitwise, parts_for
from spec_jax.runtime.requests import Request
from spec_jax.runtime.shapes import Shape, bucket
from spec_jax.text.options import Options, check_early
from spec_jax.text.prompts import EncodedPrompt, PromptEncoder
from spec_jax.text.request_builder import RequestBuilder
from spec_jax.text.result import Stats

log = logging.getLogger(__name__)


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

    def loadings(self, shared: dict[str, Any]) -> list[LoadOptions]:
        """For each contender. `shared` holds arguments of `load`."""
        if not self.drafts and shared.get("draft") is None:
            raise InputError("there is no draft to measure; give one with --draft")
        rules: list[dict[str, Any]] = [{"verifier": name} for name in self.verifiers]
        rules += [{"lenience": value} for value in self.leniences]
        lists = {"draft": self.drafts, "gamma": self.gammas, "tree": self.trees}
        choices = [[{name: value} for value in values] or [{}] for name, values in lists.items()]
        # A benchmark repeats its prompts, which a prefix cache would not read again.
        shared = shared | {"prefix_cache": 0}
        return [
            LoadOptions(**shared | draft | gamma | tree | rule)
            for draft, gamma, tree, rule in itertools.product(*choices, rules or [{}])
        ]

    def options(self, shared: dict[str, Any], loader: Loader) -> dict[float, Options]:
        """For each temperature. `shared` holds options of `generate`."""
        changes = [{"temperature": each} for each in self.temperatures] or [{}]
        found = (loader.options_of({"seed": 0} | shared | change) for change in changes)
        return {each.temperature: each for each in found}


def run_experiment(
    experiment: Experiment,
    encode_prompts: Callable[[PromptEncoder], Iterable[EncodedPrompt | list[int]]],
    loading: dict[str, Any],
    decoding: dict[str, Any],
    score: Callable[[list[str]], dict[str, float]] = lambda texts: {},
    load_target: Callable[[Loader], LinenModel] = Loader.load_target,
) -> dict[str, Any]:
    """Runs a benchmark.

    Args:
        experiment: What to vary, and how often to repeat.
        encode_prompts: Gives the encoded prompts, or their ids.
        loading: Arguments of `load`.
        decoding: Options of `generate`.
        score: Metrics of a contender's texts, to add to its row.
        load_target: Loads the target, or gives one that is already loaded.

    Returns:
        The report, ready for JSON, `format_report` and `plot_report`.
    """
    check_early(decoding)
    loaders = [Loader.of(each) for each in experiment.loadings(loading)]
    common = loaders[0]
    options = experiment.options(decoding, common)
    shared = next(iter(options.values()))
    if shared.stops:
        raise InputError("a benchmark times the loop alone, which has no stop strings; unbind them")
    if shared.num_return_sequences > 1 and not shared.beams:
        raise InputError(
            "a benchmark draws one sample for each prompt; unbind num_return_sequences"
        )
    if any(each.ranks_choices for each in options.values()):
        raise InputError("greedy choices are scored with no draft, so there is nothing to measure")
    prompts = list(map(EncodedPrompt.of, encode_prompts(common.encoder.for_options(shared))))
    ends = shared.end_tokens(common.target.end_tokens)
    size = experiment.batch_size

    def in_batches(options: Options) -> Batches:
        builder = RequestBuilder(common.encoder, options, ends)
        requests = [builder.requests(prompt, index)[0] for index, prompt in enumerate(prompts)]
        return [requests[first : first + size] for first in range(0, len(requests), size)]

    batches = {temperature: in_batches(each) for temperature, each in options.items()}
    target = load_target(common)
    engines = _load_engines(target, loaders, size, bool(shared.beams))
    compile_times = {key: _warm_up(engine, ends, batches) for key, engine in engines.items()}
    memory = peak_memory()  # Before the XLA baseline brings a second copy of the target.
    with_xla = experiment.xla_baseline and not common.options.limit_bytes
    if with_xla and Case(None, "kernel") in engines:
        # XLA pays for padding where the kernel does not, so it gets the tightest shapes.
        stock = Parts(common.placed(kernel=False).load_target())
        xla = Engine(
            stock, common.mesh, shortest_bucket=16, capacity=shared.max_new_tokens, bitwise=False
        )
        engines[Case(None, "xla")] = xla
        compile_times[Case(None, "xla")] = _warm_up(xla, ends, batches)

    cases = {
        key._replace(temperature=temperature): (engine, batches[temperature])
        for key, engine in engines.items()
        for temperature in options
    }
    timed = loop_cases.time_batches(cases, ends, experiment.repeats)
    log.info("Timing single steps")
    rows = []
    for case, (engine, own_batches) in cases.items():
        row, stats = summarize(case, timed), timed[case][0].stats
        if case.draft and shared.beams:  # The paper has no formula for beam search.
            row["steps_per_round"] = stats.steps_per_round
        elif case.draft:
            row |= predict(case, stats, *_measure_costs(engine, own_batches[0], stats))
        row |= score(list(map(common.encoder.tokenizer.decode, timed[case][0].tokens)))
        rows.append(row | {"compile_seconds": compile_times[case._replace(temperature=0.0)]})
    report = new_report() | {
        "loading": {name: str(value) for name, value in loading.items()},
        "decoding": {name: str(v) if callable(v) else v for name, v in decoding.items()},
        "experiment": dataclasses.asdict(experiment),
        "prompts": len(prompts),
        "prompt_tokens": sum(len(prompt.ids) for prompt in prompts),
        "peak_memory_bytes": memory,
        "plain": [row for row in rows if row["draft"] is None],
        "speculative": [row for row in rows if row["draft"] is not None],
    }
    if shared.beams:
        plain, first = next(iter(engines.values())), batches[shared.temperature][0][0]
        report["beam_step_cost"] = loop_cases.beam_step_cost(plain, first)
    return report | describe_offloading(target)


def _load_engines(
    target: LinenModel, loaders: list[Loader], rows: int, beams: bool
) -> dict[Case, Engine]:
    """The engines share one copy of the target, and one of each draft. Plain ones come first."""
    plain = loaders[0].engine(target, None)
    backend = plain.traits.name
    engines = {Case(None, backend): plain}
    if not beams and is_bitwise(plain, plain.pad_rows(rows)):
        # Outputs are compared with the first, and speeds with the faster of the two.
        unpadded = loaders[0].placed(bitwise=False).engine(target, None)
        engines = {Case(None, f"{backend}, bitwise"): plain, Case(None, backend): unpadded}
    named = [(str(each.options.draft), each) for each in loaders]
    drafts = {name: each.load_draft() for name, each in dict(named).items()}
    for name, each in named:
        if drafts[name] is None:
            raise InputError(f"the draft {name} is not used here, so there is nothing to measure")
        engine, size = each.engine(target, drafts[name]), each.options.tree
        drafter = parts_for(engine, Shape(engine.pad_rows(rows), 1, 1)).drafter
        if not (beams or size) and isinstance(drafter, Tree):  # The engine chose a tree itself.
            engine, size = engine.with_parts(engine.parts._replace(drafter=drafter)), drafter.gamma
        rule = name_verifier(each.verifier)
        engines[Case(name, each.options.gamma, tree=size, verifier=rule)] = engine
    return engines


def _warm_up(engine: Engine, end_tokens: Sequence[int], batches: dict[float, Batches]) -> float:
    """Compiles every shape, which saves a dropped pass. Returns the first one's time to compile."""
    shapes = {
        (temperature, *(bucket(len(r.ids), engine.shortest_bucket) for r in requests)): requests
        for temperature, each in batches.items()
        for requests in each
    }
    first_twice = [*shapes.values(), next(iter(shapes.values()))]
    seconds = [loop_cases.time_requests(engine, end_tokens, each).total for each in first_twice]
    return max(seconds[0] - seconds[-1], 0.0)


def _measure_costs(engine: Engine, requests: list[Request], stats: Stats) -> tuple[float, float]:
    """The costs of a guess and of a verification of the usual length, both in plain steps."""
    count = 1 + round(stats.drafted / stats.rounds)
    plain = engine.with_parts(Parts(engine.parts.target))
    steady = engine.with_parts(engine.parts._replace(drafter=_steady(engine.parts.drafter)))
    times = median_seconds(
        {
            "step": loop_cases.scoring_case(plain, requests, 1),
            "verification": loop_cases.scoring_case(engine, requests, count),
            "guess": loop_cases.guessing_case(steady, requests),
        }
    )
    return times["guess"] / times["step"], times["verification"] / times["step"]


def _steady(drafter: Any) -> Drafter:
    """A short chain of the same guesses, which never stops to save time."""
    if isinstance(drafter, ChainWithLookup):
        return _steady(drafter.chain)
    return Chain(drafter.guesser, 4) if isinstance(drafter, Chain | Tree) else drafter
