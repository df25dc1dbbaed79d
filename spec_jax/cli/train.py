"""usage: spec-jax train --target=T [--draft=D] --input=FILE --output_dir=DIR, or --gin_file=...

With --draft, distils that model towards the target. Without, trains a head on the target.
Run again after an interruption, it carries on where it stopped. Flags override gin.
"""

from typing import Any

from absl import flags

from spec_jax.cli import common_flags, gin_flags
from spec_jax.cli.common_flags import DATA, given
from spec_jax.errors import InputError
from spec_jax.loading.options import LoadOptions
from spec_jax.text.options import Options
from spec_jax.training.settings import DECODING, LOADING, Training

OWN: dict[str, tuple[Any, str]] = {
    "output_dir": (flags.DEFINE_string, "The draft's folder."),
    "method": (flags.DEFINE_string, "distill, dspark or medusa. [distill with a draft, or dspark]"),
    "steps": (flags.DEFINE_integer, "Stop after this many updates. [three passes, or --minutes]"),
    "minutes": (flags.DEFINE_float, "A time budget, for answering and training together."),
    "batch_size": (flags.DEFINE_integer, "Prompts in an update. [8]"),
    "learning_rate": (flags.DEFINE_float, "Relative to a tensor's size. [0.002, for a head 0.01]"),
    "divergence": (flags.DEFINE_string, "forward_kl, reverse_kl, jensen_shannon, total_variation."),
    "label_weight": (flags.DEFINE_float, "The share of cross-entropy in the loss. [0.1]"),
    "holdout": (flags.DEFINE_integer, "Measure α on this many prompts from the end. [64 at most]"),
    "checkpoint_every": (flags.DEFINE_integer, "Steps between reports and checkpoints. [200]"),
    "answers": (flags.DEFINE_string, "A file for the target's answers, to share between runs."),
    "block": (flags.DEFINE_integer, "Tokens that a head proposes. [3]"),
    "layers": (flags.DEFINE_string, "A head's layers: how many, or which, as in [0,5]. [2]"),
    "rank": (flags.DEFINE_integer, "Of a head's bias from the previous token. [64]"),
    "shortlist": (flags.DEFINE_integer, "A head proposes only this many commonest tokens. [all]"),
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *LOADING, *DECODING, *DATA)
    common_flags.define_each(values, OWN)
    gin_flags.define(values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    bound = gin_flags.read(values, "load", "generate", "data", "train")
    loading, own = bound["load"] | given(values, *LOADING), bound["train"] | given(values, *OWN)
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
