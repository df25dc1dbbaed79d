"""usage: spec-jax bench --target=T --draft=D --input=FILE, or --gin_file=configs/...

Times each draft, temperature and γ against plain decoding, taking turns on every prompt.
--draft, --gamma, --tree (0 is a chain), --verifier, --lenience (lossy) and --temperature take
lists, with commas or repeated. Flags override gin.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from absl import flags

from spec_jax.cli import common_flags, gin_flags
from spec_jax.cli.common_flags import DATA, DECODING, LOADING, given
from spec_jax.cli.output_files import check_output
from spec_jax.errors import InputError

SWEPT: dict[str, Callable[[str], Any]] = {
    "draft": str,
    "gamma": common_flags.parse_gamma,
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
    flags.DEFINE_string("output", None, "A JSON file for the report.", flag_values=values)
    flags.DEFINE_string("plot", None, "A picture of speed-up against γ.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    from spec_jax.bench.experiment import Experiment, run_experiment
    from spec_jax.bench.report import check_plotting, format_report, plot_report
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
    report = run_experiment(experiment, encode, loading, decoding, score)
    print(format_report(report))
    if output:
        output.write_text(json.dumps(report, indent=2) + "\n")
    if plot:
        plot_report(report).savefig(plot, dpi=110)


def _sweeps(values: flags.FlagValues) -> dict[str, Any]:
    sweeps = {}
    for name, parse in SWEPT.items():
        if texts := values[name].value:
            try:
                sweeps[f"{name}s"] = [parse(text.strip()) for text in ",".join(texts).split(",")]
            except ValueError:
                raise InputError(f"--{name} takes numbers, not {','.join(texts)!r}") from None
    return sweeps
