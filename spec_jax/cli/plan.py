"""usage: spec-jax plan --target=xxl --draft=small,base [--chip=v4-8] [--alpha=0.75]

Estimates memory, speed-up and tokens a second on a TPU or a GPU, for the round that `generate`
would choose there. Models are sizes from gin/models, hub names or folders; no weights are read.
With the chip's compiler installed, the real program is compiled.
"""

import json
import os

from absl import flags

from spec_jax.cli import common_flags
from spec_jax.cli.common_flags import given
from spec_jax.cli.output_files import check_output
from spec_jax.durable import replace_text
from spec_jax.errors import InputError

SHARED = (
    "mesh",
    "max_new_tokens",
    "batch_size",
    "gamma",
    "tree",
    "verifier",
    "dtype",
    "draft_dtype",
    "num_beams",
    "memory_limit",
)
# Without these libtpu looks for a Cloud TPU host and its metadata server.
NO_TPU_HERE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define(values, *SHARED, "overwrite")
    flags.DEFINE_string("target", "xxl", "A size, a hub name or a folder.", flag_values=values)
    flags.DEFINE_list("draft", "small", "One or more, likewise.", flag_values=values)
    chips = "v3, v4, v5e, v5p, v6e, h100, a100, l4, t4, or several, as in v4-8 or h100-2. [v4]"
    flags.DEFINE_string("chip", None, chips, flag_values=values)
    flags.DEFINE_integer("input_length", None, "Tokens in a prompt. [512]", flag_values=values)
    flags.DEFINE_float("alpha", None, "How often a guess is accepted. [0.75]", flag_values=values)
    flags.DEFINE_bool("compile", True, "--nocompile gives the roofline alone.", flag_values=values)
    flags.DEFINE_string("output", None, "A JSON file for the plan.", flag_values=values)


def run(values: flags.FlagValues, words: list[str]) -> None:
    common_flags.refuse_words(words)
    if not values.draft:
        raise InputError("there is no draft to plan for; give one with --draft")
    if values.alpha is not None and values.num_beams not in (None, 1):
        raise InputError("a plan for beams uses counted steps a round, not α; leave --alpha out")
    output = values.output and check_output(values.output, values.overwrite)
    os.environ.update(NO_TPU_HERE)  # Before JAX is imported.
    from spec_jax.cli.model_sizes import find_config
    from spec_jax.planning.plan import make_plan
    from spec_jax.planning.question import Question
    from spec_jax.planning.report import format_plan

    question = Question(**given(values, *SHARED, "chip", "input_length", "alpha"))
    drafts = {name: find_config(name) for name in values.draft}
    plan = make_plan(question, values.target, find_config(values.target), drafts, values.compile)
    print(format_plan(plan))
    if output:
        replace_text(output, json.dumps(plan, indent=2) + "\n")
