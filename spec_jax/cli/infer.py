"""usage: spec-jax infer --gin_file=FILE --gin.NAME=VALUE ...

Takes the place of `python -m t5x.infer`, with the same flags and gin files. Bind
DRAFT_CHECKPOINT_PATH to speed it up. With gin/runs/infer.gin it also decodes a prompt file.
Run again after an interruption, it carries on where it stopped.
"""

from absl import flags

from spec_jax.cli import common_flags, gin_flags, process_flags
from spec_jax.cli.common_flags import DATA, given
from spec_jax.errors import InputError
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import check_early

# Every absl program has these, so T5X commands often give them. Here all logs go to standard error.
LOGGING_SWITCHES = ("alsologtostderr", "logtostderr")
LOGGING_SETTINGS = ("verbosity", "stderrthreshold", "log_dir")


def define_flags(values: flags.FlagValues) -> None:
    gin_flags.define(values)
    common_flags.define(values, *DATA, "shard_id", "mesh")
    process_flags.define(values)
    for name in (*LOGGING_SWITCHES, *LOGGING_SETTINGS):
        definer = flags.DEFINE_bool if name in LOGGING_SWITCHES else flags.DEFINE_string
        definer(name, None, "For T5X's logs. It has no effect here.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    bound = gin_flags.read(values, "load", "generate", "data", "infer")
    if "target" not in bound["load"] or "output_dir" not in bound["infer"]:
        raise InputError("no run is configured; start with --gin_file=gin/runs/infer.gin")

    from spec_jax.data.sources import Data
    from spec_jax.jobs.infer import Run, infer

    settings = Run(**bound["infer"] | given(values, "shard_id"))
    data = Data(**bound["data"] | given(values, *DATA))
    decoding = {"seed": 0} | data.decoding_defaults() | bound["generate"]
    check_early(decoding)
    loading = LoadOptions(**bound["load"] | given(values, "mesh"))
    with process_flags.joined(values, loading.mesh):
        infer(settings, data, loading, decoding, bound.t5x_config)
