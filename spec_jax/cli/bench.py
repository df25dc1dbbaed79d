"""usage: spec-jax bench --target=T --draft=D --input=FILE, or --gin_file=configs/...

Times each draft, temperature and γ against plain decoding, taking turns on every prompt.
It begins with a verdict: the speed-up, whether the text was identical, and the flags to use.
--draft, --gamma, --tree (0 is a chain), --verifier, --lenience (lossy) and --temperature take
lists, with commas or repeated. Flags override gin.
With --file_batch_sizes, --streaming or --clients it times whole jobs instead, for one draft.
"""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from absl import flags

from spec_jax.cli import common_flags, gin_flags
from spec_jax.cli.common_flags import DATA, DECODING, LOADING, given
from spec_jax.cli.output_files import check_output
from spec_jax.cli.serve import check_extra
from spec_jax.durable import replace_text
from spec_jax.errors import InputError, naming
from spec_jax.limits import check_batch_size, check_whole_number
from spec_jax.serve.options import ServeOptions

if TYPE_CHECKING:
    from spec_jax.bench.experiment import Experiment

SWEPT: dict[str, Callable[[str], Any]] = {
    "draft": str,
    "gamma": common_flags.number_or_word,
    "tree": lambda text: int(text) or None,
    "verifier": str,
    "lenience": float,
    "temperature": float,
}
SINGLE_LOADING = [name for name in LOADING if name not in SWEPT]
SINGLE_DECODING = [name for name in DECODING if name not in (*SWEPT, "stop")]
EXPERIMENT = ("repeats", "batch_size", "xla_baseline")


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *SINGLE_LOADING, *SINGLE_DECODING, *DATA, *EXPERIMENT, "overwrite")
    gin_flags.define(values)
    for name in SWEPT:
        flags.DEFINE_multi_string(name, None, f"Each {name} to measure.", flag_values=values)
    sizes = "Time the prompts as one file, at each of these batch sizes. One may be auto."
    flags.DEFINE_list("file_batch_sizes", [], sizes, flag_values=values)
    flags.DEFINE_bool("streaming", False, "Time streams and stop strings.", flag_values=values)
    clients = "Time the server on loopback, with each of these numbers of clients."
    flags.DEFINE_list("clients", [], clients, flag_values=values)
    flags.DEFINE_string("output", None, "A JSON file for the report.", flag_values=values)
    flags.DEFINE_string("plot", None, "A picture of speed-up against γ.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    from spec_jax.bench.experiment import Experiment, run_experiment
    from spec_jax.bench.report import check_plotting, format_report, plot_report
    from spec_jax.bench.verdict import experiment_verdict
    from spec_jax.data.examples import bleu
    from spec_jax.data.sources import Data

    output = values.output and check_output(values.output, values.overwrite, values.input)
    plot = values.plot and check_output(values.plot, values.overwrite, values.input)
    if plot:
        check_plotting(plot)
    bound = gin_flags.read(values, "load", "generate", "data", "bench")
    loading = bound["load"] | given(values, *SINGLE_LOADING)
    if "target" not in loading:
        raise InputError("--target is required, as in --target=google-t5/t5-large")
    experiment = Experiment(**bound["bench"] | given(values, *EXPERIMENT) | _sweeps(values))
    data = Data(**bound["data"] | given(values, *DATA))
    examples = data.examples()

    decoding = data.decoding_defaults() | bound["generate"] | given(values, *SINGLE_DECODING)
    encode, score = functools.partial(data.encode, examples), functools.partial(bleu, examples)
    if values.file_batch_sizes or values.streaming or values.clients:
        report = _time_whole_jobs(values, experiment, encode, loading, decoding)
    else:
        report = run_experiment(experiment, encode, loading, decoding, score)
        print(experiment_verdict(report), format_report(report), sep="\n\n")
    if output:
        replace_text(output, json.dumps(report, indent=2) + "\n")
    if plot:
        with naming(plot):
            plot_report(report).savefig(plot, dpi=110)


def _time_whole_jobs(
    values: flags.FlagValues,
    experiment: "Experiment",
    encode: Callable[..., Any],
    loading: dict[str, Any],
    decoding: dict[str, Any],
) -> dict[str, Any]:
    from spec_jax.bench import whole_jobs
    from spec_jax.bench.verdict import jobs_verdict
    from spec_jax.loading.loader import Loader

    loadings = experiment.loadings(loading)
    if len(loadings) > 1 or len(experiment.temperatures) > 1 or values.plot or values.batch_size:
        raise InputError("whole jobs take one value of each setting, and no --plot or --batch_size")
    sizes = [
        None if s == "auto" else common_flags.number_or_word(s) for s in values.file_batch_sizes
    ]
    for size in sizes:
        check_batch_size(size)
    clients = list(map(common_flags.number_or_word, values.clients))
    for count in clients:
        check_whole_number("each of clients", count, 1, ServeOptions.max_queue)
        check_extra()
    loader = Loader.of(loadings[0])
    (chosen,) = experiment.options(decoding, loader).values()
    prompts = [list(each.ids) for each in encode(loader.encoder.for_options(chosen))]
    decoder = loader.load()
    jobs = dict(whole_jobs.file_jobs(decoder, prompts, chosen, sizes))
    if values.streaming:
        jobs |= whole_jobs.streaming_jobs(decoder, prompts, chosen)
    with contextlib.ExitStack() as servers:
        if clients:
            from spec_jax.bench.load_test import server_jobs

            jobs |= servers.enter_context(server_jobs(decoder, prompts, chosen, clients))
        report = whole_jobs.time_jobs(jobs, experiment.repeats)
    comparable = chosen.temperature == 0 or loader.verifier.coupled
    verdict = jobs_verdict(report, str(loader.options.draft), comparable, loader.verifier.lossy)
    print(verdict, whole_jobs.format_jobs(report), sep="\n\n")
    return report


def _sweeps(values: flags.FlagValues) -> dict[str, Any]:
    sweeps = {}
    for name, parse in SWEPT.items():
        if texts := values[name].value:
            try:
                sweeps[f"{name}s"] = [parse(text.strip()) for text in ",".join(texts).split(",")]
            except ValueError:
                raise InputError(f"--{name} takes numbers, not {','.join(texts)!r}") from None
    return sweeps
