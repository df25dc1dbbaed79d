"""usage: spec-jax infer --gin_file=gin/runs/infer.gin --gin.NAME=VALUE ...

Decodes a seqio task, TFRecord files or a prompt file into the files that t5x.infer writes.
Run again after an interruption, it carries on where it stopped.
"""

from absl import flags

from spec_jax.cli import common_flags, gin_flags, process_flags
from spec_jax.cli.common_flags import DATA, given
from spec_jax.errors import InputError
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import check_early


def define_flags(values: flags.FlagValues) -> None:
    gin_flags.define(values)
    common_flags.define(values, *DATA, "shard_id", "mesh")
    process_flags.define(values)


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
        infer(settings, data, loading, decoding)
