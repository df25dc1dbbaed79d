"""usage: spec-jax train --target=T [--draft=D] --input=FILE --output_dir=DIR, or --gin_file=...

With --draft, distils that model towards the target. Without, trains a head on the target.
Run again after an interruption, it carries on where it stopped. Flags override gin.
"""

from absl import flags

from spec_jax.cli import common_flags, gin_flags
from spec_jax.cli.common_flags import DATA, given
from spec_jax.errors import InputError
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import Options
from spec_jax.training.settings import DECODING, LOADING, Training

OWN = common_flags.flags_of(Training)


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING, *DECODING, *DATA)
    common_flags.define_each(values, OWN)
    gin_flags.define(values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    bound = gin_flags.read(values, "load", "generate", "data", "train")
    loading = bound["load"] | given(values, *LOADING)
    own = bound["train"] | given(values, *OWN, declared=Training)
    if "target" not in loading or "output_dir" not in own:
        raise InputError("--target, --input and --output_dir are required")
    decoding = bound["generate"] | given(values, *DECODING)
    if stray := sorted({*loading, *decoding} - {*LOADING, *DECODING}):
        raise InputError(f"{stray[0]} has no meaning in training; leave it out")

    from spec_jax.data.sources import Data
    from spec_jax.training.run import train

    data = Data(**bound["data"] | given(values, *DATA))
    options = Options(**data.decoding_defaults() | decoding)
    train(Training(**own), data, LoadOptions(**loading), options)
